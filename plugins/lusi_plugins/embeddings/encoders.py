"""Loads a pretrained model as an encoder: a function from a batch of inputs to their embeddings."""

import inspect
import json
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from lusi_engine import Array, LusiError
from lusi_plugins.embeddings.pretrained import PretrainedModel, check_weight_format, summarise_error

type Encoder = Callable[[list[Any]], Array]

_OFFLINE_OPTIONS: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
_WEIGHT_OPTIONS: dict[str, Any] = {"use_safetensors": True, "dtype": "float32"}
_OPTIONAL_WEIGHTS = ("pooler", "mask_token", "num_batches_tracked")  # If missing, they are not used.
_PROBE_TEXT = "A short sentence to test the encoder."
_PROBE_IMAGE_SHAPE = (64, 64, 3)
_DETERMINISM_TOLERANCE = 1e-4  # Relative to the embedding's norm.


@lru_cache(maxsize=2)
def load_text_encoder(model: PretrainedModel, device: str, prompt: str | None) -> Encoder:
    """Return an encoder of strings. `prompt` is prepended to each; None selects the model's default."""
    directory = model.find_directory()
    with _wrap_loading_errors(model, directory):
        if _has_image_processor(directory) and not any(directory.glob("tokenizer*")):
            raise LusiError(f"{model.name} is an image model, and the data are texts. Use a text model.")
        from sentence_transformers import SentenceTransformer

        network = SentenceTransformer(
            str(directory), device=device, model_kwargs=dict(_WEIGHT_OPTIONS), **_OFFLINE_OPTIONS
        )
        _check_text_weights(model, directory, network)
        _prepare_tokenizer(model, network)

    def encode_texts(texts: list[str]) -> Array:
        with _wrap_inference_errors(model):
            return network.encode(texts, prompt=prompt, batch_size=len(texts), show_progress_bar=False)

    _check_determinism(model, encode_texts, _PROBE_TEXT)
    return encode_texts


@lru_cache(maxsize=2)
def load_image_encoder(model: PretrainedModel, device: str, pool_feature_map: bool) -> Encoder:
    """Return an encoder of RGB arrays. See `ImageEmbedding` for `pool_feature_map`."""
    directory = model.find_directory()
    with _wrap_loading_errors(model, directory):
        if not _has_image_processor(directory):
            raise LusiError(
                f"The data are images, and {model.name} has no image processor in preprocessor_config.json "
                "or processor_config.json. Use an image model, such as facebook/dinov2-small."
            )
        import torch
        from transformers import AutoConfig, AutoImageProcessor, AutoModel

        # The Pillow backend gives the same pixels whether or not torchvision is installed.
        processor = AutoImageProcessor.from_pretrained(directory, backend="pil", **_OFFLINE_OPTIONS)
        config = AutoConfig.from_pretrained(directory, **_OFFLINE_OPTIONS)
        if hasattr(config, "mask_ratio"):  # A masked autoencoder drops random patches in evaluation mode too.
            config.mask_ratio = 0.0
        full_network, loading_info = AutoModel.from_pretrained(
            directory, config=config, output_loading_info=True, **_WEIGHT_OPTIONS, **_OFFLINE_OPTIONS
        )
        has_text_network = hasattr(full_network, "vision_model")  # As CLIP has.
        network = (full_network.vision_model if has_text_network else full_network).to(device)
        prefix = "vision_model." if has_text_network else ""
        missing_weights = [name for name in loading_info["missing_keys"] if name.startswith(prefix)]
        _check_missing_weights(model, missing_weights)
    has_pooler = not any("pooler" in name for name in missing_weights)  # A ViT classifier has none.
    parameters = inspect.signature(network.forward).parameters
    required_inputs = {"pixel_values"} | {
        name for name, parameter in parameters.items() if parameter.default is parameter.empty
    }

    def encode_images(images: list[Array]) -> Array:
        with _wrap_inference_errors(model), torch.inference_mode():
            inputs = processor(images, input_data_format="channels_last", return_tensors="pt").to(device)
            output = network(**{name: value for name, value in inputs.items() if name in required_inputs})
            embeddings = getattr(output, "pooler_output", None) if has_pooler else None
            if embeddings is None:
                states = output.last_hidden_state  # Tokens, or a feature map with the channels on axis 1.
                embeddings = states.mean((2, 3)) if pool_feature_map and states.ndim == 4 else states[:, 0]
            return embeddings.flatten(1).cpu().numpy()

    probe_image = np.random.default_rng(0).integers(0, 256, _PROBE_IMAGE_SHAPE, np.uint8)
    _check_determinism(model, encode_images, probe_image)
    return encode_images


def _has_image_processor(directory: Path) -> bool:
    processor_file = directory / "processor_config.json"
    return (directory / "preprocessor_config.json").exists() or (
        processor_file.exists() and "image_processor" in json.loads(processor_file.read_bytes())
    )


def _check_text_weights(model: PretrainedModel, directory: Path, network: Any) -> None:
    """sentence-transformers does not return the missing weights, so each transformer is loaded again."""
    modules_file = directory / "modules.json"
    entries = json.loads(modules_file.read_bytes()) if modules_file.exists() else []
    subdirectories = {entry["name"]: entry["path"] for entry in entries}
    for name, module in network.named_children():
        if (transformer := getattr(module, "auto_model", None)) is not None:
            _, loading_info = type(transformer).from_pretrained(
                directory / subdirectories.get(name, ""),
                config=transformer.config,
                output_loading_info=True,
                **_WEIGHT_OPTIONS,
                **_OFFLINE_OPTIONS,
            )
            _check_missing_weights(model, loading_info["missing_keys"])


def _check_missing_weights(model: PretrainedModel, missing_weights: Collection[str]) -> None:
    """transformers initialises missing weights at random, and only logs their names."""
    names = sorted(name for name in missing_weights if not any(part in name for part in _OPTIONAL_WEIGHTS))
    if names:
        raise LusiError(
            f"The checkpoint of {model.name} is missing {len(names)} of the weights that its config.json "
            f"requires, such as {names[0]}. Use a complete checkpoint."
        )


def _prepare_tokenizer(model: PretrainedModel, network: Any) -> None:
    """Reject an empty vocabulary, and configure padding and truncation where the model's files do not."""
    from transformers import PreTrainedTokenizerBase

    if not isinstance(tokenizer := network.tokenizer, PreTrainedTokenizerBase):
        return
    # Without tokenizer files, transformers builds a tokenizer that maps every word to the unknown token.
    tokens = tokenizer.get_vocab().keys() - {*tokenizer.all_special_tokens, *tokenizer.get_added_vocab()}
    if not any(character.isalnum() for token in tokens for character in token):
        raise LusiError(
            f"The tokenizer of {model.name} has only special tokens. Add the tokenizer files, such as "
            "tokenizer.json, to the model's directory."
        )
    if tokenizer.pad_token is None:  # The attention mask excludes padding, so any token will do.
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    for name, module in network.named_modules():
        if name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None:
            # RoBERTa's position indices start after the padding index.
            max_length = module.weight.shape[0] - module.padding_idx - 1
            network.max_seq_length = min(network.max_seq_length, max_length)


def _check_determinism(model: PretrainedModel, encoder: Encoder, probe_input: Any) -> None:
    """The embedding cache and saved models require that an input always has the same embedding."""
    first, second = encoder([probe_input]), encoder([probe_input])
    if np.linalg.norm(first - second) > _DETERMINISM_TOLERANCE * np.linalg.norm(first):
        raise LusiError(f"{model.name} returns different embeddings for the same input. Use another model.")


@contextmanager
def _wrap_loading_errors(model: PretrainedModel, directory: Path) -> Iterator[None]:
    """Reject pickled weights, hide the library's progress bars, and convert exceptions to `LusiError`."""
    check_weight_format(model.name, directory)
    from transformers.utils import logging

    was_progress_bar_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    except LusiError:
        raise
    except Exception as error:  # The libraries raise many exception types for an unsupported model.
        raise LusiError(
            f"Cannot load {model.name}: {summarise_error(error)}. "
            "The model must be complete and must not require custom code."
        ) from error
    finally:
        if was_progress_bar_enabled:
            logging.enable_progress_bar()


@contextmanager
def _wrap_inference_errors(model: PretrainedModel) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # As in loading, there is no common base class.
        raise LusiError(f"The forward pass of {model.name} failed: {summarise_error(error)}.") from error
