"""Built-in calibrations."""

from lusi_engine import hookimpl


@hookimpl
def lusi_components() -> dict[str, str]:
    return {
        "calibration.clip": f"{__name__}.calibrators:Clip",
        "calibration.softmax": f"{__name__}.calibrators:Softmax",
    }


@hookimpl
def lusi_saved_classes() -> dict[str, str]:
    return {
        "calibrations.softmax": f"{__name__}.calibrators:FittedSoftmax",
    }
