"""A command rejects input that exceeds a limit quickly and clearly, in a process with little memory and CPU
time.
"""

import gzip
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from lusi_engine import LUSIClassifier, LusiError, limits

PAGE = Path(__file__).parents[1] / "docs" / "scaling.md"
CAPPED_MAIN = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (4 * 2**30, 4 * 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (15, 15))
from lusi_engine.cli import main
sys.exit(main())
"""
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="It uses Linux's caps and devices.")


def run_capped_command(directory, *arguments, stdout=subprocess.PIPE, preamble="", **variables):
    threads = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "LUSI_MEMORY_GB": ""}
    return subprocess.run(
        [sys.executable, "-c", preamble + CAPPED_MAIN, *arguments],
        cwd=directory,
        env=os.environ | threads | variables,
        stdout=stdout,
        stderr=subprocess.PIPE,
        encoding="utf-8",
    )


def make_table_writer(rows, *options):
    def write_input(directory):
        (directory / "rows.csv").write_text("".join(f"{row}\n" for row in rows()))
        return ["fit", "rows.csv", "-o", "model.lusi", *options]

    return write_input


def make_pipeline_writer(data, classifier, split='{ use = "split.holdout" }'):
    def write_input(directory):
        (directory / "pipeline.toml").write_text(
            f'[nodes.model]\n{classifier}\n[nodes.data]\nuse = "data.generated"\n{data}\n'
            f'[nodes.scores]\nuse = "evaluate.compare"\ndata = "data"\nsplit = {split}\n'
            'classifiers = ["model"]\n'
        )
        return ["run", "pipeline.toml", "--jobs", "1", "--no-cache"]

    return write_input


def write_long_line(directory):
    (directory / "rows.csv.gz").write_bytes(gzip.compress(b"x,y\n") + gzip.compress(b"1" * 2**24, 1) * 500)
    return ["fit", "rows.csv.gz", "-o", "model.lusi"]


def write_large_images(directory):
    for label in "ab":
        (directory / label).mkdir()
        Image.new("L", (513, 512)).save(directory / label / "one.png")
    return ["fit", ".", "-o", "model.lusi"]


def make_idx_writer(*shape):
    def write_input(directory):
        (directory / "images-idx3-ubyte").write_bytes(bytes([0, 0, 8, 3]) + np.array(shape, ">u4").tobytes())
        return ["fit", "images-idx3-ubyte", "-o", "model.lusi"]

    return write_input


def write_wide_npz(directory):
    np.savez_compressed(directory / "rows.npz", X=np.zeros((2, 20_000_000), np.uint8), y=[0, 1])
    return ["fit", "rows.npz", "-o", "model.lusi"]


FIXED = 'use = "classifier.lusi"\nkernel = { use = "kernel.rbf", delta = 1 }\ngamma = 1\n'
EXACT = FIXED + 'solver = { use = "solver.constrained" }\n'
WIDE = 'shape = "wide"\nrows = 40\ncolumns = '
OVERSIZED_INPUTS = {
    "classes": (
        make_table_writer(lambda: ["x,y", *(f"{i},c{i % 1001}" for i in range(9000))]),
        "the limit is 1,000",
    ),
    "categories": (
        make_table_writer(
            lambda: ["x,y", *(f"v{i},{i % 2}" for i in range(100_001))], "--kinds", "x=category"
        ),
        "the limit is 100,000",
    ),
    "columns of text": (make_table_writer(lambda: [",".join("1" * 300_001)] * 3), "the limit is 300,000"),
    "columns of an array": (write_wide_npz, "the limit is 300,000"),
    "generated columns": (make_pipeline_writer(WIDE + "300_001", FIXED), "the limit is 300,000"),
    "a line": (write_long_line, "longer than the limit of 64"),
    "pixels in a folder": (write_large_images, "262,144 pixels"),
    "pixels in IDX": (make_idx_writer(1, 513, 512), "the limit is 262,144"),
    "unpacked bytes": (make_idx_writer(2**31, 28, 28), "the limit of 64"),
    "images to hold": (make_idx_writer(2**23, 28, 28), "memory budget"),
    "predicates": (
        make_pipeline_writer(
            WIDE + "1500", FIXED + 'predicates = [{ use = "predicate.moments", order = 2 }]'
        ),
        "the limit is 1,000,000",
    ),
    "crossed groups": (
        make_pipeline_writer(WIDE + "100", FIXED + 'predicates = [{ use = "predicate.groups", cross = 10 }]'),
        "the limit is 1,000,000",
    ),
    "products": (
        make_pipeline_writer(
            WIDE + "100", FIXED + 'transforms = [{ use = "transform.polynomial", degree = 20 }]'
        ),
        "the limit is 100,000",
    ),
    "degree": (
        make_pipeline_writer("", FIXED + 'transforms = [{ use = "transform.polynomial", degree = 21 }]'),
        "20",
    ),
    "columns to rotate": (
        make_pipeline_writer(WIDE + "4001", FIXED + 'transforms = [{ use = "transform.rotate" }]'),
        "the limit is 4,000",
    ),
    "rows to generate": (make_pipeline_writer("rows = 1_000_000_000", FIXED), "memory budget"),
    "an exact fit": (make_pipeline_writer("rows = 100_000", EXACT), "solver.nystrom"),
    "a V-matrix": (
        make_pipeline_writer("rows = 16_000", EXACT + 'v = { use = "v.box", mix = 0.5 }'),
        "solver.nystrom",
    ),
    "a V-matrix to tune": (
        make_pipeline_writer("rows = 16_000", EXACT + 'v = { use = "v.box" }'),
        "solver.nystrom",
    ),
    "a bounded fit": (
        make_pipeline_writer("rows = 20_000", FIXED + 'solver = { use = "solver.bounded" }'),
        "memory budget",
    ),
    "centres": (
        make_pipeline_writer(
            "rows = 100_000", FIXED + 'solver = { use = "solver.nystrom", centres = 60_000 }'
        ),
        "memory budget",
    ),
    "folds": (
        make_pipeline_writer("rows = 100_000", FIXED, '{ use = "split.leave_one_out" }'),
        "memory budget",
    ),
}


@linux_only
@pytest.mark.parametrize("case", OVERSIZED_INPUTS)
def test_oversized_input_is_rejected(case, tmp_path):
    write_input, expected_message = OVERSIZED_INPUTS[case]
    process = run_capped_command(tmp_path, *write_input(tmp_path))
    assert process.returncode == 2, process.stderr
    assert re.search(expected_message, process.stderr)
    assert "Traceback" not in process.stderr


@pytest.mark.parametrize(
    ("make_data", "message"),
    [
        (lambda: (np.ones((3003, 1)), np.arange(3003) % 1001), "Too many classes"),
        (lambda: (np.ones((2, limits.COLUMNS + 1)), [0, 1]), "Too many columns"),
        (
            lambda: (pd.DataFrame({"code": np.arange(100_001)}), np.arange(100_001) % 2),
            "Too many categories in column 'code'",
        ),
    ],
)
def test_estimator_enforces_limits(make_data, message):
    with pytest.raises(LusiError, match=message):
        X, y = make_data()
        LUSIClassifier(kinds={"code": "category"} if hasattr(X, "code") else None).fit(X, y)


@pytest.mark.parametrize("configured", ["lots", "nan", "inf", "0", "-1"])
def test_a_budget_must_be_a_positive_number(configured, monkeypatch):
    monkeypatch.setenv("LUSI_MEMORY_GB", configured)
    with pytest.raises(LusiError, match="LUSI_MEMORY_GB must be a positive number"):
        limits.get_memory_budget()


def test_configured_budget_is_used_in_full(monkeypatch):
    monkeypatch.setenv("LUSI_MEMORY_GB", "1.5")
    assert limits.get_memory_budget() == 3 * 2**29


write_small_table = make_table_writer(lambda: ["x,y", *(f"{i % 5 / 4},{'ab'[i % 2]}" for i in range(12))])


@linux_only
@pytest.mark.parametrize("command", ["plugins", "schema"])
def test_output_to_a_full_disk(command, tmp_path):
    with Path("/dev/full").open("w") as full:
        process = run_capped_command(tmp_path, command, stdout=full)
    assert (process.returncode, process.stderr) == (1, "error: [Errno 28] No space left on device\n")


@linux_only
@pytest.mark.parametrize("command", ["plugins", "schema"])
def test_output_to_a_closed_pipe(command, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    process = run_capped_command(tmp_path, command, stdout=writer)
    os.close(writer)
    assert (process.returncode, process.stderr) == (1, "")


@linux_only
def test_a_model_that_cannot_be_written_leaves_the_old_one(tmp_path):
    assert run_capped_command(tmp_path, *write_small_table(tmp_path)).returncode == 0
    old = (tmp_path / "model.lusi").read_bytes()
    small_files = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))"
    process = run_capped_command(
        tmp_path, *write_small_table(tmp_path), preamble=small_files, PYTHONDONTWRITEBYTECODE="1"
    )
    assert process.returncode and "Traceback" not in process.stderr
    assert "model.lusi" in process.stderr and "too large" in process.stderr
    assert (tmp_path / "model.lusi").read_bytes() == old
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.lusi", "rows.csv"]


@linux_only
def test_read_only_directory_is_rejected(tmp_path):
    arguments = write_small_table(tmp_path)
    tmp_path.chmod(0o500)
    if os.access(tmp_path, os.W_OK):
        pytest.skip("This user may write anywhere.")
    process = run_capped_command(tmp_path, *arguments)
    tmp_path.chmod(0o700)
    assert process.returncode == 2
    assert "model.lusi" in process.stderr and "Traceback" not in process.stderr


@linux_only
def test_output_is_utf_8_in_any_locale(tmp_path):
    process = run_capped_command(tmp_path, "plugins", PYTHONIOENCODING="cp1252")
    assert process.returncode == 0
    assert "δ‖x − x′‖²" in process.stdout


def test_the_page_lists_every_limit_with_its_value():
    units = {"": 1, "MiB": 2**20, "GiB": 2**30}
    rows = re.findall(r"\| ([\d,]+) ?(\w*) \| `([A-Z_]+)` \|", PAGE.read_text("utf-8"))
    listed = {name: int(number.replace(",", "")) * units[unit] for number, unit, name in rows}
    assert listed == {
        name: value for name, value in vars(limits).items() if name.isupper() and name[0] != "_"
    }
