"""Helpers of the reproductions: paired confidence intervals and small figures."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from scipy import stats


def compute_interval(values):
    """Return the mean of independent repeats, and the half-width of its 95% interval."""
    return float(np.mean(values)), float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values))


def format_change(values, baseline):
    """Format the mean paired difference and its interval, as a fraction of the baseline's mean."""
    mean, half = compute_interval((np.asarray(values) - baseline) / np.mean(baseline))
    return f"{mean:+.1%} ± {half:.1%}"


def create_figure(rows, columns, **options):
    figure = Figure(figsize=(3.6 * columns, 2.9 * rows), dpi=100, layout="constrained")
    axes = figure.subplots(rows, columns, **options)
    for panel in np.ravel(axes):
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def save_figure(figure, name):
    """Save to the directory --figures, by default docs/figures. A palette keeps the file small."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--figures", type=Path, default=Path(__file__).parents[1] / "docs" / "figures")
    path = parser.parse_known_args()[0].figures / f"{name}.png"
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    Image.open(path).convert("RGB").quantize(128, Image.Quantize.FASTOCTREE).save(path, optimize=True)
