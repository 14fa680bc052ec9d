"""Aligned series as a BoTorch model. Needs the ``botorch`` extra."""

from typing import Any

import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.models.model import Model
from botorch.posteriors import GPyTorchPosterior, Posterior
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.mlls import MarginalLogLikelihood
from gpytorch.models import GP
from linear_operator import to_linear_operator
from torch import Tensor

from amtgp.fitting import fit
from amtgp.results.result import Result
from amtgp.results.values import joint
from fpdgp import gaussian


class AlignedGP(Model, GP):
    """``amtgp.fit`` behind BoTorch's interface. Its posterior has the mean and covariance of the result's mixture.

    Inputs have two columns, the time and the task; hold the task with ``fixed_features`` when optimising. Series on
    different clocks count as independent given the data. It standardises its own data.

    Args:
        train_X: ``n x 2``.
        train_Y: ``n x 1``.
        **options: passed to ``amtgp.fit``.
    """

    train_X: Tensor
    train_Y: Tensor

    def __init__(self, train_X: Tensor, train_Y: Tensor, **options: Any) -> None:
        super().__init__()
        if train_X.shape[1:] != (2,) or train_Y.shape != (len(train_X), 1):
            raise ValueError(
                f"expected n x 2 (time, task) and n x 1; got {tuple(train_X.shape)} and {tuple(train_Y.shape)}"
            )
        self.register_buffer("train_X", train_X.detach().clone())
        self.register_buffer("train_Y", train_Y.detach().clone())
        self.likelihood = GaussianLikelihood().requires_grad_(False)
        self.options = options
        self._result: Result | None = None

    num_outputs, batch_shape = 1, torch.Size()

    @property
    def result(self) -> Result:
        if self._result is None or self._result.fitted.modes.device != self.train_X.device:
            self._result = fit(self.train_X[:, 0], self.train_Y[:, 0], task=self.train_X[:, 1], **self.options)
        return self._result

    def custom_fit(self, mll: MarginalLogLikelihood, **_: Any) -> MarginalLogLikelihood:
        self.result  # noqa: B018
        return mll.eval()

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> Posterior:
        schema = self.result.schema
        mean, covariance = joint(
            schema,
            self.result.fitted,
            X[..., 0].double(),
            schema.series(X[..., 1].detach()),
            0,
            noise=observation_noise is True,
        )
        posterior = GPyTorchPosterior(MultivariateNormal(mean.to(X), to_linear_operator(covariance.to(X))))
        return posterior if posterior_transform is None else posterior_transform(posterior=posterior, X=X)
