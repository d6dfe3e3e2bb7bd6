"""Ecological inference on New Zealand's split-ticket votes, against published results for other methods.

The error is the percentage of a district's votes that the estimated cross table misallocates.
"""

import time
from typing import Any

import pandas as pd
from common import get_data_directory, print_rows

from lusi_engine import LUSIClassifier

DISTRICT_COLUMNS = ["election", "district"]
PEERS = ["fastei_mvn_pdf_sym", "ecolRxC", "ei_md_bayes", "nslphom_dual_w", "lphom"]


def measure_district(stations: pd.DataFrame, truth: pd.DataFrame) -> dict[str, Any]:
    stations = stations.dropna(axis=1).astype({"bag": str}).set_index("bag")
    totals = stations.filter(like="class_")
    cells = stations.filter(like="party_").rename_axis(columns="party").stack()
    knowledge = [
        {"use": "knowledge.rate", "where": {"bag": bag}, "rates": (counts / counts.sum()).to_dict()}
        for bag, counts in totals[totals.sum(axis=1) > 0].iterrows()
    ]
    start = time.process_time()
    model = LUSIClassifier(knowledge=knowledge, kinds={"bag": "category"})
    model.fit(None, None, unlabelled=cells.index.to_frame(index=False), unlabelled_weight=cells)
    seconds = time.process_time() - start
    estimate = pd.DataFrame(model.details_["cross_tables"]["party"]).T
    difference = estimate.sub(truth.pivot_table("count", "party", "class", "sum"), fill_value=0)
    return {"error": 50 * difference.abs().sum().sum() / cells.sum(), "seconds": seconds}


def main() -> None:
    stations, truth, published = (
        pd.read_csv(get_data_directory() / "bags" / f"split_ticket{suffix}.csv.gz")
        for suffix in ("", "_truth", "_published")
    )
    truths = truth.groupby(DISTRICT_COLUMNS)
    results = pd.DataFrame(
        measure_district(rows, truths.get_group(district))
        for district, rows in stations.groupby(DISTRICT_COLUMNS)
    )
    peers = [
        {"method": name, "error": published[name].mean(), "seconds": published[f"{name}_seconds"].mean()}
        for name in PEERS
    ]
    print_rows([{"method": "lusi", **results.mean()}, *peers])


if __name__ == "__main__":
    main()
