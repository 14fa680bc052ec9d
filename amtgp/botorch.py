"""Aligned series as a BoTorch model. Needs the ``botorch`` extra."""

from typing import Any

import torch
from torch import Tensor

from amtgp.fitting import fit
from amtgp.results.result import Result
from amtgp.results.values import joint
from fpdgp import gaussian
from fpdgp.botorch import ResultModel

ROUNDING = 1e-10  # The share of y's variance that keeps the covariance of repeated points positive definite.


class AlignedGP(ResultModel[Result]):
    """``amtgp.fit`` behind BoTorch's interface. Its posterior has the mean and covariance of the result's mixture.

    Inputs have two columns, the time and the task; hold the task with ``fixed_features`` when optimising. Series on
    different clocks count as independent given the data. ``fit_gpytorch_mll`` fits it; so does the first call of
    ``posterior``. It standardises its own data. ``condition_on_observations`` adds points or series by
    ``Result.extend``, without refitting.

    Args:
        train_X: ``n x 2``.
        train_Y: ``n x 1``.
        **options: passed to ``amtgp.fit``.
    """

    fitted_rows: Tensor

    def __init__(self, train_X: Tensor, train_Y: Tensor, **options: Any) -> None:
        if train_X.shape[1:] != (2,) or train_Y.shape != (len(train_X), 1):
            raise ValueError(
                f"expected n x 2 (time, task) and n x 1; got {tuple(train_X.shape)} and {tuple(train_Y.shape)}"
            )
        super().__init__(train_X, train_Y)
        self.register_buffer("fitted_rows", torch.tensor(len(train_X)))
        self.options = options
        self._base: Result | None = None

    def _fit(self) -> Result:
        (x, task), y, rows = self.train_X.T, self.train_Y[:, 0], int(self.fitted_rows)
        if self._base is None or self._base.fitted.modes.device != x.device:
            self._base = fit(x[:rows], y[:rows], task=task[:rows], **self.options)
        return self._base.extend(x[rows:], y[rows:], task=task[rows:]) if rows < len(x) else self._base

    def _joint(self, X: Tensor, noise: bool) -> tuple[Tensor, Tensor]:
        schema = self.result.schema
        mean, covariance = joint(
            schema, self.result.fitted, X[..., 0], schema.series(X[..., 1].detach()), 0, noise=noise
        )
        return mean, gaussian.add_diagonal(covariance, ROUNDING * schema.y_scale[0].square())

    def _with_data(self, X: Tensor, Y: Tensor) -> "AlignedGP":
        model = AlignedGP(X, Y, **self.options)
        model.fitted_rows, model._base = self.fitted_rows.clone(), self._base
        return model

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._base = None
