"""`lusi examples`: copy the example pipelines to a directory."""

import argparse
from importlib.metadata import files
from pathlib import Path

from lusi_engine.errors import LusiError
from lusi_engine.files import make_directory, write_atomically
from lusi_engine.plugins.discovery import ENGINE_DISTRIBUTION


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "output_directory",
        nargs="?",
        type=Path,
        default=Path("pipelines"),
        help="the output directory (default: pipelines)",
    )


def main(options: argparse.Namespace) -> None:
    contents = {
        options.output_directory / source.name: source.read_bytes() for source in find_example_files()
    }
    for path, content in contents.items():
        if path.exists() and not (path.is_file() and path.read_bytes() == content):
            raise LusiError(f"{path} exists and differs from the example. Specify another directory.")
    make_directory(options.output_directory)
    for path, content in contents.items():
        if not path.exists():
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(content)
        print(path)


def find_example_files() -> list[Path]:
    """Return the example pipelines: from the root of a source checkout, or from a wheel's data files."""
    checkout = Path(__file__).parents[2]
    if (checkout / "pyproject.toml").is_file() and (checkout / "pipelines").is_dir():
        paths = list((checkout / "pipelines").iterdir())
    else:
        paths = [
            Path(str(file.locate()))
            for file in files(ENGINE_DISTRIBUTION) or ()
            if file.parent.name == "pipelines"
        ]
    if not (example_paths := sorted(path for path in paths if path.is_file())):
        raise LusiError("This installation lacks the example pipelines. Reinstall lusi-engine.")
    return example_paths
