"""`lusi new-plugin`: generate a plugin package from a template."""

import argparse
import re
import shlex
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from lusi_engine.errors import LusiError
from lusi_engine.files import make_directory, write_text
from lusi_engine.plugins.registry import get_installed_registry

_TEMPLATE_CLASS_NAMES = {
    "predicate": "Ring",
    "kernel": "InverseMultiquadric",
    "solver": "Spectral",
    "knowledge": "Bands",
    "transform": "Winsorise",
    "v": "Thresholds",
    "calibration": "Power",
    "classifier": "Centroids",
    "data": "Checkerboard",
    "split": "Extrapolation",
    "evaluate": "Profile",
    "metric": "ConfidentErrors",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", type=Path, metavar="NAME", help="the new directory, such as my-rules")
    parser.add_argument(
        "--kind",
        choices=list(_TEMPLATE_CLASS_NAMES),
        default="predicate",
        help="the kind of component to generate",
    )


def main(options: argparse.Namespace) -> None:
    directory: Path = options.name
    kind: str = options.kind
    stem = re.sub(r"^lusi[-_]", "", directory.name, flags=re.IGNORECASE)
    if not re.fullmatch(r"[A-Za-z]([\w-]{0,60}[A-Za-z0-9])?", stem, re.ASCII):
        raise LusiError(
            f"{directory.name!r} cannot name a package. Use letters, digits, - and _, "
            "with a letter first and a letter or digit last."
        )
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise LusiError(f"{directory} already exists. Choose another name.")
    identifier = re.sub(r"[-_]+", "_", stem).lower()
    # The prefix prevents the package from shadowing an unrelated one, such as numpy.
    variables = {
        "distribution": f"lusi-{stem}",
        "package": f"lusi_{identifier}",
        "use": f"{kind}.{identifier}",
    }
    variables |= {"kind": kind, "class_name": _TEMPLATE_CLASS_NAMES[kind]}
    registry = get_installed_registry()
    if variables["use"] in registry.registrations or registry.find_provider(variables["package"]):
        raise LusiError(f"An installed plugin already has the name {identifier!r}. Choose another name.")
    templates = Environment(
        loader=PackageLoader(__package__, "plugin_template"),
        undefined=StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
    )
    for template, path in {
        "pyproject.toml": "pyproject.toml",
        "README.md": "README.md",
        f"{kind}/pipeline.toml": "pipeline.toml",
        "init.py": f"src/{variables['package']}/__init__.py",
        f"{kind}/component.py": f"src/{variables['package']}/{kind}.py",
        f"{kind}/test.py": f"tests/test_{kind}.py",
    }.items():
        make_directory((directory / path).parent)
        write_text(directory / path, templates.get_template(f"{template}.jinja").render(variables))
    print(f"Wrote the package {variables['distribution']}, which provides {variables['use']}. Next:\n")
    print(
        f"  cd {shlex.quote(str(directory))}\n  pip install -e '.[test]'\n  pytest\n  lusi-run pipeline.toml"
    )
