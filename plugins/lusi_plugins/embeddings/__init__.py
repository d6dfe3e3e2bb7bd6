"""Embeddings of texts and images from pretrained models. Requires the `embed` extra."""

from lusi_engine import hookimpl


@hookimpl
def lusi_components() -> dict[str, str]:
    return {"transform.embed": f"{__name__}.embed:Embed"}


@hookimpl
def lusi_saved_classes() -> dict[str, str]:
    return {
        "embeddings.of_images": f"{__name__}.embed:ImageEmbedding",
        "embeddings.of_texts": f"{__name__}.embed:TextEmbedding",
        "embeddings.pretrained": f"{__name__}.pretrained:PretrainedModel",
    }
