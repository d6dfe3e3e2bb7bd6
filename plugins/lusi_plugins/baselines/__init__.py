"""Baseline estimators with tuned hyperparameters, for comparison with LUSI, and scikit-learn wrappers."""

from lusi_engine import hookimpl


@hookimpl
def lusi_components() -> dict[str, str]:
    return {
        "classifier.svm": f"{__name__}.svm:SVM",
        "classifier.logistic": f"{__name__}.linear:Logistic",
        "classifier.ridge": f"{__name__}.linear:Ridge",
        "classifier.forest": f"{__name__}.trees:Forest",
        "classifier.boosting": f"{__name__}.trees:Boosting",
        "classifier.sklearn": f"{__name__}.wrappers:SklearnClassifier",
        "transform.sklearn": f"{__name__}.wrappers:SklearnTransform",
    }


@hookimpl
def lusi_defaults() -> dict[str, str]:
    return {
        "starter baseline for values": "classifier.ridge",
        "classifier given as estimator": "classifier.sklearn",
        "transform given as estimator": "transform.sklearn",
    }


@hookimpl
def lusi_saved_classes() -> dict[str, str]:
    return {
        "baselines.logistic": f"{__name__}.linear:FittedLogistic",
        "baselines.ridge": f"{__name__}.linear:FittedRidge",
        "baselines.svr": f"{__name__}.svm:FittedSVR",
        "baselines.sigmoids": f"{__name__}.base:PlattScaling",
        "baselines.temperature": f"{__name__}.base:TemperatureScaling",
        "baselines.svm": f"{__name__}.svm:FittedSVM",
        "baselines.votes": f"{__name__}.svm:OneVsOneClassifiers",
        "baselines.boosting": f"{__name__}.trees:FittedBoosting",
        "baselines.forest": f"{__name__}.trees:FittedForest",
        "baselines.trees": f"{__name__}.trees:FlattenedTrees",
        "baselines.sklearn": f"{__name__}.wrappers:FittedSklearnClassifier",
        "baselines.sklearn_transform": f"{__name__}.wrappers:FittedSklearnTransform",
        "baselines.stored_estimator": f"{__name__}.estimator_storage:StoredEstimator",
    }
