"""Estimator methods for feature importance, Shapley values, partial dependence and the report."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from lusi_engine.data.dataset import Dataset
from lusi_engine.data.rows import Array, Rows
from lusi_engine.errors import LusiError
from lusi_engine.estimators.exposure import remove_exposure_column
from lusi_engine.estimators.inputs import encode_labels, parse_class_labels, parse_regression_targets
from lusi_engine.fitting.model import Model
from lusi_engine.inspection import MAX_EXPLAINED_COLUMNS, Explainer
from lusi_engine.inspection.explainer import build_left_out_table, build_prediction_columns
from lusi_engine.inspection.formatting import decode_values, get_output_index, list_input_columns
lazy from lusi_engine.report.charts import create_figure_grid
lazy from lusi_engine.report.model_report import build_effect_charts, render_model_summary, write_model_report

if TYPE_CHECKING:
    from matplotlib.figure import Figure


_MAX_COPIED_CELLS = 2**21
_LAZY_PREFIXES = ("loo_", "feature_importances_")


class UnsupportedMethodError(LusiError, AttributeError):
    """The fitted model lacks a method or attribute. It is also an AttributeError, for `hasattr` and `dir`."""


class InspectionMixin:
    """The inspection methods of every estimator. An unused column, such as an identifier, has the value 0."""

    _explainer: Explainer
    n_features_in_: int

    def _attach_explainer(self, data: Dataset, X: Any) -> None:
        """Attach a lazy explainer. A small table is copied, in case the caller modifies it later."""
        index = (
            X.index if isinstance(X, pd.DataFrame) else pd.RangeIndex(len(data) + len(data.unlabelled or ()))
        )
        if data.rows.values.size <= _MAX_COPIED_CELLS:
            data = data.take(np.arange(len(data)))
        self._explainer = Explainer(self._model, data, index)

    def importances(self, X: Any = None, y: Any = None) -> pd.Series:
        """Compute the permutation feature importance of each column.

        The importance is the increase in log loss (classification) or RMSE (regression) on held-out rows when
        the column is shuffled. Without `X` and `y`, the first call refits the model on up to five
        cross-validation folds. A loaded model returns the importances measured before saving, or else the
        increase expected under its predictions.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features), optional
            Test rows to measure on, without refitting.
        y : array-like of shape (n_samples,), optional
            The targets of `X`.

        Returns
        -------
        Series
            The importances, indexed by column name in the order of the training table.
        """
        importances = self._fitted_explainer.compute_importances(self._build_test_data(X, y))
        loss = "log loss" if len(self._model.classes) else "RMSE"
        name = f"rise in {loss}" if importances.is_measured else f"expected rise in {loss}"
        series = pd.Series(
            importances.values[:, 0], [column.name for column in self._model.columns], name=name
        )
        return series.reindex(list_input_columns(self._model), fill_value=0.0)

    @property
    def feature_importances_(self) -> Array:
        """`importances()` as an array that sums to 1, or is all 0, in the order of the input columns."""
        if message := self._fitted_explainer.unsupported_message:
            raise UnsupportedMethodError(message)
        importances = self.importances().fillna(0.0)
        names = getattr(self, "feature_names_in_", None)
        if names is None and len(importances) != self.n_features_in_:  # A loaded model has no unused columns.
            names = [column.name for column in self._model.columns]
        values = (importances if names is None else importances.reindex(names, fill_value=0.0)).to_numpy()
        return values / (values.sum() or 1.0)

    def detect_drift(self, X: Any) -> pd.DataFrame:
        """Test whether each column of `X` is distributed as in the training rows.

        Rows from the training distribution have under a 5% chance that any column is reported as drifted.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            The new rows.

        Returns
        -------
        DataFrame
            One row for each column that the model uses, indexed by its name. `drifted` is True if the
            difference is significant and `distance`, the largest change in the fraction of rows in a range or
            set of values, is at least 0.1. `p_value` is conservative, and is not corrected for the number of
            columns. `change` describes the difference.
        """
        explainer = self._fitted_explainer
        if explainer.unsupported_message:
            raise LusiError(
                f"Drift detection requires a table of up to {MAX_EXPLAINED_COLUMNS:,} columns, and not "
                "images or a sparse matrix."
            )
        if (test := explainer.create_drift_test()) is None:
            raise LusiError(
                "This model file has no histograms of the training rows, which drift detection needs. Fit "
                "the model again."
            )
        test.add_rows(self._convert_input(X))
        results = test.test_columns()[: len(remove_exposure_column(self._model).columns)]
        return pd.DataFrame(
            [(result.is_drifted, result.distance, result.p_value, result.change) for result in results],
            index=pd.Index([result.name for result in results], name="column"),
            columns=["drifted", "distance", "p_value", "change"],
        )

    def explain(
        self, X: Any, of_class: Any = None, *, background: Any = None, effort: int = 1
    ) -> pd.DataFrame:
        """Compute the Shapley value (SHAP value) of each column for each row.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            The rows to explain.
        of_class : label, optional
            The class whose probability is explained. For two classes the default is the second of `classes_`.
            It is required for more classes, and not allowed for regression.
        background : array-like or DataFrame, optional
            Reference rows to use instead of `background()`.
        effort : int, default=1
            Multiplies the number of sampled permutations, from 1 to 1,000. Four times the effort halves the
            error.

        Returns
        -------
        DataFrame of shape (n_samples, n_features)
            Each row sums to its prediction minus `attrs["constant"]`, the mean prediction over the
            background. `attrs["exact"]` is False if the values are estimated by sampling, and
            `attrs["class"]` is the explained class.
        """
        explainer, output = self._fitted_explainer, get_output_index(self._model, of_class)
        background_rows = None if background is None else self._convert_input(background)
        shapley_values = explainer.compute_shapley_values(self._convert_input(X), background_rows, effort)
        names = [column.name for column in self._model.columns]
        frame = pd.DataFrame(shapley_values.values[:, :, output], columns=names)
        if isinstance(X, pd.DataFrame) and {*names} <= {*map(str, X.columns)}:
            frame = frame.reindex(columns=list(map(str, X.columns)), fill_value=0.0).set_axis(
                X.columns, axis=1
            )
        if isinstance(X, pd.DataFrame):
            frame.index = X.index
        frame.attrs = {"constant": float(shapley_values.constant[output]), "exact": shapley_values.is_exact}
        if len(self._model.classes):
            frame.attrs["class"] = str(self._model.classes[output])
        return frame

    def background(self) -> pd.DataFrame:
        """Return the reference rows that `explain` and `effects` average over.

        Returns
        -------
        DataFrame
            The training rows if there are few, or else synthetic rows that represent them.
        """
        rows = self._fitted_explainer.background
        return pd.DataFrame(
            {
                column.name: decode_values(column, values)
                for column, values in zip(rows.columns, rows.values.T, strict=True)
            }
        )

    def effects(self, columns: str | Sequence[str] | None = None) -> pd.DataFrame:
        """Compute the partial dependence of the prediction on each column.

        Parameters
        ----------
        columns : str or list of str, optional
            The column names. The default is every column except free text.

        Returns
        -------
        DataFrame
            One row for each `column` and `value`, with the mean prediction when every background row has that
            value: `p_CLASS` for each class, or `prediction` for regression.
        """
        frames = [
            pd.DataFrame(
                {
                    "column": effect.column.name,
                    "value": pd.Series(decode_values(effect.column, effect.values)).astype(object),
                    **build_prediction_columns(self._model, effect.means),
                }
            )
            for effect in self._fitted_explainer.compute_effects(columns)
        ]
        return pd.concat(frames, ignore_index=True).infer_objects()

    def plot_effects(self, columns: str | Sequence[str] | None = None, of_class: Any = None) -> Figure:
        """Plot the partial dependence that `effects` computes.

        Parameters
        ----------
        columns : str or list of str, optional
            The column names. The default is the nine columns with the largest effects.
        of_class : label, optional
            The class whose probability is plotted. The default is the second of two classes, or else the
            classes that each column affects most.

        Returns
        -------
        matplotlib.figure.Figure
        """

        effects = self._fitted_explainer.compute_effects(columns)
        if columns is None:
            effects = sorted(effects, key=lambda effect: -effect.ranges.max())[:9]
        plots_all_classes = of_class is None and len(self._model.classes) > 2
        output = None if plots_all_classes else get_output_index(self._model, of_class)
        return create_figure_grid(build_effect_charts(self._model, effects, output))

    def left_out(self) -> pd.DataFrame:
        """Return the leave-one-out or out-of-fold prediction of each labelled training row.

        A loaded model has no training rows, and raises `LusiError`.

        Returns
        -------
        DataFrame
            The columns `true` and `prediction`, and `p_CLASS` for each class, with the index of the training
            X.
        """
        explainer = self._fitted_explainer
        indices, columns = build_left_out_table(explainer)
        return pd.DataFrame(columns, explainer.get_row_index(indices))

    def report(
        self, path: str | PathLike[str], X: Any = None, y: Any = None, *, show_values: bool = False
    ) -> None:
        """Write a self-contained HTML report on the model's accuracy, feature importances and largest errors.

        Parameters
        ----------
        path : str or path-like
            The output file, ending in .html or .htm.
        X : array-like or DataFrame of shape (n_samples, n_features), optional
            Test rows to evaluate on. The default is the left-out predictions of the training rows.
        y : array-like of shape (n_samples,), optional
            The targets of `X`.
        show_values : bool, default=False
            Whether the report may show the values of individual rows.
        """

        write_model_report(Path(path), self._fitted_explainer, self._build_test_data(X, y), show_values)

    def __dir__(self) -> list[str]:
        """Omit the attributes that may need a fit, since scikit-learn reads every listed attribute."""
        names = object.__dir__(self)
        return [name for name in names if not name.startswith(_LAZY_PREFIXES) and hasattr(self, name)]

    @property
    def _repr_html_(self) -> Any:
        diagram = super()._repr_html_  # type: ignore[misc]
        return lambda: self._render_summary_html() + diagram()

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        bundle: dict[str, str] = super()._repr_mimebundle_(**options)  # type: ignore[misc]
        return bundle | (
            {"text/html": self._render_summary_html() + bundle["text/html"]} if "text/html" in bundle else {}
        )

    def _render_summary_html(self) -> str:
        return render_model_summary(self._model) if hasattr(self, "model_") else ""

    def _build_test_data(self, X: Any, y: Any) -> Dataset | None:
        if X is None and y is None:
            return None
        if X is None or y is None:
            raise LusiError(
                "Pass both X and y, as labelled rows that the model was not fitted on, or neither."
            )
        model, rows = self._model, self._model.conform_rows(self._convert_input(X))
        labels, is_labelled = parse_class_labels(y) if len(model.classes) else parse_regression_targets(y)
        if len(is_labelled) != len(rows):
            raise LusiError(f"There are {len(rows):,} rows and {len(is_labelled):,} labels.")
        codes = encode_labels(labels, model.classes) if len(model.classes) else labels
        if not len(labels) or (len(model.classes) and codes.min() < 0):
            description = (
                f"the label {str(labels[codes.argmin()])!r}, which is not a class of the model"
                if len(labels)
                else "no label"
            )
            raise LusiError(f"y has {description}. Pass rows that are labelled as in training.")
        return Dataset(rows.take(np.flatnonzero(is_labelled)), codes, model.classes, target=model.target)

    @property
    def _fitted_explainer(self) -> Explainer:
        _ = self._model  # Raises NotFittedError before `fit`.
        return self._explainer

    if TYPE_CHECKING:

        @property
        def _model(self) -> Model: ...

        def _convert_input(self, X: Any) -> Rows: ...
