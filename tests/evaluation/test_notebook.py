import numpy as np
import pandas as pd
import pytest
import tomli

from lusi_engine import LUSIClassifier, LusiError, notebook

RULE = {"use": "predicate.box", "where": {"age": [0, 9], "<b>ward": "a"}, "role": "term"}
THREE_FOLDS = {"use": "split.kfold", "folds": 3}


@pytest.fixture
def patients():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"age": rng.normal(size=240), "<b>ward": rng.choice(["a", "b"], 240)})
    ill = rng.random(240) < np.where((X["age"] > 0) == (X["<b>ward"] == "a"), 0.9, 0.15)
    return X, pd.Series(np.where(ill, "ill", "well"), name="outcome")


def make_linear_classifier(**parameters):
    return LUSIClassifier(kernel={"use": "kernel.linear"}, gamma=1.0, **parameters)


def test_a_comparison_gives_what_the_pipeline_gives(run_nodes, make_data_node, untuned_classifier):
    X = np.random.default_rng(0).normal(size=(60, 2))
    y, model = (X[:, 0] > X[:, 1] ** 2 - 1) * 1, make_linear_classifier()
    study = notebook.compare(X, y, {"smooth": untuned_classifier, "flat": model}, split=THREE_FOLDS)
    node = {
        "use": "evaluate.compare",
        "data": make_data_node(X, y),
        "classifiers": [untuned_classifier],
        "split": THREE_FOLDS,
    }
    assert study.table["log_loss"][0] == pytest.approx(
        run_nodes({"comparison": node})["results"][0]["log_loss"]
    )
    assert study["differences"][["classifier", "less"]].values.tolist() == [["flat", "smooth"]]
    assert repr(study).endswith(study.summary) and "smooth" in study.summary
    assert not hasattr(model, "n_features_in_")


def test_a_suggested_rule_is_violated_and_then_helps(patients):
    (where,) = notebook.suggest(*patients, make_linear_classifier(), split=THREE_FOLDS, most=1).table["where"]
    rule = {"use": "predicate.box", "role": "term", **tomli.loads(f"where = {where}")}
    assert set(rule["where"]) == {"age", "<b>ward"}
    checked = notebook.check_invariants(
        *patients, make_linear_classifier(), predicates=[RULE], split=THREE_FOLDS
    )
    assert checked.table["z"][0] < -2.5
    ablated = notebook.ablate(*patients, make_linear_classifier(predicates=[RULE]), split=THREE_FOLDS)
    assert ablated.table["verdict"].tolist() == ["helps"]
    (figure,) = ablated.plots().values()
    assert figure.axes[0].get_xlabel() == "gain in log loss"
    page = checked._repr_html_()
    assert "<img" in page and "&lt;b&gt;ward" in page and "<b>ward" not in page


def test_groups_stay_on_one_side(patients):
    groups = np.arange(240) // 80
    study = notebook.compare(
        *patients, [make_linear_classifier()], groups=groups, split={"use": "split.holdout"}
    )
    assert study.table["train_rows"][0] == 160


@pytest.mark.parametrize(
    ("models", "parameters", "message"),
    [
        (make_linear_classifier(), {}, "must be a list of models"),
        ([make_linear_classifier()], {"spilt": THREE_FOLDS}, "Did you mean 'split'"),
        (
            [make_linear_classifier(), make_linear_classifier(class_weight="balanced")],
            {},
            "set `class_weight` on the first",
        ),
        ([make_linear_classifier(predicates=[RULE | {"where": {"<b>ward": "c"}}])], {}, "no category 'c'"),
    ],
)
def test_the_error_names_invalid_input(patients, models, parameters, message):
    with pytest.raises(LusiError, match=message):
        notebook.compare(*patients, models, **parameters)


def test_a_continuous_target_needs_no_regressor_to_be_named():
    X = np.random.default_rng(0).normal(size=(60, 2))
    assert "rmse" in notebook.compare(X, X[:, 0], [{"use": "classifier.ridge"}]).table
