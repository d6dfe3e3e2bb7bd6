"""Edge cases that commonly break kernel methods."""

import signal
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss

from lusi_engine import Column, LUSIClassifier, LusiError
from lusi_engine.kinds import Pairs
from lusi_plugins.kernels.standard import Exponential

RAW = {"transforms": [], "kernel": {"use": "kernel.rbf"}}
FIXED = {"kernel": {"use": "kernel.rbf", "delta": 0.5}, "gamma": 0.1}
DEFAULT_AND_RAW = pytest.mark.parametrize("settings", [{}, RAW], ids=["default", "raw"])


def make_noisy_data(rows, seed=0, columns=4):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, columns))
    return X, (X[:, 0] + X[:, 1] ** 2 + rng.normal(size=rows) > 1).astype(int)


@pytest.mark.parametrize("settings", [{}, RAW, RAW | {"kernel": {"use": "kernel.linear"}}])
@pytest.mark.parametrize("offset", [1.7e9, 500])
def test_an_offset_changes_nothing(settings, offset):
    X, y = make_noisy_data(150)
    X = np.round(X * 64) / 256
    unshifted, shifted = (
        LUSIClassifier(**settings).fit(X + shift, y).predict_proba(X[:40] + shift + 0.125)
        for shift in (0, offset)
    )
    np.testing.assert_allclose(shifted, unshifted, atol=1e-3)


def test_duplicate_rows_have_a_kernel_of_one_in_float32():
    rows = (np.random.default_rng(0).normal(size=(50, 30)) * 100).astype(np.float32)
    block = Exponential(1.0).block(Pairs(rows, rows.copy(), tuple(Column(str(i)) for i in range(30))))
    assert (block.diagonal() == 1).all()


def test_conflicting_repeats_with_almost_no_regularisation():
    X = np.repeat(make_noisy_data(20)[0], 5, axis=0)
    y = np.random.default_rng(0).integers(0, 2, 100)
    model = LUSIClassifier(transforms=[], **FIXED | {"gamma": 1e-12}).fit(X, y)
    np.testing.assert_allclose(model.estimate(X[::5])[:, 1], y.reshape(20, 5).mean(axis=1), atol=1e-6)
    assert np.isfinite(model.predict_proba(X + 1)).all()


@pytest.mark.parametrize("repeats", [np.full(200, 2), np.arange(200) % 4 + 1], ids=["doubled", "oversampled"])
@pytest.mark.parametrize("decimals", [8, 0])
def test_duplicates_do_not_cause_overconfidence(repeats, decimals):
    (X, y), (X_new, y_new) = make_noisy_data(200, columns=8), make_noisy_data(2000, 1, columns=8)
    X, X_new = X.round(decimals), X_new.round(decimals)
    baseline_loss = log_loss(y_new, LUSIClassifier().fit(X, y).predict_proba(X_new))
    with_duplicates = LUSIClassifier().fit(np.repeat(X, repeats, axis=0), np.repeat(y, repeats))
    assert log_loss(y_new, with_duplicates.predict_proba(X_new)) < 1.08 * baseline_loss


@pytest.mark.parametrize("noise", [0, 0.05])
@pytest.mark.parametrize("form", ["text", "integers", "floats", "one-hot", "xor"])
def test_a_table_of_few_distinct_rows(form, noise):
    category = np.arange(1200) % (4 if form == "xor" else 6)
    truth = (category % 2 != category // 2) if form == "xor" else np.isin(category, [0, 3, 4])
    X = {
        "text": pd.DataFrame({"level": np.array(list("abcdef"))[category]}),
        "integers": category[:, None],
        "floats": category[:, None] * 0.37,
        "one-hot": np.eye(6)[category],
        "xor": np.column_stack([category % 2, category // 2]),
    }[form]
    y = truth ^ (np.random.default_rng(0).random(1200) < noise)
    probabilities = LUSIClassifier().fit(X, y).predict_proba(X)
    assert probabilities[np.arange(1200), truth.astype(int)].min() > 0.85


def test_six_separable_rows():
    X, y = np.array([[0.0], [0.1], [5], [5.1], [10], [10.1]]), np.repeat([0, 1, 2], 2)
    assert LUSIClassifier().fit(X, y).predict(X).tolist() == y.tolist()


@pytest.mark.parametrize(("rows", "columns"), [(300, 5), (120, 300)])
def test_pure_noise_gives_about_the_class_prior(rows, columns):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(rows, columns)), rng.choice(3, rows, p=[0.6, 0.3, 0.1])
    probabilities = LUSIClassifier().fit(X, y).predict_proba(rng.normal(size=(500, columns)))
    assert np.abs(probabilities - np.bincount(y) / rows).mean() < 0.05


@pytest.mark.parametrize("names", [["b", "a", "c"], [10, 2, -1]])
def test_names_of_classes_and_order_of_rows_do_not_matter(names):
    X = make_noisy_data(120)[0]
    y = np.digitize(X[:, 0] + X[:, 3] * X[:, 1], [-0.5, 0.5])
    order = np.random.default_rng(0).permutation(120)
    numbered, named = LUSIClassifier().fit(X, y), LUSIClassifier().fit(X[order], np.array(names)[y][order])
    probabilities = named.predict_proba(X + 0.1)
    columns = [named.classes_.tolist().index(name) for name in names]
    np.testing.assert_allclose(probabilities[:, columns], numbered.predict_proba(X + 0.1), atol=1e-7)
    assert (named.predict(X + 0.1) == named.classes_[probabilities.argmax(axis=1)]).all()


@pytest.mark.parametrize("rows", [2, 3, 60])
def test_a_class_with_one_row(rows):
    X, y = make_noisy_data(rows)[0], np.r_[2, np.arange(rows - 1) % 2]
    probabilities = LUSIClassifier().fit(X, y).predict_proba(X)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert probabilities.min() > 0


def test_an_infinite_cell_is_named():
    X, y = make_noisy_data(30)
    X[7, 2] = np.inf
    with pytest.raises(LusiError, match=r"row 7 .*'x2'"):
        LUSIClassifier().fit(X, y)


@DEFAULT_AND_RAW
def test_constant_columns_give_the_class_prior(settings):
    y = np.arange(100) % 4 == 0
    probabilities = (
        LUSIClassifier(**settings).fit(np.full((100, 3), 0.1), y).predict_proba([[0.1] * 3, [5] * 3])
    )
    np.testing.assert_allclose(probabilities, [[0.75, 0.25]] * 2, atol=0.02)


def test_weights_equal_duplicates_and_zero_drops_the_row():
    X, y = make_noisy_data(90)
    weights = np.arange(90) % 4
    weighted = LUSIClassifier().fit(X, y, sample_weight=weights)
    repeated = LUSIClassifier().fit(np.repeat(X, weights, axis=0)[::-1], np.repeat(y, weights)[::-1])
    np.testing.assert_allclose(weighted.predict_proba(X), repeated.predict_proba(X), atol=1e-9)


@pytest.mark.parametrize("factor", [1e-6, 1e6])
def test_the_scale_of_the_weights_does_not_matter(factor):
    X, y = make_noisy_data(150)
    scaled = LUSIClassifier().fit(X, y, sample_weight=np.full(150, factor))
    np.testing.assert_allclose(
        scaled.predict_proba(X), LUSIClassifier().fit(X, y).predict_proba(X), atol=0.01
    )


def test_a_row_is_predicted_the_same_in_any_batch():
    model, rows = LUSIClassifier().fit(*make_noisy_data(100)), make_noisy_data(10_000, 1)[0]
    for count in (1, 7):
        np.testing.assert_allclose(
            model.predict_proba(rows[:count]), model.predict_proba(rows)[:count], atol=1e-10
        )


def test_prediction_does_not_allocate_the_full_kernel_matrix():
    model, rows = LUSIClassifier(**FIXED).fit(*make_noisy_data(500)), make_noisy_data(100_000, 1)[0]
    tracemalloc.start()
    model.predict_proba(rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 500 * 100_000 * 8 / 8


def test_a_polynomial_of_high_degree_is_finite_or_rejected():
    X, y = make_noisy_data(60)
    model = LUSIClassifier(transforms=[], kernel={"use": "kernel.polynomial", "degree": 20})
    expected = model.fit(X, y).predict_proba(X)
    assert model.score(X, y) > 0.75
    for scale in (1e4, 1e9):  # Unscaled, the kernel's values would reach 1e160 and overflow.
        np.testing.assert_allclose(model.fit(X * scale, y).predict_proba(X * scale), expected, atol=1e-6)
    with pytest.raises(LusiError, match=r"degree must be .* at most 20, not 40"):
        model.set_params(kernel__degree=40).fit(X, y)


@pytest.mark.parametrize(
    "settings", [{}, {"transforms": [], "calibration": {"use": "calibration.clip"}} | FIXED]
)
def test_the_input_may_be_read_only_and_may_change_later(settings):
    X, y = make_noisy_data(60)
    rows, original = X[:9].copy(), X.copy()
    X.flags.writeable = False
    model = LUSIClassifier(**settings).fit(X, y)
    before = model.predict_proba(rows)
    X.flags.writeable = True
    X[:] = 0
    assert (model.predict_proba(rows) == before).all()
    assert (model.loo_estimates_ == LUSIClassifier(**settings).fit(original, y).loo_estimates_).all()


@pytest.mark.parametrize("outlier", [1e12, 1e200])
def test_an_outlier_and_extreme_scales_barely_increase_log_loss(outlier):
    (X, y), (X_new, y_new) = make_noisy_data(300), make_noisy_data(2000, 1)
    clean = log_loss(y_new, LUSIClassifier().fit(X, y).predict_proba(X_new))
    scales = np.array([1e-9, 1e9, 1, 1])
    X[0, 0] = X_new[0, 1] = outlier
    assert log_loss(y_new, LUSIClassifier().fit(X * scales, y).predict_proba(X_new * scales)) < 1.06 * clean


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_an_interrupt_stops_a_long_fit():
    program = """
import signal
import numpy as np
from lusi_engine import LUSIClassifier
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job inherits it as ignored.
X = np.random.default_rng(0).normal(size=(400_000, 5))
model = LUSIClassifier(solver={"use": "solver.nystrom", "centres": 3000})
model.fit(X[:200], X[:200, 0] > 0)
print(flush=True)
model.fit(X, X[:, 0] > 0)
"""
    with subprocess.Popen(
        [sys.executable, "-c", program], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        with pytest.raises(subprocess.TimeoutExpired):
            child.wait(2)
        child.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in child.communicate()[1]
