"""An error in one plugin does not affect pipelines that do not use it."""

import json
import subprocess
import sys

import numpy as np
import pytest
from distributions import install_temporarily, write_distribution, write_files

from lusi_engine import LusiError, Rows
from lusi_engine.plugins.registry import Registry, get_installed_registry

HOOK_TEMPLATE = "from lusi_engine import hookimpl\n@hookimpl\ndef lusi_components():\n    return {}\n"
PREDICATE_TEMPLATE = """
import attrs
import numpy as np
from lusi_engine.kinds import Predicate

@attrs.frozen
class Rule(Predicate):
    def columns(self, rows):
        return {{"rule": {}}}
"""
LITERAL_HOOK = HOOK_TEMPLATE.format('{"predicate.rule": Rule}')
COMPUTED_HOOK = HOOK_TEMPLATE.format('dict([("predicate.rule", Rule)])')
VALID_PREDICATE = PREDICATE_TEMPLATE.format('rows["x0"] > 0')
PIPELINE_TEMPLATE = """
[nodes.model]
use = "classifier.lusi"
kernel = {{ use = "kernel.rbf", delta = 1.0 }}
gamma = 1.0
predicates = ["mine"]

[nodes.mine]
use = "{}"

[nodes.comparison]
use = "evaluate.compare"
data = {{ use = "data.generated", rows = 40 }}
split = {{ use = "split.holdout" }}
classifiers = ["model"]
"""


@pytest.fixture
def install_plugin(tmp_path):
    """A function that installs a plugin.

    Also writes a pipeline that uses the plugin and one that does not.
    """
    pipelines = {
        "uses.toml": PIPELINE_TEMPLATE.format("predicate.rule"),
        "other.toml": PIPELINE_TEMPLATE.format("predicate.moments"),
    }
    write_files(tmp_path, pipelines)

    def install_source(source, name="acme"):
        return install_temporarily(
            write_distribution(tmp_path / name, name, name, {f"{name}.py": source}, "2.5")
        )

    return install_source


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import left_pad\n" + VALID_PREDICATE + LITERAL_HOOK, "No module named 'left_pad'"),
        ("import left_pad\n" + VALID_PREDICATE + COMPUTED_HOOK, "No module named 'left_pad'"),
        ("def (", "SyntaxError"),
        ("raise SystemExit(3)\n" + VALID_PREDICATE + LITERAL_HOOK, "SystemExit"),
        (HOOK_TEMPLATE.format("1 / 0"), "ZeroDivisionError"),
        (HOOK_TEMPLATE.format("['predicate.rule']"), "must return a dict"),
        (HOOK_TEMPLATE.format("{1: 2}"), "must return a dict"),
        (
            VALID_PREDICATE + LITERAL_HOOK.replace("@hookimpl\n", ""),
            "must be decorated with @lusi_engine.hookimpl",
        ),
        (VALID_PREDICATE + LITERAL_HOOK + "@hookimpl\ndef lusi_componets(): pass", "unknown hook"),
        (VALID_PREDICATE + LITERAL_HOOK + "@hookimpl\ndef lusi_defaults(): 1 / 0", "ZeroDivisionError"),
        (VALID_PREDICATE + LITERAL_HOOK + "@hookimpl\ndef lusi_run_started(wrong): pass", "wrong"),
        (HOOK_TEMPLATE.format('{"predicate.rule": "acme:Absent"}'), "Absent"),
        (HOOK_TEMPLATE.format('{"predicate.rule": int}'), "must subclass a kind"),
        (VALID_PREDICATE.replace("@attrs.frozen", "") + LITERAL_HOOK, "@attrs.frozen"),
        (VALID_PREDICATE.replace("Predicate", "Kernel") + LITERAL_HOOK, "it is a kernel"),
    ],
    ids=lambda text: text[-30:],
)
def test_a_broken_plugin_fails_only_the_pipelines_that_use_it(install_plugin, lusi, source, reason):
    with install_plugin(source):
        assert "model" in lusi("run", "other.toml")
        error = lusi("run", "uses.toml", status=2)
        assert "acme 2.5" in error and "broken" in error and reason in error
        assert "Did you mean" not in error
        listing = lusi("plugins", "predicate")
        assert "predicate.moments" in listing and reason in listing.partition("broken:")[2]


def test_a_typo_gets_a_suggestion_despite_a_broken_plugin(install_plugin):
    for source in ("import left_pad\n" + LITERAL_HOOK, "import left_pad\n" + COMPUTED_HOOK):
        with install_plugin(source), pytest.raises(LusiError, match=r"'kernel.rbf'\?"):
            get_installed_registry().load_class("kernel.rbff")


def test_a_lazy_class_is_imported_only_by_the_pipelines_that_use_it(install_plugin, lusi, tmp_path):
    with install_plugin(HOOK_TEMPLATE.format('{"predicate.rule": "slow:Rule"}')):
        write_files(tmp_path / "acme", {"slow.py": VALID_PREDICATE})
        lusi("run", "other.toml")
        assert "slow" not in sys.modules
        lusi("run", "uses.toml")
        assert "slow" in sys.modules


def test_an_installed_plugin_that_observes_sees_every_run(install_plugin, lusi):
    with install_plugin(
        VALID_PREDICATE
        + LITERAL_HOOK
        + "seen = []\n@hookimpl\ndef lusi_run_started(pipeline): seen.append(pipeline)"
    ):
        lusi("run", "other.toml")
        assert len(sys.modules["acme"].seen) == 1


def test_what_a_plugin_prints_while_loading_stays_out_of_the_results(install_plugin, lusi):
    with install_plugin("print('hello')\n" + VALID_PREDICATE + LITERAL_HOOK):
        assert json.loads(lusi("run", "uses.toml", "--json"))["results"]


def test_help_imports_no_plugin_and_no_numerical_library():
    code = "import sys, lusi_engine.cli as c\ntry: c.main(['--help'])\nfinally: print(*sys.modules)"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"numpy", "pluggy", "lusi_plugins", "lusi_engine.plugins.registry"} & set(printed.split())


def test_a_name_conflict_reports_both_providers_and_affects_no_other_pipeline(install_plugin, lusi):
    with (
        install_plugin(VALID_PREDICATE + LITERAL_HOOK),
        install_plugin(VALID_PREDICATE + COMPUTED_HOOK, "zenith"),
    ):
        lusi("run", "other.toml")
        for printed in (lusi("run", "uses.toml", status=2), lusi("plugins", "predicate")):
            assert "predicate.rule is provided by both" in printed
            assert "acme 2.5" in printed and "zenith 2.5" in printed


def test_a_local_file_cannot_silently_replace_a_built_in(tmp_path):
    write_files(tmp_path, {"mine.py": VALID_PREDICATE + HOOK_TEMPLATE.format('{"predicate.moments": Rule}')})
    with pytest.raises(LusiError, match=r"both lusi-engine .* and .*mine.py"):
        Registry([tmp_path / "mine.py"]).load_class("predicate.moments")


def test_only_one_plugin_may_override_a_default(install_plugin):
    source = HOOK_TEMPLATE.replace("components", "defaults").format('{"classifier": "classifier.x"}')
    with install_plugin(source):
        assert get_installed_registry().get_default("classifier") == "classifier.x"
        with (
            install_plugin(source, "zenith"),
            pytest.raises(LusiError, match="default classifier is provided by both"),
        ):
            get_installed_registry().get_default("classifier")


@pytest.mark.parametrize(("value", "message"), [("np.ones(3)", "shape"), ('rows["x0"] * np.nan', "NaN")])
def test_a_wrong_result_names_the_component_and_its_node(install_plugin, lusi, value, message):
    with install_plugin(PREDICATE_TEMPLATE.format(value) + LITERAL_HOOK):
        error = lusi("run", "uses.toml", status=1)
    assert "predicate.rule at mine" in error and message in error and "Traceback" not in error


def evaluate_local_predicate(directory):
    return (
        Registry([directory / "mine.py"])
        .load_class("predicate.rule")()
        .columns(Rows(np.ones((1, 1))))["rule"]
    )


def test_local_helper_modules_are_isolated_and_reloaded(tmp_path):
    plugin = {"mine.py": "from helper import VALUE\n" + PREDICATE_TEMPLATE.format("VALUE") + LITERAL_HOOK}
    first, second = (write_files(tmp_path / str(n), plugin | {"helper.py": f"VALUE = {n}"}) for n in (1, 2))
    assert [
        evaluate_local_predicate(first),
        evaluate_local_predicate(second),
        evaluate_local_predicate(first),
    ] == [1, 2, 1]
    write_files(first, {"helper.py": "VALUE = 3"})
    assert evaluate_local_predicate(first) == 3


def test_a_local_plugin_may_name_a_class_in_a_sibling_module(tmp_path):
    files = {
        "mine.py": HOOK_TEMPLATE.format('{"predicate.rule": "sibling:Rule"}'),
        "sibling.py": PREDICATE_TEMPLATE.format("7"),
    }
    assert evaluate_local_predicate(write_files(tmp_path, files)) == 7
