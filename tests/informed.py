"""Simulated clinical data, and helpers that fit knowledge on top of cheap stub models."""

import numpy as np
from scipy.special import softmax

from lusi_engine import Column, Dataset, Rows
from lusi_engine.kinds import Knowledge
from lusi_engine.pipeline.builder import ComponentBuilder
from lusi_engine.plugins.registry import get_installed_registry
from lusi_plugins.knowledge.fitting import fit_knowledge

REGIONS = ("north", "south", "west")
COLUMNS = (Column("age"), Column("bmi"), Column("noise"), Column("region", "category", REGIONS))
CLASSES = np.array(["ill", "well", "gone", "other"])


def make_statement(name, /, **parameters):
    return {"use": f"knowledge.{name}", **parameters}


def build_statements(statements):
    return ComponentBuilder(get_installed_registry()).build(statements, tuple[Knowledge, ...])


def generate_patients(row_count, seed=0):
    random = np.random.default_rng(seed)
    parts = random.uniform(20, 80, row_count), random.normal(27, 4, row_count), random.normal(size=row_count)
    return Rows(np.column_stack([*parts, random.integers(3, size=row_count)]), COLUMNS)


def compute_risk(rows):
    return (rows["age"] - 55) / 12 + (rows["bmi"] - 27) / 4 + 1.5 * (rows["region"] == "north") - 1


def compute_true_outputs(rows, output_count=2):
    if output_count == 1:
        return 50 + 5 * compute_risk(rows)[:, None]
    return softmax(
        np.column_stack([compute_risk(rows), 0 * compute_risk(rows), rows["noise"], -rows["noise"]])[
            :, :output_count
        ],
        1,
    )


def generate_clinic_data(row_count, output_count=2, seed=0, unlabelled=0):
    rows, random = generate_patients(row_count, seed), np.random.default_rng(seed + 1000)
    unlabelled_rows = generate_patients(unlabelled, seed + 2000) if unlabelled else None
    if output_count == 1:
        values = compute_true_outputs(rows, 1)[:, 0] + random.normal(0, 3, row_count)
        return Dataset(rows, values, np.empty(0), target="cost", unlabelled=unlabelled_rows)
    labels = (compute_true_outputs(rows, output_count).cumsum(axis=1) < random.random((row_count, 1))).sum(
        axis=1
    )
    return Dataset(rows, labels, CLASSES[:output_count], unlabelled=unlabelled_rows)


def make_constant_model(data):
    """Return a model that predicts the mean of Y for every row."""
    mean = np.average(data.targets(), axis=0, weights=data.weights)
    return lambda rows: np.tile(mean, (len(rows), 1))


def make_erratic_model(output_count):
    """Return a model that oscillates, and whose probabilities are often close to 0 or 1."""

    def predict_rows(rows):
        waves = np.sin(
            np.nan_to_num(rows.values).clip(-1e6, 1e6)[:, :, None] * (1 + np.arange(output_count))
        ).sum(axis=1)
        return 50 + 30 * waves if output_count == 1 else softmax(6 * waves, axis=1)

    return predict_rows


def fit_informed_model(statements, data, base=None):
    """Fit `statements` on top of the model `base`.

    Return the fitted knowledge and the combined prediction function.
    """
    base = base or make_constant_model(data)
    informed = fit_knowledge(build_statements(statements), data, base, base(data.rows))
    return informed, lambda rows: informed.head.predict_rows(rows, base)


def make_true_rate_statements(rows, with_row_counts=None):
    """Return statements of the true rates in `rows`, by region and by age."""
    groups = [({"region": name}, rows["region"] == name) for name in REGIONS]
    groups += [
        ({"age": {"at_least": low, "below": low + 15}}, abs(rows["age"] - low - 7.5) < 7.5)
        for low in (20, 35, 50, 65)
    ]
    return [
        make_statement(
            "rate",
            where=where,
            rates={"ill": compute_true_outputs(rows)[mask, 0].mean()},
            rows=int(mask.sum()) if with_row_counts else None,
        )
        for where, mask in groups
    ]


def compute_true_rmse(predict, output_count=2):
    """Return the root mean squared error of `predict` against the true outputs, on new rows."""
    rows = generate_patients(1000, 99)
    return np.sqrt(np.mean(np.square(predict(rows) - compute_true_outputs(rows, output_count))))
