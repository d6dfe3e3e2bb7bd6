"""`lusi run`: execute a pipeline file and print its results."""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import attrs

from lusi_engine.cli import add_plugin_option, add_scheduler_option
lazy from lusi_engine.cli.tables import print_results
lazy from lusi_engine.pipeline.document import parse_setting, read_pipeline_document
lazy from lusi_engine.pipeline.resolve import resolve_pipeline
lazy from lusi_engine.progress import show_progress
lazy from lusi_engine.running.run import FAILURES_TABLE, execute_pipeline


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pipeline", type=Path, help="a TOML file")
    parser.add_argument(
        "--set", action="append", default=[], metavar="NODE.KEY=VALUE", help="override a parameter"
    )
    parser.add_argument("--check", action="store_true", help="validate the pipeline without running it")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.add_argument("--out", type=Path, metavar="DIR", help="write results, models and a report")
    parser.add_argument(
        "--jobs",
        type=int,
        metavar="N",
        help="number of parallel fits (default: up to one per core, if the work is long)",
    )
    parser.add_argument("--no-cache", action="store_true", help="neither read nor write the cache")
    add_plugin_option(parser)
    add_scheduler_option(parser)


def main(options: argparse.Namespace) -> None:
    settings = dict(map(parse_setting, options.set))
    document = read_pipeline_document(options.pipeline, options.plugin).apply_settings(settings)
    with _redirect_stdout_to_stderr():
        pipeline = resolve_pipeline(document)
    if options.check:
        node_count, run_count = len(pipeline.nodes), len(pipeline.points)
        summary = (
            f"{options.pipeline}: {node_count} nodes, {f'{run_count} runs, ' if run_count else ''}no faults"
        )
        print(json.dumps({"nodes": node_count, "runs": run_count or 1}) if options.json else summary)
        return

    with _redirect_stdout_to_stderr(), show_progress():
        outcome = execute_pipeline(
            pipeline,
            jobs=options.jobs,
            cache=not options.no_cache,
            scheduler=options.scheduler,
            out=options.out,
        )
    tables = tuple(table for table in outcome.results.tables if table.name != FAILURES_TABLE)
    if options.json and (tables or not outcome.failures):
        print(json.dumps(outcome.results.to_json(), indent=2, allow_nan=False))
    elif tables:
        print_results(attrs.evolve(outcome.results, tables=tables))
    sys.stdout.flush()
    for remark in outcome.messages:
        print(remark, file=sys.stderr)
    outcome.require_results()


@contextmanager
def _redirect_stdout_to_stderr() -> Iterator[None]:
    """Reserve stdout for the results, by redirecting the output of plugins, native code and workers."""
    sys.stdout.flush()
    stdout_descriptor = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(stdout_descriptor, 1)
        os.close(stdout_descriptor)
