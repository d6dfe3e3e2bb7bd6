"""`check_component`: run the conformance checks of a component's kind, and report all failures together."""

import inspect
import traceback
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lusi_engine import kinds
from lusi_engine.component import Component, walk_settings
from lusi_engine.data.dataset import Dataset
from lusi_engine.errors import ComponentError, LusiError, suggest_choice
from lusi_engine.linalg import limit_blas_threads
from lusi_engine.pipeline.builder import ComponentBuilder
from lusi_engine.plugins.registry import Provider, Registry
from lusi_engine.testing import metric_checks, model_checks, pipeline_checks, solver_checks
from lusi_engine.testing.case import Case, Check, sample_table

_REJECTED_INPUT_HINT = (
    "If rejecting this input is correct, check it with other parameters, or pass `data` that it accepts."
)

CHECKS_BY_KIND: dict[type, dict[str, Check]] = {
    kinds.Calibration: model_checks.CALIBRATION_CHECKS,
    kinds.Classifier: model_checks.CLASSIFIER_CHECKS,
    kinds.Data: pipeline_checks.DATA_CHECKS,
    kinds.Evaluate: pipeline_checks.EVALUATE_CHECKS,
    kinds.Kernel: solver_checks.KERNEL_CHECKS,
    kinds.Knowledge: model_checks.KNOWLEDGE_CHECKS,
    kinds.Metric: metric_checks.METRIC_CHECKS,
    kinds.Predicate: model_checks.FEATURE_CHECKS,
    kinds.Solver: solver_checks.SOLVER_CHECKS,
    kinds.Split: pipeline_checks.SPLIT_CHECKS,
    kinds.Transform: model_checks.FEATURE_CHECKS,
    kinds.V: solver_checks.V_CHECKS,
}


class ConformanceError(AssertionError):
    """A component failed at least one conformance check.

    Attributes
    ----------
    subject : str
        A description of the component.
    failures : dict of str to str
        The failure message and its fix, by the name of the check.
    """

    def __init__(self, subject: str, failures: dict[str, str]) -> None:
        super().__init__(subject, failures)
        self.subject, self.failures = subject, failures

    def __str__(self) -> str:
        lines = [f"- {name}: {message}" for name, message in self.failures.items()]
        return "\n".join([f"{self.subject} breaks the contract of its kind.", *lines])


def check_component(
    component: Component | type[Component] | Mapping[str, Any] | str,
    data: Dataset | None = None,
    *,
    plugins: Iterable[Path | str] = (),
    skip: Iterable[str] = (),
    checks: Iterable[Check] = (),
) -> None:
    """Check that a component satisfies the contract of its kind.

    Parameters
    ----------
    component : Component, type, dict or str
        An instance, a class, a dict with a `use` entry, or a registered name.
    data : Dataset, optional
        Data with the columns or images that the component needs. The default is `sample_table()`.
    plugins : iterable of path-like, default=()
        Local plugin files to load.
    skip : iterable of str, default=()
        The names of checks to skip, such as "weights".
    checks : iterable of callable, default=()
        Additional checks, such as those of a new kind. Each takes a `Case`, and its docstring is the fix.

    Raises
    ------
    ConformanceError
        If any check fails. It lists every failure with its fix.

    Examples
    --------
    >>> check_component(MyPredicate("x1"), sample_records(), skip=["weights"])
    """
    __tracebackhide__ = True  # pytest then shows the caller's line.
    registry = Registry(map(Path, plugins))
    built = _build_component(component, registry)
    kind_checks = next(
        (CHECKS_BY_KIND[kind] for kind in CHECKS_BY_KIND if isinstance(built, kind)),
        {"saving": pipeline_checks.check_component_saving},
    )
    selected = pipeline_checks.COMMON_CHECKS | kind_checks | {check.__name__: check for check in checks}
    for name in skip:
        if selected.pop(name, None) is None:
            raise LusiError(f"There is no check {name!r} to skip. {suggest_choice(name, selected)}")
    case, failures, errors = Case(built, sample_table() if data is None else data, registry), {}, {}
    for name, check in selected.items():
        try:
            with limit_blas_threads():
                check(case)
        except Exception as error:
            # A component that cannot run fails every check with the same error, which is reported once.
            if (message := _describe_error(error)) not in errors:
                errors[message] = error
                is_rejected = isinstance(error, LusiError) and name != "saving"
                fix = _REJECTED_INPUT_HINT if is_rejected else " ".join((inspect.getdoc(check) or "").split())
                failures[name] = f"{message}\n  Fix: {fix}"
    if failures:
        cause = next((error for error in errors.values() if not isinstance(error, AssertionError)), None)
        raise ConformanceError(built.describe(), failures) from cause


def _build_component(component: Any, registry: Registry) -> Component:
    if isinstance(component, type):
        component = component()
    table = {"use": component} if isinstance(component, str) else component
    built = table if isinstance(table, Component) else ComponentBuilder(registry).build(table, Component)
    for _, part in walk_settings(built):
        # A class under test need not be installed yet.
        if registry.find_provider(module := type(part).__module__) is None:
            registry.modules[Provider(module)] = [module]
    return built


def _describe_error(error: Exception) -> str:
    if isinstance(error, AssertionError | ComponentError | LusiError) and str(error):
        return str(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    if isinstance(error, NotImplementedError):
        return f"It does not implement `{frame.name}`."
    return f"It raised {type(error).__name__}: {error} ({frame.filename}:{frame.lineno})"
