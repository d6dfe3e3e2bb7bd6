"""An exported ONNX model gives the predictions of the fitted model, or the export names what it cannot
convert.
"""

import json
import stat
import sys

import attrs
import numpy as np
import onnx
import pandas as pd
import pytest
from built_in_models import MODELS, make_table
from onnx.reference import ReferenceEvaluator

from lusi_engine import LUSIClassifier, LusiError, LUSIRegressor, adapt_model
from lusi_engine.cli import main
from lusi_engine.kinds import Classifier, Kernel
from lusi_engine.pipeline import ComponentBuilder
from lusi_engine.plugins import get_installed_registry
from lusi_engine.storage import export_model
from lusi_engine.training import train
from lusi_plugins.transforms.scaling import FittedRank

RBF = {"kernel": make_table("kernel.rbf", delta=0.2), "gamma": 0.3}


def generate_table(row_count, seed=0):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "age": random.integers(20, 80, row_count).astype(float),
            "income": random.lognormal(10, 1, row_count),
            "region": random.choice(["north", "south", "west"], row_count),
            "shop": [f"s{index}" for index in random.integers(0, 12, row_count)],
            "member": random.random(row_count) < 0.5,
            "joined": pd.Timestamp("2021-01-01") + pd.to_timedelta(random.integers(0, 10**8, row_count), "s"),
        }
    )
    score = (table["age"] - 50) / 15 + (table["region"] == "north") + random.normal(0, 0.5, row_count)
    table.loc[::9, "income"] = table.loc[::11, "region"] = np.nan
    return table, score.to_numpy()


TABLE, SCORES = generate_table(80)
UNLABELLED = generate_table(200, seed=1)[0]
LABELS = np.array(["low", "medium", "high", "top"])[np.digitize(SCORES, [-0.5, 0.5, 1.2])]


def generate_new_rows():
    """Return rows with missing values in every column, unseen categories and values outside the range."""
    table = generate_table(60, seed=2)[0].astype({"member": float})
    table.loc[:8, "region"] = ["east", "north east", "NORTH", " South", "west   ", "NA", " ? ", " ", "west "]
    table.loc[6:7, "age"], table.loc[8, "income"], table.loc[9, "shop"] = [-40, 400], 1e12, "new"
    return table.mask(np.eye(60, table.shape[1], -20, dtype=bool))


def run_onnx(path, table):
    """Return the outputs by name."""
    feeds = {}
    for name, column in table.items():
        if column.dtype.kind == "M":
            column = (column - pd.Timestamp(0)).dt.total_seconds()
        values = column.astype(float) if column.dtype.kind in "fb" else column.fillna("").astype(str)
        feeds[name] = values.to_numpy()[:, None]
    onnx.checker.check_model(model := onnx.load(path), full_check=True)
    with np.errstate(all="ignore"):
        outputs = ReferenceEvaluator(model).run(None, feeds)
    return {output.name: values for output, values in zip(model.graph.output, outputs, strict=True)}


def assert_export_agrees(estimator, directory):
    estimator.export(path := directory / "model.onnx")
    for table in (generate_new_rows(), TABLE[:1]):
        outputs = run_onnx(path, table)
        if isinstance(estimator, LUSIRegressor):
            assert outputs == {"prediction": pytest.approx(estimator.predict(table), rel=1e-4, abs=1e-4)}
        else:
            assert outputs["probabilities"] == pytest.approx(estimator.predict_proba(table), abs=1e-4)
            assert outputs["prediction"].tolist() == estimator.predict(table).tolist()


@pytest.mark.parametrize(
    ("parameters", "labels"),
    [
        pytest.param({}, LABELS, id="default"),
        pytest.param({"compact": True, **RBF}, SCORES > 0, id="compact_with_boolean_classes"),
        pytest.param(
            {"costs": {"10": 5.0}, **RBF}, np.where(SCORES > 1, 10, 2), id="costs_with_integer_classes"
        ),
        pytest.param(
            {
                "transforms": [
                    make_table("transform.encode", most_indicators=6),
                    make_table("transform.scale"),
                ],
                **RBF,
            },
            LABELS,
            id="sign_patterns",
        ),
    ],
)
def test_a_classifier_agrees(parameters, labels, tmp_path):
    assert_export_agrees(LUSIClassifier(**parameters).fit(TABLE, labels), tmp_path)


@pytest.mark.parametrize(
    ("parameters", "values"),
    [
        pytest.param({}, np.exp(SCORES), id="positive"),
        pytest.param({"compact": True, **RBF}, SCORES, id="compact"),
    ],
)
def test_a_regressor_agrees(parameters, values, tmp_path):
    assert_export_agrees(LUSIRegressor(**parameters).fit(TABLE, values), tmp_path)


@pytest.mark.parametrize(
    "labels", [LABELS, np.where(SCORES > 0, "high", "low")], ids=["multiclass", "binary"]
)
def test_knowledge_of_classes_is_exported(labels, tmp_path):
    table = [["", "low (N=500)", "high (N=500)"], ["income, median", "21000", "23000"]]
    knowledge = [
        make_table("knowledge.rate", where={"region": "north"}, rates={"high": 0.45}, exact=True),
        make_table("knowledge.means", of_class="low", means={"age": 36}),
        make_table("knowledge.counts", table=table),
        make_table("knowledge.monotone", column="age", of_class="high", direction="up"),
        make_table("knowledge.rule", where={"region": "east"}, then="low", at_least=0.6),
        make_table("knowledge.rule", where={"age": {"above": 70}}, then="high", at_least=0.3),
        make_table("knowledge.score", column="income", of_class="high"),
    ]
    with pytest.warns(UserWarning, match="no category 'east'"):
        estimator = LUSIClassifier(knowledge=knowledge, **RBF).fit(TABLE, labels, unlabelled=UNLABELLED)
    assert_export_agrees(estimator, tmp_path)


def test_knowledge_of_a_regression_target_is_exported(tmp_path):
    knowledge = [
        make_table("knowledge.mean", where={"region": "north"}, mean=4.0),
        make_table("knowledge.monotone", column="age", direction="up"),
        make_table("knowledge.rule", where={"age": {"below": 30}}, at_least=0.3, at_most=0.8),
    ]
    estimator = LUSIRegressor(knowledge=knowledge, **RBF).fit(TABLE, np.exp(SCORES), unlabelled=UNLABELLED)
    assert_export_agrees(estimator, tmp_path)


def test_a_model_without_labels_is_exported(tmp_path):
    knowledge = [
        make_table(
            "knowledge.rate", where={"shop": f"s{index}"}, rates={"a": index / 12, "b": 1 - index / 12}
        )
        for index in range(12)
    ]
    assert_export_agrees(LUSIClassifier(knowledge=knowledge).fit(None, None, unlabelled=UNLABELLED), tmp_path)


def test_weak_rules_are_exported(tmp_path):
    knowledge = [
        make_table("knowledge.weak_rule", where={"age": {"below": 35}}, then="low"),
        make_table("knowledge.weak_rule", where={"age": {"above": 65}}, then="top"),
        make_table("knowledge.weak_rule", where={"region": "north"}, then="high"),
    ]
    estimator = LUSIClassifier(knowledge=knowledge, **RBF).fit(TABLE, LABELS, unlabelled=UNLABELLED)
    assert_export_agrees(estimator, tmp_path)


def test_an_exposure_multiplies_the_prediction(tmp_path):
    table = TABLE.assign(years=np.linspace(0.5, 3, len(TABLE)))
    counts = np.random.default_rng(0).poisson(table["years"] * np.exp(SCORES / 2))
    estimator = LUSIRegressor(**RBF).fit(table, counts, exposure="years")
    estimator.export(tmp_path / "model.onnx")
    actual = run_onnx(tmp_path / "model.onnx", table)["prediction"]
    assert actual == pytest.approx(estimator.predict(table), rel=1e-4)


def test_an_adapted_model_is_exported_with_the_decision_rule_of_its_source(tmp_path):
    monotonic = make_table("knowledge.monotone", column="age", of_class="top", direction="up")
    source = LUSIClassifier(costs={"top": 5.0}, knowledge=[monotonic], **RBF).fit(TABLE, LABELS)
    knowledge = [make_table("knowledge.rate", where={"region": "north"}, rates={"low": 0.6})]
    assert_export_agrees(adapt_model(source, UNLABELLED, knowledge=knowledge), tmp_path)


def train_built_in_model(name):
    sample_data, table = MODELS[name]
    data = sample_data(40)
    return train(ComponentBuilder(get_installed_registry()).build(table, Classifier), data), data


@pytest.mark.parametrize(
    "name", ["predicates", "kernels", "blend", "margin", "nystrom", "trees", "polynomial"]
)
def test_the_built_in_components_of_table_models_are_exported(name, tmp_path):
    model, data = train_built_in_model(name)
    export_model(model, tmp_path / "model.onnx")
    table = pd.DataFrame({column: data.rows[column] for column in data.rows.names})
    actual = run_onnx(tmp_path / "model.onnx", table)["probabilities"]
    assert actual == pytest.approx(model.probabilities(data.rows), abs=1e-4)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("joined text", "the column '.*' is free text"),
        ("images", "its rows are images"),
        ("knowledge", "colour contains 'red'"),
        ("forest", "classifier.forest has no ONNX converter"),
    ],
)
def test_an_unsupported_part_is_named(name, message, tmp_path):
    with pytest.raises(LusiError, match=f"Cannot export the model: .*{message}"):
        export_model(train_built_in_model(name)[0], tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@attrs.frozen
class CauchyKernel(Kernel):
    branches: bool = False

    def block(self, pairs):
        if self.branches and (pairs.squared < 0).any(axis=1)[0]:
            raise AssertionError
        return 1 / (1 + pairs.squared)


def test_a_plugin_kernel_is_exported_unless_it_branches_on_the_data(tmp_path):
    assert_export_agrees(LUSIClassifier(kernel=CauchyKernel(), gamma=0.3).fit(TABLE, LABELS), tmp_path)
    estimator = LUSIClassifier(kernel=CauchyKernel(branches=True), gamma=0.3).fit(TABLE, LABELS)
    with pytest.raises(LusiError, match=r"CauchyKernel.* has no ONNX equivalent: it branches on the data"):
        estimator.export(tmp_path / "model.onnx")


def test_a_graph_that_differs_from_the_model_is_rejected(tmp_path, monkeypatch):
    transforms = [make_table("transform.encode"), make_table("transform.rank")]
    estimator = LUSIClassifier(transforms=transforms, **RBF).fit(TABLE, LABELS)
    apply = FittedRank.apply
    monkeypatch.setattr(FittedRank, "apply", lambda self, rows: apply(attrs.evolve(self, limit=0.1), rows))
    with pytest.raises(LusiError, match="differs from it by"):
        estimator.export(tmp_path / "model.onnx")


def test_a_column_with_the_name_of_an_output_is_rejected(tmp_path):
    estimator = LUSIClassifier(**RBF).fit(TABLE.rename(columns={"age": "prediction"}), LABELS)
    with pytest.raises(LusiError, match="'prediction' is reserved"):
        estimator.export(tmp_path / "model.onnx")


def test_the_command_exports_a_saved_model(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    estimator = LUSIClassifier(**RBF).fit(TABLE, LABELS)
    estimator.save("model.lusi")
    assert main(["export", "model.lusi", "-o", "model.onnx"]) == 0
    assert "It holds encoded training rows" in capsys.readouterr().out
    assert sys.platform == "win32" or stat.S_IMODE((tmp_path / "model.onnx").stat().st_mode) == 0o600
    exported = onnx.load("model.onnx")
    input_types = {item.name: item.type.tensor_type.elem_type for item in exported.graph.input}
    assert input_types == {
        name: onnx.TensorProto.STRING if name in ("region", "shop") else onnx.TensorProto.DOUBLE
        for name in TABLE
    }
    metadata = {entry.key: entry.value for entry in exported.metadata_props}
    assert json.loads(metadata["classes"]) == estimator.classes_.tolist()
    assert main(["export", "model.lusi", "-o", "model.lusi"]) == 2
