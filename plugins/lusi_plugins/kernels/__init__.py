"""Built-in kernels."""

from lusi_engine import hookimpl


@hookimpl
def lusi_components() -> dict[str, str]:
    return {
        "kernel.rbf": f"{__name__}.standard:RBF",
        "kernel.exponential": f"{__name__}.standard:Exponential",
        "kernel.laplacian": f"{__name__}.standard:Laplacian",
        "kernel.matern": f"{__name__}.standard:Matern",
        "kernel.mehler": f"{__name__}.standard:Mehler",
        "kernel.linear": f"{__name__}.standard:Linear",
        "kernel.polynomial": f"{__name__}.standard:Polynomial",
        "kernel.linear_spline": f"{__name__}.standard:LinearSpline",
        "kernel.sum": f"{__name__}.composite:Sum",
        "kernel.product": f"{__name__}.composite:Product",
        "kernel.on_columns": f"{__name__}.composite:OnColumns",
        "kernel.function": f"{__name__}.function:Function",
        "kernel.precomputed": f"{__name__}.function:Precomputed",
    }


@hookimpl
def lusi_defaults() -> dict[str, str]:
    return {
        "kernel given as function": "kernel.function",
        "kernel given as precomputed": "kernel.precomputed",
    }
