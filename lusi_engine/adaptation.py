"""`adapt`: corrects a fitted `Model` for the population of some rows, using the default adapter component."""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from lusi_engine.data.dataset import Dataset
from lusi_engine.data.rows import Array, Rows, strip_texts
from lusi_engine.errors import LusiError
from lusi_engine.fitting.model import Model
from lusi_engine.inspection import Explainer
from lusi_engine.kinds import Classifier
from lusi_engine.linalg import limit_blas_threads
from lusi_engine.parsing.profiles import compute_anonymised_profile, compute_profile
from lusi_engine.pipeline.builder import ComponentBuilder
from lusi_engine.plugins.registry import Registry


def build_adapter(knowledge: Any, registry: Registry) -> Classifier:
    """Return the component of the role "adapter", which has the method `adapt_fitted(model, data)`."""
    table = {"use": registry.get_default("adapter"), "knowledge": knowledge}
    return ComponentBuilder(registry).build(table, Classifier)


def adapt(
    adapter: Any, model: Model, rows: Rows, labelled_indices: Sequence[int] | Array, labels: Array
) -> Model:
    """Return `model` adapted to the population of `rows`, with the summary that explanations need.

    `labels` are those of the rows at `labelled_indices`: indices into `model.classes`, or regression targets.
    """
    rows = model.conform_rows(rows)
    if len(rows) < 2:
        raise LusiError(f"Adapting a model requires at least 2 rows of the new population, got {len(rows)}.")
    data = Dataset(
        rows.take(np.asarray(labelled_indices, np.intp)),
        labels,
        model.classes,
        target=model.target,
        unlabelled=rows,
        reading=model.reading,
        all_levels=False,
    )
    with limit_blas_threads():
        fitted = adapter.adapt_fitted(model, data)
    # Drift is now measured from the new population.
    columns = strip_texts(rows.columns)
    is_shareable = model.fitted.get_shareable_columns() is not None
    profile = compute_anonymised_profile(rows, columns) if is_shareable else compute_profile(rows)
    reading = model.reading | {"profile": profile}
    adapted = attrs.evolve(
        model, classifier=adapter, fitted=fitted, columns=columns, reading=reading, digest=None
    )
    population = Dataset(rows, np.zeros(len(rows), labels.dtype), model.classes, target=model.target)
    return Explainer(adapted, population).prepare_model_for_saving()
