"""Built-in predicates: the functions φ whose statistical invariants a model preserves."""

from lusi_engine import hookimpl


@hookimpl
def lusi_components() -> dict[str, str]:
    return {
        "predicate.moments": f"{__name__}.moments:Moments",
        "predicate.column": f"{__name__}.moments:ColumnPredicate",
        "predicate.projections": f"{__name__}.moments:Projections",
        "predicate.box": f"{__name__}.conditions:Box",
        "predicate.ball": f"{__name__}.conditions:Ball",
        "predicate.groups": f"{__name__}.groups:GroupPredicate",
        "predicate.function": f"{__name__}.function:FunctionPredicate",
        "predicate.given": f"{__name__}.function:PrecomputedPredicate",
    }


@hookimpl
def lusi_saved_classes() -> dict[str, str]:
    return {
        "predicates.comparison": f"{__name__}.conditions:Comparison",
        "predicates.has_pattern": f"{__name__}.conditions:PatternCondition",
        "predicates.has_word": f"{__name__}.conditions:WordCondition",
        "predicates.in_levels": f"{__name__}.conditions:CategoryCondition",
        "predicates.in_spans": f"{__name__}.conditions:IntervalCondition",
        "predicates.cut": f"{__name__}.groups:ColumnBins",
        "predicates.call": f"{__name__}.function:PredicateCaller",
        "predicates.on_table": f"{__name__}.function:FittedOnTable",
        "predicates.groups": f"{__name__}.groups:FittedGroupPredicate",
        "predicates.moments": f"{__name__}.moments:FittedMoments",
        "predicates.products": f"{__name__}.moments:VariableProducts",
        "predicates.projections": f"{__name__}.moments:FittedProjections",
        "predicates.box": f"{__name__}.conditions:FittedBox",
        "predicates.variables": f"{__name__}.moments:NumericVariables",
    }


@hookimpl
def lusi_defaults() -> dict[str, str]:
    return {
        "predicate given as function": "predicate.function",
        "predicate given as matrix": "predicate.given",
    }
