"""A chain of transforms, fitted on training rows."""

from collections.abc import Iterable

import attrs
import numpy as np

from lusi_engine.cache.memoisation import call_memoised
from lusi_engine.data.dataset import Dataset
from lusi_engine.data.rows import Array, Rows
from lusi_engine.errors import ComponentError, LusiError
from lusi_engine.fitting.validation import check_shape
from lusi_engine.kinds import FittedTransform, Transform

_MAX_CACHED_CELLS = 2**19


@attrs.frozen(eq=False)
class TransformStep:
    """A transform with its fitted state. `apply` validates the output."""

    transform: Transform
    fitted: FittedTransform

    def apply(self, rows: Rows) -> Rows:
        result = self.fitted.apply(rows)
        if not isinstance(result, Rows):
            raise ComponentError(f"{self.transform.describe()} must return Rows from `apply`.")
        check_shape(self.transform, result.values.shape, (len(rows), len(result.columns)))
        if not _is_finite(result.values) and _is_finite(rows.values):
            raise ComponentError(f"{self.transform.describe()} returned NaN or infinity for finite rows.")
        return result


StepOutputs = dict[tuple[TransformStep, ...], Rows]


@attrs.frozen(eq=False)
class TransformChain:
    """Fitted transforms, in order."""

    steps: tuple[TransformStep, ...] = ()

    def apply(self, rows: Rows, step_outputs: StepOutputs | None = None) -> Rows:
        """Return the features of `rows`.

        `step_outputs` caches each step's output for chains with a common prefix.
        """
        prefix: tuple[TransformStep, ...] = ()
        for step in self.steps:
            prefix += (step,)
            if step_outputs is not None and prefix not in step_outputs:
                # The runs of a sweep have the same test rows.
                step_outputs[prefix] = call_memoised(step.apply, rows)
            rows = step.apply(rows) if step_outputs is None else step_outputs[prefix]
        return require_numeric(rows)


@attrs.frozen(eq=False)
class TrainingFeatures:
    """Training rows after a chain of transforms."""

    chain: TransformChain
    rows: Rows
    augmentations: tuple[Rows, ...] = ()  # Each has one augmented row per training row.


@attrs.frozen(eq=False)
class StepCache:
    """Fitted steps and their small outputs, reused by chains with a common prefix on the same data."""

    steps: dict[str, TransformStep] = attrs.Factory(dict)
    outputs: dict[str, tuple[Rows, tuple[Rows, ...]]] = attrs.Factory(dict)


def fit_features(
    transforms: Iterable[Transform],
    data: Dataset,
    supervised_rows: slice | None = None,
    cache: StepCache | None = None,
) -> TrainingFeatures:
    """Fit each transform on the output of the previous one.

    If `supervised_rows` is set, supervised transforms are fitted only on those rows.
    """
    features, cache, cache_key = TrainingFeatures(TransformChain(), data.rows), cache or StepCache(), ""
    for transform in transforms:
        subset = supervised_rows if transform.supervised else None
        cache_key += repr((transform, subset))
        if cache_key not in cache.steps:
            step_data = attrs.evolve(data, rows=features.rows)
            cache.steps[cache_key] = call_memoised(
                _fit_step, transform, step_data if subset is None else step_data.take(subset)
            )
        step = cache.steps[cache_key]
        rows, augmentations = cache.outputs.get(cache_key) or call_memoised(
            _apply_step, step, features.rows, features.augmentations
        )
        if rows.values.size * (1 + len(augmentations)) <= _MAX_CACHED_CELLS:
            cache.outputs[cache_key] = rows, augmentations
        features = TrainingFeatures(TransformChain((*features.chain.steps, step)), rows, augmentations)
    require_numeric(features.rows)
    return features


def require_numeric(rows: Rows) -> Rows:
    """Return `rows` if they are finite numbers, as a kernel requires. Otherwise raise `LusiError`."""
    hint = "Unset `transforms`, or start them with an encoding transform: `lusi plugins` lists them."
    for column in rows.columns:
        if column.is_coded:
            content = {"category": "categories", "text": "free text"}.get(column.kind, "sparse rows")
            raise LusiError(f"Column {column.name!r} contains {content}, but numbers are required. {hint}")
    if not _is_finite(rows.values):
        row, index = np.argwhere(~np.isfinite(rows.values))[0]
        raise LusiError(f"Row {row} has a missing value (NaN) in column {rows.columns[index].name!r}. {hint}")
    return rows


def _fit_step(transform: Transform, data: Dataset) -> TransformStep:
    return TransformStep(transform, transform.fit(data))


def _apply_step(
    step: TransformStep, rows: Rows, augmentations: tuple[Rows, ...]
) -> tuple[Rows, tuple[Rows, ...]]:
    rows = step.apply(rows)
    return rows, (*map(step.apply, augmentations), *step.fitted.generate_augmentations(rows))


def _is_finite(values: Array) -> bool:
    return values.dtype.kind != "f" or bool(np.isfinite(values).all())
