"""The linear machine, finite sets of rules, and structural risk minimisation."""

from lusi_engine import hookimpl


@hookimpl
def lusi_components() -> dict[str, str]:
    return {
        "classifier.finite_erm": f"{__name__}.finite:FiniteERM",
        "classifier.halving": f"{__name__}.finite:Halving",
        "classifier.linear_machine": f"{__name__}.machine:LinearMachine",
        "classifier.srm": f"{__name__}.srm:SRM",
    }


@hookimpl
def lusi_defaults() -> dict[str, str]:
    return {"linear_machine": "classifier.linear_machine"}


@hookimpl
def lusi_saved_classes() -> dict[str, str]:
    return {
        "linear.machine": f"{__name__}.machine:FittedLinearMachine",
        "linear.rule": f"{__name__}.finite:FittedRule",
        "linear.srm": f"{__name__}.srm:FittedSRM",
    }
