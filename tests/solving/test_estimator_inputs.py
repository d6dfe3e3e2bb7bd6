"""Valid and invalid inputs to an estimator."""

from importlib.metadata import version

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GridSearchCV

import lusi_engine
from lusi_engine import LUSIClassifier, LusiError, load_model
from lusi_engine.cli import main
from lusi_engine.estimators.inputs import build_dataset
from lusi_engine.parsing.frames import parse_frame
from lusi_plugins.kernels.standard import RBF

X = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 2)), columns=["a", "b"])
y = X.a > 0


def make_classifier(**parameters):
    return LUSIClassifier(**{"kernel": {"use": "kernel.rbf", "delta": 0.5}, "gamma": 0.1, **parameters})


@pytest.mark.parametrize(("dtype", "kind"), [("boolean", "b"), ("Int64", "i"), ("int64[pyarrow]", "i")])
def test_nullable_labels_keep_their_type(dtype, kind):
    labels = y.astype(int).astype(dtype)
    assert make_classifier().fit(X, labels).predict(X).dtype.kind == kind
    assert make_classifier().fit(X, labels.mask(X.index == 3)).predict(X).dtype.kind == kind


def test_records_are_matched_by_name():
    model = make_classifier().fit(X.to_dict("records"), y)
    assert (model.predict_proba(X[["b", "a"]].to_dict("records")) == model.predict_proba(X)).all()


@pytest.mark.parametrize("dtype", [int, float, bool])
def test_a_model_from_the_command_scores_the_frame_of_its_file(dtype, tmp_path):
    table, saved = tmp_path / "table.csv", tmp_path / "model.lusi"
    X.assign(label=y.astype(dtype)).to_csv(table, index=False)
    assert main(["fit", str(table), "--classifier", "classifier.logistic", "-o", str(saved)]) == 0
    model, labels = load_model(saved), pd.read_csv(table).label
    assert model.score(X, labels) == model.score(X, labels.astype(str)) > 0.9


def test_grid_search_sets_nested_parameters():
    model = make_classifier(predicates=[{"use": "predicate.moments", "order": 2}])
    grid = {"kernel__delta": [1e4, 0.25], "predicates__0__order": [0]}
    best = GridSearchCV(model, grid, cv=2).fit(X, y).best_estimator_
    assert (best.kernel["delta"], best.predicates[0]["order"]) == (0.25, 0)
    assert (model.kernel["delta"], model.predicates[0]["order"]) == (0.5, 2)
    assert LUSIClassifier().set_params(kernel__delta=2.0, kernel=RBF()).kernel == RBF(delta=2.0)
    with pytest.raises(LusiError, match="set `kernel` to a component"):
        LUSIClassifier().set_params(kernel__delta=2.0)


@pytest.mark.parametrize(
    ("parameters", "hint"),
    [
        ({"kernel": "rbf"}, '{"use": "kernel.rbf"}'),
        ({"kernel": RBF}, "Call it"),
        ({"gamma": "scale"}, r"not 'scale'\.$"),
        ({"predicates": ["a > 0"]}, "lusi plugins predicate"),
        ({"transforms": [lambda rows: rows]}, "subclass of Transform"),
        ({"predicates": [{"use": "predicate.box", "where": {"a": (0, None)}}]}, "open end"),
    ],
)
def test_conventions_of_other_libraries_get_a_hint(parameters, hint):
    with pytest.raises(LusiError, match=hint):
        make_classifier(**parameters).fit(X, y)


def test_the_version_is_that_of_the_distribution(capsys):
    assert lusi_engine.__version__ == version("lusi-engine")
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"lusi-engine {lusi_engine.__version__}\n"


def test_a_rule_that_matches_no_row_warns():
    with pytest.warns(UserWarning, match="No training row meets the rule a > 140"):
        make_classifier(predicates=[{"use": "predicate.box", "where": {"a": {"above": 140}}}]).fit(X, y)


@pytest.mark.filterwarnings("error::FutureWarning")
def test_the_starter_baseline_uses_nothing_deprecated():
    assert lusi_engine.ComponentClassifier({"use": "classifier.logistic"}).fit(X, y).score(X, y) > 0.9


@pytest.mark.parametrize("names", [None, [0.5, 1.5]])
def test_the_labels_of_pd_cut_are_classes(names, tmp_path):
    labels = pd.cut(X.a, [-9, 0, 9], labels=names)
    model = make_classifier().fit(X, labels)
    assert (model.predict(X) == labels).mean() == model.score(X, labels) > 0.9
    model.save(tmp_path / "model.lusi")
    assert load_model(tmp_path / "model.lusi").score(X, labels) == model.score(X, labels)


def test_numeric_column_names_are_matched_but_a_range_index_is_not():
    years = X.set_axis([2019, 2020], axis=1)
    model = make_classifier().fit(years, y.astype(object))
    assert (model.predict_proba(years[[2020, 2019]]) == model.predict_proba(X.to_numpy())).all()
    with pytest.raises(LusiError, match="lacks 1 of the model's 2 columns: '2019'"):
        model.predict(X.set_axis([2020, 2021], axis=1))
    assert (
        make_classifier().fit(pd.DataFrame(X.to_numpy()), y).predict_proba(X) == model.predict_proba(years)
    ).all()


def test_numbers_in_a_column_of_objects_keep_their_value():
    cells = pd.DataFrame({"a": [1.003, "1,5", " ", "2.000,5", 7]})
    np.testing.assert_array_equal(parse_frame(cells)["a"], [1.003, 1.5, np.nan, 2000.5, 7])


def test_a_numpy_array_is_not_copied():
    values = X.to_numpy(np.float32)
    assert build_dataset(make_classifier(), values, y).rows.values is values


@pytest.mark.parametrize(
    ("kinds", "message"),
    [
        ({"c": "number"}, "no column 'c'"),
        ({"a": "categry"}, "Did you mean 'category'"),
        (["a"], "must be like"),
    ],
)
def test_invalid_kinds_are_rejected(kinds, message):
    with pytest.raises(LusiError, match=message):
        make_classifier(kinds=kinds).fit(X, y)


def test_an_invalid_token_error_names_its_row_and_a_python_hint():
    words = X.astype(object).assign(b=["1.5", "2.5", "few", "0.5"] + ["0.5"] * 36)
    with pytest.raises(
        LusiError, match=r"row 2 \(counting from 0\): column 'b' holds 'few'.*convert the column"
    ):
        make_classifier().fit(words, y)
    assert make_classifier(kinds={"b": "category"}).fit(words, y).model_.columns[1].levels == (
        "0.5",
        "1.5",
        "2.5",
        "few",
    )
