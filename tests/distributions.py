"""Third-party plugins for tests: distributions with an installer's layout, in a temporary directory."""

import importlib
import shutil
import sys
import textwrap
from contextlib import contextmanager

import tomli

from lusi_engine.plugins import registry


def write_files(directory, files):
    for name, source in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(textwrap.dedent(source), encoding="utf-8")
    return directory


def write_distribution(site, name, module, files, version="1.0"):
    info = f"{name.replace('-', '_')}-{version}.dist-info"
    metadata = {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/entry_points.txt": f"[lusi_engine]\nplugin = {module}\n",
    }
    return write_files(site, metadata | files)


@contextmanager
def install_temporarily(*sites):
    """Make the distributions in the directories `sites` installed until the block ends."""
    directories = tuple(map(str, sites))
    sys.path[:0] = directories
    importlib.invalidate_caches()
    registry.get_installed_registry.cache_clear()
    try:
        yield
    finally:
        for directory in directories:
            sys.path.remove(directory)
        for name, module in list(sys.modules.items()):
            if str(getattr(module, "__dict__", {}).get("__file__")).startswith(directories):
                del sys.modules[name]
        registry.get_installed_registry.cache_clear()


def write_project(site, project):
    """Write to `site` what installing `project`, which has a `src` directory, would."""
    metadata = tomli.loads((project / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    (module,) = metadata["entry-points"]["lusi_engine"].values()
    shutil.copytree(project / "src", site, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.egg-info"))
    return write_distribution(site, metadata["name"], module, {}, metadata["version"])
