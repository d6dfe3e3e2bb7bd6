"""Image files in one directory per class. Pixels are on the 8-bit scale, unless the file stores floats."""

import struct
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import attrs
import numpy as np
lazy from PIL import Image, ImageOps

from lusi_engine import Array, Dataset, LusiError, Rows, key, limits
from lusi_engine.data import ImageShape, convert_channels, drop_redundant_channels
from lusi_engine.kinds import NO_LABEL, Batch, find_class_indices
from lusi_engine.progress import track_progress
from lusi_plugins.data import IMAGE_FORMATS
from lusi_plugins.data.arrays import BATCH_CELLS, ArraySource, ArraySplit, match_model_columns
from lusi_plugins.data.formats.source import wrap_read_errors

if TYPE_CHECKING:
    from lusi_engine.fitting import Model


_SCALE_16_TO_8_BITS = 257  # 65,535 / 255.

_TRAINING, _VALIDATION, _TEST = {"train", "training"}, {"val", "valid", "validation"}, {"test", "testing"}
_SPLITS = _TRAINING | _VALIDATION | _TEST


def _read_images_as(paths: Sequence[Path], shape: ImageShape) -> Array:
    """Read the images at `paths`, converted to the size and channels of `shape`."""
    return convert_channels(_stack_images(paths, (shape[0], shape[1]), colour=len(shape) == 3), shape)


def _read_images(paths: Sequence[Path], size: tuple[int, int] | None) -> Array:
    """Read the images at `paths`, in colour if any of them has colour."""
    return drop_redundant_channels(_stack_images(paths, size, colour=True))


def _stack_images(paths: Sequence[Path], size: tuple[int, int] | None, colour: bool) -> Array:
    height, width = size or _read_image(paths[0], None, colour).shape[:2]
    if height * width > limits.IMAGE_PIXELS:
        raise LusiError(
            f"Images of {height:,} × {width:,} are past the limit of {limits.IMAGE_PIXELS:,} pixels. "
            "Set `size` to a smaller one, such as [64, 64]."
        )
    images, max_image_bytes = [], 0
    for path in track_progress(paths, "Reading images", len(paths)):
        images.append(image := _read_image(path, size, colour))
        if image.shape[:2] != (height, width):
            raise LusiError(
                f"{path} is {image.shape[0]} × {image.shape[1]}, and {paths[0]} is {height} × {width}. "
                "Set `size` to resize them all."
            )
        if image.nbytes > max_image_bytes:
            max_image_bytes = image.nbytes
            required_bytes = 2 * len(paths) * max_image_bytes
            limits.check_memory(f"Reading {len(paths):,} images", required_bytes, "Set a smaller `size`.")
    if any(image.ndim == 3 for image in images):
        images = [np.broadcast_to(np.atleast_3d(image), (height, width, 3)) for image in images]
    return np.stack(images)


def _read_image(path: Path, size: tuple[int, int] | None, colour: bool) -> Array:
    errors = (ValueError, SyntaxError, Image.DecompressionBombError, Image.DecompressionBombWarning)
    with wrap_read_errors(path, *errors), warnings.catch_warnings():
        warnings.simplefilter("error", Image.DecompressionBombWarning)
        warnings.filterwarnings("ignore", "(possibly )?corrupt exif|truncated file read", UserWarning)
        with Image.open(path, formats=list(dict.fromkeys(IMAGE_FORMATS.values()))) as file:
            file.load()
            with suppress(struct.error, SyntaxError, TypeError, ValueError):  # Corrupt EXIF data is ignored.
                ImageOps.exif_transpose(file, in_place=True)
            image = file.copy()
        if image.mode.startswith("I"):  # Not rounded: a 10-bit or 12-bit sensor uses only the low bits.
            pixels = np.asarray(image).astype(np.float32)
            if "transparency" in image.info:
                pixels[pixels == image.info["transparency"]] = 255 * _SCALE_16_TO_8_BITS
            image = Image.fromarray(pixels / _SCALE_16_TO_8_BITS)
        elif image.mode != "F":
            mode = "RGB" if colour and Image.getmodebase(image.mode) != "L" else "L"
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            image = image.convert(mode)
        elif not np.isfinite(np.asarray(image)).all():
            raise ValueError("it has pixels that are not finite. Fill them with the background")
        return np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR) if size else image)


@attrs.frozen
class ImageFile:
    path: Path
    label: str = ""  # Empty for an image outside the class directories.
    is_test: bool = False


@attrs.frozen
class ImageDirectory(ArraySource):
    """Images in one subdirectory per class, optionally inside train and test directories.

    Colour is preserved, and transparent pixels become white. Images outside the class directories are
    unlabelled.
    """

    training_only_parameters: ClassVar[tuple[str, ...]] = ("classes", "size")

    path: Path = key(doc="The directory. For prediction, it may also be one image.")
    size: tuple[int, int] | None = key(None, at_least=1, doc="Resize every image to this height and width.")

    def read_splits(self) -> Sequence[ArraySplit]:
        labelled = sorted(
            (entry for entry in self._list_images()[0] if entry.label), key=lambda entry: entry.is_test
        )
        if not labelled:
            raise LusiError(
                f"{self.path} has no subdirectories of images. Put each class in a separate subdirectory."
            )
        images = _read_images([entry.path for entry in labelled], self.size)
        labels = np.array([entry.label for entry in labelled])
        training_count = sum(not entry.is_test for entry in labelled) or len(labelled)
        return [
            (images[part], labels[part])
            for part in (slice(training_count), slice(training_count, None))
            if len(labels[part])
        ]

    def load(self) -> Dataset:
        data = super().load()
        entries, notes = self._list_images()
        if (
            unlabelled_paths := [entry.path for entry in entries if not entry.label]
        ) and data.rows.image_shape:
            notes.append(
                f"Images in no class directory: {len(unlabelled_paths):,}. They can serve as a universum."
            )
            data = attrs.evolve(
                data, unlabelled=Rows.from_images(_read_images_as(unlabelled_paths, data.rows.image_shape))
            )
        if data.rows.values.dtype.kind == "f":
            notes.append("The images have more than 8 bits, and keep all their levels.")
        return attrs.evolve(data, notes=(*data.notes, *notes))

    def load_rows(self) -> Rows:
        if self.classes:
            return self.load().rows
        return Rows.from_images(_read_images([entry.path for entry in self._list_images()[0]], self.size))

    def batches(self, model: Model, carry: tuple[str, ...] = ()) -> Iterator[Batch]:
        """Yield batches for `model`.

        The file name is always carried, since nothing else identifies an image.
        """
        if model.image_shape is None:
            raise LusiError(f"The model takes a table, and {self.path} is a directory or an image.")
        if set(carry) - {"file"}:
            raise LusiError("Images have one column to carry, which is named file.")
        entries, batch_size = self._list_images()[0], BATCH_CELLS // len(model.columns) + 1
        for start in range(0, len(entries), batch_size):
            paths = [entry.path for entry in entries[start : start + batch_size]]
            labels = np.array([entry.label for entry in entries[start : start + batch_size]])
            rows = match_model_columns(Rows.from_images(_read_images_as(paths, model.image_shape)), model)
            files = [
                path.name if path == self.path else path.relative_to(self.path).as_posix() for path in paths
            ]
            indices = np.where(labels == "", NO_LABEL, find_class_indices(labels, model.classes))
            yield Batch(rows, indices if len(model.classes) else None, {"file": np.array(files)})

    def _list_images(self) -> tuple[list[ImageFile], list[str]]:
        """Return the image files, and notes on validation directories and skipped files."""
        if self.path.is_file():
            return [ImageFile(self.path)], []
        with wrap_read_errors(self.path):
            files = [path.relative_to(self.path) for path in _walk_files(self.path)]
        path_parts = [file.parts for file in files if file.suffix.lower() in IMAGE_FORMATS]
        if not path_parts:
            raise LusiError(
                f"{self.path} holds no images. Their names must end in {', '.join(IMAGE_FORMATS)}."
            )
        splits = _find_split_directories(path_parts)
        test_splits = splits & _TEST or splits & _VALIDATION
        entries = []
        for parts in path_parts:
            inner = parts if not splits else parts[1:] if parts[0].lower() in splits else ()
            label = inner[0] if len(inner) > 1 else ""
            entries.append(ImageFile(self.path.joinpath(*parts), label, parts[0].lower() in test_splits))
        notes = [
            f"The images in {name}/ are {'the test set' if name in test_splits else 'trained on too'}."
            for name in sorted(splits & _VALIDATION)
        ]
        if skipped := Counter(
            file.suffix or file.name for file in files if file.suffix.lower() not in IMAGE_FORMATS
        ):
            suffix_counts = ", ".join(f"{suffix} ({count:,})" for suffix, count in skipped.most_common(5))
            notes.append(f"Skipped files that are not read as images: {suffix_counts}.")
        return entries, notes


def _find_split_directories(path_parts: Sequence[tuple[str, ...]]) -> set[str]:
    """Return the top-level directories that are splits. A class may itself be named train."""
    tops = {parts[0].lower() for parts in path_parts if len(parts) > 1}
    nested = {parts[0].lower() for parts in path_parts if len(parts) > 2} & _SPLITS
    return nested if tops <= _SPLITS or len(nested) > 1 else set()


def _walk_files(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the non-hidden files in sorted order.

    Symbolic links are followed unless they lead to an ancestor.
    """
    ancestors |= {directory.resolve()}
    for path in sorted(directory.iterdir(), key=lambda path: path.name):
        if path.name.startswith((".", "__MACOSX")):
            continue
        if not path.is_dir():
            yield path
        elif not any(ancestor.is_relative_to(path.resolve()) for ancestor in ancestors):
            yield from _walk_files(path, ancestors)
