"""Small models that together contain a fitted object of every built-in component that has one."""

from text_samples import sample_comments

from lusi_engine import Dataset
from lusi_engine.testing import sample_images, sample_records, sample_table
from lusi_plugins.data.generated import Generated


def make_table(name, /, **parameters):
    return {"use": name, **parameters}


def make_lusi_table(**parameters):
    return make_table("classifier.lusi", **{"kernel": make_table("kernel.rbf"), "gamma": 0.3, **parameters})


def sample_binary_data(row_count):
    data = sample_table(row_count)
    return data.take(data.labels < 2)


def sample_regression_data(row_count):
    rows = sample_table(row_count).rows
    return Dataset.of_values(rows, rows.values.sum(axis=1))


def sample_count_data(row_count):
    data = sample_regression_data(row_count)
    return Dataset.of_values(data.rows, data.labels.round() ** 2)


KERNELS = ("exponential", "laplacian", "linear", "linear_spline", "matern", "mehler", "polynomial")
PREDICATES = [
    make_table("predicate.box", where={"x0": [0, float("inf")], "colour": "red"}, role="exact"),
    make_table("predicate.box", where={"day": {"above": "2022-02-01"}}, only_class="a"),
    make_table("predicate.ball", centre={"x0": 0.0}, radius=1.0),
    make_table("predicate.column", name="x1", centred=True),
    make_table("predicate.groups", columns=["colour", "x0"], bins=2),
    make_table("predicate.moments", order=2),
    make_table("predicate.projections", count=2),
    make_table(
        "predicate.select",
        pool=[make_table("predicate.moments", order=2)],
        count=1,
        threshold=0,
        classifier=make_lusi_table(),
    ),
]
IMAGE_PREDICATES = [make_table(f"predicate.{name}") for name in ("cosine", "shading", "symmetry", "tangent")]
FEATURES = [
    make_table("transform.gradients", cells=2),
    make_table("transform.intensities", cells=2),
    make_table("transform.patches", patterns=4, size=3),
]

KNOWLEDGE = [
    make_table("knowledge.rate", where={"colour": {"contains": "red"}}, rates={"a": 0.4}, exact=True),
    make_table("knowledge.means", of_class="b", means={"x1": 0.1}),
    make_table("knowledge.rule", where={"x0": {"above": 3}}, then="a", at_least=0.6),
    make_table("knowledge.monotone", column="x0", of_class="a", direction="up"),
    make_table("knowledge.score", column="x1", of_class="c"),
]

WEAK_RULES = [
    make_table("knowledge.weak_rule", where={"comment": {"matches": "^[a-f]"}}, then="no"),
    make_table("knowledge.weak_rule", where={"age": {"above": 1}}, then="yes"),
]

MODELS = {
    "weak rules": (sample_comments, make_lusi_table(knowledge=WEAK_RULES)),
    "knowledge": (sample_records, make_lusi_table(knowledge=KNOWLEDGE)),
    "default": (sample_records, make_table("classifier.lusi")),
    "compact": (sample_comments, make_lusi_table(compact=True)),
    "predicates": (
        sample_records,
        make_lusi_table(
            predicates=[{"role": "term"} | predicate for predicate in PREDICATES],
            solver=make_table("solver.mixed", tau=1, strength=0.1),
        ),
    ),
    "kernels": (
        sample_table,
        make_lusi_table(
            kernel=make_table(
                "kernel.sum",
                kernels=[
                    *(make_table(f"kernel.{name}") for name in KERNELS),
                    make_table(
                        "kernel.product",
                        kernels=[
                            make_table("kernel.on_columns", kernel=make_table("kernel.rbf"), columns=["x0"])
                        ],
                    ),
                ],
            ),
            calibration=make_table("calibration.clip"),
        ),
    ),
    "blend": (
        sample_table,
        make_table(
            "classifier.blend",
            members=[
                *(
                    make_lusi_table(v=make_table(f"v.{name}", mix=0.5))
                    for name in ("additive", "box", "gaussian", "universum")
                ),
                make_lusi_table(v=make_table("v.identity"), solver=make_table("solver.bounded")),
                *(
                    make_lusi_table(
                        predicates=[make_table("predicate.moments")], solver=make_table(f"solver.{name}")
                    )
                    for name in ("semiparametric", "unconstrained")
                ),
            ],
            weights=[1] * 7,
        ),
    ),
    "margin": (
        sample_table,
        make_lusi_table(
            predicates=[make_table("predicate.moments")], solver=make_table("solver.margin", strength=0.1)
        ),
    ),
    "low rank": (sample_table, make_lusi_table(solver=make_table("solver.low_rank"))),
    "nystrom": (sample_table, make_lusi_table(solver=make_table("solver.nystrom", centres=12))),
    "trees": (
        sample_table,
        make_lusi_table(kernel=make_table("kernel.linear"), solver=make_table("solver.trees", linear=True)),
    ),
    "images": (
        sample_images,
        make_lusi_table(
            transforms=[
                make_table("transform.enlarge", size=16),
                make_table("transform.deskew"),
                make_table("transform.copies", rotations=[]),
                make_table("transform.shrink", size=8),
                make_table("transform.combine", parts=FEATURES, components=5, reduce_above=0),
            ],
            predicates=IMAGE_PREDICATES,
            solver=make_table("solver.semiparametric", strength=0.1),
        ),
    ),
    "text": (sample_comments, make_table("classifier.lusi")),
    "joined text": (sample_comments, make_lusi_table()),
    "svm": (sample_records, make_table("classifier.svm", c=[1.0], widths=[1.0])),
    "svm of two classes": (sample_binary_data, make_table("classifier.svm", c=[1.0], widths=[1.0])),
    "logistic": (sample_records, make_table("classifier.logistic", c=[1.0])),
    "ridge": (sample_records, make_table("classifier.ridge", c=[1.0])),
    "counts": (sample_count_data, make_table("classifier.lusi")),
    "svm of values": (sample_regression_data, make_table("classifier.svm", c=[1.0], widths=[1.0])),
    "forest": (sample_records, make_table("classifier.forest", trees=3)),
    "boosting": (sample_records, make_table("classifier.boosting", rounds=3, leaf_rows=3)),
    "linear_machine": (sample_records, make_table("classifier.linear_machine", iterations=20)),
    "finite set": (
        sample_table,
        make_table("classifier.finite_erm", predicates=[make_table("predicate.groups")]),
    ),
    "srm": (sample_table, make_table("classifier.srm", degree=2)),
    "polynomial": (
        sample_table,
        make_lusi_table(transforms=[make_table("transform.scale"), make_table("transform.polynomial")]),
    ),
    "adapted": (
        lambda row_count: Generated(rows=row_count, shift=0.5).load(),
        make_table(
            "classifier.adapted",
            classifier=make_lusi_table(),
            source=make_table("data.generated", rows=40, seed=1),
            knowledge=[make_table("knowledge.rate", rates={"1": 0.6})],
        ),
    ),
    "scikit-learn stack": (
        sample_table,
        make_table(
            "classifier.blend",
            members=[
                make_table(
                    "classifier.sklearn",
                    estimator="sklearn.linear_model.LogisticRegression",
                    transforms=[make_table("transform.sklearn", estimator="sklearn.decomposition.PCA")],
                )
            ],
        ),
    ),
    "network": (sample_table, make_table("classifier.network", hidden=[4], epochs=2)),
}
