"""Neural networks trained by VP back-propagation (section 14).

`loss.VPLoss` works with any PyTorch network.
"""

from lusi_engine import hookimpl


@hookimpl
def lusi_components() -> dict[str, str]:
    return {"classifier.network": f"{__name__}.network:Network"}


@hookimpl
def lusi_saved_classes() -> dict[str, str]:
    return {
        "networks.layers": f"{__name__}.layers:NetworkLayers",
        "networks.network": f"{__name__}.network:FittedNetwork",
    }
