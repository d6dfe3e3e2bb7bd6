"""What the default model can be given: fitted and used through the estimator, the commands and a pipeline.

Commands run in this process, so their start-up is left to commands.py. Our fit includes a score on rows left
out, so a peer is fitted to three folds as well. `feature.plain` shows what the others add.
"""

import io
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import pandas as pd
import tomli_w
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder
from sklearn.svm import SVC

from breadth_parts.inputs import IMAGES, SPARSE, TABLES, TEXTS, InputSizes, Plan, TimedPair, to_sparse_matrix
from breadth_parts.knowledge import make_statements
from breadth_parts.parts import make_tfidf
from breadth_parts.readers import to_data_frame
from lusi_engine import Dataset, LUSIClassifier, LusiError, LUSIRegressor
from lusi_engine.cli import main
from lusi_engine.estimators.inputs import build_dataset
from lusi_engine.grouping.detection import assign_groups

BASE_SIZES = InputSizes(200, columns=30, classes=3, levels=20, fixed_rows=400)
_LARGE = InputSizes(20_000, fixed_rows=3000)


@attrs.frozen(eq=False)
class Job:
    data: Dataset
    parameters: dict[str, Any] = attrs.Factory(dict)  # Of the model.
    columns: dict[str, Any] = attrs.Factory(dict)  # More columns. One that is in _ROLES plays that role.
    coverage: bool = False  # Whether predictions come with prediction sets or intervals.

    def to_frame(self) -> pd.DataFrame:
        return to_data_frame(self.data).assign(**self.columns)

    def get_inputs(self) -> tuple[Any, Any]:
        """Return X and y in the form that a user passes them."""
        if self.data.rows.image_shape:
            return self.data.rows.values, self.data.labels
        if self.data.rows.columns[0].kind == "sparse":
            return to_sparse_matrix(self.data), self.data.labels
        frame = self.to_frame().drop(columns=list(_ROLES), errors="ignore")
        return frame, frame.pop("class")

    def prepare_fit(self) -> Callable[[], Any]:
        images = self.data.rows.image_shape
        estimator = (LUSIClassifier if self.data.has_classes else LUSIRegressor)(
            **self.parameters, images=images
        )
        more = {_ROLES[name]: column for name, column in self.columns.items() if name in _ROLES}
        return partial(estimator.fit, *self.get_inputs(), **more)


_ROLES = {"groups": "groups", "weights": "sample_weight"}  # The option of a table, and the argument of `fit`.


def _add_groups(data: Dataset) -> Job:
    return Job(data, columns={"groups": data.groups})


def _add_identifier(data: Dataset) -> Job:
    """Add a patient identifier, with about five rows of one class per patient."""
    numbers = np.argsort(np.argsort(data.labels, kind="stable")) // 5
    return Job(data, columns={"patient_id": [f"P{number:07}" for number in numbers]})


def _add_time_order(data: Dataset) -> Job:
    """Order the rows so that labels are autocorrelated, and add a date column."""
    order = np.lexsort((data.labels, np.arange(len(data)) // 20))
    return Job(data.take(order), columns={"day": pd.date_range("2000-01-01", periods=len(data), freq="h")})


def _add_near_duplicates(data: Dataset) -> Job:
    copies = data.take(np.random.default_rng(0).permutation(len(data)) // 3)
    noise = np.random.default_rng(1).normal(0, 0.01, copies.rows.values.shape)
    return Job(attrs.evolve(copies, rows=attrs.evolve(copies.rows, values=copies.rows.values + noise)))


def _add_weights(data: Dataset) -> Job:
    return Job(data, columns={"weights": np.random.default_rng(0).lognormal(size=len(data))})


def _add_costs(data: Dataset) -> Job:
    return Job(data, {"costs": {label: 1 + index for index, label in enumerate(data.classes.tolist())}})


def _add_knowledge(data: Dataset) -> Job:
    kinds = ("knowledge.rate", "knowledge.rule", "knowledge.monotone")
    return Job(data, {"knowledge": [item for kind in kinds for item in make_statements(kind, data, 2)]})


# For each feature: its job, and the inputs. The commands and the pipeline take only the first.
FEATURES: dict[str, tuple[Callable[[Dataset], Job], tuple[str, ...]]] = {
    "plain": (Job, TABLES),
    "groups": (_add_groups, ("groups", "group size")),
    "identifier": (_add_identifier, ("tall",)),
    "time": (_add_time_order, ("tall", "wide")),
    "near_copies": (_add_near_duplicates, ("tall", "wide")),
    "weights": (_add_weights, ("tall", "categories")),
    "knowledge": (_add_knowledge, TABLES),
    "regression": (partial(Job, coverage=True), ("values",)),
    "costs": (_add_costs, ("tall", "classes")),
    "min_recall": (partial(Job, parameters={"min_recall": 0.9}), ("tall",)),
    "sure_sets": (partial(Job, coverage=True), ("tall", "classes")),
    "compact": (partial(Job, parameters={"compact": True}), (*TABLES, "values")),
    "text": (Job, TEXTS),
    "sparse": (Job, SPARSE),
    "colour": (Job, IMAGES[2:]),
}


def make_peer(data: Dataset) -> tuple[str, Any]:
    """Return the peer's name, and an estimator that accepts the result of `Job.get_inputs`."""
    if data.rows.image_shape:
        return "SVC", SVC()
    if data.rows.columns[0].kind == "sparse":
        return "logistic", LogisticRegression()
    if data.rows.columns[0].kind == "text":
        return "TF-IDF and logistic", make_pipeline(
            make_column_transformer((make_tfidf(), "note")), LogisticRegression()
        )
    categories = [column.name for column in data.rows.columns if column.levels]
    codes = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
    numbers = [name for name in data.rows.names if name not in categories]
    trees = HistGradientBoostingClassifier() if data.has_classes else HistGradientBoostingRegressor()
    return "HistGradientBoosting", make_pipeline(
        make_column_transformer((codes, categories), ("passthrough", numbers)), trees
    )


def run_lusi(*arguments: object) -> None:
    with redirect_stdout(io.StringIO()), redirect_stderr(errors := io.StringIO()):
        status = main(list(map(str, arguments)))
    if status:
        raise LusiError(errors.getvalue())


def _prepare_estimator(job: Job) -> Callable[[], object]:
    fit, (X, _) = job.prepare_fit(), job.get_inputs()
    method = "predict" if not job.coverage else "predict_set" if job.data.has_classes else "predict_interval"
    return lambda: getattr(fit(), method)(X)


def _write_job(job: Job) -> tuple[Path, Path]:
    """Write the data file, and a pipeline that scores the model on a holdout."""
    rows = {"use": "data.table", "path": "rows.csv", "target": "class"}
    rows |= {role: role for role in _ROLES if role in job.columns}
    if job.data.rows.image_shape:
        np.savez("rows.npz", X=job.data.rows.pixels(), y=job.data.labels)
        rows = {"use": "data.npz", "path": "rows.npz"}
    else:
        job.to_frame().to_csv("rows.csv", index=False)
    score = {
        "use": "evaluate.compare",
        "classifiers": ["model"],
        "data": "rows",
        "split": {"use": "split.holdout"},
    }
    nodes = {"rows": rows, "model": {"use": "classifier.lusi", **job.parameters}, "score": score}
    Path("pipeline.toml").write_text(tomli_w.dumps({"nodes": nodes}))
    return Path(rows["path"]), Path("pipeline.toml")


def _prepare_commands(job: Job) -> Callable[[], object]:
    rows, pipeline = _write_job(job)

    def fit_and_predict() -> None:
        run_lusi("fit", "--pipeline", pipeline, "-o", "model.lusi")
        run_lusi("predict", "model.lusi", rows, *["--coverage", 0.9] * job.coverage)

    return fit_and_predict


def _prepare_pipeline(job: Job) -> Callable[[], object]:
    return partial(run_lusi, "run", _write_job(job)[1], "--no-cache", "--jobs", 1)


def _make_pair(
    make: Callable[[Dataset], Job], interface: Callable[[Job], Any], shape: str, factor: float
) -> TimedPair:
    job = make(BASE_SIZES.generate_data(shape, factor))
    (X, y), (peer_name, peer) = job.get_inputs(), make_peer(job.data)

    def run_theirs() -> object:
        return cross_val_predict(peer, X, y, cv=3), peer.fit(X, y).predict(X)

    return TimedPair(interface(job), peer_name, run_theirs, peer_input=shape)


def _make_detection_pair(make: Callable[[Dataset], Job], shape: str, factor: float) -> TimedPair:
    """Time parsing a frame and detecting its groups, on more rows than a timed fit allows."""
    job = make(_LARGE.generate_data(shape, factor))
    X, y = job.get_inputs()
    return TimedPair(
        lambda: assign_groups(build_dataset(LUSIClassifier(), X, y)), "drop_duplicates", X.drop_duplicates
    )


def make_plan(name: str) -> Plan:
    make, shapes = FEATURES[name.removeprefix("feature.")]
    plans = {f"estimator {shape}": partial(_make_pair, make, _prepare_estimator, shape) for shape in shapes}
    if shapes != SPARSE:  # No file holds a sparse matrix.
        plans[f"commands {shapes[0]}"] = partial(_make_pair, make, _prepare_commands, shapes[0])
        plans[f"pipeline {shapes[0]}"] = partial(_make_pair, make, _prepare_pipeline, shapes[0])
    if make in (_add_identifier, _add_time_order, _add_near_duplicates) or name == "feature.plain":
        plans |= {f"detection {shape}": partial(_make_detection_pair, make, shape) for shape in shapes}
    return plans
