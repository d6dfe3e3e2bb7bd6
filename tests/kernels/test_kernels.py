import math

import attrs
import numpy as np
import pytest
from scipy.integrate import quad
from scipy.spatial.distance import cdist
from scipy.special import eval_hermite
from sklearn.gaussian_process.kernels import Matern

from lusi_engine import Column, LusiError, Rows
from lusi_engine.data.rows import make_numbered_columns
from lusi_engine.kinds import Kernel, Pairs
from lusi_engine.pipeline.builder import ComponentBuilder
from lusi_engine.pipeline.document import ValidationError
from lusi_engine.plugins.registry import get_installed_registry
from lusi_engine.training import train
from lusi_plugins.data.generated import Generated
from lusi_plugins.lusi.classifier import LUSI

RBF = {"use": "kernel.rbf", "delta": 0.3}
LINEAR = {"use": "kernel.linear"}
KERNEL_SPECS = [
    RBF,
    LINEAR,
    {"use": "kernel.exponential", "delta": 0.3},
    {"use": "kernel.laplacian", "delta": 0.3},
    *({"use": "kernel.matern", "delta": 0.3, "nu": nu} for nu in (0.5, 1.5, 2.5)),
    *({"use": "kernel.mehler", "epsilon": 0.2, "normalised": flag} for flag in (False, True)),
    *({"use": "kernel.polynomial", "delta": 0.3, "degree": degree} for degree in (1, 2, 5)),
    *({"use": "kernel.linear_spline", "delta": 0.5, "normalised": flag} for flag in (False, True)),
    {"use": "kernel.sum", "kernels": [LINEAR, RBF], "weights": [0.5, 2]},
    {"use": "kernel.product", "kernels": [LINEAR, RBF]},
    {"use": "kernel.on_columns", "kernel": RBF, "columns": ["x0"]},
]
every_kernel = pytest.mark.parametrize("table", KERNEL_SPECS, ids=lambda table: table["use"])


def build_kernel(table):
    return ComponentBuilder(get_installed_registry()).build(table, Kernel)


def make_pairs(left, right=None):
    return Pairs(left, left if right is None else right, make_numbered_columns("x", left.shape[1]))


def compute_block(table, left, right=None):
    return build_kernel(table).block(make_pairs(left, right))


def draw_normal(rows, columns, seed=0):
    return np.random.default_rng(seed).normal(size=(rows, columns))


def normalise_diagonal(matrix):
    return matrix / np.sqrt(np.outer(matrix.diagonal(), matrix.diagonal()))


A, B = draw_normal(7, 3), draw_normal(5, 3, seed=1)


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        (RBF, np.exp(-0.3 * cdist(A, B) ** 2)),
        ({"use": "kernel.exponential", "delta": 0.3}, np.exp(-0.3 * cdist(A, B))),
        ({"use": "kernel.laplacian", "delta": 0.3}, np.exp(-0.3 * cdist(A, B, "cityblock"))),
        *(
            ({"use": "kernel.matern", "delta": 0.5, "nu": nu}, Matern(2, nu=nu)(A, B))
            for nu in (0.5, 1.5, 2.5)
        ),
        (LINEAR, A @ B.T),
        *(
            ({"use": "kernel.polynomial", "delta": 0.3, "offset": 2, "degree": n}, (0.3 * A @ B.T + 2) ** n)
            for n in (1, 2, 3, 6)
        ),
        ({"use": "kernel.mehler", "epsilon": 0.5, "normalised": True}, np.exp(-2 / 3 * cdist(A, B) ** 2)),
        ({"use": "kernel.sum", "kernels": [LINEAR] * 3, "weights": [2, 1, 0.5]}, 3.5 * A @ B.T),
        ({"use": "kernel.sum", "kernels": [LINEAR] * 2}, 2 * A @ B.T),
        ({"use": "kernel.product", "kernels": [LINEAR] * 3}, (A @ B.T) ** 3),
        ({"use": "kernel.on_columns", "kernel": LINEAR, "columns": ["x2", "x0"]}, A[:, ::2] @ B[:, ::2].T),
    ],
)
def test_formula(table, expected):
    np.testing.assert_allclose(compute_block(table, A, B), expected, rtol=1e-10)


def test_mehler_is_the_hermite_series():
    def sum_series(u, v):
        terms = (0.2**k * eval_hermite(k, u) * eval_hermite(k, v) / math.factorial(k) for k in range(60))
        return sum(terms)

    expected = sum_series(A[:, None], B[None]).prod(axis=2)
    np.testing.assert_allclose(
        compute_block({"use": "kernel.mehler", "epsilon": 0.4}, A, B), expected, rtol=1e-8
    )
    np.testing.assert_allclose(
        compute_block({"use": "kernel.mehler", "delta": 0.4 / 0.84, "scale": 1}, A, B), expected, rtol=1e-8
    )


def test_mehlers_scale_multiplies_the_features():
    table = {"use": "kernel.mehler", "epsilon": 0.4}
    np.testing.assert_allclose(
        compute_block({**table, "scale": 0.3}, A, B), compute_block(table, 0.3 * A, 0.3 * B)
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("columns", "scale"), [(1, 8), (2, 1e6), (784, 1), (784, 255)])
def test_mehler_never_overflows(columns, scale, dtype):
    matrix = compute_block(
        {"use": "kernel.mehler", "epsilon": 0.9}, (draw_normal(30, columns) * scale).astype(dtype)
    )
    assert np.isfinite(matrix).all()
    assert np.linalg.eigvalsh(normalise_diagonal(matrix.astype(float))).min() > -1e-3


def test_spline_is_the_integral_over_its_knots():
    def compute_integral(u, v):
        ramps = sum(
            quad(lambda t, a=a, b=b: (a - t) * (b - t), 0, max(min(a, b), 0))[0]
            for a, b in ((u, v), (-u, -v))
        )
        return 1 + u * v + ramps

    expected = np.vectorize(compute_integral)(2 * A[:, None], 2 * A[None]).prod(axis=2)
    table = {"use": "kernel.linear_spline", "delta": 2}
    np.testing.assert_allclose(compute_block({**table, "normalised": False}, A), expected, rtol=1e-9)
    np.testing.assert_allclose(compute_block(table, A), normalise_diagonal(expected), rtol=1e-9)


@every_kernel
@pytest.mark.parametrize("columns", [1, 2, 50])
def test_positive_semidefinite(table, columns):
    matrix = normalise_diagonal(compute_block(table, draw_normal(60, columns) * 2 - 1))
    np.testing.assert_allclose(matrix, matrix.T, atol=1e-10)
    assert np.linalg.eigvalsh(matrix).min() > -1e-9


@every_kernel
def test_float32_is_preserved(table):
    float32_block = compute_block(table, A.astype(np.float32), B.astype(np.float32))
    assert float32_block.dtype == np.float32
    np.testing.assert_allclose(float32_block, compute_block(table, A, B), rtol=1e-3, atol=1e-5)


@every_kernel
def test_the_result_is_a_new_array(table):
    kernel, pairs = build_kernel(table), make_pairs(A, B)
    kernel.block(pairs)[:] = 0
    np.testing.assert_array_equal(kernel.block(pairs), compute_block(table, A, B))


@every_kernel
def test_an_origin_changes_nothing(table):
    origin = np.array([3.0, -2, 0.5])
    moved = Pairs(A - origin, B - origin, make_numbered_columns("x", 3), origin)
    np.testing.assert_allclose(
        build_kernel(table).block(moved.to_uncentred()), compute_block(table, A, B), rtol=1e-9
    )


@every_kernel
def test_torch_agrees(table):
    torch = pytest.importorskip("torch")
    result = compute_block(table, torch.tensor(A, dtype=torch.float32), torch.tensor(B, dtype=torch.float32))
    assert result.dtype == torch.float32
    np.testing.assert_allclose(result.numpy(), compute_block(table, A, B), rtol=1e-3, atol=1e-5)


def test_a_column_name_selects_its_derived_features():
    columns = (Column("colour=red", source="colour"), Column("age"), Column("colour=blue", source="colour"))
    kernel = build_kernel({"use": "kernel.on_columns", "kernel": LINEAR, "columns": ["colour"]})
    np.testing.assert_allclose(kernel.block(Pairs(A, B, columns)), A[:, ::2] @ B[:, ::2].T)
    with pytest.raises(LusiError, match="Did you mean 'colour'"):
        build_kernel({"use": "kernel.on_columns", "kernel": LINEAR, "columns": ["color"]}).block(
            Pairs(A, B, columns)
        )


@pytest.mark.parametrize(
    "table",
    [
        {"use": "kernel.polynomial", "degree": 20, "delta": 1e30},
        {"use": "kernel.linear_spline", "delta": 1e3, "normalised": False},
    ],
)
def test_overflow_error_has_a_hint(table):
    with pytest.raises(LusiError, match=r"overflows.*Lower"):
        compute_block(table, draw_normal(5, 100))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"use": "kernel.polynomial", "degree": 40}, "at most 20"),
        ({"use": "kernel.matern", "nu": 2}, "0.5, 1.5 or 2.5"),
        ({"use": "kernel.mehler", "epsilon": 1}, "below 1"),
        ({"use": "kernel.mehler", "epsilon": 0.5, "delta": 3}, "not both"),
        ({"use": "kernel.sum", "kernels": []}, "empty"),
        ({"use": "kernel.product", "kernels": []}, "empty"),
        ({"use": "kernel.sum", "kernels": [RBF], "weights": [1, 2]}, "one for each"),
        ({"use": "kernel.sum", "kernels": [RBF, RBF], "weights": [1, -2]}, "at least 0"),
        ({"use": "kernel.on_columns", "kernel": RBF, "columns": []}, "empty"),
    ],
)
def test_invalid_settings_are_rejected(table, message):
    with pytest.raises(ValidationError) as caught:
        build_kernel(table)
    assert message in str(caught.value.errors)


@pytest.mark.parametrize(
    "name", ["mehler", "matern", "exponential", "laplacian", "polynomial", "linear_spline"]
)
def test_tuned_defaults_learn(name):
    source = Generated("rings", 600, columns=3)
    data, kernel = source.load(), build_kernel({"use": f"kernel.{name}"})
    model, test = train(LUSI(kernel=kernel), data.take(slice(200))), data.take(slice(200, None))
    error = np.mean(model.probabilities(test.rows).argmax(axis=1) != test.labels)
    assert error < source.bayes_error(test.rows) + 0.06


def test_a_width_on_a_column_subset_is_tuned_on_its_scale():
    data = Generated("wave", 150, columns=2).load()
    kernel = build_kernel({"use": "kernel.on_columns", "kernel": {"use": "kernel.rbf"}, "columns": ["x0"]})
    stretched = attrs.evolve(data, rows=Rows(data.rows.values * [1, 1e6]))
    fits = [train(LUSI(transforms=(), kernel=kernel), dataset).fitted for dataset in (data, stretched)]
    assert fits[0].resolved().kernel == fits[1].resolved().kernel
