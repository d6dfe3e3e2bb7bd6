"""Fit a `WeakModel` to votes and labels. `fit_weak_model` is the entry point."""

from collections.abc import Sequence

import attrs
import numpy as np

from lusi_engine import Array, Dataset, LusiError, Rows
from lusi_engine.data import stack_rows
from lusi_engine.kinds import Knowledge, Transform
from lusi_engine.progress import track_progress
from lusi_engine.solving import UniqueSamples
from lusi_plugins.knowledge.moments import subsample_indices
from lusi_plugins.knowledge.weak.diagnostics import RuleDiagnostic, build_rule_diagnostics
from lusi_plugins.knowledge.weak.end_model import EndModelFit, fit_end_model
from lusi_plugins.knowledge.weak.features import FeatureBlock, fit_feature_blocks
from lusi_plugins.knowledge.weak.label_model import LabelModel
from lusi_plugins.knowledge.weak.predictor import EndModel, WeakModel
from lusi_plugins.knowledge.weak.stacking import StackingHead, StackingInputs, fit_stacking_head
from lusi_plugins.knowledge.weak.votes import Voters, compute_vote_matrix, resolve_voters
from lusi_plugins.predicates.conditions import PatternCondition

_END_MODEL_FOLDS, _HEAD_FOLDS = 3, 5
# The rules are evaluated on a sample of the unlabelled rows, in which the regular expressions together search
# about this many characters.
_MAX_SEARCHED_CHARACTERS, _VOTED_ROW_RANGE = 200_000_000, (10_000, 200_000)
# The end model is fitted to a sample, of about this many cells (characters of text) for up to 8 classes.
_MAX_CELLS, _SAMPLE_ROW_RANGE = 4_000_000, (4000, 25_000)


@attrs.frozen(eq=False)
class HeldOutLabels:
    """Labelled samples, and their out-of-fold predictions by the model of the labels alone."""

    samples: UniqueSamples
    indices: Array  # The samples that have a prediction.
    base_probabilities: Array


@attrs.frozen(eq=False)
class WeakFit:
    model: WeakModel
    diagnostics: tuple[RuleDiagnostic, ...]
    held_out_predictions: Array | None  # For `HeldOutLabels.indices`.


def fit_weak_model(
    statements: Sequence[Knowledge],
    data: Dataset,
    chains: Sequence[tuple[Transform, ...]],
    held_out: HeldOutLabels | None,
) -> WeakFit:
    """Fit the model.

    `data` has the columns of votes, and its labelled rows are those of `held_out.samples`. `held_out` is None
    if fewer than two classes have labels. `chains` produce the features other than the terms of texts.
    """
    rows, row_weights = _stack_labelled_and_unlabelled(data)
    all_data = attrs.evolve(
        Dataset(rows, np.zeros(len(rows), np.intp), data.classes, row_weights, data.target),
        all_levels=data.all_levels and not data.shards,
    )
    vote_columns = {name for statement in statements for name in statement.list_fit_only_columns()}
    voters = resolve_voters(statements, all_data, all_data.take(slice(1)).drop_columns(vote_columns))
    all_data = all_data.take(_select_voted_rows(all_data, len(data), voters))
    feature_data, row_weights = all_data.drop_columns(vote_columns), all_data.weights
    votes = compute_vote_matrix(voters.regions, all_data.rows).tocsr()
    if held_out is None and not (row_weights @ votes).any():
        raise LusiError(
            "No weak rule fires on any row, and fewer than two classes have labelled rows. Check the rules' "
            "conditions, or add `unlabelled` rows."
        )
    label_weights = np.zeros((len(all_data), len(data.classes)))
    label_weights[np.arange(len(data)), data.labels] = data.weights
    # The fit counts independent observations, so duplicates and the scale of the weights add no evidence.
    label_weights /= held_out.samples.row_weight if held_out else data.weights.min(initial=np.inf)
    observation_weights = np.append(label_weights[: len(data)].sum(axis=1), row_weights[len(data) :])

    sample = _select_sample(feature_data, len(data))
    sample_data = feature_data.take(sample)
    blocks, matrices = zip(*fit_feature_blocks(sample_data, chains), strict=True)
    voter_classes, fits = np.eye(len(data.classes))[voters.classes], []
    folds = held_out.samples.split_folds(_END_MODEL_FOLDS) if held_out else [np.zeros(0, np.intp)]
    for fold in track_progress(folds, "Learning from the weak rules", len(folds)):
        is_used = ~np.isin(sample, fold)  # Neither the labels nor the votes of the fold are used.
        label_model = LabelModel(votes[sample], voter_classes, observation_weights[sample] * is_used)
        fits.append(
            fit_end_model(matrices, label_model, label_weights[sample] * is_used[:, None], bool(held_out))
        )

    class_prior = np.mean([fit.class_prior for fit in fits], axis=0)
    head, predictions = StackingHead.from_prior(class_prior), None
    if held_out:
        fold_models = [_average_fits([fit], blocks, voters) for fit in fits]
        head, predictions = fit_stacking_head(
            _compute_out_of_fold_inputs(fold_models, folds, feature_data.rows, held_out),
            label_weights[held_out.indices],
            class_prior,
            held_out.samples.take(held_out.indices).split_folds(_HEAD_FOLDS),
        )
    accuracies = np.mean([fit.voters.accuracies for fit in fits], axis=0)
    diagnostics = build_rule_diagnostics(
        voters, votes, row_weights, votes.T @ (label_weights > 0), accuracies, class_prior, data.classes
    )
    return WeakFit(WeakModel(_average_fits(fits, blocks, voters), head), diagnostics, predictions)


def _stack_labelled_and_unlabelled(data: Dataset) -> tuple[Rows, Array]:
    """Return the labelled rows followed by unlabelled rows, and their weights."""
    weights = data.get_unlabelled_weights()
    if data.unlabelled is None or not weights.any():
        return data.rows, data.weights
    indices = np.flatnonzero(weights)[subsample_indices(int(np.count_nonzero(weights)), _VOTED_ROW_RANGE[1])]
    return stack_rows([data.rows, data.unlabelled.take(indices)]), np.append(data.weights, weights[indices])


def _select_voted_rows(data: Dataset, labelled_count: int, voters: Voters) -> Array:
    """Return the indices of the labelled rows, and of as many others as the rules can search quickly."""
    searched_columns = [
        condition.index
        for region in voters.regions
        for condition in region.conditions
        if isinstance(condition, PatternCondition)
    ]
    characters = _compute_mean_lengths(data.rows)[searched_columns].sum()
    max_rows = int(np.clip(_MAX_SEARCHED_CHARACTERS / max(characters, 1), *_VOTED_ROW_RANGE))
    unlabelled = subsample_indices(len(data) - labelled_count, max_rows)
    return np.append(np.arange(labelled_count), labelled_count + unlabelled)


def _compute_mean_lengths(rows: Rows) -> Array:
    """Return the mean number of characters of each column of text, and 1 for any other column."""
    return np.array([np.mean(list(map(len, column.texts)) or 1) for column in rows.columns])


def _select_sample(data: Dataset, labelled_count: int) -> Array:
    """Return the indices of the end model's rows. The labelled rows, which are first, get at least half."""
    cells_per_row = _compute_mean_lengths(data.rows).sum()
    max_rows = int(np.clip(_MAX_CELLS / cells_per_row / max(1, len(data.classes) / 8), *_SAMPLE_ROW_RANGE))
    unlabelled_count = len(data) - labelled_count
    labelled = subsample_indices(labelled_count, max(max_rows // 2, max_rows - unlabelled_count))
    return np.append(labelled, labelled_count + subsample_indices(unlabelled_count, max_rows - len(labelled)))


def _average_fits(fits: Sequence[EndModelFit], blocks: Sequence[FeatureBlock], voters: Voters) -> EndModel:
    coefficients = zip(*(fit.coefficients for fit in fits), strict=True)
    return EndModel(
        tuple(blocks),
        tuple(np.mean(per_fit, axis=0).astype(np.float32) for per_fit in coefficients),
        np.mean([fit.intercept for fit in fits], axis=0),
        tuple(voters.feature_regions.values()),
        np.mean([fit.voters.weights[list(voters.feature_regions)] for fit in fits], axis=0),
    )


def _compute_out_of_fold_inputs(
    models: Sequence[EndModel], folds: Sequence[Array], rows: Rows, held_out: HeldOutLabels
) -> StackingInputs:
    end_model_scores, vote_scores = np.zeros((2, *held_out.base_probabilities.shape))
    for model, fold in zip(models, folds, strict=True):
        if (in_fold := np.isin(held_out.indices, fold)).any():
            inputs = model.compute_inputs(
                rows.take(held_out.indices[in_fold]), held_out.base_probabilities[in_fold]
            )
            end_model_scores[in_fold], vote_scores[in_fold] = inputs.end_model_scores, inputs.vote_scores
    return StackingInputs(end_model_scores, vote_scores, held_out.base_probabilities)
