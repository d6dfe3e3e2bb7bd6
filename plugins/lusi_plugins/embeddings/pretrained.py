"""Identifies a pretrained model and locates its files. Only `resolve_model` downloads."""

import hashlib
import importlib.util
import os
import re
import shlex
from contextlib import suppress
from functools import cache
from pathlib import Path

import attrs

from lusi_engine import LusiError
from lusi_engine.cache import CacheDirectory, compute_fingerprint
from lusi_engine.files import iterate_visible_files, make_directory, write_text

_FILE_PATTERNS = ("*.json", "*.safetensors", "*.txt", "*.model")  # Excludes code and pickles.
_DIRECTORY_VARIABLE = "LUSI_EMBED_FOLDER"
_HUB_NAME_PATTERN = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_REQUIRED_PACKAGES = ("torch", "transformers", "sentence_transformers")

_directories_by_revision: dict[str, str] = {}  # Used when the cache directory is not writable.
_hub_models: dict[tuple[str, str | None], PretrainedModel] = {}  # By name and requested revision.


@attrs.frozen
class PretrainedModel:
    """A reference to a pretrained model.

    For a hub model, `revision` is the commit. For a local one, `name` is the directory's base name and
    `revision` is a hash of its files.
    """

    name: str
    revision: str
    on_hub: bool

    def find_directory(self) -> Path:
        """Return the model's local directory. A model file is untrusted, so nothing is downloaded."""
        _check_required_packages()
        return self._find_hub_snapshot() if self.on_hub else self._find_local_directory()

    def _find_hub_snapshot(self) -> Path:
        from huggingface_hub import snapshot_download

        if not (_HUB_NAME_PATTERN.fullmatch(self.name) and re.fullmatch("[0-9a-f]{40}", self.revision)):
            raise LusiError(
                f"{self.name!r} at revision {self.revision!r} is not a valid hub model. Fit the model again."
            )
        with suppress(OSError, ValueError):
            snapshot = snapshot_download(
                self.name, revision=self.revision, allow_patterns=list(_FILE_PATTERNS), local_files_only=True
            )
            # The hub client also returns a snapshot that is only partly downloaded.
            if _has_config(directory := Path(snapshot)) and any(directory.rglob("*.safetensors")):
                return directory
        include_options = (word for pattern in _FILE_PATTERNS for word in ("--include", pattern))
        command = shlex.join(["hf", "download", self.name, "--revision", self.revision, *include_options])
        raise LusiError(
            f"This model requires the pretrained model {self.name} at revision {self.revision}, which is "
            f"missing or incomplete in the hub cache. Only a fit downloads it automatically. Run: {command}"
        )

    def _find_local_directory(self) -> Path:
        candidates = [os.environ.get(_DIRECTORY_VARIABLE), _directories_by_revision.get(self.revision)]
        with suppress(OSError):
            candidates.append(_get_location_file(self.revision).read_text(encoding="utf-8"))
        for directory in map(Path, filter(None, candidates)):
            if directory.is_dir() and _hash_directory(directory) == self.revision:
                return directory
        raise LusiError(
            f"This model requires the pretrained model from the directory {self.name!r} at revision "
            f"{self.revision[:12]!r}. Set {_DIRECTORY_VARIABLE} to an unchanged copy."
        )


def resolve_model(model: str | Path, revision: str | None = None) -> PretrainedModel:
    """Return a reference to `model`, a directory or a hub name. Download a hub model's missing files."""
    _check_required_packages()
    if (directory := Path(model).expanduser()).is_dir() and str(model):
        return _register_directory(directory.resolve(), revision)
    if isinstance(model, Path) or not _HUB_NAME_PATTERN.fullmatch(model):
        raise LusiError(f"{str(model)!r} is neither a directory nor a Hugging Face hub name, owner/model.")
    if (model, revision) not in _hub_models:  # All folds of a run must use the same commit.
        resolved = _download_model(model, revision)
        _hub_models[model, revision] = _hub_models[model, resolved.revision] = resolved
    return _hub_models[model, revision]


def check_weight_format(name: str, directory: Path) -> None:
    """Reject a model without safetensors weights, as loading pickled weights can execute code."""
    files = list(iterate_visible_files(directory))
    safe_directories = {path.parent for path in files if path.suffix == ".safetensors"}
    pickle_directories = {path.parent for path in files if path.name == "pytorch_model.bin"}
    if not safe_directories or pickle_directories - safe_directories:
        raise LusiError(
            f"{name} has no weights in the safetensors format, and other formats can execute code. "
            "Use another model, or convert its weights."
        )


def summarise_error(error: Exception) -> str:
    """Return the first line of the message of `error`, without its final full stop."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300].rstrip(". ")


def _download_model(name: str, revision: str | None) -> PretrainedModel:
    """Only the hub can tell whether a cached snapshot is complete. Offline, the client uses its cache."""
    from huggingface_hub import snapshot_download

    try:
        snapshot = snapshot_download(
            name, revision=revision, allow_patterns=list(_FILE_PATTERNS), max_workers=1
        )
    except Exception as error:  # Hub, HTTP client and disk errors have no common base class.
        raise LusiError(
            f"There is no directory {name!r}, and downloading it from the Hugging Face hub failed "
            f"({summarise_error(error)}). Check the name and the connection, or pass a local directory."
        ) from error
    check_weight_format(name, Path(snapshot))
    return PretrainedModel(name, Path(snapshot).name, on_hub=True)


def _register_directory(directory: Path, revision: str | None) -> PretrainedModel:
    """Record the path of `directory` in the cache, because a model file stores no local paths."""
    if not _has_config(directory):
        raise LusiError(
            f"{directory} contains no pretrained model: config.json is missing. Pass the model's directory."
        )
    actual_revision = _hash_directory(directory)
    if revision not in (None, actual_revision):
        raise LusiError(f"The files in {directory} have the revision {actual_revision}, not {revision}.")
    if _directories_by_revision.get(actual_revision) != str(directory):
        _directories_by_revision[actual_revision] = str(directory)
        location_file = _get_location_file(actual_revision)
        with suppress(LusiError):
            make_directory(location_file.parent)
            write_text(location_file, str(directory))
    return PretrainedModel(directory.name, actual_revision, on_hub=False)


def _has_config(directory: Path) -> bool:
    return any((directory / name).is_file() for name in ("config.json", "modules.json"))


def _get_location_file(revision: str) -> Path:
    """Return the cache file that stores the path of the local model with this revision."""
    return CacheDirectory.from_environment().path / "model-folders" / compute_fingerprint(revision)


def _hash_directory(directory: Path) -> str:
    return compute_fingerprint(
        [
            (path.relative_to(directory).as_posix(), _hash_file(path, path.stat().st_mtime_ns))
            for path in iterate_visible_files(directory)
            if any(map(path.match, _FILE_PATTERNS))
        ]
    )


@cache
def _hash_file(path: Path, modification_time: int) -> str:
    """`modification_time` is only part of the memoisation key."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _check_required_packages() -> None:
    if not all(map(importlib.util.find_spec, _REQUIRED_PACKAGES)):
        raise LusiError('Pretrained models require the embed extra: pip install "lusi-engine[embed]".')
