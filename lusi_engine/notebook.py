"""Model comparison, ablation and diagnostics on (X, y), with data frames and plots as results.

Each function is a thin wrapper around an evaluator component. `X`, `y`, `sample_weight`, `groups` and
`unlabelled` have the same meaning as in an estimator's `fit`. Any other keyword argument is a parameter of
the evaluator, such as `split`.
"""

from collections.abc import Mapping, Sequence
from contextlib import closing
from html import escape
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np
import pandas as pd
from sklearn.base import clone, is_regressor

from lusi_engine.cache.memoisation import enable_memoisation
from lusi_engine.component import Origin
from lusi_engine.data.dataset import Dataset
from lusi_engine.errors import LusiError
from lusi_engine.estimators.base import ComponentClassifier, ComponentEstimator, ComponentRegressor
from lusi_engine.estimators.inputs import build_dataset
from lusi_engine.exhibits import Chart, Finding, Intervals, Matrix, Regions, ReportElement
from lusi_engine.fitting.validation import align_components
from lusi_engine.kinds import Data, Evaluate
from lusi_engine.pipeline.builder import ComponentBuilder
from lusi_engine.plugins.registry import build_registry
from lusi_engine.results import Results
from lusi_engine.running.run import NodeContext, RunOutcome, RunSession
lazy from lusi_engine.report.charts import create_figure, render_svg_uri

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["Study", "ablate", "check_invariants", "compare", "suggest"]

_MAX_DISPLAYED_ROWS = 40


def compare(X: Any, y: Any, models: Mapping[str, Any] | Sequence[Any], **parameters: Any) -> Study:
    """Compare models by cross-validation on the same splits.

    Parameters
    ----------
    X : array-like or DataFrame of shape (n_samples, n_features)
        The input rows.
    y : array-like of shape (n_samples,)
        Class labels or regression targets.
    models : list or dict
        Estimators (this library's or any scikit-learn-compatible one), or component dicts with a `use` entry.
        A dict maps display names to models. `images`, `kinds` and `class_weight` are taken from the first
        model.
    **parameters
        `sample_weight`, `groups`, `unlabelled`, and parameters of the evaluator, such as `split`.

    Returns
    -------
    Study
        The scores of each model, and the paired differences with confidence intervals.

    Examples
    --------
    >>> study = compare(X, y, {"lusi": LUSIClassifier(), "linear": LinearMachine()})
    >>> print(study.summary)
    """
    if not isinstance(models, Mapping | list | tuple) or not models or "use" in models:
        raise LusiError(
            '`models` must be a list of models, or a dict of them by name, as in {"mine": model}.'
        )
    named_models = (
        list(models.items()) if isinstance(models, Mapping) else [(None, model) for model in models]
    )
    estimators = [_to_estimator(model, y) for _, model in named_models]
    input_options = [
        {name: estimator.get_params().get(name) for name in ("images", "kinds", "class_weight")}
        for estimator in estimators
    ]
    for name, value in (pair for options in input_options for pair in options.items()):
        if value is not None and value != input_options[0][name]:
            raise LusiError(f"All models receive the same rows, so set `{name}` on the first model alone.")
    classifiers = [
        _rename_component(estimator._build_component(), name)
        for (name, _), estimator in zip(named_models, estimators, strict=True)
    ]
    study = _run_evaluator("compare", X, y, estimators[0], classifiers=classifiers, **parameters)
    return _report_refits(study, named_models, X, y)


def ablate(X: Any, y: Any, model: Any, **parameters: Any) -> Study:
    """Run an ablation study: measure the gain from each predicate, the V-matrix and the prior knowledge.

    Parameters
    ----------
    X : array-like or DataFrame of shape (n_samples, n_features)
        The input rows.
    y : array-like of shape (n_samples,)
        Class labels or regression targets.
    model : estimator or dict
        The model to refit without each of its parts.
    **parameters
        `sample_weight`, `groups`, `unlabelled`, and parameters of the evaluator, such as `split`.

    Returns
    -------
    Study
        The gain of each part, with its confidence interval.
    """
    return _evaluate_model("ablation", X, y, model, **parameters)


def check_invariants(X: Any, y: Any, model: Any, **parameters: Any) -> Study:
    """Test whether a model's predicted totals match the observed totals of each predicate.

    Parameters
    ----------
    X : array-like or DataFrame of shape (n_samples, n_features)
        The input rows.
    y : array-like of shape (n_samples,)
        Class labels or regression targets.
    model : estimator or dict
        The model to test.
    **parameters
        `sample_weight`, `groups`, `unlabelled`, and parameters of the evaluator. `predicates` selects the
        predicates to test, and defaults to those of `model`.

    Returns
    -------
    Study
        The predicted and observed totals.
    """
    return _evaluate_model("invariants", X, y, model, **parameters)


def suggest(X: Any, y: Any, model: Any = None, **parameters: Any) -> Study:
    """Search a model's residuals for rules that it has missed.

    Parameters
    ----------
    X : array-like or DataFrame of shape (n_samples, n_features)
        The input rows.
    y : array-like of shape (n_samples,)
        Class labels or regression targets.
    model : estimator or dict, optional
        The model to analyse. If None, the default model is used.
    **parameters
        `sample_weight`, `groups`, `unlabelled`, and parameters of the evaluator.

    Returns
    -------
    Study
        The suggested predicates.
    """
    return _evaluate_model("suggest", X, y, model, **parameters)


@attrs.frozen(repr=False)
class Study:
    """The result of an evaluator. A notebook displays its summary, tables and plots.

    `study[name]` returns the table of that name as a DataFrame.

    Attributes
    ----------
    results : Results
        The evaluator's unformatted results.
    summary : str
        A few sentences that interpret the result.
    table : DataFrame
        The main table, with all its columns.
    notes : list of str
        Notes from the evaluator and the fits.
    """

    results: Results

    @property
    def summary(self) -> str:
        return " ".join(map(str, self.results.findings))

    @property
    def table(self) -> pd.DataFrame:
        """The main table, with all its columns."""
        return self[self.results.tables[0].name]

    def __getitem__(self, name: str) -> pd.DataFrame:
        tables = {table.name: table for table in self.results.tables}
        if name not in tables:
            raise LusiError(f"There is no table {name!r}. There are: {', '.join(tables)}.")
        return pd.DataFrame(
            tables[name].rows, columns=None if tables[name].rows else tables[name].displayed_columns
        )

    @property
    def notes(self) -> list[str]:
        return [note for table in self.results.tables for note in table.notes]

    def plots(self) -> dict[str, Figure]:
        """Draw the plots of the study.

        Returns
        -------
        dict of str to matplotlib.figure.Figure
            The figures, by title.
        """

        return {figure_data.title: create_figure(figure_data) for figure_data in self._plottable_figures}

    def __repr__(self) -> str:
        tables = (
            frame.to_string(index=False, max_rows=_MAX_DISPLAYED_ROWS) for frame in self._displayed_tables
        )
        return "\n\n".join([*tables, *filter(None, ["\n".join(self.notes)]), self.summary])

    def _repr_html_(self) -> str:

        figure = (
            '<figure style="display:inline-block;margin:8px"><b>{0}</b><br><img src="{1}" alt="{0}"></figure>'
        )
        return "".join(
            [
                f"<p><b>{escape(self.summary)}</b></p>",
                *(
                    frame.to_html(index=False, max_rows=_MAX_DISPLAYED_ROWS)
                    for frame in self._displayed_tables
                ),
                *(f"<p>{escape(note)}</p>" for note in self.notes),
                *(f"<pre>{escape(table.snippet)}</pre>" for table in self.results.tables if table.snippet),
                *(
                    figure.format(escape(figure_data.title), render_svg_uri(figure_data))
                    for figure_data in self._plottable_figures
                ),
            ]
        )

    @property
    def _displayed_tables(self) -> list[pd.DataFrame]:
        tables = [table for table in self.results.tables if table.rows and not table.detail]
        return [pd.DataFrame(table.rows, columns=table.displayed_columns or None) for table in tables]

    @property
    def _plottable_figures(self) -> list[ReportElement]:
        return [
            figure_data
            for figure_data in self.results.exhibits
            if isinstance(figure_data, Chart | Intervals | Matrix | Regions)
        ]


@attrs.frozen(eq=False)
class _InMemoryData(Data):
    rows: Dataset

    def load(self) -> Dataset:
        return self.rows


def _to_estimator(model: Any, y: Any) -> ComponentEstimator:
    """Return a clone of an estimator, or wrap a component in a classifier or regressor according to `y`.

    Parsing X sets `feature_names_in_`, so the caller's estimator is never used directly.
    """
    if isinstance(model, ComponentEstimator):
        return clone(model)
    if hasattr(model, "__sklearn_tags__"):
        return ComponentRegressor(model) if is_regressor(model) else ComponentClassifier(model)
    observed_targets = pd.Series(np.ravel(y)).dropna()
    has_fractions = observed_targets.dtype.kind == "f" and (observed_targets % 1 != 0).any()
    return ComponentRegressor(model) if has_fractions else ComponentClassifier(model)


def _rename_component(component: Any, name: str | None) -> Any:
    return (
        component if name is None else attrs.evolve(component, origin=Origin(component.origin.use, (name,)))
    )


def _evaluate_model(role: str, X: Any, y: Any, model: Any, **parameters: Any) -> Study:
    estimator = _to_estimator(model, y)
    study = _run_evaluator(role, X, y, estimator, classifier=estimator._build_component(), **parameters)
    return _report_refits(study, [(None, model)], X, y)


def _report_refits(study: Study, named_models: Sequence[tuple[str | None, Any]], X: Any, y: Any) -> Study:
    """Add a conclusion for each loaded model: the study refits its settings, and so does not score it."""
    conclusions = []
    for name, model in named_models:
        if (
            hasattr(model, "model_")
            and hasattr(model, "_explainer")
            and model._explainer.training_data is None
        ):
            subject = name or "A loaded model"
            title = f"{subject} was refitted on each split, so the results describe its settings."
            conclusions.append(Finding(title, caption=_describe_saved_score(model, X, y)))
    return Study(attrs.evolve(study.results, exhibits=(*study.results.exhibits, *conclusions)))


def _describe_saved_score(model: Any, X: Any, y: Any) -> str:
    try:
        score = model.score(X, y)
    except LusiError:  # X lacks the columns of the saved model.
        return ""
    metric = f"R² {score:.3f}" if model.predicts_values else f"error {1 - score:.2%}"
    return f"As saved, it has {metric} on these rows, which is optimistic if it was trained on them."


def _run_evaluator(
    role: str,
    X: Any,
    y: Any,
    estimator: ComponentEstimator,
    sample_weight: Any = None,
    groups: Any = None,
    unlabelled: Any = None,
    unlabelled_weight: Any = None,
    **parameters: Any,
) -> Study:
    # A string is the evaluator's `unlabelled` parameter, not a table of rows.
    if isinstance(unlabelled, str):
        parameters["unlabelled"], unlabelled = unlabelled, None
    data = build_dataset(
        estimator,
        X,
        y,
        sample_weight,
        groups,
        unlabelled,
        unlabelled_weight,
        is_regression=estimator.predicts_values,
    )
    registry = build_registry(estimator.plugins or ())
    source = _InMemoryData(attrs.evolve(data, all_levels=True))
    node = ComponentBuilder(registry).build(
        {"use": registry.get_default(role), "data": source, **parameters}, Evaluate
    )
    # Align before splitting, so that a precomputed matrix is indexed with its rows.
    node = align_components(node, data.rows)
    with enable_memoisation(), closing(RunSession(registry)) as session:
        results = node.run(context := NodeContext(session, reporting=True))
    return Study(RunOutcome(results, tuple(dict.fromkeys(context.failures)), ()).require_results())
