"""Built-in train/test splits and cross-validation schemes."""

from lusi_engine import hookimpl


@hookimpl
def lusi_components() -> dict[str, str]:
    return {
        "split.holdout": f"{__name__}.shuffled:Holdout",
        "split.repeated": f"{__name__}.shuffled:RepeatedHoldout",
        "split.kfold": f"{__name__}.shuffled:KFold",
        "split.leave_one_out": f"{__name__}.structured:LeaveOneOut",
        "split.grouped": f"{__name__}.structured:GroupKFold",
        "split.time": f"{__name__}.structured:TimeSeriesSplit",
        "split.given": f"{__name__}.structured:PredefinedSplit",
    }
