"""The `evaluate` kind."""

import traceback
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol

import attrs

from lusi_engine.component import Component
from lusi_engine.data.dataset import Dataset
from lusi_engine.errors import ComponentError, LusiError
from lusi_engine.kinds.data import Data
from lusi_engine.kinds.metric import Metric
from lusi_engine.results import Results


@attrs.frozen
class Failure:
    """The result of a call that raised an exception."""

    message: str
    is_user_error: bool = False  # Whether the user's input caused the error.
    trace: str = attrs.field(default="", eq=False, repr=False)  # The traceback of an unexpected error.

    @classmethod
    def from_exception(cls, error: BaseException) -> Failure:
        if isinstance(error, LusiError | ComponentError):
            return cls(str(error), isinstance(error, LusiError), "".join(getattr(error, "__notes__", ())))
        frames = traceback.extract_tb(error.__traceback__)[-1:]
        location = "".join(f" ({frame.filename}:{frame.lineno})" for frame in frames)
        return cls(
            f"{type(error).__name__}: {error}{location}", trace="".join(traceback.format_exception(error))
        )

    def add_prefix(self, prefix: str) -> Failure:
        return attrs.evolve(self, message=f"{prefix}: {self.message}") if prefix else self

    def to_exception(self) -> Exception:
        error = LusiError(self.message) if self.is_user_error else ComponentError(self.message)
        if self.trace:
            error.add_note(self.trace)
        return error


class Context(Protocol):
    """The services that the engine provides to a running `Evaluate` node."""

    reporting: bool  # Whether a report will be written, in which case figures and models are required too.
    # Whether `Results.fold_scores` is required, with validation rows taken from the training rows.
    validating: bool
    selection_metric: Metric | None  # If set, `Results.fold_scores` must include it, under its label.

    def load(self, data: Data) -> Dataset:
        """Return the data set of `data`, which is loaded once per run."""

    def compute[T](self, function: Callable[..., T], calls: Sequence[tuple[Any, ...]], title: str) -> list[T]:
        """Evaluate `function(*call)` for each call, using the cache and worker processes if they are enabled.

        Parameters
        ----------
        function : callable
            A pure function defined at module level. Its arguments and results are trees of attrs objects,
            arrays, containers and scalars.
        calls : sequence of tuple
            The positional arguments of each call.
        title : str
            The label of the progress bar.

        Returns
        -------
        list
            The results, in the order of `calls`. The first error is raised after every call has ended.
        """

    def try_compute[T](
        self, function: Callable[..., T], calls: Sequence[tuple[Any, ...]], title: str
    ) -> list[T | Failure]:
        """Like `compute`, but return a `Failure` for each failed call.

        The engine reports them after the run.
        """


@attrs.frozen
class Evaluate(Component):
    """An evaluation, such as a comparison, curve or bound. A pipeline runs each named node of this kind."""

    kind: ClassVar[str] = "evaluate"

    def run(self, context: Context) -> Results:
        """Run the evaluation.

        It must have no side effects: a sweep may call it twice, the first time only to collect its calls.

        Parameters
        ----------
        context : Context
            Loads data, and runs cached and parallel work.

        Returns
        -------
        Results
            Tables, figures and models.
        """
        raise NotImplementedError
