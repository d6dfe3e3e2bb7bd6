"""Do rules pay as predicates? LUSIClassifier(predicates=rules) against LUSIClassifier(), on 150 rows.

The rules are the leaves of a small tree, fitted on rows that are neither trained nor tested on. Useless
rules come from the same tree fitted on shuffled labels. The rules may enter as terms of f, which are
features, so the last column holds the good ones as invariants only. Every column is a ratio to the default
without rules; `one_kernel` is a single tuned Gaussian kernel, without and with the good rules.
"""

import argparse
import math
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from common import get_data_directory, print_rows, read_tables
from sklearn.tree import DecisionTreeClassifier

from lusi_engine import LUSIClassifier, LusiError
from lusi_plugins.splits.shuffled import shuffle_stratified

TRAIN_ROWS, MIN_ROWS, MAX_PART_ROWS = 150, 450, 2000
LEAVES = 12
RBF = {"use": "kernel.rbf"}
FLOOR = 0.005  # Added to both errors, so that a nearly solved table cannot dominate a ratio.
TARGETS = {"good": "at most 0.93", "useless": "at most 1.01"}


def extract_rules(frame: pd.DataFrame, labels: np.ndarray) -> list[dict[str, Any]]:
    numbers = frame.select_dtypes("number").dropna(axis=1, how="all")
    levels = {name: sorted(frame[name].dropna().unique()) for name in frame.select_dtypes(exclude="number")}
    features = [(name, None) for name in numbers] + [
        (name, level) for name in levels for level in levels[name]
    ]
    matrix = np.column_stack(
        [
            frame[name].fillna(frame[name].median()) if level is None else frame[name] == level
            for name, level in features
        ]
    )
    tree = (
        DecisionTreeClassifier(max_leaf_nodes=LEAVES, min_samples_leaf=0.02, random_state=0)
        .fit(matrix, labels)
        .tree_
    )

    def iterate_leaves(node: int, where: dict[str, dict[str, Any]]) -> Iterator[dict[str, Any]]:
        if tree.children_left[node] < 0:
            yield from [{"use": "predicate.box", "where": where}] * bool(where)
            return
        name, level = features[tree.feature[node]]
        if level is None:
            sides = [where.get(name, {}) | {end: float(tree.threshold[node])} for end in ("at_most", "above")]
        else:
            left = where[name]["among"] if name in where else levels[name]
            sides = [{"among": [other for other in left if other != level]}, {"among": [level]}]
        for child, side in zip((tree.children_left[node], tree.children_right[node]), sides, strict=True):
            if side.get("among", True):  # Else the branch has only missing values.
                yield from iterate_leaves(child, where | {name: side})

    return list(iterate_leaves(0, {}))


def compute_errors(table: pd.DataFrame, seed: int) -> dict[str, float]:
    random = np.random.default_rng(seed)
    frame, labels = table.drop(columns="class"), table["class"].to_numpy()
    frame = frame.astype(dict.fromkeys(frame.select_dtypes(exclude="number"), "category"))
    order = shuffle_stratified(pd.factorize(labels)[0], random)
    train, rest = order[:TRAIN_ROWS], random.permutation(order[TRAIN_ROWS:])
    rule_indices, test = (part[:MAX_PART_ROWS] for part in np.array_split(rest, 2))
    good = extract_rules(frame.iloc[rule_indices], labels[rule_indices])
    useless = extract_rules(frame.iloc[rule_indices], random.permutation(labels[rule_indices]))

    def compute_error(**settings: Any) -> float:
        model = LUSIClassifier(**settings).fit(frame.iloc[train], labels[train])
        return float(np.mean(model.predict(frame.iloc[test]) != labels[test]))

    measurements = {
        "none": compute_error(),
        "good": compute_error(predicates=good),
        "useless": compute_error(predicates=useless),
    }
    measurements |= {
        "one_kernel": compute_error(kernel=RBF),
        "one_kernel_good": compute_error(kernel=RBF, predicates=good),
    }
    try:
        return measurements | {
            "good_as_invariants": compute_error(predicates=good, solver={"use": "solver.constrained"})
        }
    except LusiError:  # They cannot all hold.
        return measurements | {"good_as_invariants": math.nan}


def main() -> None:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--repeats", type=int, default=8)
    parser.add_argument("--tables", nargs="*")
    options = parser.parse_known_args()[0]
    warnings.filterwarnings("ignore", ".*No training row meets")
    rows = []
    for name, table in read_tables(get_data_directory()).items():
        if len(table) >= MIN_ROWS and name in (options.tables or [name]):
            means = pd.DataFrame([compute_errors(table, seed) for seed in range(options.repeats)]).mean(
                skipna=False
            )
            ratios = (means.drop("none") + FLOOR) / (means["none"] + FLOOR)
            rows.append({"table": name, "error_without_rules": float(means["none"]), **ratios.to_dict()})
    overall = np.exp(np.log(pd.DataFrame(rows).iloc[:, 2:]).mean()).to_dict()
    print_rows([*rows, {"table": "geometric mean of the ratios", **overall}, {"table": "target", **TARGETS}])


if __name__ == "__main__":
    main()
