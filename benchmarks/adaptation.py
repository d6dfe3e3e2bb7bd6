"""Adapt a model to each of several real populations with a table of counts, beside recalibrating its
intercept.

Each table in `shift/` has the columns `class` and `domain`. For up to four domains, a model is trained on
1,000 rows of the other domains. Half of the domain's rows give the table, and the other half are the
unlabelled and test rows. Results are geometric means over populations of the log loss over that of the
original model.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from common import get_data_directory, print_rows
from scipy.special import softmax

from lusi_engine import Array, LUSIClassifier, adapt_model

DRAW_COUNT, MIN_DOMAIN_ROWS, MIN_GROUP_ROWS = 3, 200, 15


def iterate_groups(X: pd.DataFrame) -> Iterator[tuple[dict[str, Any], pd.Series]]:
    """Yield the condition and the mask of all rows, and of each category or tertile of each column."""
    yield {}, pd.Series(True, X.index)
    for name, column in X.items():
        if pd.api.types.is_numeric_dtype(column):
            edges = [-np.inf, *np.unique(column.quantile([1 / 3, 2 / 3]).dropna()).tolist(), np.inf]
            for interval in pd.IntervalIndex.from_breaks(edges):
                low, high = float(interval.left), float(interval.right)
                yield {name: {"above": low, "at_most": high}}, column.between(low, high, "right")
        else:
            yield from (({name: {"among": [value]}}, column == value) for value in column.dropna().unique())


def recalibrate_intercept(probabilities: Array, counts: Array) -> Array:
    scores, rates = np.log(probabilities.clip(1e-6)), (counts + 0.5) / (counts + 0.5).sum()
    for _ in range(100):
        scores = scores + np.log(rates / softmax(scores, axis=1).mean(axis=0))
    return softmax(scores, axis=1)


def measure_population(table: pd.DataFrame, domain: str, seed: int) -> dict[str, float]:
    X = table.sample(frac=1, random_state=seed)
    y, is_target = X.pop("class"), X.pop("domain") == domain
    X_source, X_survey, X_test = X[~is_target][:1000], X[is_target][:4000:2], X[is_target][1:4000:2]
    y_source, y_survey, y_test = (y[part.index] for part in (X_source, X_survey, X_test))
    model = LUSIClassifier().fit(X_source, y_source)
    indicators = pd.DataFrame({label: y_survey == label for label in model.classes_.tolist()})
    knowledge = [
        {
            "use": "knowledge.rate",
            "where": where,
            "rates": indicators[mask].mean().to_dict(),
            "rows": int(mask.sum()),
        }
        for where, mask in iterate_groups(X_survey)
        if mask.sum() >= MIN_GROUP_ROWS
    ]
    original = model.predict_proba(X_test)
    one_fit = LUSIClassifier(knowledge=knowledge).fit(X_source, y_source, unlabelled=X_test)
    candidates = {
        "original": original,
        "intercept": recalibrate_intercept(original, indicators.sum().to_numpy()),
        "adapt_model": adapt_model(model, X_test, knowledge=knowledge).predict_proba(X_test),
        "fit with unlabelled": one_fit.predict_proba(X_test),
    }
    is_true_class = y_test.to_numpy()[:, None] == model.classes_
    return {
        name: float(-np.log((probabilities * is_true_class).sum(axis=1).clip(1e-4)).mean())
        for name, probabilities in candidates.items()
    }


def main() -> None:
    ratios = {}
    for path in sorted((get_data_directory() / "shift").glob("*.csv.gz")):
        table = pd.read_csv(path, low_memory=False)
        sizes = table["domain"].value_counts()
        for domain in sizes[sizes >= MIN_DOMAIN_ROWS].index[:4]:
            losses = pd.DataFrame(
                [measure_population(table, domain, seed) for seed in range(DRAW_COUNT)]
            ).mean()
            ratios[f"{path.name.removesuffix('.csv.gz')} {domain}"] = (
                losses.drop("original") / losses["original"]
            )
    results = pd.DataFrame(ratios).T
    summary = pd.DataFrame({"geometric mean": np.exp(np.log(results).mean()), "worst": results.max()}).T
    print_rows(pd.concat([results, summary]).rename_axis("population").reset_index().to_dict("records"))


if __name__ == "__main__":
    main()
