"""One metric of a benchmark, summarised over its data sets as tables, a diagram and a conclusion."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import attrs
import numpy as np

from lusi_engine.exhibits import CriticalDifference, Finding
from lusi_engine.kinds import Metric
from lusi_plugins.evaluators.paper_tables import PaperCell, PaperTable
from lusi_plugins.evaluators.ranking import Ranking
from lusi_plugins.evaluators.scoring import SIGNIFICANCE_LEVEL, format_score_name, join_names

ResultRow = dict[str, Any]


@attrs.frozen(eq=False)
class MetricSummary:
    """One metric at one training size, over the data sets and classifiers that have any score."""

    name: str
    metric: Metric
    size: int | None  # The mean training size, if the split has several.
    rows: Sequence[ResultRow]

    @property
    def labels(self) -> ResultRow:
        return {"metric": self.name} | ({} if self.size is None else {"train_rows": self.size})

    @cached_property
    def names(self) -> list[str]:
        scored = {name for _, name in self._rows_by_cell}
        return [name for name in dict.fromkeys(row["classifier"] for row in self.rows) if name in scored]

    @cached_property
    def dataset_names(self) -> list[str]:
        return list(dict.fromkeys(dataset for dataset, _ in self._rows_by_cell))

    @cached_property
    def ranking(self) -> Ranking:
        scores = [[self._get_value(dataset, name) for name in self.names] for dataset in self.dataset_names]
        return Ranking(self.metric.loss_sign * np.array(scores, float))

    def build_rank_rows(self) -> Iterator[ResultRow]:
        ranking, best_counts = self.ranking, self.ranking.count_best()
        has_reference = self.names[0] == self.rows[0]["classifier"]
        for index in ranking.get_order():
            yield self.labels | {
                "classifier": self.names[index],
                "mean_rank": float(ranking.mean_ranks[index]),
                "best": best_counts[index],
                "datasets": int((~np.isnan(ranking.losses[:, index])).sum()),
                "ratio": ranking.compute_ratio(index) if has_reference else None,
            }

    def build_friedman_rows(self) -> Iterator[ResultRow]:
        if result := self.ranking.run_friedman_test():
            yield self.labels | {
                "datasets": len(self.dataset_names),
                "statistic": result[0],
                "p": result[1],
                "critical_difference": self.ranking.compute_critical_difference(),
            }

    def build_pair_rows(self) -> Iterator[ResultRow]:
        for test in self.ranking.pair_tests:
            yield self.labels | {
                "classifier": self.names[test.first],
                "other": self.names[test.second],
                "wins": test.wins,
                "ties": test.ties,
                "losses": test.losses,
                "p": test.p_value,
                "p_holm": test.adjusted_p_value,
            }

    def make_conclusion(self) -> Finding:
        ranking, dataset_count = self.ranking, len(self.dataset_names)
        best, *others = ranking.get_order()
        significant = {
            test.first + test.second - best
            for test in ranking.pair_tests
            if best in (test.first, test.second) and test.adjusted_p_value < SIGNIFICANCE_LEVEL
        }
        clauses = [
            f"{relation} {join_names(names)}"
            for relation, is_significant in (
                ("significantly different from", True),
                ("not significantly different from", False),
            )
            if (names := [self.names[index] for index in others if (index in significant) == is_significant])
        ]
        sentences = [f"By Holm-corrected Wilcoxon tests, it is {', and '.join(clauses)}."]
        if friedman := ranking.run_friedman_test():
            sentences.insert(0, f"The Friedman test gives p = {friedman[1]:.2g}.")
        # The smallest exact p-value of n data sets is 2/2ⁿ, and Holm multiplies it by the number of pairs.
        required_count = math.floor(math.log2(2 * len(ranking.pair_tests) / SIGNIFICANCE_LEVEL)) + 1
        if dataset_count < required_count:
            sentences.append(f"No difference can be significant with fewer than {required_count} data sets.")
        return Finding(
            f"By {self._title} on {dataset_count} data set{'s' * (dataset_count > 1)}, {self.names[best]} "
            f"has the best mean rank, {ranking.mean_ranks[best]:.2f}.",
            caption=" ".join(sentences),
        )

    def make_diagram(self) -> CriticalDifference:
        order = self.ranking.get_order()
        return CriticalDifference(
            f"Mean rank by {self._title}",
            tuple(self.names[index] for index in order),
            self.ranking.mean_ranks[order],
            tuple(self.ranking.find_groups()),
            self.ranking.compute_critical_difference(),
            caption="A bar joins classifiers that Holm-corrected Wilcoxon tests do not separate at the 5% "
            "level. CD is the critical difference of Nemenyi's test.",
        )

    def build_paper_table(self) -> PaperTable:
        ranking, rows = self.ranking, []
        for dataset, ranks, losses in zip(self.dataset_names, ranking.ranks, ranking.losses, strict=True):
            # Three significant digits of the row's largest score.
            magnitude = float(np.nanmax(np.abs(losses))) or 1
            decimals = max(2 - math.floor(math.log10(magnitude)), 0)
            cells = [
                self._format_cell(dataset, name, decimals, rank == ranks.min())
                for name, rank in zip(self.names, ranks, strict=True)
            ]
            rows.append((dataset, cells))
        mean_ranks = ranking.mean_ranks.tolist()
        summary_rows = [
            (
                "Mean rank",
                [PaperCell(f"{rank:.2f}", rank, is_best=rank == min(mean_ranks)) for rank in mean_ranks],
            ),
            ("Best on", [PaperCell(str(count), count) for count in ranking.count_best()]),
        ]
        direction = "higher" if self.metric.greater_is_better else "lower"
        caption = f"Test {self._title} ({direction} is better), with 95% confidence intervals."
        return PaperTable(caption, ["Data set", *self.names], rows, summary_rows)

    @cached_property
    def _rows_by_cell(self) -> dict[tuple[str, str], ResultRow]:
        return {(row["dataset"], row["classifier"]): row for row in self.rows if row[self.name] is not None}

    @property
    def _title(self) -> str:
        return format_score_name(self.name) + (
            "" if self.size is None else f" at {self.size:,} training rows"
        )

    def _get_value(self, dataset: str, name: str, suffix: str = "") -> float | None:
        return self._rows_by_cell.get((dataset, name), {}).get(self.name + suffix)

    def _format_cell(self, dataset: str, name: str, decimals: int, is_best: bool) -> PaperCell:
        value, low, high = (self._get_value(dataset, name, suffix) for suffix in ("", "_low", "_high"))
        if value is None:
            return PaperCell("n/a")
        interval = "" if low is None else f"({low:.{decimals}f}, {high:.{decimals}f})"
        return PaperCell(f"{value:.{decimals}f}", value, interval, bool(is_best))
