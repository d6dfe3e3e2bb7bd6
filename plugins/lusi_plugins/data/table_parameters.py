"""The parameters that describe the columns of a table, common to all table sources."""

from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal

import attrs

from lusi_engine import key
from lusi_engine.data import validate_image_shape
from lusi_engine.kinds import Data
from lusi_engine.parsing import DEFAULT_MISSING_MARKERS, DeclaredColumnType, check_date_format

if TYPE_CHECKING:
    from lusi_plugins.data.formats.source import TableSource


@attrs.frozen
class SamplingOptions:
    stream: bool | None = False
    sample_rows: int = 0
    seed: int = 0


@attrs.frozen
class ExpectedLayout:
    """What the caller expects of a table before it is opened."""

    missing_markers: tuple[str, ...]
    header_names: tuple[str, ...]  # Names that the header may contain.
    required_columns: tuple[str, ...] = ()  # Names that it must contain.
    sheet: str | None = None  # The sheet of the fit.


@attrs.frozen
class TableParameters(Data):
    """The parameters that describe the columns of a table, common to all table sources."""

    training_only_parameters: ClassVar[tuple[str, ...]] = (
        *("aside", "kinds", "groups", "time", "weights", "unlabelled", "image_shape"),
        *("unlabelled_weight", "has_labels", "stream", "sample_rows", "seed"),
    )

    target: str | int | None = key(
        None,
        kw_only=True,
        doc=(
            "The target column, by name or position. Default: class, target, label, outcome or the last "
            "column."
        ),
    )
    has_labels: bool | None = key(
        None, kw_only=True, doc="If false, the table has no target column and every row is unlabelled."
    )
    aside: tuple[str | int, ...] = key(
        (), kw_only=True, doc="Columns to exclude from the features. Splits may still use them."
    )
    kinds: dict[str, DeclaredColumnType] = key(
        attrs.Factory(dict),
        kw_only=True,
        doc="Column types that override inference: number, category, date, text or identifier.",
    )
    groups: str | int | None = key(
        None,
        kw_only=True,
        doc="A group column, such as a patient id. Rows of one group stay in one cross-validation fold.",
    )
    time: str | int | None = key(
        None, kw_only=True, doc="A column of dates or numbers. Rows close in time are held out together."
    )
    weights: str | int | None = key(None, kw_only=True, doc="A column of sample weights.")
    unlabelled: Path | None = key(None, kw_only=True, doc="A file of additional rows, which need no labels.")
    unlabelled_weight: str | None = key(
        None, kw_only=True, doc="A column with the number of individuals that each unlabelled row represents."
    )
    gaps: tuple[str, ...] = key(
        (), kw_only=True, doc=f"Missing-value markers in addition to {', '.join(DEFAULT_MISSING_MARKERS)}."
    )
    not_gaps: tuple[str, ...] = key(
        (), kw_only=True, doc="Strings such as NA that are valid values, and not missing."
    )
    decimal: Literal[".", ","] | None = key(
        None, kw_only=True, doc="The decimal separator. Default: detected."
    )
    date_format: str | None = key(
        None, kw_only=True, doc="The date format, such as %d/%m/%Y. Default: detected."
    )
    image_shape: tuple[int, ...] | None = key(
        None, at_least=1, kw_only=True, doc="Height and width, and 3 for colour, if rows are pixels."
    )

    def __attrs_post_init__(self) -> None:
        if self.image_shape is not None:
            validate_image_shape(self.image_shape)
        check_date_format(self.date_format)

    def open_table(self, expected: ExpectedLayout) -> TableSource:
        raise NotImplementedError

    def make_sibling_source(self, path: Path) -> TableParameters:
        """Return the component that reads `path`, another file with the same columns."""
        raise NotImplementedError

    def get_sampling_options(self) -> SamplingOptions:
        return SamplingOptions()
