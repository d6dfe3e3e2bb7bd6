"""Cross-validation machinery: validate a split's folds, and fit one classifier on one fold (a trial).

The first functions find the predicates, V-matrices and knowledge inside any classifier.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import attrs
import numpy as np

from lusi_engine import Array, ComponentError, Dataset, LusiError, Rows, key
from lusi_engine.cache import compute_fingerprint, time_call
from lusi_engine.component import Component, KeyPath, walk_settings
from lusi_engine.data import RegressionTarget, metrics, stack_rows
from lusi_engine.fitting import Model
from lusi_engine.inspection import Explainer
from lusi_engine.kinds import Classifier, Context, Data, Fold, Predicate, Split, find_class_indices
from lusi_engine.training import train
from lusi_plugins.splits.shuffled import Holdout

REMOVABLE_KINDS = ("predicate", "v", "knowledge")

UnlabelledSource = Literal["given", "spare"]


def find_components(classifier: Component, *kinds: str) -> dict[KeyPath, Any]:
    """Return the components of `kinds` by key path, except those nested in a removable component."""
    components = {}
    skipped_path: KeyPath | None = None
    for path, component in walk_settings(classifier):
        if not isinstance(component, Component) or (
            skipped_path is not None and path[: len(skipped_path)] == skipped_path
        ):
            continue
        if component.kind in kinds:
            components[path] = component
        if component.kind in REMOVABLE_KINDS:
            skipped_path = path
    return components


def find_predicates(classifier: Component) -> tuple[Predicate, ...]:
    return deduplicate_components(find_components(classifier, "predicate").values())


def deduplicate_components[C: Component](components: Iterable[C]) -> tuple[C, ...]:
    """Return each component once. Parameters can be dicts, so components are compared and not hashed."""
    component_list = list(components)
    return tuple(
        component for index, component in enumerate(component_list) if component not in component_list[:index]
    )


@attrs.frozen(eq=False)
class FoldResult:
    """The predictions of one fit for its fold's test rows."""

    predictions: Array  # A column for each class of the full dataset, or one column for regression.
    decisions: Array | None  # The predicted class: the most probable, unless the classifier has costs.
    scores: metrics.Scores  # The mean of each loss.
    fit_seconds: float
    notes: tuple[str, ...]
    roles: tuple[str, ...]  # The role of each of the classifier's predicates, if the solver is known.
    model: Model | None


def run_trial(
    classifier: Classifier,
    data: Dataset,
    fold: Fold,
    keep_model: bool = False,
    unused_indices: Array | None = None,
) -> FoldResult:
    """Fit `classifier` on `fold` and score it. The rows at `unused_indices` are added as unlabelled rows."""
    training = fold.take_training_data(data)
    if unused_indices is not None:
        provided = [] if data.unlabelled is None else [data.unlabelled]
        training = attrs.evolve(
            training,
            unlabelled=stack_rows([data.rows.take(unused_indices), *provided]),
            unlabelled_weights=np.append(np.ones(len(unused_indices)), data.get_unlabelled_weights()),
        )
    model, seconds = time_call(train, classifier, training)
    details = model.fitted.details()
    notes = list(details.get("notes", ()))
    resolved = model.fitted.resolved() or classifier
    solver = next(iter(find_components(resolved, "solver").values()), None)
    predicates = find_predicates(resolved)
    if solver and predicates and not solver.streams and not find_components(classifier, "solver"):
        notes.append(f"It chose {details.get('solver', solver.label)}.")
    if data.has_classes and (
        unseen_classes := np.setdiff1d(data.classes[data.labels[fold.test]], model.classes).tolist()
    ):
        notes.append(
            f"The training rows lack the class {str(unseen_classes[0])!r}, so each test row of it is an "
            f"error and has a log loss of {-np.log(metrics.MIN_PROBABILITY):.1f}."
        )
    predictions, decisions = predict_all_classes(model, data.rows.take(fold.test), data), None
    if data.has_classes:
        class_columns = find_class_indices(model.classes, data.classes)
        decisions = class_columns[model.decisions(predictions[:, class_columns])]
    losses = compute_row_losses(data, fold.test, predictions, decisions)
    return FoldResult(
        predictions,
        decisions,
        {
            name: float(np.average(row_values, weights=data.weights[fold.test]))
            for name, row_values in losses.items()
        },
        seconds,
        tuple(notes),
        tuple(predicate.role or solver.roles[0] for predicate in predicates) if solver else (),
        Explainer(model, training).prepare_model_for_saving() if keep_model else None,
    )


def run_trials(
    context: Context,
    title: str,
    classifiers: Sequence[Classifier],
    data: Dataset,
    folds: Sequence[Fold],
    unused_rows: Sequence[Array | None],
    retained_fold: Fold | None = None,
    vote_columns: Iterable[str] = (),
) -> list[list[Any]]:
    """Return, for each classifier, a `FoldResult` or `Failure` for each fold.

    Only `retained_fold` keeps models. A column of votes, of any classifier or in `vote_columns`, is not a
    feature of the other classifiers either.
    """
    columns_by_classifier = [set(classifier.list_fit_only_columns()) for classifier in classifiers]
    all_vote_columns = set(vote_columns).union(*columns_by_classifier)
    datasets = [data.drop_columns(all_vote_columns - columns) for columns in columns_by_classifier]
    calls = [
        (classifier, dataset, fold, fold is retained_fold, unused_indices)
        for fold, unused_indices in zip(folds, unused_rows, strict=True)
        for classifier, dataset in zip(classifiers, datasets, strict=True)
    ]
    outcomes = context.try_compute(run_trial, calls, title)
    return [outcomes[start :: len(classifiers)] for start in range(len(classifiers))]


def predict_all_classes(model: Model, rows: Rows, data: Dataset) -> Array:
    """Predict `rows` in the columns of `data.targets()`, even if a class was absent from training."""
    return model.predict_for_classes(rows, data.classes) if data.has_classes else model.predictions(rows)


def compute_row_losses(
    data: Dataset, rows: Array, predictions: Array, decisions: Array | None
) -> dict[str, Array]:
    if data.has_classes:
        return metrics.compute_losses(predictions, data.labels[rows], decisions)
    return RegressionTarget().compute_losses(predictions, data.labels[rows])


def define_unlabelled_parameter() -> Any:
    return key(
        "given",
        doc=(
            'With "spare", the rows that a fold neither trains nor tests on are added to its unlabelled rows.'
        ),
        kw_only=True,
    )


def find_unused_rows(unlabelled: UnlabelledSource, data: Dataset, fold: Fold) -> Array | None:
    """Return the indices of the rows to add to the unlabelled rows of `fold`, or None."""
    if unlabelled == "given":
        return None
    if not len(unused_indices := np.setdiff1d(np.arange(len(data)), np.append(fold.train, fold.test))):
        raise LusiError(
            '`unlabelled` = "spare" requires rows that a fold neither trains nor tests on. Use '
            "split.repeated, with `train_rows` and `test_rows` that leave some rows unused."
        )
    return unused_indices


def make_folds(split: Split, data: Dataset) -> list[Fold]:
    """Return the folds of `split`, after checking that none is empty or leaks a test row into training."""
    if not (folds := split.folds_of(data)):
        raise ComponentError(f"{split.describe()} returned no folds.")
    for fold in folds:
        if not (data.weights[fold.train].any() and data.weights[fold.test].any()):
            raise LusiError(f"{split.describe()} leaves no training rows, or no test rows.")
        if np.isin(fold.test, fold.train).any():
            raise ComponentError(f"{split.describe()} returned a fold that tests on its own training rows.")
    return [fold if fold.groups is not None else attrs.evolve(fold, groups=data.groups) for fold in folds]


def group_folds_by_size(data: Dataset, folds: Sequence[Fold]) -> dict[int, list[int]]:
    """Return the indices of the folds that are summarised together, by their mean number of training rows."""
    groups: dict[int | None, list[int]] = {}
    for index, fold in enumerate(folds):
        groups.setdefault(fold.size, []).append(index)
    streamed = data.total_rows - len(data)
    return {
        round(np.mean([len(folds[i].train) + streamed * folds[i].includes_shards for i in group])): group
        for group in groups.values()
    }


def assign_random_parts(data: Dataset, fold: Fold, part_count: int) -> Array:
    """Return a random part for each row of `data`, which is the same in every fold and within each group."""
    groups = np.arange(len(data)) if fold.groups is None else np.unique(fold.groups, return_inverse=True)[1]
    return np.random.default_rng(0).permutation(groups.max() + 1)[groups] % part_count


def make_validation_fold(split: Split, data: Dataset, fold: Fold) -> Fold:
    """Return a fold within the training rows. A group or time split provides `make_validation_split`."""
    inner = make_folds(getattr(split, "make_validation_split", Holdout)(), data.take(fold.train))[0]
    return attrs.evolve(fold, train=fold.train[inner.train], test=fold.train[inner.test])


def merge_trial_notes(name: str, trials: Sequence[Any]) -> list[str]:
    """Return each distinct note of `trials` once. Notes that differ only in their numbers are merged."""
    first_notes: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for trial in trials:
        notes_by_template = {re.sub(r"\d[\d,.e+-]*", "#", note): note for note in getattr(trial, "notes", ())}
        counts.update(notes_by_template.keys())
        first_notes.update(
            {template: note for template, note in notes_by_template.items() if template not in first_notes}
        )
    return [
        f"{name}: {note}"
        if counts[template] == len(trials)
        else f"{name}, in {counts[template]} of {len(trials)} fits: {note}"
        for template, note in first_notes.items()
    ]


def get_split_notes(data: Dataset, folds: Iterable[Fold]) -> list[str]:
    if data.shards and not any(fold.includes_shards for fold in folds):
        return [f"This split uses only the {len(data):,} rows in memory, a sample of {data.total_rows:,}."]
    return []


def describe_dataset(source: Data, data: Dataset) -> dict[str, dict[str, Any]]:
    """Return a report's description of `data`. The hash covers the rows, labels and weights in memory."""
    facts = {"rows": data.total_rows, "columns": len(data.rows.columns), "classes": len(data.classes)}
    content_hash = compute_fingerprint((data.rows, data.labels, data.classes, data.weights))
    return {source.label: {**facts, "target": data.target, "sha256": content_hash, "notes": list(data.notes)}}
