"""Prior knowledge: statements of outside information, and the final model stage that enforces them."""

from lusi_engine import hookimpl


@hookimpl
def lusi_components() -> dict[str, str]:
    return {
        "knowledge.rate": f"{__name__}.statements:RateStatement",
        "knowledge.means": f"{__name__}.statements:ClassMeansStatement",
        "knowledge.mean": f"{__name__}.statements:TargetMeanStatement",
        "knowledge.total": f"{__name__}.statements:TotalStatement",
        "knowledge.invariant": f"{__name__}.statements:InvariantStatement",
        "knowledge.rule": f"{__name__}.statements:RuleStatement",
        "knowledge.monotone": f"{__name__}.statements:MonotonicStatement",
        "knowledge.score": f"{__name__}.statements:PriorScoreStatement",
        "knowledge.weak_rule": f"{__name__}.weak.statements:WeakRule",
        "knowledge.weak_labels": f"{__name__}.weak.statements:WeakLabels",
        "knowledge.counts": f"{__name__}.tables:CountTable",
        "knowledge.file": f"{__name__}.statements:KnowledgeFile",
    }


@hookimpl
def lusi_defaults() -> dict[str, str]:
    return {"knowledge file": "knowledge.file"}


@hookimpl
def lusi_saved_classes() -> dict[str, str]:
    return {
        "knowledge.bags": f"{__name__}.bags:BagCorrection",
        "knowledge.basis": f"{__name__}.correction:CorrectionBasis",
        "knowledge.standardised": f"{__name__}.correction:FeatureStandardiser",
        "knowledge.bounds": f"{__name__}.bounds:PredictionBounds",
        "knowledge.limit": f"{__name__}.bounds:RegionBound",
        "knowledge.correction": f"{__name__}.correction:ScoreCorrection",
        "knowledge.finding": f"{__name__}.diagnostics:KnowledgeDiagnostic",
        "knowledge.head": f"{__name__}.head:KnowledgeHead",
        "knowledge.curve": f"{__name__}.correction:PiecewiseLinearCurve",
        "knowledge.additive": f"{__name__}.links:IdentityLink",
        "knowledge.logistic": f"{__name__}.links:LogitLink",
        "knowledge.multinomial": f"{__name__}.links:SoftmaxLink",
        "knowledge.multiplicative": f"{__name__}.links:LogLink",
        "knowledge.inputs": f"{__name__}.monotone:MonotonicInputs",
        "knowledge.lumping": f"{__name__}.monotone:ClassGrouping",
        "knowledge.directed": f"{__name__}.monotone:MonotonicModel",
        "knowledge.network": f"{__name__}.monotone:MonotonicNetwork",
        "knowledge.region": f"{__name__}.constraints:Region",
        "knowledge.weak_diagnostic": f"{__name__}.weak.diagnostics:RuleDiagnostic",
        "knowledge.weak_end_model": f"{__name__}.weak.predictor:EndModel",
        "knowledge.weak_head": f"{__name__}.weak.stacking:StackingHead",
        "knowledge.weak_kernel_features": f"{__name__}.weak.features:KernelFeatures",
        "knowledge.weak_model": f"{__name__}.weak.predictor:WeakModel",
        "knowledge.weak_term_features": f"{__name__}.weak.features:TermFeatures",
        "knowledge.term": f"{__name__}.constraints:MomentFunction",
    }
