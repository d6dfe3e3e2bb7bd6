"""Feature extraction for free text and sparse matrices."""

from lusi_engine import hookimpl


@hookimpl
def lusi_components() -> dict[str, str]:
    return {
        "transform.join": f"{__name__}.transforms:Join",
        "transform.keywords": f"{__name__}.transforms:Keywords",
        "transform.sparse": f"{__name__}.transforms:Sparse",
        "transform.text": f"{__name__}.transforms:Text",
    }


@hookimpl
def lusi_saved_classes() -> dict[str, str]:
    return {
        "text.joined": f"{__name__}.transforms:FittedJoin",
        "text.keywords": f"{__name__}.transforms:FittedKeywords",
        "text.ngram_vectors": f"{__name__}.transforms:NgramVectoriser",
        "text.span": f"{__name__}.transforms:SparseProjection",
        "text.sparse_vectors": f"{__name__}.transforms:SparseVectoriser",
        "text.vocabulary": f"{__name__}.ngrams:Vocabulary",
    }
