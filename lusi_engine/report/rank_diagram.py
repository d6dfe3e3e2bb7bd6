"""Drawing of a critical-difference diagram (Demšar, 2006)."""

from collections.abc import Sequence
from typing import Any

from lusi_engine.exhibits import CriticalDifference

_GROUP_PITCH = 0.4  # The vertical distance between bars, in label rows.
_ROW_INCHES = 0.24


def compute_diagram_height(diagram: CriticalDifference) -> float:
    """Return the height of the figure in inches."""
    return 0.9 + _ROW_INCHES * _compute_depth(diagram)


def draw_rank_diagram(diagram: CriticalDifference, labels: Sequence[str], axes: Any, colour: str) -> None:
    """Draw `diagram` with the rank axis on top. The better half of `labels` is on the left."""
    count = len(labels)
    left_count, end = (count + 1) // 2, max(count, 1 + diagram.critical_difference)
    axes.set(xlim=(1, end), ylim=(_compute_depth(diagram), -1.6), yticks=[])
    axes.spines[:].set_visible(False)
    axes.spines.top.set(visible=True, position=("data", 0), bounds=(1, count))
    axes.set_xticks(range(1, count + 1, -(-count // 8)))
    axes.xaxis.tick_top()
    line = {"color": "#52606d", "linewidth": 0.9, "clip_on": False}
    axes.plot([1, 1 + diagram.critical_difference], [-1.6, -1.6], marker="|", **line)
    label = f"CD = {diagram.critical_difference:.2f}"
    axes.text(1 + diagram.critical_difference / 2, -1.8, label, ha="center", va="bottom")
    for index, (label, rank) in enumerate(zip(labels, diagram.ranks, strict=True)):
        is_left = index < left_count
        y = _GROUP_PITCH * len(diagram.groups) + 1 + (index if is_left else count - 1 - index)
        x = 1 - 0.04 * end if is_left else count + 0.04 * end
        axes.plot([rank, rank, x], [0, y, y], **line)
        axes.text(x, y, f" {label} ({rank:.2f}) ", ha="right" if is_left else "left", va="center")
    for index, (first, last) in enumerate(diagram.groups, 1):
        ranks, y = diagram.ranks[[first, last]], _GROUP_PITCH * index
        axes.plot(ranks, [y, y], color=colour, linewidth=3.5, solid_capstyle="round", clip_on=False)


def _compute_depth(diagram: CriticalDifference) -> float:
    return _GROUP_PITCH * len(diagram.groups) + (len(diagram.names) + 1) // 2 + 0.5
