"""The `lusi` command line entry point, and the options that several subcommands share.

Each subcommand is a module with `add_arguments` and `main`. It is imported only when it runs, so that `lusi
--help` starts quickly.
"""

import argparse
import io
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

import lusi_engine
from lusi_engine.cli.actions import reject_repeated_options
from lusi_engine.errors import ComponentError, LusiError
from lusi_engine.limits import configure_address_space

COMMANDS = {
    "run": "run a pipeline file",
    "fit": "fit a model to a file, and save it",
    "predict": "score a file with a saved model",
    "describe": "show the contents of a saved model",
    "adapt": "adapt a saved model to another population",
    "export": "write a saved model as ONNX",
    "init": "write a pipeline for a data file",
    "examples": "write out the example pipelines",
    "plugins": "list the components, or show one",
    "graph": "draw a pipeline",
    "schema": "print the JSON schema of pipelines",
    "new-plugin": "write a plugin package to start from",
    "cache": "list or clear the cache of results",
    "bounds": "calculate generalisation bounds",
}


def add_scheduler_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--scheduler", metavar="ADDRESS", help="run on a Dask cluster; `local` starts one on this machine"
    )


def add_plugin_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--plugin", action="append", default=[], metavar="FILE", help="a local plugin to run; may be repeated"
    )


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a subcommand. Return 0 on success, 2 for invalid input, and 1 for other errors."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)
    parser = argparse.ArgumentParser(prog="lusi", description="Learning using statistical invariants.")
    # Reading the package metadata is slow.
    version = lusi_engine.__version__ if "--version" in arguments else ""
    parser.add_argument("--version", action="version", version=f"lusi-engine {version}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    try:
        for name, summary in COMMANDS.items():
            subparser = commands.add_parser(name, help=summary, description=summary)
            if arguments[:1] == [name]:
                configure_address_space()
                command = import_module(f"{__name__}.{name.replace('-', '_')}")
                reject_repeated_options(subparser)
                command.add_arguments(subparser)
        options = parser.parse_args(arguments)
        with _handle_termination_signals():
            status = command.main(options)
        sys.stdout.flush()
        return status or 0
    except LusiError as error:
        return _print_error(str(error), 2)
    except ComponentError as error:
        return _print_error(str(error), 1)
    except MemoryError as error:
        return _print_error(f"Out of memory. {error}", 1)
    except KeyboardInterrupt:
        return _print_error("Interrupted.", 1)
    except OSError as error:
        # Python flushes stdout again at exit, which would raise the same error.
        if sys.stdout is sys.__stdout__:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 1 if isinstance(error, BrokenPipeError) else _print_error(str(error), 1)


def main_run() -> int:
    """Run `lusi run`. This is the entry point of `lusi-run`."""
    return main(["run", *sys.argv[1:]])


@contextmanager
def _handle_termination_signals() -> Iterator[None]:
    """Raise KeyboardInterrupt on SIGTERM and SIGHUP, so that the command's temporary files are removed."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    handled = [
        number
        for number in signal.Signals
        if number.name in ("SIGTERM", "SIGHUP")  # Windows has no SIGHUP.
        and is_main_thread
        and signal.getsignal(number) == signal.SIG_DFL  # A signal that nohup ignores stays ignored.
    ]
    for number in handled:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in handled:
            signal.signal(number, signal.SIG_DFL)


def _print_error(message: str, status: int) -> int:
    """Print `message` to stderr and return the exit `status`."""
    print(f"error: {message}", file=sys.stderr)
    return status
