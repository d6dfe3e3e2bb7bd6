"""Fits and times CatBoost for boosting.py, in an interpreter that has catboost.

Standard input is the pickled (X_train, y_train, X_test, categorical_columns). Standard output is the pickled
(predictions, classes, fit_seconds, predict_seconds), where `classes` is None for regression.
"""

import pickle
import sys
from timeit import repeat, timeit

from catboost import CatBoostClassifier, CatBoostRegressor

if __name__ == "__main__":
    X_train, y_train, X_test, categorical_columns = pickle.load(sys.stdin.buffer)
    is_regression = y_train.dtype.kind == "f"
    model_class = CatBoostRegressor if is_regression else CatBoostClassifier
    model = model_class(cat_features=categorical_columns, silent=True, allow_writing_files=False)
    fit_seconds = timeit(lambda: model.fit(X_train, y_train, log_cout=sys.stderr), number=1)
    predict_seconds = min(repeat(lambda: model.predict(X_test), number=1, repeat=3))
    predictions = model.predict(X_test) if is_regression else model.predict_proba(X_test)
    classes = None if is_regression else model.classes_
    pickle.dump((predictions, classes, fit_seconds, predict_seconds), sys.stdout.buffer)
