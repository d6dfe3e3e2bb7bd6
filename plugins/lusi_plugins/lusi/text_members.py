"""The members of the default ensemble for free text, sparse matrices and embeddings.

docs/text-and-images.md lists them. A text column is used only if it is informative given the other columns.
"""

from collections.abc import Sequence

import attrs
import numpy as np

from lusi_engine import Array, Dataset, LusiError, Rows
from lusi_engine.component import walk_settings
from lusi_engine.data import assign_distinct_ids
from lusi_engine.kinds import Kernel, Transform
from lusi_engine.solving import UniqueSamples, merge_samples
from lusi_plugins.embeddings.embed import Embed
from lusi_plugins.embeddings.pretrained import resolve_model
from lusi_plugins.kernels.composite import OnColumns, Sum
from lusi_plugins.kernels.standard import RBF, Linear, Matern
from lusi_plugins.lusi import thresholds
from lusi_plugins.lusi.default_members import build_member, build_table_members
from lusi_plugins.lusi.member import EnsembleMember
from lusi_plugins.lusi.request import FitRequest, ModelParameters
from lusi_plugins.lusi.training import MemberTrainer
from lusi_plugins.solvers.exact import Constrained
from lusi_plugins.text.transforms import Join, Keywords, Sparse, Text, join_chains
from lusi_plugins.transforms.encoding import Encode
from lusi_plugins.transforms.scaling import Normalise, Rank, Scale
from lusi_plugins.transforms.supervised import Relevance

_MAX_SHORT_TEXT_LENGTH = 200  # Median characters. Products of n-grams are uninformative for longer texts.
TABLE_TRANSFORMS = (Encode(), Rank(), Normalise())
_TABLE_WEIGHT = 4.0  # Against 1 per text, whose kernel is nearly diagonal and so also acts as noise.

_MIN_SCORE_STATISTIC, _MAX_SCREENING_ROWS = 2.0, 2000


@attrs.frozen
class KernelView:
    """Transforms and a kernel that compare rows by a subset of their columns."""

    columns: tuple[str, ...]
    transforms: tuple[Transform, ...]
    kernel: Kernel
    gamma: float = 0.5  # For classification. Tuning would choose a value that is too small for the head.
    weight: float = 1.0  # In a sum of views.


def has_tabular_columns(rows: Rows) -> bool:
    """Return whether `rows` has columns other than text, sparse vectors and pixels."""
    return rows.image_shape is None and not all(column.has_texts for column in rows.columns)


def build_column_views(request: FitRequest, rows: Rows) -> list[list[KernelView]]:
    """Return the views of each text, sparse or image input. The first one represents it in a sum of views."""
    if rows.image_shape is not None:
        return [_build_embedding_views(request, None)]
    return [
        [*_build_embedding_views(request, column.name), *_build_ngram_views(rows, column.name)]
        if column.kind == "text"
        else _build_sparse_views(column.name)
        for column in rows.columns
        if column.has_texts
    ]


def _build_ngram_views(rows: Rows, column: str) -> list[KernelView]:
    views = [KernelView((column,), (Text(column),), Linear())]
    if np.median([len(text) for text in rows[column] if text] or [0]) <= _MAX_SHORT_TEXT_LENGTH:
        quadratic_features = Text(column, power=2, words=(), characters=(2, 3, 4))
        views.append(KernelView((column,), (quadratic_features,), Linear(), 0.7))
    return views


def _build_sparse_views(column: str) -> list[KernelView]:
    """Return views with and without TF-IDF, since the matrix may contain counts, weights or measurements."""
    steps = (Sparse(tfidf=tfidf, power=power) for power in (1, 2) for tfidf in (False, True))
    return [KernelView((column,), (step,), Linear(), 0.7) for step in steps]


def build_embedding_transforms(request: FitRequest, column: str | None) -> tuple[Transform, ...]:
    assert request.embed is not None
    return (Embed(request.embed, column, resolve_model(request.embed).revision, request.device),)


def _build_embedding_views(request: FitRequest, column: str | None) -> list[KernelView]:
    if request.embed is None:
        return []
    steps = (*build_embedding_transforms(request, column), Normalise())
    return [
        KernelView((column or "",), steps, RBF(delta), gamma) for delta, gamma in ((0.25, 1.0), (2.0, 0.4))
    ]


def sum_views(views: Sequence[KernelView]) -> KernelView:
    kernels = tuple(OnColumns(view.kernel, view.columns) for view in views)
    join = Join(tuple(view.transforms for view in views))
    return KernelView((), (join,), Sum(kernels, tuple(view.weight for view in views)))


def build_table_view(trainer: MemberTrainer) -> KernelView:
    sources = (column.source or column.name for column in trainer.get_features(TABLE_TRANSFORMS).rows.columns)
    return KernelView(tuple(dict.fromkeys(sources)), TABLE_TRANSFORMS, RBF(0.5), weight=_TABLE_WEIGHT)


def build_keyword_view(text_columns: Sequence[str], with_table: bool) -> KernelView:
    """Return a view with keyword indicators as table columns, since TF-IDF dilutes a few decisive words."""
    chains: list[tuple[Transform, ...]] = [(Keywords(name),) for name in text_columns]
    steps = (*join_chains(chains + [(Encode(), Rank())] * with_table), Relevance(rounds=2), Normalise())
    return KernelView((), steps, Sum((Matern(1.0), Linear())), 0.3)


def select_informative_texts(
    views_by_column: list[list[KernelView]], trainer: MemberTrainer
) -> list[list[KernelView]]:
    """Return the views of the text columns that explain residuals of the table.

    Others would only add noise.
    """
    cases = trainer.cases
    sample_trainer = (
        trainer.copy_with_shared_cache()
        if cases.distinct_row_count <= _MAX_SCREENING_ROWS
        else MemberTrainer(cases.take_subsample(_MAX_SCREENING_ROWS))
    )
    residuals = sample_trainer.cases.data.targets()
    if has_tabular_columns(cases.data.rows) and sample_trainer.cases.distinct_row_count > 1:
        residuals = residuals - sample_trainer.compute_loo_estimates(
            EnsembleMember(TABLE_TRANSFORMS, RBF(0.5), Constrained(), 0.3 * cases.row_weight)
        )
    # The statistic is proportional to the rows.
    min_statistic = _MIN_SCORE_STATISTIC * sample_trainer.cases.data.weights.sum() / cases.data.weights.sum()

    def is_informative(view: KernelView) -> bool:
        return (
            compute_score_statistic(sample_trainer.get_features(view.transforms).rows.values, residuals)
            > min_statistic
        )

    return [views for views in views_by_column if any(map(is_informative, views))]


def compute_score_statistic(features: Array, residuals: Array) -> float:
    """Return the z-score of the association between feature similarity and residual similarity of row pairs.

    This is the score test for a linear function of `features` with many small coefficients.
    """
    features, residuals = features - features.mean(axis=0), residuals - residuals.mean(axis=0)
    pairs = np.triu_indices(len(features), 1)
    similarities = (features @ features.T)[pairs]
    if not len(similarities):
        return 0.0
    terms = (similarities - similarities.mean()) * (residuals @ residuals.T)[pairs]
    return float(terms.sum() / (np.linalg.norm(terms) + 1e-300))


def remove_uninformative_texts(
    requests: Sequence[FitRequest], parameters: ModelParameters, data: Dataset
) -> Dataset:
    """Replace unused texts with missing values, if they prevent otherwise duplicate rows from merging."""
    rows, first = data.rows, requests[0]
    is_text = [column.kind == "text" for column in rows.columns]
    may_reference_text = parameters.knowledge or any(request.predicates for request in requests)
    if may_reference_text or all(is_text) or not any(is_text):
        return data
    masked = attrs.evolve(data, rows=Rows(np.where(is_text, np.nan, rows.values), rows.columns))
    if assign_distinct_ids(masked.rows.values).max() == assign_distinct_ids(rows.values).max():
        return data
    if len(requests) == 1 and first.transforms is None and first.kernel is None:
        return (
            data
            if select_informative_texts(
                build_column_views(first, rows), MemberTrainer(merge_samples(data)[0])
            )
            else masked
        )
    ignores_text = all(
        request.transforms and isinstance(request.transforms[0], Encode) for request in requests
    )
    return masked if ignores_text else data


def needs_text_members(request: FitRequest, rows: Rows) -> bool:
    if request.embed is None:
        return request.transforms is None and any(column.has_texts for column in rows.columns)
    if request.transforms is not None:
        raise LusiError(
            "`embed` and `transforms` are both set. Unset `embed`, and add transform.embed to `transforms`."
        )
    if rows.image_shape is None and not any(column.kind == "text" for column in rows.columns):
        raise LusiError(
            "`embed` needs images or a column of free text, and the rows have neither. Set the image "
            'shape, or give a column the kind "text" with `kinds`.'
        )
    return True


def build_text_members(request: FitRequest, trainer: MemberTrainer) -> list[EnsembleMember]:
    """Return the members for the ordinary columns, for each text column, and for all columns together."""
    rows = trainer.cases.data.rows
    is_tabular = has_tabular_columns(rows)
    views_by_column = build_column_views(request, rows)
    if request.kernel is not None:
        chains = [views[0].transforms for views in views_by_column] + [(Encode(), Scale())] * is_tabular
        return [build_member(request, join_chains(chains), request.kernel)]
    if len(views_by_column) + is_tabular > 1:
        views_by_column = select_informative_texts(views_by_column, trainer) or (
            [] if is_tabular else views_by_column
        )
    views = [view for column_views in views_by_column for view in column_views]
    primary_views = [column_views[0] for column_views in views_by_column]
    if len(primary_views) + is_tabular > 1:
        views.append(sum_views(primary_views + ([build_table_view(trainer)] if is_tabular else [])))
    text_columns = [
        column.name
        for column in rows.columns
        if column.kind == "text"
        and any(column.name in primary_view.columns for primary_view in primary_views)
    ]
    if text_columns and trainer.cases.distinct_row_count >= thresholds.MIN_ROWS_FOR_FEATURE_LEARNING:
        views.append(build_keyword_view(text_columns, is_tabular))
    members = [_build_view_member(view, request, trainer.cases) for view in views]
    return [*build_table_members(request, trainer), *members] if is_tabular else members


def describe_unused_texts(members: Sequence[EnsembleMember], rows: Rows) -> list[str]:
    """Return a note for each free text column that no member uses."""
    steps = [step for member in members for _, step in walk_settings(member.transforms)]
    used = {step.column for step in steps if isinstance(step, Text | Keywords | Embed)}
    unused = (
        column.name for column in rows.columns if column.kind == "text" and not used & {column.name, None}
    )
    return [f"The free text {name!r} is not used: it added nothing to the other columns." for name in unused]


def _build_view_member(view: KernelView, request: FitRequest, cases: UniqueSamples) -> EnsembleMember:
    is_supervised = any(step.supervised for step in view.transforms)
    member = attrs.evolve(build_member(request, view.transforms, view.kernel), cross_fit=is_supervised)
    has_fixed_gamma = request.gamma is not None or request.norm_bound is not None
    if has_fixed_gamma or not cases.data.has_classes:
        return member
    return attrs.evolve(member, gamma=view.gamma * cases.row_weight)
