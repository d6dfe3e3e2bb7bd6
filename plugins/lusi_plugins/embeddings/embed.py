"""`transform.embed`, and the cache that computes each embedding once."""

import hashlib
import re
import threading
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from lusi_engine import Array, Column, Dataset, LusiError, Rows, key
from lusi_engine.cache import TITLE_MEMBER, CacheDirectory, compute_fingerprint
from lusi_engine.data import find_single_column
from lusi_engine.files import make_directory, write_atomically
from lusi_engine.kinds import FittedTransform, Transform
from lusi_engine.linalg import make_slices
from lusi_engine.progress import show_progress, track_progress
from lusi_plugins.embeddings.encoders import Encoder, load_image_encoder, load_text_encoder
from lusi_plugins.embeddings.pretrained import PretrainedModel, resolve_model

_CACHE_VERSION = 2  # Increment it when the embedding of an input changes.
_BATCH_SIZE = 32
_MAX_IN_MEMORY_COUNT = 200_000
_MIN_COUNT_PER_FILE = 8  # Fewer embeddings are faster to recompute than to look up.
_MAX_COUNT_PER_FILE = 4096

# E5 models require this prefix for use as features, and only their model cards declare it.
_E5_NAME_PATTERN = re.compile(r"(?<![a-z0-9])e5-(small|base|large)(?!.*instruct)", re.IGNORECASE)
_E5_PROMPT = "query: "

_cache_lock = threading.Lock()  # Ensemble members request the same embeddings concurrently.


@attrs.frozen
class Embed(Transform):
    """Embeddings of images or of a text column from a pretrained model, normalised to length 1.

    It requires the embed extra. The weights must be safetensors, and a model's custom code is never run.
    Other columns are dropped: transform.join keeps them.
    """

    model: Path | str = key(doc="A directory, or a name on the Hugging Face hub, which the fit downloads.")
    column: str | None = key(None, doc="If unset: the images, or the only text column.")
    revision: str | None = key(None, doc="A commit, tag or branch on the hub. If unset: the latest.")
    device: str = key("cpu", doc='A PyTorch device, such as "cuda".')
    prompt: str | None = key(
        None, doc='A prefix for each text. If unset: "query: " for E5 models, or else the model\'s default.'
    )

    def fit(self, data: Dataset) -> Embedding:
        rows = data.rows
        embedding: Embedding
        if rows.image_shape is not None and self.column is None:
            if self.prompt is not None:
                raise LusiError("`prompt` applies only to texts, and the data are images. Unset it.")
            model = resolve_model(self.model, self.revision)
            black, white = _infer_pixel_range(rows.values)
            embedding = ImageEmbedding(model, self.device, "", black, white, pool_feature_map=True)
        else:
            column = find_single_column(rows.columns, self.column, "text", self.describe())
            model = resolve_model(self.model, self.revision)
            default_prompt = _E5_PROMPT if _E5_NAME_PATTERN.search(model.name) else None
            prompt = default_prompt if self.prompt is None else self.prompt
            embedding = TextEmbedding(model, self.device, column, prompt)
        _resolve_torch_device(self.device)  # Unlike prediction, a fit rejects an unavailable device.
        return attrs.evolve(embedding, width=embedding.compute_vectors(rows).shape[1])


@attrs.frozen(eq=False)
class Embedding(FittedTransform):
    """The base class of fitted `Embed` transforms."""

    model: PretrainedModel
    device: str
    source: str  # The text column's name, or "" for images.
    width: int = attrs.field(default=0, kw_only=True)  # The embedding dimension.

    def apply(self, rows: Rows) -> Rows:
        vectors = self.compute_vectors(rows).reshape(len(rows), self.width)
        norms = np.linalg.norm(vectors, axis=1, keepdims=True)
        return Rows(vectors / np.where(norms > 0, norms, 1), self._output_columns)

    def compute_vectors(self, rows: Rows) -> Array:
        """Return the unnormalised embedding of each row."""
        raise NotImplementedError

    def _compute_with_cache(
        self, inputs: Sequence[Any], modality: str, load_encoder: Callable[..., Encoder], *options: Any
    ) -> Array:
        """Return a vector for each input. The encoder is loaded, with `options`, only on a cache miss."""
        keys = list(map(_hash_input, inputs))
        with _cache_lock:
            cache = _get_embedding_cache(self.model, modality, options, CacheDirectory.from_environment())
            vectors = cache.read_vectors(set(keys))
            missing_inputs = {key: item for key, item in zip(keys, inputs, strict=True) if key not in vectors}
            if missing_inputs:
                encoder = load_encoder(self.model, self._select_device(), *options)
                vectors |= _encode_in_batches(encoder, missing_inputs, modality, cache)
        return np.array([vectors[key] for key in keys], np.float64)

    def _select_device(self) -> str:
        """Fall back to the CPU, so that a model fitted on a GPU also predicts without one."""
        try:
            return _resolve_torch_device(self.device)
        except LusiError, ModuleNotFoundError:
            return "cpu"

    @cached_property
    def _output_columns(self) -> tuple[Column, ...]:
        prefix = f"{self.source} embedding".strip()
        return tuple(Column(f"{prefix} {index}", source=self.source) for index in range(self.width))


@attrs.frozen(eq=False)
class TextEmbedding(Embedding):
    """Embeds a text column. `prompt` is prepended to each text; None selects the model's default."""

    prompt: str | None = None

    def compute_vectors(self, rows: Rows) -> Array:
        return self._compute_with_cache(list(rows[self.source]), "texts", load_text_encoder, self.prompt)


@attrs.frozen(eq=False)
class ImageEmbedding(Embedding):
    """Embeds images whose pixel values range from `black` to `white`.

    `pool_feature_map` averages the feature map of a model that has neither a pooler nor tokens. It is False
    only in files saved before release 1.2.0, which use the map's first channel.
    """

    black: float
    white: float
    pool_feature_map: bool = False

    def compute_vectors(self, rows: Rows) -> Array:
        images = list(map(self._convert_to_rgb, rows.pixels()))
        return self._compute_with_cache(images, "images", load_image_encoder, self.pool_feature_map)

    def _convert_to_rgb(self, image: Array) -> Array:
        """Return `image` as 8-bit RGB. Missing pixels become black."""
        if (image.dtype, self.black, self.white) != (np.uint8, 0, 255):
            intensities = np.nan_to_num((image.astype(np.float64) - self.black) / (self.white - self.black))
            image = np.round(255 * intensities.clip(0, 1)).astype(np.uint8)
        return image if image.ndim == 3 else np.repeat(image[..., None], 3, axis=2)


def _resolve_torch_device(device: str) -> str:
    """Return PyTorch's name for `device`, or raise `LusiError` if it is unavailable. float32 suffices."""
    if (name := device.removeprefix("torch-")) != "cpu":
        from lusi_engine.linalg import TorchBackend

        TorchBackend.from_device_name(name)
    return name


def _infer_pixel_range(pixels: Array) -> tuple[float, float]:
    """Return (0, 1) or (0, 255) if `pixels` cover much of that range, or else their minimum and maximum."""
    minimum, maximum = float(np.nanmin(pixels)), float(np.nanmax(pixels))
    for white in (1.0, 255.0):
        if minimum >= 0 and white / 4 < maximum <= white:
            return 0.0, white
    return minimum, maximum if maximum > minimum else minimum + 1


def _hash_input(item: str | Array) -> bytes:
    if isinstance(item, str):
        return hashlib.sha256(item.encode(errors="replace")).digest()
    return hashlib.sha256(repr(item.shape).encode() + item.tobytes()).digest()


def _encode_in_batches(
    encoder: Encoder, inputs: dict[bytes, Any], modality: str, cache: _EmbeddingCache
) -> dict[bytes, Array]:
    """Return the vector of each input by its key, and write the vectors to `cache`."""
    keys = sorted(inputs, key=lambda key: len(inputs[key]))  # A batch is padded to its longest input.
    batches = make_slices(len(keys), _BATCH_SIZE)
    vectors: dict[bytes, Array] = {}
    unsaved_vectors: dict[bytes, Array] = {}
    try:
        with show_progress(len(batches) > 1):
            for batch in track_progress(batches, f"Embedding {len(keys):,} {modality}", len(batches)):
                batch_vectors = encoder([inputs[key] for key in keys[batch]]).astype(np.float32)
                unsaved_vectors.update(zip(keys[batch], batch_vectors, strict=True))
                if len(unsaved_vectors) >= _MAX_COUNT_PER_FILE:
                    cache.write_vectors(unsaved_vectors)
                    vectors |= unsaved_vectors
                    unsaved_vectors = {}
    finally:  # The next fit reuses the vectors that an interrupted one computed.
        cache.write_vectors(unsaved_vectors)
    return vectors | unsaved_vectors


class _EmbeddingCache:
    """The vectors of one encoder by input hash, in memory and in the result cache's directory.

    The encoder's files share a name prefix, and are evicted like any other cached result.
    """

    def __init__(
        self, model: PretrainedModel, modality: str, options: tuple[Any, ...], directory: CacheDirectory
    ) -> None:
        self._directory = directory
        self._title = f"Embeddings of {modality} by {model.name}"
        self._file_prefix = compute_fingerprint((_CACHE_VERSION, model.revision, modality, options))[:32]
        self._in_memory_vectors: dict[bytes, Array] = {}

    def read_vectors(self, keys: set[bytes]) -> dict[bytes, Array]:
        """Return the cached vectors among `keys`. Unreadable files are skipped."""
        vectors = {key: self._in_memory_vectors[key] for key in keys if key in self._in_memory_vectors}
        pattern = self._directory.get_entry_path(f"{self._file_prefix}*")
        should_read_files = len(vectors) < len(keys) and self._directory.max_bytes
        for path in pattern.parent.glob(pattern.name) if should_read_files else ():
            with suppress(OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile), np.load(path) as file:
                indices = {key.tobytes(): index for index, key in enumerate(file["keys"])}
                if matches := list((keys & indices.keys()) - vectors.keys()):
                    matched_vectors = file["vectors"][[indices[key] for key in matches]]
                    vectors.update(zip(matches, matched_vectors, strict=True))
                    path.touch()
        self._store_in_memory(vectors)
        return vectors

    def write_vectors(self, vectors: dict[bytes, Array]) -> None:
        self._store_in_memory(vectors)
        if len(vectors) < _MIN_COUNT_PER_FILE or not self._directory.max_bytes:
            return
        keys = np.frombuffer(b"".join(vectors), np.uint8).reshape(len(vectors), -1)
        with suppress(LusiError):  # An unwritable cache only costs time.
            make_directory(self._directory.path)
            path = self._directory.get_entry_path(self._file_prefix + compute_fingerprint(keys)[:32])
            with write_atomically(path, private=True) as temporary_path:
                with temporary_path.open("wb") as file:
                    np.savez(file, keys=keys, vectors=np.array(list(vectors.values())))
                with zipfile.ZipFile(temporary_path, "a") as archive:
                    archive.writestr(TITLE_MEMBER, self._title)
            self._directory.evict_entries()

    def _store_in_memory(self, vectors: dict[bytes, Array]) -> None:
        if len(self._in_memory_vectors) > _MAX_IN_MEMORY_COUNT:
            self._in_memory_vectors.clear()
        self._in_memory_vectors.update(vectors)


_get_embedding_cache = lru_cache(maxsize=2)(_EmbeddingCache)
