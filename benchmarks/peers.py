"""The scikit-learn models that LUSI is measured against."""

from typing import Any

import numpy as np
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC


def make_encoder() -> Any:
    """Return a transformer that imputes and scales numeric columns, and one-hot encodes the others."""
    numeric = make_column_selector(dtype_include="number")
    levels = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    return make_column_transformer(
        (make_pipeline(SimpleImputer(strategy="median"), StandardScaler()), numeric), remainder=levels
    )


def calibrate_svm(svm: SVC) -> Any:
    return CalibratedClassifierCV(svm, ensemble=False, n_jobs=-1)


def tune_svm(features: np.ndarray, labels: np.ndarray) -> SVC:
    """Return the best RBF SVM of a 5 × 5 grid, on five folds and all cores."""
    grid = {"C": 10.0 ** np.arange(-1, 4), "gamma": 4.0 ** np.arange(-3, 2) / features.var(axis=0).sum()}
    return GridSearchCV(SVC(), grid, cv=5, n_jobs=-1).fit(features, labels).best_estimator_


def fit_svm_pipeline(frame: Any, labels: np.ndarray) -> Any:
    """Return a fitted pipeline of the encoder and the tuned, calibrated SVM."""
    encoding = make_encoder()
    features = encoding.fit_transform(frame)
    return make_pipeline(encoding, calibrate_svm(tune_svm(features, labels)).fit(features, labels))
