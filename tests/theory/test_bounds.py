import json
from contextlib import closing

import attrs
import numpy as np
import pytest

from lusi_engine import Dataset, LusiError, Rows
from lusi_engine.cli import main
from lusi_engine.kinds import Data
from lusi_engine.plugins.registry import get_installed_registry
from lusi_engine.running.run import NodeContext, RunSession
from lusi_engine.storage import read_model, save_model
from lusi_engine.training import train
from lusi_plugins.baselines.linear import Logistic
from lusi_plugins.baselines.svm import SVM
from lusi_plugins.baselines.trees import Forest
from lusi_plugins.data.generated import Generated
from lusi_plugins.linear.machine import LinearMachine
from lusi_plugins.linear.srm import SRM, Capacity, compute_vc_bound
from lusi_plugins.splits.shuffled import RepeatedHoldout
from lusi_plugins.theory.bounds import Bounds
from lusi_plugins.transforms.encoding import Polynomial

VC, INTERVAL = "true error at most, by VC", "test error, exact interval"


@attrs.frozen
class LineData(Data):
    """Rows at ±1 and ±2, with the sign as the label."""

    has_missing_values: bool = False

    def load(self):
        x = np.tile([-2.0, -1, 1, 2], 50)
        other = np.where(np.arange(200) % 7, 0, np.nan if self.has_missing_values else 0)
        return Dataset.of(Rows(np.column_stack([x, other])), x > 0)


def run_bounds(**parameters):
    with closing(RunSession(get_installed_registry())) as session:
        return Bounds(**parameters).run(NodeContext(session, reporting=True))


def group_by_figure(rows):
    return {row["figure"]: row for row in rows}


def run_calculator(capsys, options):
    assert main(["bounds", "--json", *options.split()]) == 0
    return group_by_figure(json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["bounds"])


def test_every_figure_states_its_status_and_assumptions(capsys):
    options = "--rows 10000 --errors 300 --features 19 --rules 1024 --epsilon 0.01 --error-rate 0.5"
    figures = run_calculator(capsys, f"{options} --radius 2 --norm 1.5 --test-rows 500 --test-errors 20")
    assert {row["topic"] for row in figures.values()} == {"errors", "capacity", "tails", "sizes", "bands"}
    assert all(row["assumes"] and row["vacuous_when"] for row in figures.values())
    assert figures[VC]["value"] == pytest.approx(0.1173, abs=1e-4)
    assert figures[VC]["assumes"] == "iid, two classes, fixed class"
    assert figures["enough questions"]["value"] == 10
    assert figures["enough rows, finite class, no noise"]["value"] == 993
    loose = ("normal", "as printed", "heuristic", "margin", "Kolmogorov")
    for name, row in figures.items():
        assert row["status"] == ("approximation" if any(word in name for word in loose) else "guarantee")
    assert figures["tail, by growth, symmetrised"]["vacuous"]
    assert not figures[VC]["vacuous"]


def test_the_calculator_prints_its_assumptions(capsys):
    assert main(["bounds", "--rows", "20", "--vc-dimension", "5"]) == 0
    printed = capsys.readouterr().out
    assert "21700" in printed
    assert "two classes: a rule says yes or no" in printed


@pytest.mark.parametrize(
    "options",
    [
        "--rows 1 --errors 1 --features 1 --epsilon 0.999 --rules 1 --error-rate 1e-300 --confidence 1e-300",
        "--rows 1000000000000 --errors 0 --vc-dimension 1000000000 --epsilon 1e-9 --rules 1e300",
        "--rows 5 --errors 0 --features 1000000000 --classes 1000 --radius 1e300 --norm 1e300 --epsilon 0.1",
    ],
)
def test_extreme_numbers_give_finite_figures(capsys, options):
    figures = run_calculator(capsys, options)
    assert figures[VC]["vacuous"] == (figures[VC]["value"] >= 0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "nothing to calculate"),
        ("--rows 0", "at least 1"),
        ("--rows 10 --errors 11 --features 2", "cannot be more than rows"),
        ("--rows 10 --errors 1", "set vc_dimension"),
        ("--radius 2", "radius needs norm"),
        ("--rows 10 --confidence 1", "below 1"),
        ("--rows 10 --epsilon nan", "a number"),
    ],
)
def test_errors_name_their_cause(capsys, options, message):
    assert main(["bounds", *options.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_linear_fit_is_measured():
    results = run_bounds(data=LineData(), classifier=LinearMachine(), column="x0")
    figures = group_by_figure(results["bounds"])
    assert figures[VC]["value"] == pytest.approx(compute_vc_bound(0, 150, Capacity(3), 0.05))
    assert figures[VC]["status"] == "guarantee"
    assert figures[INTERVAL]["value_high"] == pytest.approx(1 - 0.025 ** (1 / 50))
    assert figures["VC dimension by margin"]["value"] == 3
    assert [row["share"] for row in results["distribution"]] == [0.25, 0.5, 0.75, 1]
    diagnostic, *charts = results.exhibits
    assert "the true error is at most 0." in diagnostic.title
    assert len(charts) == 2


def test_learned_features_void_the_guarantee():
    figures = group_by_figure(
        run_bounds(data=LineData(has_missing_values=True), classifier=Logistic(c=(1.0,)))["bounds"]
    )
    assert (figures[VC]["status"], figures[INTERVAL]["status"]) == ("approximation", "guarantee")


def test_any_classifier_gets_an_interval_and_an_svm_its_margin():
    assert {VC, INTERVAL} & group_by_figure(
        run_bounds(data=LineData(), classifier=Forest(5))["bounds"]
    ).keys() == {INTERVAL}
    figures = group_by_figure(
        run_bounds(data=LineData(), classifier=SVM(c=(1000.0,), widths=(1e4,)))["bounds"]
    )
    assert figures["VC dimension by margin"]["value"] in (4, 5)  # Four orthogonal rows have ‖w‖² = 4.


def test_linear_splits_of_the_data_are_counted():
    assert group_by_figure(run_bounds(data=LineData())["bounds"])["linear splits of these rows"]["value"] == 8


def test_srm_is_listed_with_its_structure_and_confidence():
    results = run_bounds(data=LineData(), classifier=SRM(confidence=0.5))
    (chosen,) = (row for row in results["structure"] if row["chosen"])
    assert group_by_figure(results["bounds"])["true error at most, by SRM"]["value"] == chosen["bound"]
    assert any("own confidence, 0.5" in note for table in results.tables for note in table.notes)


def test_multiple_folds_are_rejected():
    with pytest.raises(LusiError, match="holds for one fit"):
        run_bounds(data=LineData(), classifier=LinearMachine(), split=RepeatedHoldout())


def test_srm_finds_the_degree_of_rings(tmp_path):
    data = Generated("rings", rows=2000).load()
    model = train(SRM(), data)
    details = model.fitted.details()
    assert [row["vc_dimension"] for row in details["structure"][:2]] == [3, 6]
    assert details["chosen"] == 1
    assert details["bound"] == compute_vc_bound(
        details["structure"][1]["training_error"], 2000, Capacity(6), (1 - 0.95) / 5
    )
    save_model(model, tmp_path / "srm.lusi", get_installed_registry())
    for other in read_model(tmp_path / "srm.lusi"), train(model.fitted.resolved(), data):
        np.testing.assert_array_equal(other.probabilities(data.rows), model.probabilities(data.rows))


def test_srm_does_not_count_duplicates():
    data = Generated("rings", rows=300).load()
    twice = data.take(np.tile(np.arange(300), 2))
    assert train(SRM(degree=2), twice).fitted.details()["rows"] == 300


def test_srm_prefers_the_simple_rule_to_one_that_memorises():
    data, candidates = Generated("blobs", rows=300).load(), (LinearMachine(), Forest(10))
    assert train(SRM(candidates, (6, 300)), data).fitted.details()["chosen"] == 0
    with pytest.raises(LusiError, match="VC dimension of Forest is not known"):
        train(SRM(candidates), data)
    with pytest.raises(LusiError, match="one for each"):
        SRM(candidates, (6,))


def test_polynomial_features():
    data = Dataset.of(Rows(np.array([[2, 3], [1, 0]], np.uint8)), np.arange(2))
    features = Polynomial(2).fit(data).apply(data.rows)
    assert features.names == ["x0", "x1", "x0 × x0", "x0 × x1", "x1 × x1"]
    assert features.values[0].tolist() == [2, 3, 4, 6, 9]
    with pytest.raises(LusiError, match="Too many products"):
        Polynomial(9).fit(Dataset.of(Rows(np.eye(50)), np.arange(50)))
