"""The default model: a LUSI ensemble for classification and regression."""

from typing import Any

from lusi_engine import hookimpl


@hookimpl
def lusi_components() -> dict[str, str]:
    return {
        "classifier.adapted": f"{__name__}.adaptation:Adapted",
        "classifier.blend": f"{__name__}.classifier:Blend",
        "classifier.lusi": f"{__name__}.classifier:LUSI",
        "predicate.select": f"{__name__}.selection:Select",
    }


@hookimpl
def lusi_defaults() -> dict[str, str]:
    return {"classifier": "classifier.lusi", "regressor": "classifier.lusi", "adapter": "classifier.adapted"}


@hookimpl
def lusi_export_onnx(model: Any) -> Any:
    # Not a lazy import: pluggy reads every attribute of this module, which would import onnx.
    from lusi_plugins.lusi.export.model import build_onnx_model

    return build_onnx_model(model)


@hookimpl
def lusi_saved_classes() -> dict[str, str]:
    return {
        "lusi.fitted": f"{__name__}.model:FittedLUSI",
        "lusi.adapted": f"{__name__}.adaptation:FittedAdapted",
        "lusi.source_model": f"{__name__}.adaptation:SourceModel",
        "lusi.left_out": f"{__name__}.model:OutOfFoldEstimates",
        "lusi.predictor": f"{__name__}.model:EnsemblePredictor",
        "lusi.head": f"{__name__}.heads:ClassificationHead",
        "lusi.indicators": f"{__name__}.heads:GroupIndicators",
        "lusi.value_head": f"{__name__}.heads:RegressionHead",
        "lusi.scales": f"{__name__}.heads:TargetScaler",
        "lusi.compression": f"{__name__}.heads:TargetCompression",
        "lusi.spread": f"{__name__}.intervals:IntervalModel",
        "lusi.positive_link": f"{__name__}.support:PositiveLink",
        "lusi.training_range": f"{__name__}.extrapolation:TrainingRange",
        "lusi.score": f"{__name__}.record:ScoreSummary",
        "lusi.weak_predictor": f"{__name__}.model:WeakPredictor",
        "lusi.uninformed": f"{__name__}.model:UniformPredictor",
        "lusi.ranks": f"{__name__}.conformal:EmpiricalDistribution",
        "lusi.sure_sets": f"{__name__}.conformal:ConformalSets",
        "lusi.record": f"{__name__}.record:FitRecord",
        "lusi.note": f"{__name__}.record:FitNote",
        "lusi.member_record": f"{__name__}.record:MemberRecord",
        "lusi.trial_record": f"{__name__}.record:TrialRecord",
        "compact.student": "lusi_plugins.distillation.student:StudentNetwork",
        "compact.inputs": "lusi_plugins.distillation.student:StudentEncoder",
        "compact.ramps": "lusi_plugins.distillation.student:RampEncoder",
        "compact.terms": "lusi_plugins.distillation.features:TermIndicators",
        "compact.marks": "lusi_plugins.distillation.student:IndicatorEncoder",
        "lusi.stack": f"{__name__}.stacking:FittedStack",
        "predicates.pick": f"{__name__}.selection:SelectedColumn",
        "predicates.selection": f"{__name__}.selection:PredicateSelection",
    }
