"""Conformance checks of predicates, transforms, classifiers, calibrations and knowledge components."""

from functools import partial
from typing import Any

import attrs
import numpy as np

from lusi_engine.data.dataset import Dataset
from lusi_engine.data.rows import Array, Rows
from lusi_engine.fitting.features import TransformStep
from lusi_engine.fitting.invariants import FittedInvariant, concatenate_invariants, fit_invariants
from lusi_engine.fitting.validation import validate_output
from lusi_engine.kinds import (
    Average,
    Bound,
    Classifier,
    Fact,
    FittedCalibration,
    FittedPredicate,
    HeldOut,
    Predicate,
)
from lusi_engine.kinds.classifier import expand_statements, list_named_classes
from lusi_engine.testing.case import (
    Case,
    Check,
    assert_batch_independent,
    assert_close,
    assert_inputs_unchanged,
    expect,
    iterate_batch_indices,
)
from lusi_engine.testing.pipeline_checks import SAVING_HINT
from lusi_engine.training import train

_OPTIMISER_TOLERANCE = 1e-3  # The typical accuracy of a fit by an iterative optimiser.


def check_learner_shapes(case: Case) -> None:
    """Return one finite number for each row, in columns whose names do not depend on the rows."""
    training, rows = _split_data(case)
    fitted = _fit_component(case, training)
    names = _apply_fitted(fitted, rows)[0]
    expect(len(set(names)) == len(names), "Two of its columns have the same name.")
    for indices in iterate_batch_indices(len(rows)):
        expect(
            _apply_fitted(fitted, rows.take(indices))[0] == names,
            "Its column names depend on the input rows.",
        )
    for copy in (
        fitted.fitted.generate_augmentations(applied := fitted.apply(rows))
        if isinstance(fitted, TransformStep)
        else ()
    ):
        expect(
            copy.values.shape == applied.values.shape,
            "An augmented copy does not have the shape of the rows.",
        )


def check_learner_determinism(case: Case) -> None:
    """Draw random numbers from np.random.default_rng(seed), with `seed` as a parameter, and keep no state."""
    training, rows = _split_data(case)
    fitted = _fit_component(case, training)
    first = _apply_fitted(fitted, rows)[1].copy()
    assert_close(_apply_fitted(fitted, rows)[1], first, "Two calls on the same rows differ", 0)
    assert_close(_fit_and_apply(case, training), first, "Two fits on the same rows differ", 0)


def check_learner_batching(case: Case) -> None:
    """Compute statistics such as means and ranges in `fit`, and store them in the fitted object."""
    training, rows = _split_data(case)
    fitted = _fit_component(case, training)
    assert_batch_independent(lambda indices: _apply_fitted(fitted, rows.take(indices))[1], len(rows))


def check_learner_inputs(case: Case) -> None:
    """Treat input arrays as read-only: write `x = x - mean`, not `x -= mean`."""
    training, rows = _split_data(case)
    arrays = (training.rows.values, training.labels, training.weights, rows.values)
    assert_inputs_unchanged(lambda: _apply_fitted(_fit_component(case, training), rows), *arrays)


def check_learner_row_order(case: Case) -> None:
    """Make the fit independent of the order of the training rows. Sort them before sampling from them."""
    training, _ = _split_data(case)
    shuffled = training.take(np.random.default_rng(0).permutation(len(training)))
    assert_close(
        _fit_and_apply(case, shuffled),
        _fit_and_apply(case, training),
        "Shuffling the training rows changes it",
    )


def check_learner_weights(case: Case) -> None:
    """Weight each training row by `data.weights`, as in np.average(x, axis=0, weights=data.weights)."""
    training, _ = _split_data(case)
    counts = np.where(np.arange(len(training)) % 4 == 0, 3, 1)
    weighted = _fit_and_apply(case, attrs.evolve(training, weights=training.weights * counts))
    repeated = _fit_and_apply(case, training.take(np.repeat(np.arange(len(training)), counts)))
    assert_close(weighted, repeated, "A row of weight 3 and three copies of it give different results")


def check_label_independence(case: Case) -> None:
    """Declare `supervised: ClassVar[bool] = True`, so that k folds replace a leaky leave-one-out."""
    if not case.component.supervised:
        training, _ = _split_data(case)
        shuffled = attrs.evolve(training, labels=np.random.default_rng(0).permutation(training.labels))
        assert_close(
            _fit_and_apply(case, shuffled), _fit_and_apply(case, training), "It depends on the labels"
        )


def check_integer_inputs(case: Case) -> None:
    """Rows may contain small integer types, which overflow. Use rows[name], or convert with astype(float)."""
    training, rows = _split_data(case)
    if all(column.kind == "number" for column in rows.columns):
        fitted = _fit_component(case, training)
        integer_values = np.clip(
            np.nan_to_num(np.abs(rows.values)) * (1 if rows.image_shape else 50), 0, 255
        ).round()
        uint8_result, float64_result = (
            _apply_fitted(fitted, attrs.evolve(rows, values=integer_values.astype(dtype)))[1]
            for dtype in ("u1", "f8")
        )
        assert_close(
            uint8_result,
            float64_result,
            "The same numbers as uint8 and as float64 give different results",
            1e-3,
        )


def check_learner_saving(case: Case) -> None:
    training, rows = _split_data(case)
    fitted = _fit_component(case, training)
    loaded = case.save_and_load(fitted)
    assert_close(
        _apply_fitted(loaded, rows)[1],
        _apply_fitted(fitted, rows)[1],
        "It differs after saving and loading",
        0,
    )


check_learner_saving.__doc__ = SAVING_HINT


def check_classifier_probabilities(case: Case) -> None:
    """Return a column for each class, with no negative value and rows that sum to 1."""
    assert_probabilities(_fit_and_apply(case, _split_data(case)[0]))


def check_resolved_classifier(case: Case) -> None:
    """Return from `resolved` a classifier with every selected hyperparameter set, or None."""
    training, rows = _split_data(case)
    model = train(case.component, training)
    if (resolved := model.fitted.resolved()) is not None:
        refitted = train(resolved, training).probabilities(rows)
        assert_close(refitted, model.probabilities(rows), "The resolved classifier fits another model")


def assert_probabilities(values: Array) -> None:
    expect((values >= 0).all(), "A probability is negative.")
    assert_close(values.sum(axis=1), np.ones(len(values)), "The probabilities do not sum to 1", 1e-6)


def _split_data(case: Case) -> tuple[Dataset, Rows]:
    """Return a training set, and held-out rows to apply the fitted component to."""
    data = case.data
    is_held_out = np.arange(len(data)) % 4 == 3
    return data.take(~is_held_out), data.rows.take(is_held_out)


def _fit_component(case: Case, data: Dataset) -> Any:
    if isinstance(case.component, Classifier):
        return train(case.component, data)
    component = case.assign_hyperparameters()
    if isinstance(component, Predicate):
        return fit_invariants([component], data)[0]
    return TransformStep(component, component.fit(data))


def _apply_fitted(fitted: Any, rows: Rows) -> tuple[list[Any], Array]:
    """Return the names and the values of the output columns."""
    if isinstance(fitted, FittedInvariant):
        block = concatenate_invariants([fitted], rows)
        return list(block.names), block.values
    if isinstance(fitted, TransformStep):
        features = fitted.apply(rows)
        return features.names, features.values
    return list(fitted.classes), fitted.probabilities(rows)


def _fit_and_apply(case: Case, training: Dataset) -> Array:
    return _apply_fitted(_fit_component(case, training), _split_data(case)[1])[1]


def check_calibration_probabilities(case: Case) -> None:
    """Return finite, non-negative rows that sum to 1, even for estimates far outside [0, 1]."""
    held_out = _simulate_held_out(case)
    fitted, uniform = case.assign_hyperparameters().fit(held_out), 1 / held_out.estimates.shape[1]
    for scale in (1, 0, 1000):
        estimates = uniform + scale * (held_out.estimates - uniform)
        assert_probabilities(_apply_calibration(case, fitted, attrs.evolve(held_out, estimates=estimates)))


def check_calibration_determinism(case: Case) -> None:
    """Draw random numbers from np.random.default_rng(seed), with `seed` as a parameter, and keep no state."""
    assert_close(
        _fit_and_calibrate(case, _simulate_held_out(case)),
        _fit_and_calibrate(case, _simulate_held_out(case)),
        "Two fits differ",
        0,
    )


def check_calibration_batching(case: Case) -> None:
    """Learn in `fit`, store the result in the fitted object, and calibrate each row independently."""
    fitted = case.assign_hyperparameters().fit(held_out := _simulate_held_out(case))
    assert_batch_independent(
        lambda indices: _apply_calibration(case, fitted, _take_held_out_rows(held_out, indices)),
        len(held_out.labels),
    )


def check_calibration_inputs(case: Case) -> None:
    """Treat input arrays as read-only: write `x = x - top`, not `x -= top`."""
    held_out = _simulate_held_out(case)
    arrays = (held_out.estimates, held_out.labels, held_out.weights, held_out.groups)
    assert_inputs_unchanged(
        lambda: _apply_calibration(case, case.assign_hyperparameters().fit(held_out), held_out), *arrays
    )


def check_calibration_weights(case: Case) -> None:
    """Weight each row by `held_out.weights`, independently of the order of the rows."""
    held_out = _simulate_held_out(case)
    counts = np.where(held_out.labels == 0, 3, 1)
    weighted = _fit_and_calibrate(case, attrs.evolve(held_out, weights=held_out.weights * counts))
    repeated = _fit_and_calibrate(
        case, _take_held_out_rows(held_out, np.repeat(np.arange(len(counts)), counts)[::-1])
    )
    assert_close(
        weighted,
        repeated,
        "A row of weight 3 and three copies of it give different results",
        _OPTIMISER_TOLERANCE,
    )


def check_calibration_saving(case: Case) -> None:
    fitted = case.assign_hyperparameters().fit(held_out := _simulate_held_out(case))
    loaded = _apply_calibration(case, case.save_and_load(fitted), held_out)
    assert_close(loaded, _apply_calibration(case, fitted, held_out), "It differs after saving and loading", 0)


check_calibration_saving.__doc__ = SAVING_HINT


def _simulate_held_out(case: Case) -> HeldOut:
    data, rng = case.data, np.random.default_rng(0)
    noisy = 0.4 * data.targets() + rng.normal(0, 0.3, (len(data), len(data.classes)))
    estimates = noisy + (1 - noisy.sum(axis=1, keepdims=True)) / len(data.classes)
    return HeldOut(estimates, data.labels, data.weights, (rng.random((len(data), 1)) < 0.5).astype(float))


def _take_held_out_rows(held_out: HeldOut, indices: slice | Array) -> HeldOut:
    return HeldOut(
        held_out.estimates[indices],
        held_out.labels[indices],
        held_out.weights[indices],
        held_out.groups[indices],
    )


def _apply_calibration(case: Case, fitted: FittedCalibration, rows: HeldOut) -> Array:
    with np.errstate(all="ignore"):
        return validate_output(
            case.component, fitted.probabilities(rows.estimates, rows.groups), rows.estimates.shape
        )


def _fit_and_calibrate(case: Case, held_out: HeldOut) -> Array:
    return _apply_calibration(case, case.assign_hyperparameters().fit(held_out), _simulate_held_out(case))


def check_knowledge_facts(case: Case) -> None:
    """Return Average, Bound, Direction or Score objects with finite values, about columns of the data."""
    data = case.data
    expect(facts := _collect_facts(case, data), "It states no fact.")
    for fact in facts:
        expect(isinstance(fact, Fact), f"It returned {fact!r:.60}, which is not a fact.")
        columns = [*getattr(fact, "where", ()), getattr(fact, "column", None)]
        if isinstance(fact, Average):
            target_values = list(fact.stated.values())
            expect(
                target_values and np.isfinite(target_values).all(),
                "An average has no value, or one that is not finite.",
            )
            expect(fact.rows is None or fact.rows > 0, "An average has a sample of no rows.")
            if fact.predicate is not None:
                expect(
                    np.isfinite(_evaluate_predicate(fact.predicate, columns.pop(), data.rows)).all(),
                    "φ is not finite.",
                )
        if isinstance(fact, Bound):
            expect((fact.at_least, fact.at_most) != (None, None), "A bound has no limit.")
        for name in filter(None, columns):
            expect(name in data.rows.names, f"It names the column {name!r}, which the rows lack.")


def check_knowledge_classes(case: Case) -> None:
    """Identify classes by their labels, or by None for regression, and return those labels from `classes`."""
    data = case.data
    labels_per_fact = [
        fact.stated if isinstance(fact, Average) else [fact.of_class] for fact in _collect_facts(case, data)
    ]
    class_names = {str(label) for labels in labels_per_fact for label in labels if label is not None}
    expect(
        class_names <= set(map(str, data.classes)),
        f"It names classes that the data lacks: {sorted(class_names)}.",
    )
    expect(
        not data.has_classes or all(None not in labels for labels in labels_per_fact),
        "A fact names no class.",
    )
    expect(
        class_names <= set(list_named_classes([case.component], data.rows)),
        "`classes` omits a class that a fact names.",
    )


def check_knowledge_is_external(case: Case) -> None:
    """State only external knowledge: keep no state, and never read `data.labels`."""
    data = case.data
    first = _serialise_facts(case, data)
    expect(_serialise_facts(case, data) == first, "Two calls give different facts.")
    shuffled = attrs.evolve(data, labels=np.sort(data.labels))
    for other in (shuffled, attrs.evolve(data, labels=np.zeros_like(data.labels))):
        expect(_serialise_facts(case, other) == first, "Its facts change with the labels.")


def check_knowledge_inputs(case: Case) -> None:
    """Treat the rows as read-only."""
    data = case.data
    assert_inputs_unchanged(lambda: _serialise_facts(case, data), data.rows.values, data.weights)


def check_knowledge_batching(case: Case) -> None:
    """Compute φ for each row independently.

    Compute any statistics in `facts`, and store them in the predicate.
    """
    rows = case.data.rows
    for predicate, name in _collect_predicates(case):
        assert_batch_independent(partial(_evaluate_predicate_on_subset, predicate, name, rows), len(rows))


def check_knowledge_saving(case: Case) -> None:
    rows, parts = case.data.rows, expand_statements([case.component])
    expect(case.save_and_load(parts) == parts, "It differs after saving and loading.")
    for predicate, name in _collect_predicates(case):
        loaded = _evaluate_predicate(case.save_and_load(predicate), name, rows)
        assert_close(
            loaded, _evaluate_predicate(predicate, name, rows), "φ differs after saving and loading", 0
        )


check_knowledge_saving.__doc__ = SAVING_HINT


def _collect_facts(case: Case, data: Dataset) -> list[Fact]:
    return [fact for part in expand_statements([case.component]) for fact in part.facts(data)]


def _collect_predicates(case: Case) -> list[tuple[FittedPredicate, str | None]]:
    averages = (fact for fact in _collect_facts(case, case.data) if isinstance(fact, Average))
    return [(fact.predicate, fact.column) for fact in averages if fact.predicate is not None]


def _evaluate_predicate(predicate: FittedPredicate, name: str | None, rows: Rows) -> Array:
    for block in predicate.blocks(rows):
        if name in block.names:
            return block.values[:, block.names.index(name)]
    raise AssertionError(f"An average names the column {name!r}, which its predicate lacks.")


def _evaluate_predicate_on_subset(
    predicate: FittedPredicate, name: str | None, rows: Rows, indices: slice | Array
) -> Array:
    return _evaluate_predicate(predicate, name, rows.take(indices))


def _serialise_facts(case: Case, data: Dataset) -> list[dict[str, Any]]:
    """Return the facts as dicts that can be compared for equality."""
    contents = [attrs.asdict(fact, recurse=False) for fact in _collect_facts(case, data)]
    for content in contents:
        if content.get("predicate") is not None:
            content["predicate"] = _evaluate_predicate(
                content["predicate"], content["column"], data.rows
            ).tobytes()
    return contents


# The keys are the names that failures report and that `check_component(skip=...)` accepts.
_LEARNER_CHECKS: dict[str, Check] = {
    "shapes": check_learner_shapes,
    "determinism": check_learner_determinism,
    "batching": check_learner_batching,
    "inputs": check_learner_inputs,
    "row_order": check_learner_row_order,
    "weights": check_learner_weights,
    "integers": check_integer_inputs,
    "saving": check_learner_saving,
}
FEATURE_CHECKS: dict[str, Check] = {
    **_LEARNER_CHECKS,
    "labels": check_label_independence,
}
CLASSIFIER_CHECKS: dict[str, Check] = {
    **_LEARNER_CHECKS,
    "probabilities": check_classifier_probabilities,
    "resolved": check_resolved_classifier,
}
CALIBRATION_CHECKS: dict[str, Check] = {
    "probabilities": check_calibration_probabilities,
    "determinism": check_calibration_determinism,
    "batching": check_calibration_batching,
    "inputs": check_calibration_inputs,
    "weights": check_calibration_weights,
    "saving": check_calibration_saving,
}
KNOWLEDGE_CHECKS: dict[str, Check] = {
    "facts": check_knowledge_facts,
    "classes": check_knowledge_classes,
    "outside": check_knowledge_is_external,
    "inputs": check_knowledge_inputs,
    "batching": check_knowledge_batching,
    "saving": check_knowledge_saving,
}
