"""A shifted target population as the universum.

The target is the training population moved along its first column, with the same P(y | x). Every variant has
the Gaussian kernel, and tunes its width and gamma by the same leave-one-out search on the training rows.
Each V has mix = 0.9, and sums over 500 unlabelled rows: of the training population or of the target, so
that only the universum differs. On the line, the additive V is the paper's.
"""

import attrs
import numpy as np
from common import print_rows
from reproducing import compute_interval, create_figure, format_change, save_figure

from lusi_engine.training import train
from lusi_plugins.calibrations.calibrators import Clip
from lusi_plugins.data.generated import Generated
from lusi_plugins.kernels.standard import RBF
from lusi_plugins.lusi.classifier import LUSI
from lusi_plugins.v.marginal import Additive

DRAWS, SHIFTS = 100, (-1.5, -0.75, 0.75, 1.5)
PROBLEMS = {
    "wave, 1 column": Generated("wave", rows=96),
    "blobs, 8 columns": Generated("blobs", rows=96, columns=8),
}
BASELINE = LUSI(kernel=RBF(), calibration=Clip())
UNIVERSA = ("training", "target")
MEASURES = {"distance": "distance to the truth", "rate_error": "error in the class rates"}


def score_on_targets(problem):
    """For each measure, variant and shift, a score for each draw."""
    samples = [attrs.evolve(problem, seed=seed).load() for seed in range(DRAWS)]

    def fit_models(shift=None):
        universum = attrs.evolve(problem, rows=500, shift=shift or 0.0, seed=DRAWS)
        v = None if shift is None else Additive(universum=universum, only_given=True, mix=0.9)
        return [train(attrs.evolve(BASELINE, v=v), data).fitted for data in samples]

    scores, unshifted = {}, {"I": fit_models(), "training": fit_models(0.0)}
    for shift in SHIFTS:
        target = attrs.evolve(problem, rows=2000, shift=shift, seed=DRAWS + 1).load().rows
        for name, models in (unshifted | {"target": fit_models(shift)}).items():
            differences = np.array([model.estimates(target).clip(0, 1) for model in models])
            differences -= problem.true_probabilities(target)
            scores["distance", name, shift] = np.sqrt(np.square(differences).mean(axis=(1, 2)))
            scores["rate_error", name, shift] = np.abs(differences.mean(axis=1)).mean(axis=1)
    return scores


def draw_panel(panel, scores, measure):
    panel.axhline(0, color="black", linewidth=1)
    for offset, name in zip((-0.06, 0.06), UNIVERSA, strict=True):
        pairs = ((scores[measure, name, shift], scores[measure, "I", shift]) for shift in SHIFTS)
        means, halves = np.transpose(
            [compute_interval(100 * (ours - baseline) / baseline.mean()) for ours, baseline in pairs]
        )
        panel.errorbar(np.add(SHIFTS, offset), means, halves, fmt="o", label=f"V on the {name} population")
    panel.set(xlabel="shift", xticks=SHIFTS, ylabel="change against I, %")


def main():
    drawn, panels = create_figure(len(PROBLEMS), len(MEASURES))
    for (title, problem), pair in zip(PROBLEMS.items(), panels, strict=True):
        scores = score_on_targets(problem)
        for panel, (measure, meaning) in zip(pair, MEASURES.items(), strict=True):
            draw_panel(panel, scores, measure)
            panel.set_title(f"{title}: {meaning}", fontsize=10)
            table = [{"problem": title, "measure": measure, "shift": shift} for shift in SHIFTS]
            for row, shift in zip(table, SHIFTS, strict=True):
                baseline = scores[measure, "I", shift]
                row |= {"I": baseline.mean()} | {
                    name: format_change(scores[measure, name, shift], baseline) for name in UNIVERSA
                }
            print_rows(table)
    drawn.legend(
        *panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False
    )
    save_figure(drawn, "shift")


if __name__ == "__main__":
    main()
