"""Migration of model files from format version 1 to version 2.

Version 1 identified classes by their Python names. All class and field names here are those of versions 1 and
2, and must never change.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lusi_engine.storage import ModelDocument


VERSION_1_TAGS = {
    "Origin": "engine.origin",
    "Dataset": "engine.dataset",
    "Column": "engine.column",
    "Rows": "engine.rows",
    "Chain": "engine.chain",
    "Step": "engine.step",
    "Invariant": "engine.invariant",
    "Model": "engine.model",
    "Function": "engine.function",
    "FittedLogistic": "baselines.logistic",
    "Sigmoids": "baselines.sigmoids",
    "Temperature": "baselines.temperature",
    "FittedSVM": "baselines.svm",
    "Votes": "baselines.votes",
    "FittedBoosting": "baselines.boosting",
    "FittedForest": "baselines.forest",
    "Trees": "baselines.trees",
    "FittedSoftmax": "calibrations.softmax",
    "FittedCombine": "images.combine",
    "FittedCopies": "images.copies",
    "FittedInk": "images.ink_transform",
    "Ink": "images.ink",
    "FittedPatches": "images.patches",
    "FittedLinearMachine": "linear.machine",
    "FittedSRM": "linear.srm",
    "FittedLUSI": "lusi.fitted",
    "Groups": "lusi.indicators",
    "LeftOut": "lusi.left_out",
    "Layers": "networks.layers",
    "FittedNetwork": "networks.network",
    "Comparison": "predicates.comparison",
    "InLevels": "predicates.in_levels",
    "InSpans": "predicates.in_spans",
    "Cut": "predicates.cut",
    "FittedGroups": "predicates.groups",
    "FittedMoments": "predicates.moments",
    "Products": "predicates.products",
    "FittedProjections": "predicates.projections",
    "Pick": "predicates.pick",
    "Selection": "predicates.selection",
    "FittedBox": "predicates.box",
    "Variables": "predicates.variables",
    "Encoding": "transforms.encoding",
    "Rotation": "transforms.rotation",
    "Weights": "transforms.weights",
    "Monomials": "transforms.monomials",
    "Ranking": "transforms.ranking",
    "Scaling": "transforms.scaling",
    "FittedWidths": "transforms.widths",
}


def migrate_fitted_classifiers(document: ModelDocument) -> None:
    """Split each fitted LUSI classifier, one object with a dict of details, into a predictor and a record."""
    for fitted in document.objects("lusi.fitted"):
        head = document.new(
            "lusi.head",
            calibration=fitted.pop("calibration"),
            calibrated=fitted.pop("calibrated"),
            indicators=fitted.pop("groups"),
        )
        moved = {name: fitted.pop(name) for name in ("functions", "weights", "device")}
        fitted["predictor"] = document.new("lusi.predictor", head=head, **moved)
        details = fitted.pop("found")
        fitted["record"] = document.new(
            "lusi.record",
            members=tuple(document.new("lusi.member_record", **member) for member in details["members"]),
            tuning=tuple(document.new("lusi.trial_record", **trial) for trial in details["tuning"]),
            losses={name.removeprefix("loo_"): details[name] for name in details if name.startswith("loo_")},
            notes=tuple(details["notes"]),
        )


def migrate_parse_options(document: ModelDocument) -> None:
    """Convert the parser options.

    Version 1 stored a decimal separator per delimiter, and began two-digit years at 1969.
    """
    for model in document.objects("engine.model"):
        options = model.get("reading", {})
        for delimiter, decimal_separator in options.pop("decimals", {}).items():
            options |= {"delimiter": delimiter, "decimal": decimal_separator}
        if unnamed := options.pop("unnamed", None):
            options |= {"names": unnamed, "headed": False}
        if dates := [column["name"] for column in model["columns"] if column["kind"] == "date"]:
            options["first_years"] = dict.fromkeys(dates, 1969)
        model["reading"] = options
