"""Drift detection, and the score for shifted unlabelled rows, on random parts of the public tables."""

import numpy as np
from common import get_data_directory, print_rows, read_tables
from scipy.special import expit

from lusi_engine import LUSIClassifier

TRAINING_ROWS, NEW_ROWS, REPEATS = 200, 400, 5
PARAMETERS = {"kernel": {"use": "kernel.rbf"}}


def measure_draw(X, y, rng):
    """Return the outcomes of one draw, in which a numeric column is shifted or biases the labelled rows."""
    name = rng.choice([name for name in X.select_dtypes("number") if X[name].nunique() >= 20])
    new, others = np.split(rng.permutation(len(X)), [NEW_ROWS])
    X_new, training = X.iloc[new], others[:TRAINING_ROWS]
    model = LUSIClassifier(**PARAMETERS).fit(X.iloc[training], y.iloc[training])
    shifted = model.detect_drift(X_new.assign(**{name: X_new[name] + X[name].std() / 2}))
    outcomes = {
        "false_alarm": model.detect_drift(X_new).drifted.any(),
        "detected": shifted.drifted.get(name, False),
    }
    # Rows with a low value are more likely to be labelled.
    propensities = expit(-6 * (X[name].rank(pct=True).fillna(0.5).to_numpy()[others] - 0.3))
    training = rng.choice(others, TRAINING_ROWS, replace=False, p=propensities / propensities.sum())
    details = model.fit(X.iloc[training], y.iloc[training], unlabelled=X_new).details_
    outcomes["estimated"] = "loo_unlabelled_error" in details
    outcomes["declared_inapplicable"] = any("does not apply" in note for note in details["notes"])
    if outcomes["estimated"]:
        true_error = 1 - model.score(X_new, y.iloc[new])
        outcomes["cross_validation_off_by"] = abs(details["loo_error"] - true_error)
        outcomes["estimate_off_by"] = abs(details["loo_unlabelled_error"] - true_error)
    return outcomes


def main():
    rng, draws = np.random.default_rng(0), []
    for table in read_tables(get_data_directory()).values():
        X, y = table.drop(columns="class"), table["class"]
        is_large, is_balanced = (
            len(X) >= 2 * (TRAINING_ROWS + NEW_ROWS),
            y.value_counts(normalize=True).max() < 0.9,
        )
        if is_large and is_balanced and X.select_dtypes("number").nunique().max() >= 20:
            draws += [measure_draw(X, y, rng) for _ in range(REPEATS)]
    names = dict.fromkeys(name for draw in draws for name in draw)
    values = {name: [draw[name] for draw in draws if name in draw] for name in names}
    print_rows(
        [
            {"measure": name, "draws": len(sample), "mean": float(np.mean(sample))}
            for name, sample in values.items()
        ]
    )


if __name__ == "__main__":
    main()
