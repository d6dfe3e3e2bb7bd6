"""Base classes of the `classifier` kind (a learning method) and the `knowledge` kind (its prior knowledge).

A `Knowledge` statement is translated into facts: `Average`, `Bound`, `Direction`, `Score` or `Vote`.
In a fact, `where` maps column names to conditions, and is empty for the whole population. A class is
identified by its label, or by None in regression.
"""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Literal

import attrs

from lusi_engine.component import Component
from lusi_engine.data.dataset import Dataset
from lusi_engine.data.rows import Array, Column, Rows
from lusi_engine.errors import LusiError
from lusi_engine.kinds.kernel_model import FittedPredicate

Label = bool | int | float | str

NoteTopic = Literal["general", "knowledge"]


class FittedClassifier:
    """The result of `Classifier.fit`.

    Implement `probabilities` for classification, or `predictions` for regression.
    """

    __slots__ = ()

    def probabilities(self, rows: Rows) -> Array:
        """Predict class probabilities.

        Parameters
        ----------
        rows : Rows
            Input rows, with the columns of the training data.

        Returns
        -------
        ndarray of shape (n_rows, n_classes)
            Probabilities. Each row sums to 1.
        """
        raise NotImplementedError

    def decisions(self, probabilities: Array) -> Array:
        """Return the index of the predicted class for each row of `probabilities`."""
        return probabilities.argmax(axis=1)

    def sets(self, probabilities: Array, coverage: float, each_class: bool) -> Array:
        """Compute conformal prediction sets.

        Parameters
        ----------
        probabilities : ndarray of shape (n_rows, n_classes)
            The result of `probabilities`.
        coverage : float
            The fraction of new rows whose set must contain the true class.
        each_class : bool
            Whether `coverage` must hold within every class.

        Returns
        -------
        ndarray of bool, shape (n_rows, n_classes)
            True for the classes in each row's set.
        """
        raise LusiError("This model does not support prediction sets. Use the default classifier.")

    def estimate_class_coverages(self, coverage: float, each_class: bool) -> Array | None:
        """Return the coverage that `sets` gives each class, with NaN or None where it is unknown."""
        return None

    def predictions(self, rows: Rows) -> Array:
        """Predict a regression target.

        Parameters
        ----------
        rows : Rows
            Input rows, with the columns of the training data.

        Returns
        -------
        ndarray of shape (n_rows, 1)
            The expected value of the target.
        """
        raise NotImplementedError

    def intervals(self, rows: Rows, coverage: float) -> Array:
        """Compute prediction intervals for a regression target.

        Parameters
        ----------
        rows : Rows
            Input rows, with the columns of the training data.
        coverage : float
            The fraction of new rows whose interval must contain the target.

        Returns
        -------
        ndarray of shape (n_rows, 2)
            The lower and upper bound for each row.
        """
        raise LusiError("This model does not support prediction intervals. Use the default regressor.")

    def quantiles(self, rows: Rows, levels: Array) -> Array:
        """Return quantiles of a regression target, given each row.

        Parameters
        ----------
        rows : Rows
            The rows to predict.
        levels : ndarray of shape (level_count,)
            Probabilities strictly between 0 and 1.

        Returns
        -------
        ndarray of shape (row_count, level_count)
        """
        raise LusiError("This model does not predict quantiles. The default regressor does.")

    def get_out_of_fold_predictions(self, every_row: bool = False) -> Array | None:
        """Return an out-of-fold prediction for each training row, or None if the fit computed none.

        A row that was never held out gets NaN. `every_row=True` requests additional fits to avoid that.
        """
        return None

    def details(self) -> dict[str, Any]:
        """Return the selected hyperparameters and diagnostics, as JSON-compatible values.

        Messages for the user go under the key "notes", and sentences on the model's accuracy under "summary".
        """
        return {}

    def get_notes(self, topic: NoteTopic) -> list[str]:
        """Return the entries of `details()["notes"]` that have `topic`. By default, all are general."""
        return list(self.details().get("notes", ())) if topic == "general" else []

    def get_shareable_columns(self) -> tuple[Column, ...] | None:
        """Return the columns without rare categories if the model must reveal no training row, else None."""
        return None

    def resolved(self) -> Classifier | None:
        """Return the classifier with every tuned hyperparameter set, which refits to this model, or None."""
        return None


@attrs.frozen
class Classifier(Component):
    """A learning method for classification or regression.

    Call `lusi_engine.training.train` rather than `fit`: it validates and prepares the data.
    """

    kind: ClassVar[str] = "classifier"
    predicts_values: ClassVar[bool] = False  # Whether it also supports regression.
    # Parameters that `lusi fit` exposes as options when this is the default classifier.
    cli_parameters: ClassVar[tuple[str, ...]] = ()
    keys_for_classes: ClassVar[tuple[str, ...]] = ()  # Parameters that apply only to classification.
    keys_for_values: ClassVar[tuple[str, ...]] = ()  # Parameters that apply only to regression.

    def list_declared_classes(self, rows: Rows) -> list[str]:
        """Return the classes that it can learn without a labelled row, for example from prior knowledge."""
        return []

    def list_voted_classes(self, rows: Rows) -> list[str]:
        """Return the declared classes that it learns even if only other classes have labelled rows."""
        return []

    def list_fit_only_columns(self) -> list[str]:
        """Return the columns that `fit` reads but that are not features, so that new rows may lack them."""
        return []

    def get_image_size(self) -> tuple[int, int] | None:
        """Return the default size at which `lusi fit` loads image files, or None for no preference."""
        return None

    def check_target(self, data: Dataset) -> None:
        """Raise `LusiError` for an unsupported type of target, or a parameter for the other type."""
        if not (data.has_classes or self.predicts_values):
            raise LusiError(
                f"{self.describe()} supports only classification, but the target {data.target!r} is "
                "continuous. Use the default classifier, or read the target as a category."
            )
        target_type, other_type = ("classes", "values") if data.has_classes else ("values", "classes")
        for name in self.keys_for_values if data.has_classes else self.keys_for_classes:
            if getattr(self, name) is not None:
                raise LusiError(
                    f"`{name}` applies only to a target of {other_type}, but the target {data.target!r} "
                    f"contains {target_type}. Unset `{name}`."
                )

    def fit(self, data: Dataset) -> FittedClassifier:
        """Fit the model.

        Parameters
        ----------
        data : Dataset
            Training data with positive weights. In classification there are at least two classes, and each
            has a row unless `list_declared_classes` returns it.

        Returns
        -------
        FittedClassifier
            The fitted model.
        """
        raise NotImplementedError

    def estimate_memory(self, row_count: int, column_count: int) -> int:
        """Estimate the peak memory of one fit in bytes, which limits the number of concurrent fits."""
        return 32 * row_count * column_count


@attrs.frozen(eq=False)
class Average:
    """A moment constraint, as in (5.1): the mean of φ(x)·p(class | x) or, in regression, of φ(x)·f(x).

    Attributes
    ----------
    stated : mapping
        The declared mean, by class.
    where : mapping
        Conditions that select the rows of the mean, by column name.
    column : str or None
        φ is this column of `predicate` or, without a predicate, of the rows. If None, φ is 1 and the mean is
        a class rate.
    predicate : FittedPredicate or None
        The source of `column`.
    within_class : bool
        Whether `stated` is the mean of φ over the rows of the class.
    summed : bool
        Whether `stated` is a sum over the unlabelled rows rather than a mean.
    rows : float or None
        The size of the sample that `stated` was measured on. None means the unlabelled rows, or the whole
        population.
    exact : bool
        Whether it is a hard constraint.
    """

    stated: Mapping[Any, float]
    where: Mapping[str, Any] = attrs.Factory(dict)
    column: str | None = None
    predicate: FittedPredicate | None = None
    within_class: bool = False
    summed: bool = False
    rows: float | None = None
    exact: bool = False


@attrs.frozen(eq=False)
class Bound:
    """A bound constraint on a class probability or on the regression prediction.

    Attributes
    ----------
    of_class : label or None
        The class, or None in regression.
    where : mapping
        Conditions that select the constrained rows, by column name.
    at_least, at_most : float or None
        The lower and upper bound for every such row.
    """

    of_class: Label | None
    where: Mapping[str, Any] = attrs.Factory(dict)
    at_least: float | None = None
    at_most: float | None = None


@attrs.frozen
class Direction:
    """A monotonic constraint on a class probability or on the regression prediction.

    Attributes
    ----------
    of_class : label or None
        The class, or None in regression.
    column : str
        The column that varies while the others are fixed.
    rises : bool
        True for non-decreasing, False for non-increasing.
    """

    of_class: Label | None
    column: str
    rises: bool


@attrs.frozen
class Score:
    """A column that contains an earlier model's prediction.

    Attributes
    ----------
    of_class : label or None
        The class whose probability the column predicts, or None in regression.
    column : str
        The name of the column.
    """

    of_class: Label | None
    column: str


@attrs.frozen(eq=False)
class Vote:
    """A weak rule: an invariant whose value, the rule's accuracy, is unknown but probably high.

    Attributes
    ----------
    of_class : label or None
        The class that the rows usually have. None declares a rule that never votes.
    where : mapping
        Conditions that select the rows, by column name.
    name : str or None
        The rule's name in reports, by default its conditions. A statement's votes with one name are one rule.
    """

    of_class: Label | None
    where: Mapping[str, Any]
    name: str | None = None


Fact = Average | Bound | Direction | Score | Vote


@attrs.frozen
class Knowledge(Component):
    """A statement of prior knowledge, from outside the training rows. A subclass needs only `facts`."""

    kind: ClassVar[str] = "knowledge"
    is_weak: ClassVar[bool] = False  # If true, all its facts are of type `Vote`. Otherwise none is.

    def facts(self, data: Dataset) -> Iterable[Fact]:
        """Translate the statement into facts.

        Parameters
        ----------
        data : Dataset
            The columns, classes and rows, without the true labels.

        Returns
        -------
        iterable of Average, Bound, Direction, Score or Vote
            The constraints that the statement declares.
        """
        raise NotImplementedError

    def classes(self, rows: Rows) -> Iterable[Label]:
        """Return the class labels that the statement names.

        A fit with no labelled row takes its classes from these.
        """
        return ()

    def list_notes(self, data: Dataset) -> Iterable[str]:
        """Return sentences for the fit's notes on how `facts` interprets the statement for `data`."""
        return ()

    def list_fit_only_columns(self) -> Iterable[str]:
        """Return the columns that a weak statement reads at the fit, and that must not be features."""
        return ()

    def list_statements(self) -> Iterable[Knowledge]:
        """Return the individual statements that this one contains, such as those in a file."""
        return (self,)


def expand_statements(statements: Iterable[Knowledge]) -> tuple[Knowledge, ...]:
    """Return equivalent statements that depend on no file."""
    return tuple(part for statement in statements for part in statement.list_statements())


def list_named_classes(statements: Iterable[Knowledge], rows: Rows) -> list[str]:
    """Return the sorted class labels that `statements` name for `rows`."""
    return sorted(
        {str(label) for statement in expand_statements(statements) for label in statement.classes(rows)}
    )
