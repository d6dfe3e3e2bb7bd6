"""Built-in solvers."""

from lusi_engine import hookimpl


@hookimpl
def lusi_components() -> dict[str, str]:
    return {
        "solver.bounded": f"{__name__}.inequality:Bounded",
        "solver.constrained": f"{__name__}.exact:Constrained",
        "solver.low_rank": f"{__name__}.low_rank:LowRank",
        "solver.margin": f"{__name__}.inequality:Margin",
        "solver.mixed": f"{__name__}.exact:Mixed",
        "solver.no_intercept": f"{__name__}.exact:NoIntercept",
        "solver.nystrom": f"{__name__}.nystrom:Nystrom",
        "solver.semiparametric": f"{__name__}.exact:Semiparametric",
        "solver.trees": f"{__name__}.boosting:Trees",
        "solver.unconstrained": f"{__name__}.exact:Unconstrained",
    }


@hookimpl
def lusi_saved_classes() -> dict[str, str]:
    return {"solvers.grove": f"{__name__}.trees:TreeEnsemble"}
