"""A model file contains only what prediction needs: no training table, labels or local directory names."""

import io
import os
import stat

import attrs
import numpy as np
import pytest
from model_files import PLUGIN_SOURCE, fit_model, generate_patient_data, read_members

from lusi_engine import LUSIClassifier, load_model
from lusi_engine.plugins.registry import Registry, get_installed_registry
from lusi_engine.storage import read_model, read_tree, save_model, write_tree

LOOKUP_PLUGIN = """
from pathlib import Path
import attrs
from lusi_engine import hookimpl
from lusi_engine.kinds import FittedPredicate, Predicate

@attrs.frozen
class Edge(FittedPredicate):
    edge: float

    def columns(self, rows):
        return {"high": rows["glucose"] > self.edge}

@attrs.frozen
class AtFit(Predicate):
    path: Path = attrs.field(kw_only=True)

    def fit(self, data):
        return Edge(float(self.path.read_text()))

@attrs.frozen
class Validated(AtFit):
    path: Path = attrs.field(kw_only=True, validator=lambda _, __, path: path.stat())

@attrs.frozen
class AtPredict(Predicate):
    path: Path = attrs.field(kw_only=True)

    def columns(self, rows):
        return Edge(float(self.path.read_text())).columns(rows)

@hookimpl
def lusi_components():
    return {"predicate.at_fit": AtFit, "predicate.validated": Validated, "predicate.at_predict": AtPredict}
"""
FIXED_HYPERPARAMETERS = {"kernel": {"use": "kernel.rbf", "delta": 1.0}, "gamma": 0.3}
posix_only = pytest.mark.skipif(os.name != "posix", reason="Other systems have no file modes.")


@pytest.fixture(autouse=True, scope="module")
def default_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def get_file_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def read_arrays(path):
    return [
        np.load(io.BytesIO(content)) for name, content in read_members(path).items() if name.endswith("npy")
    ]


def contains_text(path, text):
    return any(str(text).encode() in content for content in read_members(path).values())


def test_no_built_in_saves_the_training_table_or_its_labels(built_in, built_in_file):
    data, arrays = built_in[0], read_arrays(built_in_file)
    vectors = [vector for array in arrays if array.ndim in (1, 2) for vector in np.atleast_2d(array.T)]
    secrets = [
        data.labels,
        *data.targets().T,
        *(column for column in data.rows.values.T if np.ptp(column) > 0),
    ]
    assert not any(np.array_equal(vector, secret) for vector in vectors for secret in secrets)
    assert not any(row.tobytes() in array.tobytes() for row in data.rows.values for array in arrays)


@pytest.mark.parametrize("inside_srm", [False, True])
def test_leave_one_out_data_is_not_saved(tmp_path, inside_srm):
    """A large fit retains its data, to compute the remaining leave-one-out predictions on demand."""
    data, table = generate_patient_data(), {"use": "classifier.lusi", **FIXED_HYPERPARAMETERS}
    outer = {"use": "classifier.srm", "candidates": [table], "vc_dimensions": [3]} if inside_srm else table
    model = fit_model(get_installed_registry(), data, **outer)
    fitted = attrs.evolve(model.fitted.fitted if inside_srm else model.fitted, data=data)
    model = attrs.evolve(model, fitted=attrs.evolve(model.fitted, fitted=fitted) if inside_srm else fitted)
    save_model(model, tmp_path / "model.lusi")
    write_tree(tmp_path / "tree", model, get_installed_registry())
    for secret in (data.rows.values, data.labels, fitted.out_of_fold.estimates):
        assert secret.tobytes("A") in (tmp_path / "tree").read_bytes()
        assert secret.tobytes("A") not in (tmp_path / "model.lusi").read_bytes()


@posix_only
def test_model_with_training_rows_is_private(built_in, built_in_file):
    has_training_rows = built_in[1].classifier.origin.use in (
        "classifier.lusi",
        "classifier.adapted",
        "classifier.blend",
        "classifier.svm",
    )
    has_training_rows &= not getattr(built_in[1].classifier, "compact", False)
    assert get_file_mode(built_in_file) == (0o600 if has_training_rows else 0o644)


@posix_only
def test_file_is_private_from_creation_when_replacing_a_public_file(tmp_path, monkeypatch):
    save_model(
        fit_model(get_installed_registry(), use="classifier.logistic", c=[1.0]),
        path := tmp_path / "model.lusi",
    )
    modes, write = [], np.lib.format.write_array

    def record_modes(*arguments, **options):
        modes.extend(map(get_file_mode, tmp_path.glob(".*")))
        write(*arguments, **options)

    monkeypatch.setattr(np.lib.format, "write_array", record_modes)
    save_model(fit_model(get_installed_registry(), use="classifier.lusi", **FIXED_HYPERPARAMETERS), path)
    assert {*modes} == {get_file_mode(path)} == {0o600}


@posix_only
@pytest.mark.parametrize(("line", "mode"), [("", 0o600), ("holds_training_rows = False", 0o644)])
def test_a_third_partys_fitted_class_is_private_unless_it_says_otherwise(plugin, tmp_path, line, mode):
    plugin.write_text(PLUGIN_SOURCE.replace("    means: np", f"    {line}\n    means: np"))
    save_model(fit_model(registry := Registry([plugin])), tmp_path / "model.lusi", registry)
    assert get_file_mode(tmp_path / "model.lusi") == mode


def test_unsaved_field_is_omitted_from_model_but_not_from_tree(plugin, tmp_path):
    field = (
        '    sharpness: float\n    labels: object = attrs.field(default=None, metadata={"saved": False})\n'
    )
    source = PLUGIN_SOURCE.replace("    sharpness: float\n", field)
    plugin.write_text(source.replace("self.sharpness)", "self.sharpness, data.labels)"))
    model = fit_model(registry := Registry([plugin]))
    save_model(model, tmp_path / "model.lusi", registry)
    write_tree(tmp_path / "tree", model, registry)
    assert read_model(tmp_path / "model.lusi", [plugin]).fitted.labels is None
    assert generate_patient_data().labels.tobytes() not in (tmp_path / "model.lusi").read_bytes()
    np.testing.assert_array_equal(
        read_tree(tmp_path / "tree", registry).fitted.labels, generate_patient_data().labels
    )


@pytest.mark.parametrize("relative", [False, True])
def test_universum_directory_is_not_saved(tmp_path, monkeypatch, relative):
    monkeypatch.chdir(tmp_path)
    (directory := tmp_path / "ward-seven").mkdir()
    X = np.random.default_rng(0).normal(size=(30, 2))
    np.savez(directory / "more.npz", X=X + 1, y=np.arange(30) % 2)
    universum = {
        "use": "data.npz",
        "path": "ward-seven/more.npz" if relative else str(directory / "more.npz"),
    }
    model = LUSIClassifier(
        v={"use": "v.additive", "mix": 0.5, "universum": universum}, **FIXED_HYPERPARAMETERS
    )
    model.fit(X, X[:, 0] > 0).save("model.lusi")
    assert not contains_text("model.lusi", "ward-seven") and not contains_text("model.lusi", tmp_path)
    loaded = load_model("model.lusi")
    assert loaded.v["universum"]["path"] == "more.npz"
    np.testing.assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))


@pytest.mark.parametrize(
    ("use", "is_retained"), [("at_fit", False), ("at_predict", True), ("validated", True)]
)
def test_full_path_is_saved_only_if_loading_or_prediction_may_open_it(tmp_path, use, is_retained):
    (plugin := tmp_path / "lookup.py").write_text(LOOKUP_PLUGIN)
    (edge := tmp_path / "edge.txt").write_text("10")
    predicates = [{"use": f"predicate.{use}", "path": str(edge), "role": "term"}]
    options = {
        "predicates": predicates,
        "solver": {"use": "solver.semiparametric", "strength": 0.1},
        **FIXED_HYPERPARAMETERS,
    }
    model = fit_model(registry := Registry([plugin]), use="classifier.lusi", **options)
    save_model(model, path := tmp_path / "model.lusi", registry)
    assert contains_text(path, tmp_path) == is_retained
    rows = generate_patient_data().rows
    np.testing.assert_array_equal(read_model(path, [plugin]).probabilities(rows), model.probabilities(rows))
