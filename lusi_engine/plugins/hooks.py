"""The hooks that a plugin may implement."""

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from lusi_engine.fitting.model import Model
    from lusi_engine.kinds import Evaluate
    from lusi_engine.pipeline.resolve import Pipeline
    from lusi_engine.results import Results
    from lusi_engine.storage.migration import ModelDocument

PROJECT = "lusi_engine"
hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


@hookspec
def lusi_components() -> Mapping[str, type | str] | None:
    """Return components by "kind.name". Each is a class, or a "module:Class" string imported on first use."""


@hookspec
def lusi_defaults() -> Mapping[str, str] | None:
    """Return the name of the component that commands and estimators use for each role by default."""


@hookspec
def lusi_saved_classes() -> Mapping[str, type | str] | None:
    """Return the classes stored in model files, by a tag that survives renaming.

    Each is a class or "module:Class".
    """


@hookspec
def lusi_migrate(document: ModelDocument) -> None:
    """Update `document`, a file that uses this plugin, from an earlier release's format as it loads."""


@hookspec(firstresult=True)
def lusi_export_onnx(model: Model) -> Any:
    """Return `model` as an `onnx.ModelProto`, or None if its classifier belongs to another plugin."""


@hookspec
def lusi_run_started(pipeline: Pipeline) -> None:
    """Called when `pipeline` has been validated and is about to run."""


@hookspec
def lusi_call_finished(title: str, arguments: tuple[Any, ...], result: Any, cached: bool) -> None:
    """Called when a call, such as one fit on one fold, has ended. If it failed, `result` is a `Failure`."""


@hookspec
def lusi_node_finished(node: Evaluate, settings: Mapping[str, Any], results: Results) -> None:
    """Called when an `evaluate` node has ended. In a sweep, `settings` identifies the run."""


@hookspec
def lusi_run_finished(pipeline: Pipeline, results: Results) -> None:
    """Called when every node has ended. Any failures are in the table "failures" of `results`."""


def notify_observers(manager: pluggy.PluginManager, hook: str, **arguments: Any) -> None:
    """Call `hook` on each plugin.

    An exception becomes a warning, and stops neither the run nor other plugins.
    """
    plugins = [implementation.plugin for implementation in getattr(manager.hook, hook).get_hookimpls()]
    for plugin in reversed(plugins):
        try:
            manager.subset_hook_caller(hook, [other for other in plugins if other is not plugin])(**arguments)
        except Exception as error:
            name = getattr(plugin, "__file__", plugin)
            warnings.warn(f"{hook} of the plugin {name} failed: {error!r}", stacklevel=1)
