from pathlib import Path

import numpy as np
import pytest
from lusi_example.conjugate import Conjugate
from lusi_example.rational import Rational
from lusi_example.tails import Tails

from lusi_engine import LUSIClassifier, load_model, run_pipeline
from lusi_engine.testing import check_component, sample_records, sample_table


@pytest.mark.parametrize("component", [Tails("x0"), Rational(), Conjugate()], ids=repr)
def test_components_pass_the_conformance_checks(component):
    check_component(component)


def test_the_predicate_accepts_missing_values():
    check_component(Tails("x1"), sample_records())


def test_a_model_agrees_with_the_exact_solver_and_survives_saving(tmp_path):
    data = sample_table()
    x, y = data.rows.values, data.labels
    parameters = {"kernel": Rational(0.3), "gamma": 0.5, "predicates": [Tails("x0")]}
    exact = LUSIClassifier(**parameters, solver={"use": "solver.constrained"}).fit(x, y)
    LUSIClassifier(**parameters, solver=Conjugate()).fit(x, y).save(tmp_path / "model.lusi")
    np.testing.assert_allclose(load_model(tmp_path / "model.lusi").estimate(x), exact.estimate(x), atol=1e-6)


def test_the_pipeline_learns():
    results = run_pipeline(Path(__file__).parents[1] / "pipeline.toml")["results"]
    assert [row["classifier"] for row in results] == ["example", "built_in"]
    assert all(row["error"] < 0.25 for row in results)
