"""A table for a paper, as CSV, Markdown and LaTeX. Names come from users, so every cell is escaped."""

import csv
import io
import re
from collections.abc import Sequence

import attrs

from lusi_engine.errors import replace_unprintable
from lusi_engine.files import escape_formula

_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # After \\, these would be its arguments.
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


@attrs.frozen
class PaperCell:
    """A formatted score with an optional interval. `value` is the exact number, for CSV."""

    text: str
    value: float | None = None
    interval: str = ""
    is_best: bool = False


@attrs.frozen
class PaperTable:
    """Scores with a name for each row and column. `summary_rows` go below a rule."""

    caption: str
    headers: Sequence[str]
    rows: Sequence[tuple[str, Sequence[PaperCell]]]
    summary_rows: Sequence[tuple[str, Sequence[PaperCell]]] = ()

    def to_csv(self) -> str:
        writer = csv.writer(text := io.StringIO(), lineterminator="\n")
        writer.writerow(map(escape_formula, self.headers))
        for name, cells in (*self.rows, *self.summary_rows):
            writer.writerow([escape_formula(name), *(cell.value for cell in cells)])
        return text.getvalue()

    def to_markdown(self) -> str:
        def format_cell(cell: PaperCell) -> str:
            return f"{f'**{cell.text}**' if cell.is_best else cell.text} {cell.interval}".strip()

        rows = [
            map(_escape_markdown, self.headers),
            ["---", *["---:"] * (len(self.headers) - 1)],
            *(
                [_escape_markdown(name), *map(format_cell, cells)]
                for name, cells in (*self.rows, *self.summary_rows)
            ),
        ]
        return "".join(f"| {' | '.join(row)} |\n" for row in rows) + f"\n{_escape_markdown(self.caption)}\n"

    def to_latex(self) -> str:
        """Return a `table` environment, which needs the booktabs package."""

        def format_row(name: str, cells: Sequence[PaperCell]) -> str:
            texts = [_escape_latex(name)]
            for cell in cells:
                text = rf"\textbf{{{cell.text}}}" if cell.is_best else cell.text
                texts.append(rf"{text} {{\scriptsize {cell.interval}}}" if cell.interval else text)
            return " & ".join(texts) + r" \\"

        lines = [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{_escape_latex(self.caption)}}}",
            rf"\begin{{tabular}}{{l{'r' * (len(self.headers) - 1)}}}",
            r"\toprule",
            " & ".join(map(_escape_latex, self.headers)) + r" \\",
            r"\midrule",
            *(format_row(*row) for row in self.rows),
            *([r"\midrule"] if self.summary_rows else []),
            *(format_row(*row) for row in self.summary_rows),
            r"\bottomrule",
            r"\end{tabular}",
            r"\end{table}",
        ]
        return "\n".join(lines) + "\n"


def _escape_latex(text: str) -> str:
    return replace_unprintable(text).translate(_LATEX_ESCAPES)


def _escape_markdown(text: str) -> str:
    escaped = re.sub(r"[\\`*_\[\]|#~$!]", r"\\\g<0>", replace_unprintable(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
