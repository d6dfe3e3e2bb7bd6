"""Built-in transforms for tables."""

from lusi_engine import hookimpl


@hookimpl
def lusi_components() -> dict[str, str]:
    return {
        "transform.encode": f"{__name__}.encoding:Encode",
        "transform.normalise": f"{__name__}.scaling:Normalise",
        "transform.polynomial": f"{__name__}.encoding:Polynomial",
        "transform.rank": f"{__name__}.scaling:Rank",
        "transform.relevance": f"{__name__}.supervised:Relevance",
        "transform.rotate": f"{__name__}.supervised:Rotate",
        "transform.scale": f"{__name__}.scaling:Scale",
        "transform.widths": f"{__name__}.supervised:Widths",
    }


@hookimpl
def lusi_saved_classes() -> dict[str, str]:
    return {
        "transforms.encoding": f"{__name__}.encoding:Encoding",
        "transforms.rotation": f"{__name__}.supervised:Rotation",
        "transforms.weights": f"{__name__}.supervised:FeatureWeights",
        "transforms.monomials": f"{__name__}.encoding:Monomials",
        "transforms.ranking": f"{__name__}.scaling:FittedRank",
        "transforms.scaling": f"{__name__}.scaling:FittedScaling",
        "transforms.widths": f"{__name__}.supervised:FittedWidths",
    }
