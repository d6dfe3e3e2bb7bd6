"""The example plugin, and the packages that `lusi new-plugin` generates, pass their tests when installed."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from distributions import install_temporarily, write_project

from lusi_engine.plugins.registry import get_installed_registry

EXAMPLE = Path(__file__).parents[2] / "plugins" / "example"


def assert_project_tests_pass(project, site):
    assert_tests_pass(project, [write_project(site, project)])


def assert_tests_pass(directory, sites, *arguments):
    paths = os.pathsep.join(filter(None, [*map(str, sites), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-p", "no:hypothesispytest"]
    process = subprocess.run(
        [*command, *arguments], cwd=directory, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr


def test_the_example_plugin(tmp_path):
    assert_project_tests_pass(EXAMPLE, tmp_path)


def test_a_new_plugin(lusi, tmp_path):
    assert "lusi-run pipeline.toml" in lusi("new-plugin", "My-rules")
    assert_project_tests_pass(tmp_path / "My-rules", tmp_path / "site")
    with install_temporarily(tmp_path / "site"):
        assert "predicate.my_rules, from lusi-My-rules 0.1.0" in lusi("plugins", "predicate.my_rules")
        assert "already has the name" in lusi("new-plugin", "elsewhere/my_rules", status=2)


def test_a_new_plugin_of_every_kind_passes_its_tests(lusi, tmp_path):
    kinds = sorted(
        {name.partition(".")[0] for name in get_installed_registry().registrations} - {"predicate"}
    )
    for kind in kinds:
        assert f"{kind}.my_{kind}" in lusi("new-plugin", f"my-{kind}", "--kind", kind)
    # One pytest process runs all the packages, since starting it takes most of the time.
    sites = [write_project(tmp_path / f"site-{kind}", tmp_path / f"my-{kind}") for kind in kinds]
    assert_tests_pass(tmp_path, sites, *(f"my-{kind}/tests" for kind in kinds))


def test_a_new_plugin_shadows_no_other_package(lusi, tmp_path):
    lusi("new-plugin", "numpy")
    assert 'name = "lusi-numpy"' in (tmp_path / "numpy" / "pyproject.toml").read_text()
    assert [path.name for path in (tmp_path / "numpy" / "src").iterdir()] == ["lusi_numpy"]


@pytest.mark.parametrize(
    "name", ["9lives", "a b", 'a"b', "é", "a-", ".", "lusi_", "engine", "lusi-plugins", "box"]
)
def test_an_invalid_name_is_rejected_and_nothing_is_written(lusi, tmp_path, name):
    assert "name" in lusi("new-plugin", name, status=2)
    assert not list(tmp_path.iterdir())


def test_an_existing_directory_is_not_modified(lusi, tmp_path):
    (tmp_path / "rules").mkdir()
    (tmp_path / "rules" / "README.md").write_text("mine")
    assert "already exists" in lusi("new-plugin", "rules", status=2)
    assert (tmp_path / "rules" / "README.md").read_text() == "mine"
