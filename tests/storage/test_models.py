import sys

import attrs
import numpy as np
import pytest
import tomli
from distributions import install_temporarily, write_distribution, write_files
from model_files import (
    COMPONENT_TEMPLATE,
    FITTED_SOURCE,
    PLUGIN_SOURCE,
    fit_model,
    generate_patient_data,
    get_object_fields,
    read_members,
    update_document,
    write_members,
)

from lusi_engine import Dataset, LusiError
from lusi_engine.kinds import Classifier, FittedClassifier
from lusi_engine.plugins.registry import Registry, get_installed_registry
from lusi_engine.storage import read_model, read_model_and_extra, save_model
from lusi_engine.training import train

ROWS = generate_patient_data().rows
REGRESSOR_SOURCE = """
@attrs.frozen
class Line(FittedClassifier):
    slope: float

    def predictions(self, rows):
        return self.slope * rows.values[:, :1]

Nearest.fit = lambda self, data: Line(float(data.labels.sum() / data.rows.values[:, 0].sum()))
Nearest.predicts_values = True
"""


def write_acme_distribution(site, module_name="fitted", fitted=FITTED_SOURCE, version="1.0", **others):
    """Write a distribution whose fitted class is in a module that only `fit` imports."""
    files = {
        "acme/__init__.py": COMPONENT_TEMPLATE.format(importing=f"from acme.{module_name} import Centres"),
        f"acme/{module_name}.py": fitted,
    }
    files |= {f"acme/{name}.py": source for name, source in others.items()}
    return write_distribution(site, "acme-rules", "acme", files, version)


@pytest.fixture
def acme_model(tmp_path):
    with install_temporarily(write_acme_distribution(tmp_path / "old")):
        save_model(model := fit_model(get_installed_registry()), tmp_path / "model.lusi")
        expected = model.probabilities(ROWS)
    return tmp_path / "model.lusi", expected


@pytest.mark.parametrize(
    "labels", [["b", "007"], np.array(["b", "a"], dtype=object), [True, False], [10, -1, 2], [0.5, 2.0]]
)
def test_predictions_and_labels_are_identical_after_loading(tmp_path, plugin, labels):
    registry = Registry([plugin])
    save_model(
        model := fit_model(registry, generate_patient_data(labels)),
        tmp_path / "model.lusi",
        registry,
        {"any": 1},
    )
    loaded, extra = read_model_and_extra(tmp_path / "model.lusi", [plugin])
    np.testing.assert_array_equal(loaded.probabilities(ROWS), model.probabilities(ROWS))
    np.testing.assert_array_equal(loaded.classes, model.classes, strict=True)
    assert (loaded.columns, loaded.classifier, extra) == (model.columns, model.classifier, {"any": 1})


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_regression_model_is_verified_relative_to_target_scale(tmp_path, plugin, scale):
    plugin.write_text(PLUGIN_SOURCE + REGRESSOR_SOURCE)
    model = fit_model(registry := Registry([plugin]), Dataset.of_values(ROWS, scale * ROWS["glucose"]))
    save_model(model, path := tmp_path / "model.lusi", registry)
    np.testing.assert_array_equal(read_model(path, [plugin]).predictions(ROWS), model.predictions(ROWS))
    update_document(
        path, lambda document: get_object_fields(document, "Line").update(slope=2 * model.fitted.slope)
    )
    with pytest.raises(LusiError, match="does not predict what it did"):
        read_model(path, [plugin])


def test_the_file_holds_its_pipeline_and_no_path_of_the_plugin(saved, tmp_path):
    members = read_members(saved)
    assert tomli.loads(members["pipeline.toml"].decode()) == {
        "plugins": ["nearest.py"],
        "nodes": {"nearest": {"use": "classifier.nearest", "sharpness": 2.0}},
    }
    assert not any(bytes(tmp_path) in content for content in members.values())


def test_a_plugin_file_runs_only_when_the_caller_passes_it(saved, plugin, monkeypatch):
    monkeypatch.chdir(plugin.parent)
    plugin.write_text(PLUGIN_SOURCE + "open('ran', 'w').close()")
    with pytest.raises(LusiError, match=r"needs the plugin file nearest.py \(for classifier.nearest\)"):
        read_model(saved)
    assert not (plugin.parent / "ran").exists()
    assert read_model(saved, [plugin.rename("renamed.py")]).target == "class"


def test_fitted_class_may_be_in_a_sibling_module(tmp_path):
    files = {
        "rules.py": "from centres import Centres" + COMPONENT_TEMPLATE.format(importing=""),
        "centres.py": FITTED_SOURCE,
    }
    first, second = (write_files(tmp_path / name, files) / "rules.py" for name in "ab")
    registry = Registry([first])
    save_model(model := fit_model(registry), tmp_path / "model.lusi", registry)
    loaded = read_model(tmp_path / "model.lusi", [second])
    assert type(loaded.fitted) is not type(model.fitted)
    np.testing.assert_array_equal(loaded.probabilities(ROWS), model.probabilities(ROWS))


@pytest.mark.parametrize("is_passed", [True, False])
def test_a_plugin_file_that_the_user_imported_is_recognised(tmp_path, plugin, is_passed):
    with install_temporarily(tmp_path):
        model = train(__import__("nearest").Nearest(), generate_patient_data())
        save_model(model, tmp_path / "model.lusi", Registry([plugin] * is_passed))
    loaded = read_model(tmp_path / "model.lusi", [plugin])
    np.testing.assert_array_equal(loaded.probabilities(ROWS), model.probabilities(ROWS))


def test_a_missing_plugin_is_named(acme_model):
    with pytest.raises(LusiError, match=r"acme-rules 1.0 \(for classifier.nearest\), which is not installed"):
        read_model(acme_model[0])


def test_a_broken_plugin_is_called_broken(acme_model, tmp_path):
    site = write_distribution(tmp_path / "new", "acme-rules", "acme", {"acme.py": "import left_pad"})
    with (
        install_temporarily(site),
        pytest.raises(LusiError, match=r"acme-rules 1.0 .* is broken: .*left_pad"),
    ):
        read_model(acme_model[0])


@pytest.mark.parametrize(
    "release",
    [
        {},
        {"module_name": "moved"},
        {
            "fitted": FITTED_SOURCE.replace(
                "sharpness: float", "sharpness: float\n    added: list = attrs.Factory(list)"
            )
        },
        {"module_name": "moved", "other": "import attrs\n@attrs.frozen\nclass Centres:\n    unrelated: int"},
    ],
    ids=["same", "moved", "field added", "moved, with a namesake"],
)
def test_a_later_release_reads_the_file(acme_model, tmp_path, release):
    with install_temporarily(
        write_acme_distribution(tmp_path / "new", version="2.0", heavy="1 / 0", **release)
    ):
        model = read_model(acme_model[0])
        np.testing.assert_array_equal(model.probabilities(ROWS), acme_model[1])
        assert getattr(model.fitted, "added", []) == []


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ("class Centres", "class Renamed", "saved with acme-rules 1.0 and needs class Centres, which .* 2.0"),
        ("    sharpness: float\n", "", "field 'sharpness', which the installed class lacks"),
        ("** -self", "** self", "does not predict what it did"),
        ("self.means)", "self.means.T)", "fails to predict"),
    ],
)
def test_incompatible_plugin_release_is_rejected(acme_model, tmp_path, before, after, message):
    site = write_acme_distribution(
        tmp_path / "new", version="2.0", fitted=FITTED_SOURCE.replace(before, after)
    )
    with install_temporarily(site), pytest.raises(LusiError, match=message):
        read_model(acme_model[0])


@pytest.mark.parametrize(
    ("module", "name"),
    [("this", "s"), ("pathlib", "Path"), ("", "Classifier"), ("", "attrs.Attribute"), ("", "np.ndarray")],
)
def test_a_file_cannot_name_a_class_from_outside_its_plugins(saved, plugin, module, name):
    def rename_class(document):
        entry = next(entry for entry in document["classes"] if entry.get("name") == "Centres")
        entry.update(module=module, name=name)

    update_document(saved, rename_class)
    with pytest.raises(LusiError, match=f"needs class {name}"):
        read_model(saved, [plugin])
    assert "this" not in sys.modules


def test_out_of_bounds_parameter_is_rejected(saved, plugin):
    update_document(
        saved, lambda document: get_object_fields(document, "classifier.nearest").update(sharpness=-1)
    )
    with pytest.raises(LusiError, match="sharpness must be a finite number above 0"):
        read_model(saved, [plugin])


def test_a_model_that_holds_a_foreign_object_names_its_component(tmp_path, plugin):
    from sklearn.dummy import DummyClassifier

    registry = Registry([plugin])
    model = fit_model(registry)
    model = attrs.evolve(model, fitted=attrs.evolve(model.fitted, means=DummyClassifier()))
    with pytest.raises(LusiError, match=r"classifier.nearest cannot be saved: .* sklearn.dummy.Dummy"):
        save_model(model, tmp_path / "model.lusi", registry)
    assert not (tmp_path / "model.lusi").exists()


@attrs.frozen
class Unregistered(Classifier, FittedClassifier):
    def fit(self, data):
        return self


def test_unregistered_class_is_rejected_with_a_hint(tmp_path):
    with pytest.raises(LusiError, match=r"Unregistered belongs to no plugin.* plugin file"):
        save_model(train(Unregistered(), generate_patient_data()), tmp_path / "model.lusi")


def test_a_model_replaces_only_a_model_or_an_empty_file(saved, plugin, tmp_path):
    model = fit_model(registry := Registry([plugin]))
    (tmp_path / "table.csv").write_text("a,b\n1,2\n")
    (tmp_path / "link.lusi").symlink_to("table.csv")
    np.savez(tmp_path / "arrays.npz", values=np.ones(3))
    write_members(tmp_path / "foreign.lusi", {"model.json": '{"format":"layers-model"}'})
    for path in (tmp_path / name for name in ("table.csv", "link.lusi", "arrays.npz", "foreign.lusi")):
        content = path.read_bytes()
        with pytest.raises(LusiError, match="is not a lusi-engine model, and saving would replace it"):
            save_model(model, path, registry)
        assert path.read_bytes() == content
    (tmp_path / "empty").touch()
    for path in (saved, tmp_path / "empty"):
        save_model(attrs.evolve(model, target="new"), path, registry)
        assert read_model(path, [plugin]).target == "new"
