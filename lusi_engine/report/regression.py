"""The accuracy section of a regressor's report: error metrics and plots."""

import numpy as np

from lusi_engine.data.rows import Array
from lusi_engine.exhibits import Axis, Chart, Finding, Listing, ReportElement, Series
from lusi_engine.report.evaluation import EvaluationSet
from lusi_engine.report.tables import format_rounded

_MAX_BINS, _MIN_BIN_ROWS = 12, 15
# Above this fraction of the baseline's RMSE, the report warns that the model is useless.
_MAX_RMSE_RATIO = 0.99


def summarise_regression(evaluation: EvaluationSet) -> list[Finding]:
    model_scores, baseline_scores = (
        _compute_metrics(evaluation, errors) for errors in _compute_errors(evaluation)
    )
    rmse_text = f"Its RMSE is {format_rounded(model_scores['rmse'], 4)}"
    if interval := evaluation.get_fit_interval("rmse"):
        rmse_text += f" (95% interval {' to '.join(format_rounded(end, 4) for end in interval)})"
    conclusions = [
        Finding(
            f"On rows that it has not seen, it is off by {format_rounded(model_scores['mae'])} on average.",
            caption=(
                f"{rmse_text}. Always answering the mean, {format_rounded(evaluation.baseline[0])}, is off "
                f"by {format_rounded(baseline_scores['mae'])}. Nine in ten of the model's predictions are "
                f"within {format_rounded(model_scores['percentile_90'])} of the truth."
            ),
        )
    ]
    if model_scores["rmse"] > _MAX_RMSE_RATIO * baseline_scores["rmse"]:
        caption = "Its predictions are about as good as the mean. Do not rely on it."
        conclusions.insert(0, Finding("The model has learned little or nothing.", caption=caption))
    return conclusions


def build_regression_tables(evaluation: EvaluationSet) -> list[ReportElement]:
    model_scores, baseline_scores = (
        _compute_metrics(evaluation, errors) for errors in _compute_errors(evaluation)
    )
    metrics = [
        ("Average error", "mae", "How far a prediction is from the truth, on average."),
        ("RMSE", "rmse", "Another average, in which large errors count for more."),
        ("Typical error", "median", "Half of the predictions are nearer than this."),
        ("Large error", "percentile_90", "Nine in ten predictions are nearer than this."),
    ]
    rows: list[dict[str, object]] = [
        {
            "measure": title,
            "model": format_rounded(model_scores[key]),
            "baseline": format_rounded(baseline_scores[key]),
            "meaning": meaning,
        }
        for title, key, meaning in metrics
    ]
    if baseline_scores["rmse"]:
        explained = f"{1 - (model_scores['rmse'] / baseline_scores['rmse']) ** 2:.1%}"
        meaning = "The fraction of the variance of the target that it explains."
        rows.append({"measure": "R²", "model": explained, "baseline": "0%", "meaning": meaning})
    caption = f"Errors are in the units of {evaluation.data.target}. The baseline always answers the mean."
    return [Listing("The model compared with the baseline", rows, caption=caption)]


def build_regression_charts(evaluation: EvaluationSet) -> list[ReportElement]:
    """Return the error charts. Rows are averaged in bins, so that no point reveals a single row."""
    target, weights, (model_errors, baseline_errors) = (
        evaluation.data.target,
        evaluation.normalised_weights,
        _compute_errors(evaluation),
    )
    bins = evaluation.split_into_bins(0, int(np.clip(len(model_errors) // _MIN_BIN_ROWS, 1, _MAX_BINS)))

    def compute_bin_means(values: Array) -> Array:
        return np.array([np.average(values[rows], weights=weights[rows]) for rows in bins])

    mean_predictions, targets = compute_bin_means(evaluation.predictions[:, 0]), evaluation.data.labels
    low, high = np.array([_compute_quantiles(targets[rows], weights[rows], [0.1, 0.9]) for rows in bins]).T
    levels, prediction_axis = np.linspace(0, 0.98, 50), Axis(f"predicted {target}")
    return [
        Chart(
            "Predictions against the truth",
            prediction_axis,
            Axis(f"true {target}"),
            (Series("", mean_predictions, compute_bin_means(targets), low, high),),
            diagonal=True,
            caption="Each point is the mean of rows with similar predictions, and its bar holds eight in ten "
            "of their true values. On the diagonal, predictions are neither too high nor too low.",
        ),
        Chart(
            "How often it is near enough",
            Axis(f"error that you can accept, in {target}"),
            Axis("% of rows within it"),
            (
                Series(
                    "the model",
                    _compute_quantiles(abs(model_errors), weights, levels),
                    100 * levels,
                    style="line",
                ),
                Series(
                    "always the mean",
                    _compute_quantiles(abs(baseline_errors), weights, levels),
                    100 * levels,
                    style="dashed",
                ),
            ),
            caption="Find the error that you can accept along the bottom. Higher is better.",
        ),
        Chart(
            "Where the errors are large",
            prediction_axis,
            Axis("average error"),
            (
                Series("the model", mean_predictions, compute_bin_means(abs(model_errors))),
                Series(
                    "always the mean",
                    mean_predictions,
                    compute_bin_means(abs(baseline_errors)),
                    style="dashed",
                ),
            ),
            caption="The average error among rows with similar predictions. Lower is better.",
        ),
    ]


def _compute_errors(evaluation: EvaluationSet) -> tuple[Array, Array]:
    """Return the signed errors of the model and of the baseline, which predicts the mean."""
    return evaluation.predictions[:, 0] - evaluation.data.labels, evaluation.baseline[
        0
    ] - evaluation.data.labels


def _compute_metrics(evaluation: EvaluationSet, errors: Array) -> dict[str, float]:
    weights = evaluation.normalised_weights
    median, percentile_90 = _compute_quantiles(abs(errors), weights, [0.5, 0.9])
    return {
        "mae": weights @ abs(errors),
        "rmse": np.sqrt(weights @ errors**2),
        "median": median,
        "percentile_90": percentile_90,
    }


def _compute_quantiles(values: Array, weights: Array, levels: list[float] | Array) -> Array:
    return np.quantile(values, levels, weights=weights, method="inverted_cdf")
