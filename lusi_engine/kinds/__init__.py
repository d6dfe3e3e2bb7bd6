"""The abstract base class of each kind of component. A plugin subclasses one of these."""

from lusi_engine.kinds.classifier import (
    Average,
    Bound,
    Classifier,
    Direction,
    Fact,
    FittedClassifier,
    Knowledge,
    Score,
    Vote,
)
from lusi_engine.kinds.data import Data, Fold, Split
from lusi_engine.kinds.evaluate import Context, Evaluate, Failure
from lusi_engine.kinds.kernel_model import (
    Block,
    Calibration,
    FittedCalibration,
    FittedPredicate,
    FittedTransform,
    HeldOut,
    Kernel,
    Predicate,
    Role,
    Sample,
    Solver,
    Transform,
    V,
    VMatrix,
)
from lusi_engine.kinds.metric import Metric, ScoredRows, Task
from lusi_engine.linalg import Pairs
lazy from lusi_engine.kinds.classifier import Label, NoteTopic, expand_statements, list_named_classes
lazy from lusi_engine.kinds.data import NO_LABEL, Batch, find_class_indices

__all__ = [
    "NO_LABEL",
    "Average",
    "Batch",
    "Block",
    "Bound",
    "Calibration",
    "Classifier",
    "Context",
    "Data",
    "Direction",
    "Evaluate",
    "Fact",
    "Failure",
    "FittedCalibration",
    "FittedClassifier",
    "FittedPredicate",
    "FittedTransform",
    "Fold",
    "HeldOut",
    "Kernel",
    "Knowledge",
    "Label",
    "Metric",
    "NoteTopic",
    "Pairs",
    "Predicate",
    "Role",
    "Sample",
    "Score",
    "ScoredRows",
    "Solver",
    "Split",
    "Task",
    "Transform",
    "V",
    "VMatrix",
    "Vote",
    "expand_statements",
    "find_class_indices",
    "list_named_classes",
]
