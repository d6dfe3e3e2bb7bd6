"""A conditional probability on the line, under I and V, with and without invariants.

Every variant has the Gaussian kernel, and tunes its width and gamma by the same leave-one-out search. The
invariants are φ = 1 and φ = x, held exactly. The distance is the root mean square of f(x) − P(y = 1 | x)
over the population, with f clipped to [0, 1]. A second pass fixes the width and varies gamma.
"""

import attrs
import numpy as np
from common import print_rows
from reproducing import create_figure, format_change, save_figure
from scipy.stats import norm

from lusi_engine import Rows
from lusi_engine.training import train
from lusi_plugins.calibrations.calibrators import Clip
from lusi_plugins.data.generated import Generated
from lusi_plugins.kernels.standard import RBF
from lusi_plugins.lusi.classifier import LUSI
from lusi_plugins.predicates.moments import Moments
from lusi_plugins.solvers.exact import Constrained
from lusi_plugins.v.universum import Universum

SIZES, DRAWS, PATH_DRAWS = (48, 96, 192), 100, 30
GAMMAS, PATH_DELTA = np.logspace(-2, 3, 11), 1.0
POINTS = Rows(norm.ppf((np.arange(400) + 0.5) / 400)[:, None])
TRUTH = Generated("wave").true_probabilities(POINTS)[:, 1]
BASELINE = LUSI(kernel=RBF(), solver=Constrained(), calibration=Clip())
VARIANTS = {
    "I": BASELINE,
    "V": attrs.evolve(BASELINE, v=Universum(mix=1.0)),
    "I, invariants": attrs.evolve(BASELINE, predicates=(Moments(order=1),)),
    "V, invariants": attrs.evolve(BASELINE, v=Universum(mix=1.0), predicates=(Moments(order=1),)),
}


def fit_curves(classifier, rows, draws):
    samples = (Generated("wave", rows=rows, seed=seed).load() for seed in range(draws))
    return np.array([train(classifier, data).fitted.estimates(POINTS)[:, 1].clip(0, 1) for data in samples])


def compute_distances(estimates):
    return np.sqrt(np.square(estimates - TRUTH).mean(axis=1))


def main():
    drawn, (above, below) = create_figure(2, len(SIZES), sharey="row")
    table = []
    for rows, top, bottom in zip(SIZES, above, below, strict=True):
        top.plot(POINTS.values, TRUTH, color="black", linewidth=2.5, label="true")
        measurements = {}
        for name, classifier in VARIANTS.items():
            tuned = fit_curves(classifier, rows, DRAWS)
            fixed = (
                attrs.evolve(classifier, kernel=RBF(PATH_DELTA), gamma=gamma) for gamma in GAMMAS.tolist()
            )
            path = [compute_distances(fit_curves(settings, rows, PATH_DRAWS)).mean() for settings in fixed]
            measurements[name] = compute_distances(tuned)
            row = {"rows": rows, "variant": name, "tuned": measurements[name].mean()}
            row |= {
                "against_I": format_change(measurements[name], measurements["I"]),
                "best_gamma": min(path),
                "gamma_1000": path[-1],
            }
            table.append(row)
            style = "--" if classifier.predicates else "-"
            top.plot(POINTS.values, tuned.mean(axis=0), style, label=name)
            bottom.semilogx(GAMMAS, path, style)
        top.set(title=f"{rows} rows: the mean tuned estimate", xlabel="x")
        bottom.set(title=f"{rows} rows: at a fixed width", xlabel="γ")
    above[0].set_ylabel("P(y = 1 | x)")
    below[0].set_ylabel("distance to the truth")
    drawn.legend(*above[0].get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False)
    print_rows(table)
    save_figure(drawn, "probability")


if __name__ == "__main__":
    main()
