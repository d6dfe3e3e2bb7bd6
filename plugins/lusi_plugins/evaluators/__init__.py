"""Built-in evaluators and metrics."""

from lusi_engine import hookimpl


@hookimpl
def lusi_components() -> dict[str, str]:
    return {
        "evaluate.benchmark": f"{__name__}.benchmark:Benchmark",
        "evaluate.compare": f"{__name__}.compare:Compare",
        "evaluate.invariants": f"{__name__}.invariants:InvariantCheck",
        "evaluate.ablation": f"{__name__}.ablation:Ablation",
        "evaluate.suggest": f"{__name__}.suggest:Suggest",
        "metric.auc": f"{__name__}.metrics:AreaUnderCurve",
        "metric.average_precision": f"{__name__}.metrics:AveragePrecision",
        "metric.balanced_accuracy": f"{__name__}.metrics:BalancedAccuracy",
        "metric.brier": f"{__name__}.metrics:BrierScore",
        "metric.error": f"{__name__}.metrics:ErrorRate",
        "metric.f1": f"{__name__}.metrics:F1Score",
        "metric.log_loss": f"{__name__}.metrics:LogLoss",
        "metric.mae": f"{__name__}.metrics:MeanAbsoluteError",
        "metric.r2": f"{__name__}.metrics:RSquared",
        "metric.rmse": f"{__name__}.metrics:RootMeanSquaredError",
    }


@hookimpl
def lusi_defaults() -> dict[str, str]:
    """Return the evaluators that `lusi_engine.notebook` runs."""
    return {role: f"evaluate.{role}" for role in ("compare", "invariants", "ablation", "suggest")}
