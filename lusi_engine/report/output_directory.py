"""The files of `lusi run --out`: results, models, provenance, resolved pipeline and report.

Each file is written atomically.
"""

import csv
import hashlib
import io
import json
import platform
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
lazy import tomli_w

from lusi_engine.component import KeyPath, iterate_paths
from lusi_engine.errors import LusiError
from lusi_engine.exhibits import CriticalDifference
from lusi_engine.files import escape_formula, make_directory, write_text
from lusi_engine.pipeline.builder import to_toml
from lusi_engine.pipeline.document import PipelineDocument
from lusi_engine.pipeline.resolve import read_sweep
from lusi_engine.plugins.discovery import find_imported_modules
from lusi_engine.plugins.registry import ENGINE_DISTRIBUTION
from lusi_engine.results import Results, make_names_unique, to_json_value
lazy from lusi_engine.report.charts import render_svg
lazy from lusi_engine.report.pages import render_run_report
lazy from lusi_engine.storage import save_model
lazy from lusi_engine.storage.outputs import check_outputs, infer_output_format

if TYPE_CHECKING:
    from lusi_engine.pipeline.resolve import Pipeline

REPORT_FILE, JSON_FILE, CSV_FILE, PIPELINE_FILE, PROVENANCE_FILE = (
    "report.html",
    "results.json",
    "results.csv",
    "resolved.toml",
    "run.json",
)
_TEXT_SUFFIXES = (".csv", ".md", ".tex", ".txt")
_OUTPUT_NAME = re.compile(r"results\.csv|(figures|models|paper|tables)/[\w-]+\.\w+")


def list_input_paths(pipeline: Pipeline) -> list[Path]:
    """Return the pipeline file, its includes, its local plugins and their modules, and each path
    parameter.
    """
    plugins = pipeline.registry.local_files
    sibling_modules = [
        Path(file) for plugin in plugins for file in find_imported_modules(plugin.parent).values()
    ]
    paths = [
        pipeline.document.path,
        *(document.path for document in pipeline.document.included),
        *plugins,
        *sibling_modules,
        *(path for _, path in iterate_path_parameters(pipeline)),
    ]
    return list(dict.fromkeys(path.resolve() for path in paths))


def iterate_path_parameters(pipeline: Pipeline) -> Iterator[tuple[str, Path]]:
    """Yield the name and value of each path parameter, over all runs of a sweep."""
    return iterate_paths([pipeline.nodes, *(point.nodes for point in pipeline.points)])


def build_provenance(pipeline: Pipeline) -> dict[str, Any]:
    """Return what is needed to reproduce a run: the hashes of its inputs and the versions of its software."""
    return {
        "made": datetime.now(UTC).isoformat(timespec="seconds"),
        "platform": f"{platform.system()} {platform.machine()}",
        "versions": {"python": platform.python_version(), **_collect_versions(pipeline)},
        "inputs": [{"path": str(path), "sha256": _hash_path(path)} for path in list_input_paths(pipeline)],
    }


def _hash_path(path: Path) -> str | None:
    """Return the SHA-256 of a file, or of the names and hashes of a directory's files. A pipe gives None."""
    if path.is_dir():
        listing = [
            (file.relative_to(path).as_posix(), _hash_path(file))
            for file in sorted(path.rglob("*"))
            if file.is_file()
        ]
        return hashlib.sha256(repr(listing).encode()).hexdigest()
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _collect_versions(pipeline: Pipeline) -> dict[str, str]:
    """Return the versions of the installed plugins and the engine's requirements.

    An extra counts if it was imported.
    """
    versions = {
        provider.name: provider.version for provider in pipeline.registry.modules if not provider.path
    }
    for requirement in metadata.requires(ENGINE_DISTRIBUTION) or ():
        name = re.split(r"[^\w.-]", requirement)[0]
        if "extra ==" not in requirement or name in sys.modules:
            for distribution in metadata.distributions(name=name):
                with suppress(metadata.MetadataNotFound):  # A leftover directory of an uninstalled version.
                    versions[distribution.name] = distribution.version
    return versions


def format_resolved_pipeline(pipeline: Pipeline) -> str:
    """Return the pipeline as TOML that reproduces its results from any directory.

    `--set` is applied, paths are absolute and defaults are explicit. A sweep omits the defaults, since it may
    replace a component with one that lacks those parameters.
    """

    document = pipeline.document
    if (sweep := read_sweep(attrs.evolve(document, settings={}), [])) is None:
        return to_toml(pipeline.nodes, pipeline.registry)
    grid = {axis[0].name: [setting.value for setting in axis] for axis in sweep.grid}
    variants = {
        name: {setting.name: setting.value for setting in settings}
        for name, settings in sweep.variants.items()
    }
    swept = {name for table in (grid, *variants.values()) for name in table}
    for name, value in document.settings.items():
        if any(f"{name}.".startswith(f"{other}.") for other in swept):  # The setting applies to every run.
            grid[name] = [value]
            for table in variants.values():
                table.pop(name, None)
    parts = {"pick": sweep.pick, "grid": grid, "variants": variants}
    tables = document.tables | {"sweep": {name: part for name, part in parts.items() if part}}
    tables.pop("include", None)
    if plugins := pipeline.registry.local_files:
        tables["plugins"] = list(map(str, plugins))
    path_keys = {name for name, _ in iterate_path_parameters(pipeline)}
    return tomli_w.dumps(_make_paths_absolute(tables, (), False, path_keys, document))


def _make_paths_absolute(
    value: Any, key_path: KeyPath, is_path: bool, path_keys: set[str], document: PipelineDocument
) -> Any:
    if isinstance(value, dict):
        return {
            name: _make_paths_absolute(
                item, (*key_path, name), name.rpartition(".")[2] in path_keys, path_keys, document
            )
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [
            _make_paths_absolute(item, (*key_path, index), is_path, path_keys, document)
            for index, item in enumerate(value)
        ]
    if is_path and isinstance(value, str):
        return str((document.find_directory(key_path) / Path(value).expanduser()).resolve())
    return value


def prepare_output_directory(output_directory: Path, pipeline: Pipeline) -> None:
    """Create `output_directory` before the run, unless writing there would modify an input."""
    inputs = list_input_paths(pipeline)
    for source in inputs:
        if source.is_dir() and output_directory.resolve().is_relative_to(source.resolve()):
            raise LusiError(
                f"{output_directory} lies in {source}, which the pipeline reads. Write to another directory."
            )
    _check_output_files(
        [
            output_directory / name
            for name in (REPORT_FILE, JSON_FILE, CSV_FILE, PIPELINE_FILE, PROVENANCE_FILE)
        ],
        inputs,
    )
    make_directory(output_directory)


def write_report(output_directory: Path, pipeline: Pipeline, results: Results) -> Path:
    """Write all output files and return the report's path.

    Results are written first, to survive a later failure.
    """

    prepare_output_directory(output_directory, pipeline)
    tables = results.to_json(details=True)
    main_rows = tables.pop("results", [])
    texts = {
        JSON_FILE: _format_json(results.to_json()),
        **({CSV_FILE: _format_csv(main_rows)} if main_rows else {}),
        PIPELINE_FILE: format_resolved_pipeline(pipeline),
        **{name: _format_csv(rows) for name, rows in _assign_file_names("tables", tables, ".csv").items()},
        **_collect_paper_files(results),
    }
    models = _assign_file_names("models", results.models, ".lusi")
    _check_output_files([output_directory / name for name in (*texts, *models)], list_input_paths(pipeline))
    for parent in {(output_directory / name).parent for name in (*texts, *models)}:
        make_directory(parent)
    previous_files = _list_unchanged_outputs(output_directory)
    for name, text in texts.items():
        write_text(output_directory / name, text)
    unsaved = {}
    for name, model in models.items():
        try:
            save_model(model, output_directory / name, pipeline.registry)
        except LusiError as error:
            if isinstance(error.__context__, OSError):
                raise
            unsaved[name] = str(error)
    files = [*texts, *(name for name in models if name not in unsaved)]
    inputs = set(list_input_paths(pipeline))
    for path in previous_files:
        is_rewritten = any(path.samefile(output_directory / name) for name in files)
        if not is_rewritten and path.resolve() not in inputs:
            path.unlink()
    record = build_provenance(pipeline) | {"data": results.data, "files": files, "unsaved_models": unsaved}
    write_text(output_directory / PROVENANCE_FILE, _format_json(record))
    write_text(
        output_directory / REPORT_FILE, render_run_report(pipeline, results, record, texts[PIPELINE_FILE])
    )
    return output_directory / REPORT_FILE


def _collect_paper_files(results: Results) -> dict[str, str]:
    """Return the text of `results.files` and of the critical-difference diagrams, by output path."""
    diagrams = make_names_unique(
        (f"{figure.section}-{figure.title}", figure)
        for figure in results.exhibits
        if isinstance(figure, CriticalDifference)
    )
    texts = {
        name: render_svg(figure) for name, figure in _assign_file_names("figures", diagrams, ".svg").items()
    }
    for suffix in dict.fromkeys(Path(name).suffix for name in results.files):
        if suffix not in _TEXT_SUFFIXES:
            raise LusiError(
                f"A name in `Results.files` must end with {', '.join(_TEXT_SUFFIXES)}, not {suffix!r}."
            )
        selected = {
            name.removesuffix(suffix): text for name, text in results.files.items() if name.endswith(suffix)
        }
        texts |= _assign_file_names("paper", selected, suffix)
    return texts


def _list_unchanged_outputs(output_directory: Path) -> list[Path]:
    """Return the files that the previous run recorded in `output_directory`, unless modified since."""
    provenance_path = output_directory / PROVENANCE_FILE
    try:
        names = list(json.loads(provenance_path.read_bytes())["files"])
    except OSError, ValueError, LookupError, TypeError:
        return []
    paths = {output_directory / name for name in names if _OUTPUT_NAME.fullmatch(str(name))}
    end_time = provenance_path.stat().st_mtime_ns
    return [path for path in paths if path.is_file() and path.stat().st_mtime_ns <= end_time]


def _check_output_files(paths: Iterable[Path], inputs: list[Path]) -> None:
    check_outputs(((path, infer_output_format(path)) for path in paths), inputs, creates_directories=True)


def _assign_file_names(subdirectory: str, items: dict[str, Any], suffix: str) -> dict[str, Any]:
    """Return `items` keyed by unique, safe file names in `subdirectory`."""
    stems = make_names_unique(
        (re.sub(r"[^\w-]", "_", name)[:48] or "_", item) for name, item in items.items()
    )
    return {f"{subdirectory}/{stem}{suffix}": item for stem, item in stems.items()}


def _format_json(tree: Any) -> str:
    return json.dumps(to_json_value(tree), indent=2) + "\n"


def _format_csv(rows: list[dict[str, Any]]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row))
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")  # On Windows, the file adds \r.
    writer.writerow(map(_format_csv_cell, names))
    writer.writerows([_format_csv_cell(row.get(name)) for name in names] for row in rows)
    return text.getvalue()


def _format_csv_cell(value: Any) -> Any:
    if isinstance(value, dict | list):
        return json.dumps(value)
    return escape_formula(value) if isinstance(value, str) else value
