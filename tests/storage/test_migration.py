"""Tags and migration steps let saved classes change."""

import importlib
import json
import pkgutil

import numpy as np
import pytest
from distributions import install_temporarily, write_distribution
from model_files import PLUGIN_SOURCE, fit_model, generate_patient_data, read_members, update_document

import lusi_engine
from lusi_engine import LusiError
from lusi_engine.plugins.registry import Registry, get_installed_registry
from lusi_engine.storage import read_model, save_model
from lusi_engine.storage.objects import get_declared_fields, is_record
from lusi_plugins.migrations import version_2

ROWS = generate_patient_data().rows
TAGGED = PLUGIN_SOURCE + '@hookimpl\ndef lusi_saved_classes():\n    return {"centres": Centres}\n'
STEP = "@hookimpl\ndef lusi_migrate(document):\n    "
NESTED = """
import attrs
from lusi_engine import hookimpl

@attrs.frozen
class Wrapper:
    inner: object
    facts: dict

    def probabilities(self, rows):
        return self.inner.probabilities(rows)

    def details(self):
        return self.facts

@hookimpl(specname="lusi_saved_classes")
def lusi_more_classes():
    return {"wrapper": Wrapper}

@hookimpl
def lusi_migrate(document):
    for saved in document.objects("centres"):
        inner = document.new("centres", **saved)
        saved.clear()
        saved.retag("wrapper")
        saved.update(inner=inner, facts={"keys": (inner["sharpness"], [inner["means"]])})
        saved["facts"] = saved["facts"] | {"was": inner.tag}
"""


@pytest.fixture
def load_after_upgrade(plugin, tmp_path):
    """Return a function that saves a model with one release of a plugin and loads it with another."""

    def load_fitted(source, before=TAGGED):
        plugin.write_text(before)
        registry = Registry([plugin])
        save_model(model := fit_model(registry), tmp_path / "model.lusi", registry)
        plugin.write_text(source)
        loaded = read_model(tmp_path / "model.lusi", [plugin])
        np.testing.assert_array_equal(loaded.probabilities(ROWS), model.probabilities(ROWS))
        return loaded.fitted

    return load_fitted


def test_a_tagged_class_may_be_renamed(load_after_upgrade):
    assert type(load_after_upgrade(TAGGED.replace("Centres", "Means"))).__name__ == "Means"


def test_a_class_may_gain_a_tag_and_then_a_new_name(load_after_upgrade):
    assert type(load_after_upgrade(TAGGED, before=PLUGIN_SOURCE)).__name__ == "Centres"
    source = TAGGED.replace("Centres", "Means") + STEP + 'document.tag_classes({"Centres": "centres"})'
    assert type(load_after_upgrade(source, before=PLUGIN_SOURCE)).__name__ == "Means"


def test_missing_tag_is_named_in_error(load_after_upgrade):
    with pytest.raises(LusiError, match=r"needs class centres, which nearest.py lacks"):
        load_after_upgrade(PLUGIN_SOURCE)


def test_a_saved_field_is_renamed_with_one_step(load_after_upgrade):
    renamed = TAGGED.replace("means", "middles")
    with pytest.raises(LusiError, match="field 'means', which the installed class lacks"):
        load_after_upgrade(renamed)
    assert load_after_upgrade(
        renamed + STEP + 'document.rename_field("centres", "means", "middles")'
    ).middles.shape == (
        3,
        2,
    )


def test_a_step_may_regroup_fields_into_new_objects(load_after_upgrade):
    fitted = load_after_upgrade(TAGGED + NESTED)
    sharpness, (means,) = fitted.facts["keys"]
    assert (sharpness, fitted.facts["was"]) == (2.0, "centres") and means is fitted.inner.means


def test_the_step_of_a_plugin_that_the_file_does_not_use_is_not_run(load_after_upgrade, tmp_path):
    files = {"acme.py": "from lusi_engine import hookimpl\n" + STEP + "1 / 0"}
    with install_temporarily(write_distribution(tmp_path / "site", "acme", "acme", files)):
        assert not get_installed_registry().broken_plugins and load_after_upgrade(TAGGED).sharpness == 2.0


def test_every_tag_resolves_to_a_serialisable_class():
    for tag, (registration,) in get_installed_registry().tags.items():
        assert (
            is_record(cls := registration.resolve_target()) and get_installed_registry().find_tag(cls) == tag
        )


def test_every_built_in_class_in_a_model_has_a_tag(built_in_file):
    classes = json.loads(read_members(built_in_file)["model.json"])["classes"]
    untagged = [entry["name"] for entry in classes if "name" in entry]
    assert not untagged, "List these in their package's lusi_saved_classes."


HOLDS_ENGINE_OBJECTS = PLUGIN_SOURCE.replace(
    "    sharpness: float\n", "    sharpness: float\n    extra: object = None\n"
).replace("self.sharpness)", "self.sharpness, (SearchRange(1, 2, 3), Failure('No.', True)))")


def downgrade_to_version_2(document):
    """Give the engine's objects in a version 3 `document` the names that release 1.1.0 wrote."""
    document["version"] = 2
    for name, new_field, old_field in [
        ("engine.origin", "key_path", "place"),
        ("Failure", "is_user_error", "of_input"),
    ]:
        index = next(index for index, entry in enumerate(document["classes"]) if name in entry.values())
        for part in document["parts"]:
            if part.get("class") == index:
                part["fields"][old_field] = part["fields"].pop(new_field)
    (entry,) = (entry for entry in document["classes"] if entry.get("name") == "SearchRange")
    entry["name"] = "Range"


def test_version_2_plugin_object_with_untagged_engine_classes_is_migrated(plugin, tmp_path):
    imports = "from lusi_engine.component import SearchRange\nfrom lusi_engine.kinds import Failure\n"
    plugin.write_text(imports + HOLDS_ENGINE_OBJECTS)
    registry = Registry([plugin])
    save_model(model := fit_model(registry), path := tmp_path / "model.lusi", registry)
    update_document(path, downgrade_to_version_2)
    loaded = read_model(path, [plugin])
    assert loaded.fitted.extra == model.fitted.extra
    assert loaded.classifier.origin == model.classifier.origin
    np.testing.assert_array_equal(loaded.probabilities(ROWS), model.probabilities(ROWS))

    # The old names load only through the migration, which does not apply to version 3.
    update_document(path, lambda document: document.update(version=3))
    with pytest.raises(LusiError, match="field 'place', which the installed class lacks"):
        read_model(path, [plugin])


def test_version_2_renames_target_existing_classes_and_fields():
    engine_classes = {
        name: cls
        for module in pkgutil.walk_packages(lusi_engine.__path__, "lusi_engine.")
        if not module.name.startswith(("lusi_engine.__main__", "lusi_engine.workers", "lusi_engine.cli"))
        for name, cls in vars(importlib.import_module(module.name)).items()
        if isinstance(cls, type) and cls.__module__ == module.name and is_record(cls)
    }
    assert set(version_2._CLASS_NAMES.values()) <= engine_classes.keys()
    tags = get_installed_registry().tags
    for tag, renames in version_2._FIELD_NAMES.items():
        if tag in tags:
            cls = tags[tag][0].resolve_target()
        else:
            cls = engine_classes[version_2._CLASS_NAMES.get(tag, tag)]
        assert set(renames.values()) <= get_declared_fields(cls).keys(), tag
