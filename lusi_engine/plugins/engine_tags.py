"""The tags that identify the engine's classes in model files."""

from lusi_engine.plugins.hooks import hookimpl


@hookimpl
def lusi_saved_classes() -> dict[str, str]:
    return {
        "engine.origin": "lusi_engine.component:Origin",
        "engine.dataset": "lusi_engine.data.dataset:Dataset",
        "engine.histograms": "lusi_engine.data.dataset:ColumnHistograms",
        "engine.digest": "lusi_engine.data.dataset:TrainingDigest",
        "engine.column": "lusi_engine.data.rows:Column",
        "engine.rows": "lusi_engine.data.rows:Rows",
        "engine.chain": "lusi_engine.fitting.features:TransformChain",
        "engine.step": "lusi_engine.fitting.features:TransformStep",
        "engine.invariant": "lusi_engine.fitting.invariants:FittedInvariant",
        "engine.model": "lusi_engine.fitting.model:Model",
        "engine.function": "lusi_engine.solving.function:DecisionFunction",
    }
