"""The default classifier against a tuned, calibrated SVM: fitting, predicting a batch, and predicting one
row.

Each figure is how many times faster LUSI is. Both start from a frame of a table with 6,000 rows or more.
"""

from functools import partial
from typing import Any

import numpy as np
from common import get_data_directory, measure_seconds, print_rows, read_tables
from peers import fit_svm_pipeline
from sklearn.model_selection import train_test_split

from lusi_engine import LUSIClassifier

FIT_TARGETS = {1000: 6, 4000: 10}
MEASURES = ("fit", "batch", "one_row")


def run_case(name: str, table: Any, rows: int) -> dict[str, Any]:
    X, X_new, y, _ = train_test_split(
        table.drop(columns="class"), table["class"], train_size=rows, stratify=table["class"], random_state=0
    )
    models: list[Any] = []
    fits = [
        measure_seconds(lambda fit=fit: models.append(fit(X, y)))
        for fit in (LUSIClassifier().fit, fit_svm_pipeline)
    ]
    batch, item = (
        [measure_seconds(partial(model.predict_proba, X_new[:count]), repeats) for model in models]
        for count, repeats in ((5000, 2), (1, 30))
    )
    ratios = {
        measure: theirs / ours for measure, (ours, theirs) in zip(MEASURES, (fits, batch, item), strict=True)
    }
    return {"table": name, "rows": rows, "lusi_seconds": fits[0], "svm_seconds": fits[1], **ratios}


if __name__ == "__main__":
    large = {name: table for name, table in read_tables(get_data_directory()).items() if len(table) >= 6000}
    run_case("warm-up", next(iter(large.values())), 300)
    for rows, target in FIT_TARGETS.items():
        measurements = [run_case(name, table, rows) for name, table in large.items()]
        means = {
            measure: float(np.exp(np.log([row[measure] for row in measurements]).mean()))
            for measure in MEASURES
        }
        print_rows(
            [
                *measurements,
                {"table": "geometric mean", **means},
                {"table": "target", "fit": target, "batch": 1, "one_row": 1},
            ]
        )
