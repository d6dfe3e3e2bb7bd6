"""Runs a pipeline as a user would, and draws its learning curves. As a script, it draws the README's."""

import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]
BLUE, RED = "#1f5f9e", "#b2502d"


def compute_error_curves(name: str) -> pd.DataFrame:
    """Return the test errors of pipelines/NAME.toml, by training size and classifier."""
    pipeline = ROOT / "pipelines" / f"{name}.toml"
    command = [sys.executable, "-m", "lusi_engine", "run", str(pipeline), "--json", "--no-cache"]
    results = pd.DataFrame(json.loads(subprocess.check_output(command))["results"])
    return results.pivot(index="train_rows", columns="classifier", values="error")


def draw_curves(
    name: str, errors: pd.DataFrame, lines: dict[str, tuple[str, str, str]], x_label: str
) -> None:
    """Write docs/figures/NAME.png. `lines` has each classifier's label, colour and style."""
    figure = Figure((6.4, 3.2), layout="constrained")
    axes = figure.subplots()
    for classifier, (label, colour, style) in lines.items():
        marker = "o" if style != ":" else ""
        axes.plot(errors.index, 100 * errors[classifier], style, color=colour, label=label, marker=marker)
    axes.set(xscale="log", xlabel=x_label, ylabel="Test error, %", ylim=0)
    axes.set_xticks(errors.index, [f"{rows:,}" for rows in errors.index])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(ROOT / "docs" / "figures" / f"{name}.png", dpi=110)


if __name__ == "__main__":
    errors = compute_error_curves("knowledge")
    print(errors)
    lines = {"labels_alone": ("Labels alone", RED, "--"), "with_knowledge": ("With knowledge", BLUE, "-")}
    draw_curves("knowledge", errors, lines, "Labelled rows")
