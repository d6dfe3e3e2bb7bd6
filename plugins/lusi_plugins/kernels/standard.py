"""Kernels with a closed formula: radial kernels, Mehler's kernel (section 12.3), polynomials and splines."""

import math

import attrs
import numpy as np

from lusi_engine import Array, LusiError, key, limits, tunable
from lusi_engine.kinds import Kernel, Pairs
from lusi_engine.linalg import make_slices, typical

_MAX_DIAGONAL = 1e12

_SPLINE_COLUMNS = 16


def _make_delta_parameter(distance: str) -> float:
    """Return a δ parameter, tuned relative to 1 over the typical `distance`, an attribute of `Pairs`."""
    return tunable(
        1 / 256,
        1,
        256,
        unit=lambda pairs: 1 / typical(getattr(pairs, distance)),
        above=0,
        doc="The inverse width δ: larger is narrower.",
    )


def _compute_exponential_decay(pairs: Pairs, distances: Array, rate: float) -> Array:
    """Return exp(−rate·distances), allocating one array."""
    values = distances * -float(rate)
    return pairs.xp.exp(values, out=values)


@attrs.frozen
class RBF(Kernel):
    """The Gaussian or radial basis function (RBF) kernel, exp(−δ‖x − x′‖²)."""

    delta: float = _make_delta_parameter("squared")

    def block(self, pairs: Pairs) -> Array:
        return _compute_exponential_decay(pairs, pairs.squared, self.delta)


@attrs.frozen
class Exponential(Kernel):
    """The exponential kernel, exp(−δ‖x − x′‖₂).

    It follows sharper changes than the Gaussian kernel, and is less sensitive to its width.
    """

    delta: float = _make_delta_parameter("euclidean")

    def block(self, pairs: Pairs) -> Array:
        return _compute_exponential_decay(pairs, pairs.euclidean, self.delta)


@attrs.frozen
class Laplacian(Kernel):
    """The Laplacian kernel, exp(−δ‖x − x′‖₁).

    It is a product over columns, and suits tables in which single columns have thresholds.
    """

    delta: float = _make_delta_parameter("manhattan")

    def block(self, pairs: Pairs) -> Array:
        return _compute_exponential_decay(pairs, pairs.manhattan, self.delta)


@attrs.frozen
class Matern(Kernel):
    """The Matérn kernel, between the exponential kernel and the Gaussian one in smoothness.

    With s = √(2ν)·δ‖x − x′‖₂ it is exp(−s) for ν = 0.5, (1 + s)·exp(−s) for ν = 1.5, and
    (1 + s + s²/3)·exp(−s) for ν = 2.5.
    """

    delta: float = _make_delta_parameter("euclidean")
    nu: float = key(1.5, doc="The smoothness ν: 0.5, 1.5 or 2.5.")

    def __attrs_post_init__(self) -> None:
        if self.nu not in (0.5, 1.5, 2.5):
            raise LusiError(
                f"`nu` must be 0.5, 1.5 or 2.5, got {self.nu}. For a smoother kernel, use kernel.rbf."
            )

    def block(self, pairs: Pairs) -> Array:
        rate = math.sqrt(2 * self.nu) * float(self.delta)
        values = _compute_exponential_decay(pairs, pairs.euclidean, rate)
        if self.nu > 1:
            polynomial = pairs.euclidean * (rate * rate / 3 if self.nu > 2 else rate)
            if self.nu > 2:
                polynomial += rate
                polynomial *= pairs.euclidean
            polynomial += 1
            values *= polynomial
        return values


@attrs.frozen
class Mehler(Kernel):
    """Mehler's kernel (section 12.3): per feature, Σₖ εᵏ·Hₖ(x)·Hₖ(x′)/(2ᵏk!) over Hermite polynomials Hₖ.

    For n features it is (1 − ε²)^(−n/2)·exp{(2ε⟨u, u′⟩ − ε²(‖u‖² + ‖u′‖²))/(1 − ε²)}, where u = scale·x. That
    is a Gaussian kernel with δ = scale²·ε/(1 − ε²), times a factor for each row that grows with ‖u‖, so the
    features should be centred. The factor is capped where K(x, x) would exceed 10¹², which keeps the kernel
    finite and positive semidefinite for any rows. Setting only `epsilon` gives the paper's kernel.
    """

    epsilon: float | None = key(None, above=0, below=1, doc="The paper's ε, as an alternative to `delta`.")
    delta: float = tunable(
        1 / 256,
        1 / 2,
        64,
        unit=lambda pairs: 1 / typical(pairs.squared),
        above=0,
        doc="The inverse width δ: larger is narrower.",
    )
    scale: float = tunable(
        1 / 16,
        1 / 2,
        1,
        unit=lambda pairs: math.sqrt(pairs.left.shape[1] / typical((pairs.left * pairs.left).sum(1))) or 1,
        at_least=1e-100,
        at_most=1e100,
        doc="Multiplies the features; smaller is closer to kernel.rbf. With `epsilon`, the default is 1.",
    )
    normalised: bool = key(False, doc="Divide by √(K(x, x)·K(x′, x′)), which leaves the Gaussian kernel.")

    def __attrs_post_init__(self) -> None:
        if self.scale is None and (self.normalised or self.epsilon is not None):
            object.__setattr__(self, "scale", 1.0)
        if self.epsilon is not None:
            delta = self.scale**2 * self.epsilon / (1 - self.epsilon**2)
            if self.delta is not None and not math.isclose(self.delta, delta):
                raise LusiError(
                    f"Set `epsilon` or `delta`, not both: epsilon = {self.epsilon} implies delta = "
                    f"{delta:g}, got {self.delta}."
                )
            object.__setattr__(self, "delta", delta)

    def block(self, pairs: Pairs) -> Array:
        logs = pairs.squared * -float(self.delta)
        if not self.normalised:
            logs += self._compute_log_factors(pairs, pairs.left)[:, None]
            logs += self._compute_log_factors(pairs, pairs.right)
        return pairs.xp.exp(logs, out=logs)

    def _compute_log_factors(self, pairs: Pairs, rows: Array) -> Array:
        """Return ½·ln K(x, x) for each of `rows`."""
        square = float(self.scale) ** 2
        width = float(self.delta) / square  # ε/(1 − ε²)
        growth = 0.5 + math.hypot(0.5, width)  # 1/(1 − ε²)
        epsilon = width / growth
        logs = pairs.xp.einsum("ij,ij->i", rows, rows) * (square * epsilon / (1 + epsilon))
        logs += rows.shape[1] / 4 * math.log(growth)
        return logs.clip(max=math.log(_MAX_DIAGONAL) / 2)


@attrs.frozen
class Linear(Kernel):
    """The linear kernel, ⟨x, x′⟩. With V = I and no predicates, the fit is ridge regression.

    The free intercept makes f independent of the origin, so the origin is put among the rows for accuracy.
    """

    def block(self, pairs: Pairs) -> Array:
        return pairs.centred_dot * 1  # Copy: `pairs` caches this array for other kernels.


@attrs.frozen
class Polynomial(Kernel):
    """The polynomial kernel, (δ⟨x, x′⟩ + offset)^degree."""

    degree: int = key(
        3, at_least=1, at_most=limits.POLYNOMIAL_DEGREE, doc="The highest power of the features."
    )
    delta: float = tunable(
        1 / 64,
        1 / 2,
        8,
        unit=lambda pairs: 1 / typical((pairs.left * pairs.left).sum(1)),
        above=0,
        doc="Larger gives the high powers more weight.",
    )
    offset: float = key(
        1.0, at_least=0, doc="The constant term. At 0, only terms of the highest power remain."
    )

    @np.errstate(over="ignore", invalid="ignore")
    def block(self, pairs: Pairs) -> Array:
        base = pairs.dot * float(self.delta)
        base += self.offset
        values = base * base if self.degree > 1 else base
        for _ in range(self.degree - 2):  # Several times faster than `power`.
            values *= base
        return _require_finite(self, pairs, values, "Lower `degree` or `delta`")


@attrs.frozen
class LinearSpline(Kernel):
    """Linear splines with a knot at every point: the product over features of 1 + uv + m²|u − v|/2 + m³/3.

    Here u = δx and v = δx′. m is the smaller of |u| and |v| if they have the same sign, and 0 otherwise: the
    knots extend in both directions from zero, so negative features are allowed.
    """

    delta: float = tunable(
        1 / 16,
        1,
        64,
        unit=lambda pairs: 1 / typical(pairs.euclidean),
        above=0,
        doc="Larger allows more curvature in f.",
    )
    normalised: bool = key(True, doc="Divide by √(K(x, x)·K(x′, x′)), without which many features overflow.")

    @np.errstate(over="ignore", invalid="ignore")
    def block(self, pairs: Pairs) -> Array:
        xp, left, right = pairs.xp, pairs.left * float(self.delta), pairs.right * float(self.delta)
        values = xp.ones(pairs.shape, dtype=left.dtype, device=left.device)
        for column_slice in make_slices(left.shape[1], _SPLINE_COLUMNS):
            power_factors = (
                *self._compute_power_factors(pairs, left[:, column_slice].T),
                *self._compute_power_factors(pairs, right[:, column_slice].T),
            )
            for u_as_min, u_as_max, v_as_min, v_as_max in zip(*power_factors, strict=True):
                factor = u_as_min.T @ v_as_max
                values *= xp.maximum(factor, u_as_max.T @ v_as_min, out=factor)
        return _require_finite(self, pairs, values, "Lower `delta`, keep `normalised` true")

    def _compute_power_factors(self, pairs: Pairs, u: Array) -> tuple[Array, Array]:
        """Return two arrays (features, 6, rows) whose product is 1 + uv + |u|²|v|/2 − |u|³/6.

        That is the kernel's factor if |u| ≤ |v|. Otherwise it is too low by (|u| − |v|)³/6, so the larger of
        the two orders is correct.
        """
        normaliser = (1 + u * u * (1 + abs(u) / 3)) ** -0.5 if self.normalised else pairs.xp.ones_like(u)
        as_min, as_max = [normaliser, u * normaliser], [normaliser, u * normaliser]
        for side in (u.clip(min=0), (-u).clip(min=0)):
            square = side * side * normaliser
            as_min += [square / 2, square * side / -6]
            as_max += [side * normaliser, (side > 0) * normaliser]
        return pairs.xp.stack(as_min, 1), pairs.xp.stack(as_max, 1)


def _require_finite(kernel: Kernel, pairs: Pairs, values: Array, hint: str) -> Array:
    if not pairs.xp.isfinite(values).all():
        raise LusiError(f"{kernel.describe()} overflows on these rows. {hint}, or scale the features.")
    return values
