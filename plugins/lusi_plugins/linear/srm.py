"""The VC bound (2.2), the capacity and margin of fitted classifiers, and structural risk minimisation.

Equation numbers refer to Vapnik (2019), whose section 3.3 describes SRM. η is the probability that a bound
fails.
"""

import math
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from lusi_engine import Array, Dataset, LusiError, Rows, key, limits
from lusi_engine.fitting import Model, TransformChain
from lusi_engine.kinds import Classifier, FittedClassifier, Kernel
from lusi_engine.linalg import Pairs, make_slices
from lusi_engine.solving import merge_samples
from lusi_engine.training import train
from lusi_plugins.baselines.linear import FittedLogistic
from lusi_plugins.baselines.svm import FittedSVM
from lusi_plugins.calibrations.calibrators import Clip
from lusi_plugins.linear.machine import FittedLinearMachine, LinearMachine
from lusi_plugins.lusi.classifier import LUSI
from lusi_plugins.solvers.exact import Constrained
from lusi_plugins.transforms.encoding import Encode, Encoding, Monomials, Polynomial
from lusi_plugins.transforms.scaling import FittedScaling, Scale

_LINEAR_MODELS = FittedLinearMachine | FittedLogistic

_MAX_POLYNOMIAL_FEATURES = 1000


def compute_log_power_bound(row_count: int, dimension: int) -> float:
    """Return ln (eℓ/h)ʰ, from Theorem 1, or ℓ ln 2 for ℓ ≤ h, since up to h rows can be shattered."""
    return (
        row_count * math.log(2)
        if row_count <= dimension
        else dimension * (math.log(row_count / dimension) + 1)
    )


@attrs.frozen
class Capacity:
    """A hypothesis class whose error on a row depends on `comparisons` tests of VC dimension `dimension`.

    A linear machine for L classes and n features makes L − 1 comparisons, with dimension (L − 1)(n + 1).
    """

    dimension: int
    comparisons: int = 1

    @classmethod
    def from_linear_machine(cls, feature_count: int, class_count: int) -> Capacity:
        return cls((class_count - 1) * (feature_count + 1), class_count - 1)

    def compute_log_growth(self, row_count: int) -> float:
        """Return a bound on the log growth function: the number of error patterns on `row_count` rows."""
        return min(
            row_count * math.log(2), compute_log_power_bound(row_count * self.comparisons, self.dimension)
        )


def compute_vc_epsilon(row_count: int, capacity: Capacity, eta: float) -> float:
    """Return ε of (2.2), with its constants: 4(h(ln(2ℓ/h) + 1) − ln(η/4))/ℓ."""
    return 4 * (capacity.compute_log_growth(2 * row_count) - math.log(eta / 4)) / row_count


def compute_vc_bound(error: float, row_count: int, capacity: Capacity, eta: float) -> float:
    """Return the bound (2.2) on the true error, uniform over the class, from the training `error`."""
    epsilon = compute_vc_epsilon(row_count, capacity, eta)
    return error + epsilon / 2 * (1 + math.sqrt(1 + 4 * error / epsilon))


def get_linear_capacity(fitted: FittedClassifier) -> Capacity | None:
    """Return the capacity of a classifier that takes the argmax of linear functions, and otherwise None."""
    if not isinstance(fitted, _LINEAR_MODELS):
        return None
    return Capacity.from_linear_machine(len(fitted.coefficients), fitted.output_count)


def has_fixed_hypothesis_class(fitted: FittedClassifier) -> bool:
    """Return whether a linear classifier's transforms leave its hypothesis class independent of the data."""
    return not isinstance(fitted, _LINEAR_MODELS) or _is_data_independent(fitted.chain)


def compute_radius_and_norm(fitted: FittedClassifier, data: Dataset) -> tuple[float, float] | None:
    """Return R and Δ of (3.1) for a binary SVM, or for a binary linear classifier that separates `data`."""
    if len(data.classes) != 2:
        return None
    if isinstance(fitted, FittedSVM):
        vectors, (alpha,) = fitted.support_vectors, fitted.classifiers.coefficients
        squared_norm = sum(
            alpha[part] @ np.exp(-fitted.delta * Pairs(vectors[part], vectors, ()).squared) @ alpha
            for part in make_slices(len(vectors), 512)
        )
        return 1.0, float(np.sqrt(squared_norm))  # K(x, x) = 1, so every row has the norm 1.
    if not isinstance(fitted, _LINEAR_MODELS):
        return None
    values = fitted.compute_features(data.rows)
    margins = (fitted.compute_scores(values) @ [-1, 1]) * (2 * data.labels - 1)
    if margins.min() <= 0:
        return None
    radius = np.linalg.norm(values - values.mean(axis=0), axis=1).max()
    return float(radius), float(np.linalg.norm(fitted.coefficients @ [-1, 1]) / margins.min())


def _compute_squared_radius(fitted: Any) -> float:
    """Return the largest K(x, x) over the training rows of a LUSI model with one kernel."""
    function = fitted.predictor.functions[0]
    batches = (function.centres.values[batch] for batch in make_slices(len(function.centres), 64))
    return max(
        float(function.kernel.block(Pairs(rows, rows, function.centres.columns)).diagonal().max())
        for rows in batches
    )


def _is_data_independent(chain: TransformChain) -> bool:
    """Return whether `chain` keeps the hypothesis class fixed.

    Scaling preserves the linear and polynomial classes, but changes the input of any other transform.
    """
    scaled = False
    for step in chain.steps:
        fitted = step.fitted
        if isinstance(fitted, FittedScaling):
            scaled = True
        elif isinstance(fitted, Encoding):
            if len(fitted.columns) > len(fitted.numeric_indices):
                return False
        elif not isinstance(fitted, Monomials) and (scaled or fitted is not step.transform):
            return False
    return True


@attrs.frozen(eq=False)
class FittedSRM(FittedClassifier):
    best_classifier: Classifier
    fitted: FittedClassifier
    best_index: int
    structure: tuple[dict[str, Any], ...]
    row_count: int
    guaranteed: bool
    vacuous: bool

    def probabilities(self, rows: Rows) -> Array:
        return self.fitted.probabilities(rows)

    def details(self) -> dict[str, Any]:
        row, status = self.structure[self.best_index], "guarantee" if self.guaranteed else "approximation"
        note = (
            f"It chose {row['candidate']} (VC dimension {row['vc_dimension']:,}), with a true error of "
            f"at most {row['bound']:.3f} ({status}{', but vacuous' if self.vacuous else ''}; "
            "it assumes independent rows and candidates fixed in advance)."
        )
        summary = {
            "chosen": self.best_index,
            "bound": row["bound"],
            "status": status,
            "vacuous": self.vacuous,
        }
        notes = [note, *self.fitted.details().get("notes", ())]
        return summary | {"rows": self.row_count, "structure": list(self.structure), "notes": notes}

    def resolved(self) -> Classifier:
        return self.fitted.resolved() or self.best_classifier


@attrs.frozen
class SRM(Classifier):
    """Structural risk minimisation: selects among nested hypothesis classes by the VC bound (2.2).

    The bound increases with a candidate's training error and VC dimension. The failure probability is divided
    among the candidates, so the selected model's bound holds although it was selected on the training rows.
    The bound is loose, so this prefers simpler models than cross-validation would.
    """

    candidates: tuple[Classifier, ...] = key(
        (),
        doc=(
            "Classifiers in order of increasing capacity. Default: linear machines on polynomials of "
            "increasing degree."
        ),
    )
    vc_dimensions: tuple[int, ...] = key(
        (),
        at_least=1,
        doc="The VC dimension of each candidate. Not needed for linear machines and logistic regression.",
    )
    degree: int = key(
        5,
        at_least=1,
        at_most=limits.POLYNOMIAL_DEGREE,
        doc="The maximum degree, if `candidates` is unset. A degree with over 1,000 features is skipped.",
    )
    confidence: float = key(0.95, above=0, below=1, doc="The confidence level of the bound, 1 − η.")

    kernel: Kernel | None = key(
        None,
        kw_only=True,
        doc="For two classes: use LUSI with this kernel and each of `norm_bounds` as the candidates.",
    )
    norm_bounds: tuple[float, ...] = key(
        (0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0),
        above=0,
        kw_only=True,
        doc="With `kernel`: the bounds B in ‖f‖² ≤ B.",
    )
    margin: float = key(
        0.25,
        above=0,
        at_most=0.5,
        kw_only=True,
        doc="With `kernel`: a training row is an error unless f is this far on its side of ½.",
    )

    def __attrs_post_init__(self) -> None:
        if self.kernel and (self.candidates or not self.norm_bounds):
            raise LusiError("`kernel` requires at least one of `norm_bounds`, and `candidates` unset.")
        if self.vc_dimensions and len(self.vc_dimensions) != len(self.candidates):
            raise LusiError(
                f"There are {len(self.candidates)} candidates and {len(self.vc_dimensions)} vc_dimensions. "
                "Give one for each."
            )

    def fit(self, data: Dataset) -> FittedSRM:
        samples, _ = merge_samples(data)  # Duplicates are not independent observations.
        data, row_count = samples.data, round(float((samples.data.weights / samples.held_out_weights).sum()))
        if grouped := samples.units is not None:  # Neither are the rows of one group.
            row_count = len(np.unique(samples.units))
        eta = (1 - self.confidence) / (
            len(self.norm_bounds if self.kernel else self.candidates) or self.degree
        )
        structure: list[dict[str, Any]] = []
        models = []
        candidates = (
            self._fit_kernel_classes(data)
            if self.kernel
            else self._fit_candidates(data, row_count, eta, structure)
        )
        for name, model, capacity in candidates:
            probabilities = model.probabilities(data.rows)
            is_error = probabilities.argmax(axis=1) != data.labels
            if self.kernel:
                is_error |= probabilities.max(axis=1) < 0.5 + self.margin
            error = float(np.average(is_error, weights=data.weights))
            scores = {"training_error": error, "bound": compute_vc_bound(error, row_count, capacity, eta)}
            structure.append({"candidate": name, "vc_dimension": capacity.dimension, **scores})
            models.append(model)
        best_index = int(np.argmin([row["bound"] for row in structure]))
        best_model = models[best_index]
        guaranteed = (
            not (grouped or self.kernel)
            and bool(np.ptp(samples.held_out_weights) == 0)
            and (bool(self.vc_dimensions) or has_fixed_hypothesis_class(best_model.fitted))
        )
        vacuous = structure[best_index]["bound"] >= 1 - 1 / len(data.classes)
        return FittedSRM(
            best_model.classifier,
            best_model.fitted,
            best_index,
            tuple(structure),
            row_count,
            guaranteed,
            vacuous,
        )

    def _fit_kernel_classes(self, data: Dataset) -> Iterator[tuple[str, Model, Capacity]]:
        """Yield the quasi-solution (10.2) for each norm bound B, with the VC dimension (3.1) of its class.

        The rule (f − ½)/margin has the squared norm Δ² = B/margin², and R² is the largest K(x, x).
        """
        if len(data.classes) != 2:
            raise LusiError(f"`kernel` of {self.describe()} requires two classes, got {len(data.classes)}.")
        for bound in sorted(self.norm_bounds):
            model = train(
                LUSI(kernel=self.kernel, norm_bound=bound, solver=Constrained(), calibration=Clip()), data
            )
            squared_radius = _compute_squared_radius(model.fitted)
            yield (
                f"‖f‖² ≤ {bound:g}",
                model,
                Capacity(math.floor(squared_radius * bound / self.margin**2 + 1e-9) + 1),
            )

    def _fit_candidates(
        self, data: Dataset, row_count: int, eta: float, previous_results: list[dict[str, Any]]
    ) -> Iterator[tuple[str, Model, Capacity]]:
        for index, candidate in enumerate(self.candidates):
            model = train(candidate, data)
            capacity = (
                Capacity(self.vc_dimensions[index])
                if self.vc_dimensions
                else get_linear_capacity(model.fitted)
            )
            if capacity is None:
                raise LusiError(
                    f"The VC dimension of {candidate.describe()} is not known. "
                    f"Give {self.describe()} a list of vc_dimensions, one for each candidate."
                )
            yield candidate.label, model, capacity
        if self.candidates:
            return
        column_count = len(Encode().fit(data).columns)
        for step in map(Polynomial, range(1, self.degree + 1)):
            capacity = Capacity.from_linear_machine(step.count_features(column_count), len(data.classes))
            # No later candidate can have a lower bound, even with zero training error.
            if previous_results and compute_vc_bound(0, row_count, capacity, eta) >= min(
                row["bound"] for row in previous_results
            ):
                return
            if previous_results and (
                capacity.dimension >= row_count
                or step.count_features(column_count) > _MAX_POLYNOMIAL_FEATURES
            ):
                return
            yield (
                f"degree {step.degree}",
                train(LinearMachine(transforms=(Encode(), Scale(), step)), data),
                capacity,
            )
