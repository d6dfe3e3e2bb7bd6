"""Kernels, V forms, predicates, transforms, calibrations, metrics and splits."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import attrs
import numpy as np
from scipy import linalg, ndimage, special
from scipy.spatial.distance import cdist
from sklearn import preprocessing
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.kernel_approximation import Nystroem
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, mean_absolute_error
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.model_selection import GroupKFold, LeaveOneOut, StratifiedKFold
from sklearn.pipeline import make_union

from breadth_parts.inputs import (
    IMAGES,
    SPARSE,
    TABLES,
    TEXTS,
    InputSizes,
    Plan,
    TimedPair,
    build_component,
    build_plan,
    encode_categories,
    is_for_images,
    make_skipped_plan,
    to_arrays,
    to_sparse_matrix,
)
from lusi_engine import Dataset
from lusi_engine.component import get_parameter_fields
from lusi_engine.fitting.invariants import fit_invariants
from lusi_engine.kinds import HeldOut, Pairs, Sample, ScoredRows
from lusi_engine.plugins.registry import get_installed_registry

_RIGHT_ROWS = 500
_METRICS = {"kernel.linear": "linear", "kernel.polynomial": "poly"} | dict.fromkeys(
    ("kernel.laplacian", "kernel.linear_spline"),
    "laplacian",  # These two are not matrix products.
)
_TRANSFORMERS = {
    "transform.rank": preprocessing.QuantileTransformer,
    "transform.polynomial": preprocessing.PolynomialFeatures,
}
_NO_CLASSES = ("tall", "wide", "categories")

Peer = tuple[str, Callable[[], object]]


def build_with_values(name: str, **values: float) -> Any:
    """Build the component with those of `values` that are its hyperparameters."""
    parameters = get_parameter_fields(get_installed_registry().load_class(name))
    return build_component(name, **{key: value for key, value in values.items() if key in parameters})


def make_kernel_ridge_peer(data: Dataset, max_rows: int | None = None) -> Peer:
    x, y = to_arrays(data)[0][:max_rows], data.targets()[:max_rows]
    return "KernelRidge", lambda: KernelRidge(kernel="rbf").fit(x, y).predict(x)


def make_smoothing_peer(data: Dataset) -> Peer:
    pixels = data.rows.pixels()
    return "gaussian_filter", lambda: ndimage.gaussian_filter(pixels, 1, output=float, axes=(1, 2))


def make_scaling_peer(data: Dataset) -> Peer:
    x = to_arrays(data)[0]
    return "StandardScaler", lambda: preprocessing.StandardScaler().fit_transform(x)


def make_tfidf() -> Any:
    """Return a vectoriser with the word and character n-grams of transform.text."""
    return make_union(
        TfidfVectorizer(ngram_range=(1, 2)), TfidfVectorizer(analyzer="char", ngram_range=(3, 5))
    )


def make_kernel_pair(name: str, data: Dataset) -> TimedPair:
    rows, metric = encode_categories(data).rows, _METRICS.get(name, "rbf")
    left, right = rows.values, rows.values[:_RIGHT_ROWS].copy()
    component = build_with_values(name, delta=1 / left.shape[1], scale=0.5)
    return TimedPair(
        lambda: component.block(Pairs(left, right, rows.columns)),
        f"{metric}_kernel",
        lambda: pairwise_kernels(left, right, metric),
    )


def make_v_pair(name: str, data: Dataset) -> TimedPair:
    rows = encode_categories(data).rows
    component = build_with_values(name, mix=0.5, sigma=len(rows.columns) ** 0.5 / 3)
    sample, x = Sample(rows, data.weights, None, lambda same: same), np.ascontiguousarray(rows.values)
    return TimedPair(
        lambda: component.matrix(sample),
        "cdist + Cholesky",
        lambda: linalg.cholesky(np.exp(-cdist(x, x, "cityblock") / x.shape[1]) + np.eye(len(x))),
    )


def make_predicate_pair(name: str, data: Dataset) -> TimedPair:
    component = build_component(name)
    peer = (
        make_smoothing_peer
        if data.rows.image_shape
        else make_kernel_ridge_peer
        if component.supervised
        else make_scaling_peer
    )
    return TimedPair(
        lambda: deque(fit_invariants([component], data)[0].iterate_blocks(data.rows), 0), *peer(data)
    )


def make_transform_pair(name: str, data: Dataset) -> TimedPair:
    component, provided = (
        build_component(name),
        data if name == "transform.encode" else encode_categories(data),
    )

    def run_ours() -> object:
        fitted = component.fit(provided)
        return fitted.generate_augmentations(fitted.apply(provided.rows))

    if name == "transform.patches":
        patches = np.ones((data.rows.values.shape[1], component.size**2), np.float32)
        filters = np.ones((component.size**2, component.patterns), np.float32)
        return TimedPair(
            run_ours,
            "a product for each image",
            lambda: deque((abs(patches @ filters) for _ in data.labels), 0),
        )
    if name == "transform.keywords":
        return TimedPair(
            run_ours, "CountVectorizer", lambda: CountVectorizer().fit_transform(data.rows["note"])
        )
    if name == "transform.text":
        return TimedPair(run_ours, "TfidfVectorizer", lambda: make_tfidf().fit_transform(data.rows["note"]))
    if name == "transform.sparse":
        span = Nystroem("linear", n_components=min(len(data), component.centres or len(data)))
        return TimedPair(run_ours, "Nystroem", partial(span.fit_transform, to_sparse_matrix(data)))
    if data.rows.image_shape:
        return TimedPair(run_ours, *make_smoothing_peer(data))
    if component.supervised:
        return TimedPair(run_ours, *make_kernel_ridge_peer(data, getattr(component, "rows", None)))
    if peer := _TRANSFORMERS.get(name):
        return TimedPair(run_ours, peer.__name__, lambda: peer().fit_transform(provided.rows.values))
    return TimedPair(run_ours, *make_scaling_peer(data))


def make_calibration_pair(name: str, data: Dataset) -> TimedPair:
    noise = np.random.default_rng(0).normal(size=(len(data), len(data.classes)))
    estimates = special.softmax(2 * data.targets() + noise, axis=1)
    held_out = HeldOut(estimates, data.labels, data.weights, np.zeros((len(data), 0)))
    component, logs = build_component(name), np.log(estimates)
    return TimedPair(
        lambda: component.fit(held_out).probabilities(estimates, held_out.groups),
        "LogisticRegression",
        lambda: LogisticRegression(max_iter=20).fit(logs, data.labels).predict_proba(logs),
    )


def make_split_pair(name: str, data: Dataset) -> TimedPair:
    component, x = build_component(name), data.rows.values
    data = attrs.evolve(data, official_test=np.arange(len(data)) % 4 == 0)
    peer = {"split.leave_one_out": LeaveOneOut(), "split.grouped": GroupKFold()}.get(name, StratifiedKFold())
    groups = x[:, 9] if data.groups is None else data.groups
    if data.groups is not None and isinstance(peer, StratifiedKFold):
        peer = GroupKFold()
    return TimedPair(
        lambda: component.folds_of(data),
        type(peer).__name__,
        lambda: list(peer.split(x, data.labels, groups)),
    )


def make_metric_pair(name: str, data: Dataset) -> TimedPair:
    noise = np.random.default_rng(0).normal(size=data.targets().shape)
    predictions = (
        special.softmax(data.targets() + noise, axis=1) if data.has_classes else data.targets() + noise
    )
    rows, component = ScoredRows.from_dataset(data, np.arange(len(data)), predictions), build_component(name)
    peer = log_loss if data.has_classes else mean_absolute_error
    return TimedPair(
        partial(component.score_rows, rows), peer.__name__, partial(peer, data.labels, predictions)
    )


def _plan_metric(name: str) -> Plan:
    shapes = TABLES[::2] if "classification" in build_component(name).tasks else ("values",)
    return build_plan(make_metric_pair, name, InputSizes(10_000, fixed_rows=3000), shapes)


def _plan_by_input(make_pair: Callable[[str, Dataset], TimedPair], name: str) -> Plan:
    if name == "transform.embed":
        return make_skipped_plan("nearly all the time is the pretrained model's.")
    if name in ("transform.text", "transform.keywords", "transform.sparse"):
        return build_plan(
            make_pair, name, InputSizes(300, fixed_rows=300), SPARSE if "sparse" in name else TEXTS
        )
    if is_for_images(name):
        return build_plan(make_pair, name, InputSizes(300), IMAGES)
    if build_component(name).supervised:
        return build_plan(make_pair, name, InputSizes(200, classes=10, fixed_rows=400))
    if name == "transform.polynomial":  # Its output is the square of its input.
        return build_plan(make_pair, name, InputSizes(10_000, columns=20, levels=3), _NO_CLASSES)
    return build_plan(make_pair, name, InputSizes(10_000), _NO_CLASSES)


PLANS: dict[str, Callable[[str], Plan]] = {
    "kernel": partial(
        build_plan, make_kernel_pair, sizes=InputSizes(1000, columns=100, fixed_rows=500), shapes=_NO_CLASSES
    ),
    "v": partial(build_plan, make_v_pair, sizes=InputSizes(300, fixed_rows=500), shapes=_NO_CLASSES),
    "metric": _plan_metric,
    "predicate": partial(_plan_by_input, make_predicate_pair),
    "transform": partial(_plan_by_input, make_transform_pair),
    "calibration": partial(
        build_plan, make_calibration_pair, sizes=InputSizes(10_000, fixed_rows=3000), shapes=TABLES[::2]
    ),
    "split": lambda name: build_plan(
        make_split_pair,
        name,
        InputSizes(300 if name == "split.leave_one_out" else 20_000),
        (*TABLES[::2], "groups"),
    ),
}
