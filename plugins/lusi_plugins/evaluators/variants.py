"""The pairs of classifiers that an ablation compares: one with a part, and one without it."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import attrs

from lusi_engine import Array, key
from lusi_engine.component import KeyPath, get_parameter_fields, replace_settings, walk_settings
from lusi_engine.kinds import (
    Calibration,
    Classifier,
    FittedCalibration,
    HeldOut,
    Predicate,
    V,
)
from lusi_plugins.calibrations.calibrators import Softmax
from lusi_plugins.evaluators.trials import (
    REMOVABLE_KINDS,
    deduplicate_components,
    find_components,
    find_predicates,
)
from lusi_plugins.v.explicit import Identity

KNOWLEDGE_ROLE, OFFSET_ROLE = "outside information", "calibration"


@attrs.frozen(eq=False)
class AblationPair:
    """Two classifiers that differ in one part."""

    name: str
    role: str
    with_part: Classifier
    without_part: Classifier
    features: tuple[Predicate, ...] = ()  # Set if the part only adds these features to `without_part`.

    @property
    def removes_all_knowledge(self) -> bool:
        return self.role == KNOWLEDGE_ROLE and not find_components(self.without_part, "knowledge")


def generate_ablation_pairs(
    full_model: Classifier, roles: Sequence[Sequence[str]], has_classes: bool
) -> Iterator[AblationPair]:
    """Yield a pair for each removable part. `roles` has each predicate's roles, the most frequent first.

    A calibration can add an offset for each exactly enforced group. That is a feature and not an invariant,
    so predicates and V are tested without the offsets, and the offsets are tested separately.
    """
    predicates = find_predicates(full_model)
    exact = tuple(
        predicate
        for predicate, predicate_roles in zip(predicates, roles, strict=True)
        if "exact" in predicate_roles
    )
    terms = tuple(
        predicate
        for predicate, predicate_roles in zip(predicates, roles, strict=True)
        if "term" in predicate_roles[:1]
    )
    base_model = _remove_group_offsets(full_model) if exact and has_classes else full_model
    parts = _find_distinct_parts(full_model, "predicate") + _find_distinct_parts(full_model, "v")
    for part, key_paths in parts:
        role = ", ".join(roles[predicates.index(part)]) if part in predicates else ""
        yield AblationPair(
            part.label,
            role,
            base_model,
            _remove_components(base_model, key_paths),
            (part,) if part in terms else (),
        )
    if len(parts) > 1:
        without_part = _remove_components(
            base_model, [key_path for _, key_paths in parts for key_path in key_paths]
        )
        yield AblationPair(
            "all of these", "", base_model, without_part, terms if len(terms) == len(parts) else ()
        )
    if base_model != full_model:
        yield AblationPair("group offsets", OFFSET_ROLE, full_model, base_model, exact)
    statements = _find_distinct_parts(full_model, "knowledge")
    for part, key_paths in statements:
        yield AblationPair(part.label, KNOWLEDGE_ROLE, full_model, _remove_components(full_model, key_paths))
    if len(statements) > 1:
        yield AblationPair(
            "all knowledge",
            KNOWLEDGE_ROLE,
            full_model,
            _remove_components(full_model, list(find_components(full_model, "knowledge"))),
        )


def has_removable_part(classifier: Classifier) -> bool:
    return bool(_find_distinct_parts(classifier, *REMOVABLE_KINDS))


def find_fixed_hyperparameters(classifier: Classifier) -> list[KeyPath]:
    """Return the paths of the tunable parameters that are set, outside the solver and the tested parts."""
    excluded_paths = find_components(classifier, *REMOVABLE_KINDS, "solver")
    return [
        (*key_path, name)
        for key_path, part in walk_settings(classifier)
        if not any(key_path[: len(prefix)] == prefix for prefix in excluded_paths)
        for name, field in get_parameter_fields(type(part)).items()
        if (field.metadata.get("search") or name == "norm_bound") and getattr(part, name) is not None
    ]


def _find_distinct_parts(classifier: Classifier, *kinds: str) -> list[tuple[Any, list[KeyPath]]]:
    """Return each distinct component of `kinds` with its paths. Ensemble members can have one in common."""
    components = find_components(classifier, *kinds)
    parts = deduplicate_components(part for part in components.values() if not isinstance(part, Identity))
    return [(part, [key_path for key_path in components if components[key_path] == part]) for part in parts]


def _remove_components(classifier: Classifier, key_paths: Collection[KeyPath]) -> Classifier:
    """Return `classifier` without the components at `key_paths`. A V is replaced by the identity."""
    changes: dict[KeyPath, Any] = {}
    for key_path in key_paths:
        *parent_path, last = key_path
        parent: Any = classifier
        for step in parent_path:
            parent = parent[step] if isinstance(step, int) else getattr(parent, step)
        if isinstance(last, int):
            changes[tuple(parent_path)] = tuple(
                item for index, item in enumerate(parent) if (*parent_path, index) not in key_paths
            )
        else:
            changes[key_path] = Identity() if isinstance(getattr(parent, last), V) else None
    return replace_settings(classifier, changes)


def _remove_group_offsets(classifier: Classifier) -> Classifier:
    calibration = getattr(classifier, "calibration", False)
    if calibration is None or (isinstance(calibration, Calibration) and calibration.requires_fit):
        return replace_settings(
            classifier, {("calibration",): UngroupedCalibration(calibration or Softmax())}
        )
    return classifier


@attrs.frozen
class UngroupedCalibration(Calibration):
    """Wraps a calibration and hides the group indicators from it."""

    inner: Calibration = key()

    def fit(self, held_out: HeldOut) -> FittedCalibration:
        return _FittedUngroupedCalibration(
            self.inner.fit(attrs.evolve(held_out, groups=held_out.groups[:, :0]))
        )


@attrs.frozen(eq=False)
class _FittedUngroupedCalibration(FittedCalibration):
    inner: FittedCalibration

    def probabilities(self, estimates: Array, groups: Array) -> Array:
        return self.inner.probabilities(estimates, groups[:, :0])
