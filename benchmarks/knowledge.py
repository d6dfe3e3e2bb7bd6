"""What is knowledge worth? LUSIClassifier(knowledge=...) against LUSIClassifier(), on 50 and 150 labels.

The rows beyond the labelled ones make three equal parts: a "published" study, the unlabelled rows, and the
test rows. Statements are worked out from the labels of the first two, which no model sees.

`rules` are the class rates in the leaves of a small tree of the study, and `wrong` the same after its labels
are shuffled. `counts` are the rates of the unlabelled rows in each category, or fifth, of each column, and
`means` their classes' means. `directions` are the clearest slopes of a logistic model of the study.

A figure is the log loss with knowledge over that without. The gain comes from the outside information.
"""

import argparse
import warnings
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from common import get_data_directory, print_rows, read_tables
from predicates import FLOOR, extract_rules
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split

from lusi_engine import LUSIClassifier

Statement = dict[str, Any]
Where = dict[str, dict[str, Any]]

LABELLED_ROWS, MIN_ROWS, MAX_OTHER_ROWS = (50, 150), 1400, 6000
MIN_CLASS_ROWS = 1.5  # Expected among the labelled rows. Rarer classes are dropped.
MAX_DIRECTIONS, CLEAR_SLOPE, PENALTY = 5, 3, 10  # A slope is measured in standard errors.
MIN_PROBABILITY = 1e-6
RATIO_LIMITS = (0.3, 3)  # So that no single table decides the mean.


def make_rate_statements(
    groups: list[Where], X: pd.DataFrame, y: pd.Series, is_sample: bool = False
) -> list[Statement]:
    statements = []
    for where in groups:
        members = pd.Series(True, X.index)
        for name, condition in where.items():
            for test, operand in condition.items():
                members &= {"among": X[name].isin, "above": X[name].gt, "at_most": X[name].le}[test](operand)
        if size := int(members.sum()):
            rates = y[members].value_counts(normalize=True).reindex(y.unique(), fill_value=0).to_dict()
            parameters = {"use": "knowledge.rate", "rates": rates, "where": where, "rows": is_sample and size}
            statements.append({key: value for key, value in parameters.items() if value})
    return statements


def make_rule_statements(X: pd.DataFrame, y: pd.Series) -> list[Statement]:
    return make_rate_statements(
        [box["where"] for box in extract_rules(X, y.to_numpy())], X, y, is_sample=True
    )


def make_count_statements(X: pd.DataFrame, y: pd.Series) -> list[Statement]:
    groups: list[Where] = []
    for name, values in X.items():
        if pd.api.types.is_numeric_dtype(values):
            cuts = sorted({-np.inf, np.inf, *values.quantile(np.arange(1, 5) / 5).dropna()})
            groups += [{name: {"above": start, "at_most": end}} for start, end in pairwise(cuts)]
        else:
            groups += [{name: {"among": [level]}} for level in sorted(set(values.dropna()))]
    return make_rate_statements(groups, X, y)


def make_mean_statements(X: pd.DataFrame, y: pd.Series) -> list[Statement]:
    table = X.groupby(y).mean(numeric_only=True).dropna(axis=1)
    if table.empty:
        return []
    return make_rate_statements([{}], X, y) + [
        {"use": "knowledge.means", "of_class": name, "means": values}
        for name, values in table.to_dict("index").items()
    ]


def make_monotonic_statements(X: pd.DataFrame, y: pd.Series) -> list[Statement]:
    numbers = list(X.select_dtypes("number"))
    if y.nunique() > 2 or not numbers:
        return []
    features = X.copy()
    features[numbers] = np.sqrt(12) * (X[numbers].rank(pct=True) - 0.5).fillna(0)  # Of unit variance.
    features = pd.get_dummies(features, dtype=float).assign(intercept=1.0)
    model = LogisticRegression(alpha=PENALTY, max_iter=500).fit(features, y)
    scaled = features.to_numpy() * np.sqrt(model.predict_proba(features).prod(axis=1, keepdims=True))
    covariance = np.linalg.inv(scaled.T @ scaled + PENALTY * np.eye(scaled.shape[1]))
    slopes = pd.Series(model.coef_[0] / np.sqrt(np.diag(covariance)), features.columns)[numbers]
    statement = {"use": "knowledge.monotone", "of_class": model.classes_[1]}
    return [
        statement | {"column": name, "direction": "down" if slope < 0 else "up"}
        for name, slope in slopes.sort_values(key=abs, ascending=False).head(MAX_DIRECTIONS).items()
        if abs(slope) > CLEAR_SLOPE
    ]


def compute_losses(table: pd.DataFrame, labels: int, seed: int) -> dict[str, float]:
    """Return the log loss by type of knowledge, with NaN for a type that does not apply to the table."""
    shuffled_rows = table.sample(frac=1, random_state=seed).head(labels + MAX_OTHER_ROWS)
    labelled, others = train_test_split(
        shuffled_rows, train_size=labels, stratify=shuffled_rows["class"], random_state=seed
    )
    train, study, unlabelled, test = (
        (part.drop(columns="class"), part["class"]) for part in (labelled, *(others[i::3] for i in range(3)))
    )
    shuffled = study[1].sample(frac=1, random_state=seed).set_axis(study[1].index)
    kinds = {
        "rules": make_rule_statements(*study),
        "counts": make_count_statements(*unlabelled),
        "means": make_mean_statements(*unlabelled),
        "directions": make_monotonic_statements(*study),
        "wrong": make_rule_statements(study[0], shuffled),
    }

    def compute_loss(knowledge: list[Statement]) -> float:
        model = LUSIClassifier(knowledge=knowledge).fit(
            *train, unlabelled=unlabelled[0] if knowledge else None
        )
        of_truth = model.predict_proba(test[0])[test[1].to_numpy()[:, None] == model.classes_]
        return float(-np.log(np.maximum(of_truth, MIN_PROBABILITY)).mean())

    return {"none": compute_loss([])} | {
        kind: compute_loss(statements) if statements else np.nan for kind, statements in kinds.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tables", nargs="*")
    options = parser.parse_known_args()[0]
    warnings.simplefilter("ignore", UserWarning)  # Of categories that the few labelled rows lack.
    directory = get_data_directory()
    every = read_tables(directory) | read_tables(directory, "business")
    for labels in LABELLED_ROWS:
        ratios = {}
        for name in options.tables or every:
            table = every[name].astype(dict.fromkeys(every[name].select_dtypes(bool), int) | {"class": str})
            expected = labels * table.groupby("class")["class"].transform("size") / len(table)
            table = table[expected >= MIN_CLASS_ROWS]
            if len(table) >= MIN_ROWS and table["class"].nunique() > 1:
                draws = pd.DataFrame([compute_losses(table, labels, seed) for seed in range(options.repeats)])
                mean = draws.mean(skipna=False) + FLOOR
                ratios[name] = (mean.drop("none") / mean["none"]).clip(*RATIO_LIMITS)
        ratios["geometric mean"] = np.exp(np.log(pd.DataFrame(ratios)).mean(axis=1))
        print_rows([{"table": name, "labels": labels, **values.to_dict()} for name, values in ratios.items()])


if __name__ == "__main__":
    main()
