"""Built-in transforms and predicates for images."""

from lusi_engine import hookimpl


@hookimpl
def lusi_components() -> dict[str, str]:
    return {
        "predicate.cosine": f"{__name__}.predicates:Cosine",
        "predicate.shading": f"{__name__}.predicates:Shading",
        "predicate.symmetry": f"{__name__}.predicates:Symmetry",
        "predicate.tangent": f"{__name__}.predicates:Tangent",
        "transform.combine": f"{__name__}.features:Combine",
        "transform.copies": f"{__name__}.preprocessing:Copies",
        "transform.deskew": f"{__name__}.preprocessing:Deskew",
        "transform.enlarge": f"{__name__}.preprocessing:Enlarge",
        "transform.gradients": f"{__name__}.features:Gradients",
        "transform.intensities": f"{__name__}.features:Intensities",
        "transform.patches": f"{__name__}.features:Patches",
        "transform.shrink": f"{__name__}.preprocessing:Shrink",
    }


@hookimpl
def lusi_saved_classes() -> dict[str, str]:
    return {
        "images.combine": f"{__name__}.features:FittedCombine",
        "images.copies": f"{__name__}.preprocessing:FittedCopies",
        "images.ink_transform": f"{__name__}.preprocessing:FittedForegroundTransform",
        "images.ink": f"{__name__}.preprocessing:IntensityNormaliser",
        "images.patches": f"{__name__}.features:FittedPatches",
    }
