"""The components `classifier.lusi` and `classifier.blend`."""

from collections.abc import Sequence

import attrs

from lusi_engine import Dataset, LusiError, key
from lusi_engine.kinds import Classifier
from lusi_engine.linalg import get_backend
from lusi_plugins.lusi.model import FittedLUSI
from lusi_plugins.lusi.request import FitRequest, ModelParameters
from lusi_plugins.lusi.stacking import FittedStack, fit_stack
lazy from lusi_plugins.lusi.fitting import fit_model  # Not needed for prediction.


@attrs.frozen
class LUSI(FitRequest):
    """LUSI classification and regression: f(x) = Aᵀk(x) + c, fitted under a V-matrix and invariants.

    Parameters that you set are fixed, and leave-one-out cross-validation chooses the other hyperparameters.
    If `kernel` is unset, the model is an ensemble of several kernels.
    """

    def fit(self, data: Dataset, every_row: bool = False) -> FittedLUSI:
        return _fit_and_resolve((self,), None, self, data, every_row)


@attrs.frozen
class Blend(ModelParameters):
    """An ensemble: the weighted mean of several models.

    If every member is a classifier.lusi, their estimates are averaged and calibrated once. With any other
    member, such as a classifier.sklearn, their predictions are averaged, and only `members` and `weights`
    apply.
    """

    members: tuple[Classifier, ...] = key(
        doc=(
            "The base estimators. Each is tuned separately. In a blend of classifier.lusi, none may set "
            "`calibration`."
        )
    )
    weights: tuple[float, ...] | None = key(
        None, at_least=0, doc="The weight of each member. Default: fitted by cross-validation."
    )

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if not self.members:
            raise LusiError("`members` is empty: a blend needs at least one member.")
        if not self._lusi_members:
            self._check_stack_parameters()
            return
        for name in (
            parameter
            for member in self._lusi_members
            for parameter, value in member.get_model_parameters().items()
            if value
        ):
            raise LusiError(f"`{name}` applies to the ensemble: move `{name}` from the member to the blend.")
        if self.weights is not None and not (
            len(self.weights) == len(self.members)
            and any(self.weights)
            and all(member.kernel for member in self._lusi_members)
        ):
            raise LusiError(
                "`weights` needs one number per member, not all zero, and `kernel` set in each member. Got "
                f"{list(self.weights)} for {len(self.members)} members."
            )

    def fit(self, data: Dataset, every_row: bool = False) -> FittedLUSI | FittedStack:
        if not self._lusi_members:
            return fit_stack(self, self.members, self.weights, data)
        return _fit_and_resolve(self._lusi_members, self.weights, self, data, every_row)

    @property
    def _lusi_members(self) -> tuple[LUSI, ...]:
        """The members if all are classifier.lusi, and otherwise none."""
        members = tuple(member for member in self.members if isinstance(member, LUSI))
        return members if len(members) == len(self.members) else ()

    def _check_stack_parameters(self) -> None:
        for name in (name for name, value in self.get_model_parameters().items() if value):
            raise LusiError(f"`{name}` needs a blend whose members are all classifier.lusi. Unset `{name}`.")
        if self.weights is not None and not (len(self.weights) == len(self.members) and any(self.weights)):
            raise LusiError(
                f"`weights` needs one number per member, not all zero. Got {list(self.weights)} for "
                f"{len(self.members)} members."
            )

    def estimate_memory(self, rows: int, columns: int) -> int:
        return max(member.estimate_memory(rows, columns) for member in self.members)


def _add_new_group_score(
    requests: Sequence[FitRequest],
    weights: Sequence[float] | None,
    parameters: ModelParameters,
    data: Dataset,
) -> Dataset:
    """Return `data` with a note of the score that holding out its `possible_groups` gives."""
    assert data.dependence is not None
    grouped = attrs.evolve(data, groups=data.possible_groups, possible_groups=None, shards=())
    details = fit_model(requests, weights, parameters, grouped, False).fitted.details()
    if (score := details.get("loo_error" if data.has_classes else "loo_rmse")) is None:
        return data
    figure = f"the error is {score:.1%}" if data.has_classes else f"the RMSE is {score:.4g}"
    note = f"{data.dependence.note} For new ones, cross-validated by group, {figure}."
    return attrs.evolve(data, possible_groups=None, dependence=attrs.evolve(data.dependence, note=note))


def _fit_and_resolve(
    requests: Sequence[FitRequest],
    weights: Sequence[float] | None,
    parameters: ModelParameters,
    data: Dataset,
    every_row: bool,
) -> FittedLUSI:
    """Fit the model, and store the chosen hyperparameters as a component in its `settings`."""
    with get_backend(requests[0].device).configure_device():
        if data.possible_groups is not None:
            data = _add_new_group_score(requests, weights, parameters, data)
        result = fit_model(requests, weights, parameters, data, every_row)
    members = tuple(LUSI(**attrs.asdict(member, recurse=False)) for member in result.members)
    assert isinstance(result.fitted.settings, ModelParameters)
    resolved_parameters = result.fitted.settings.get_model_parameters()
    if not members:
        return result.fitted
    if len(members) == 1:
        return attrs.evolve(result.fitted, settings=attrs.evolve(members[0], **resolved_parameters))
    return attrs.evolve(
        result.fitted, settings=Blend(members=members, weights=result.weights, **resolved_parameters)
    )
