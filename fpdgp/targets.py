"""Reading the user's GPyTorch model: its data, its noise, and its law at any points."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import _GaussianLikelihoodBase
from gpytorch.models import ApproximateGP, ExactGP
from torch import Tensor

from fpdgp.panel import Sites

type Law = Callable[[Tensor], MultivariateNormal]

ROUGH_POWER = 12  # Of squared correlations. A squared exponential's lengthscale shrinks to a fifth.
FAINT = 1e-4  # Squared correlations are cut here, because arithmetic on subnormal numbers is slow.


class Scaled(NamedTuple):
    """The user's GP as a discrepancy. Each tensor is ``components x 1``.

    Attributes:
        law: the GP.
        keeps: the factor on its mean.
        sizes: the factor on its covariance.
        roughs: the share of that covariance whose correlations are raised to a power. This gives any kernel a
            part of short reach, for errors of a source that are rougher than the target, such as a forest's steps.
    """

    law: Law
    keeps: Tensor
    sizes: Tensor
    roughs: Tensor

    def marginals(self, sites: Sites) -> tuple[Tensor, Tensor]:
        """The mean and the variance, ``components x points``."""
        mean, variance = marginals(self.law, sites.x)
        return self.keeps * mean, self.sizes * variance

    def covariance(self, left: Sites, right: Sites) -> Tensor:
        """``components x left x right``."""
        size = len(left.x)
        if not size or not len(right.x):
            return left.x.new_zeros(len(self.sizes), size, len(right.x))
        if left is right:
            block = self.law(left.x).lazy_covariance_matrix
        else:
            block = self.law(torch.cat([left.x, right.x])).lazy_covariance_matrix[:size, size:]
        block = block.to_dense().double()
        if not self.roughs.any():
            return self.sizes[..., None] * block
        variances = [block.diagonal()] * 2 if left is right else [marginals(self.law, s.x)[1] for s in (left, right)]
        squares = block.square() / torch.outer(*variances).clamp_min(torch.finfo(block.dtype).eps ** 4)
        rough = block * squares.clamp(FAINT, 1) ** ROUGH_POWER
        return torch.tensordot(
            self.sizes * torch.cat([1 - self.roughs, self.roughs], 1), torch.stack([block, rough]), 1
        )


def marginals(law: Law, x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the variance in float64, without the floor that GPyTorch puts on variances."""
    if not len(x):
        return x.new_zeros(0), x.new_zeros(0)
    distribution = law(x)
    if distribution.mean.shape != (len(x),):
        raise ValueError(f"the model must have one output and no batch; its mean has shape {distribution.mean.shape}")
    return distribution.mean.double(), distribution.lazy_covariance_matrix.diagonal().double()


def variational_law(model: ApproximateGP, x: Tensor) -> MultivariateNormal:
    """q(f) with its whole covariance, from the current parameters, leaving no cache behind."""
    model.apply(_clear_cache)
    try:
        return model(x, diag=False)
    finally:
        model.apply(_clear_cache)


def training_data(model: ExactGP) -> tuple[Tensor, Tensor] | None:
    """The data that an exact model holds now."""
    if model.train_inputs is None:
        return None
    if len(model.train_inputs) != 1:
        raise ValueError(f"the model must take one input tensor; it takes {len(model.train_inputs)}")
    return model.train_inputs[0], model.train_targets


def noise_variances(likelihood: Any) -> Tensor:
    """One variance, or one a datum."""
    if not isinstance(likelihood, _GaussianLikelihoodBase):
        raise TypeError(
            f"FPDTransfer needs a Gaussian likelihood, which a variational model passes as likelihood=; got "
            f"{type(likelihood).__name__}. For any other, train a variational model with FPDTerm"
        )
    return likelihood.noise.double().reshape(-1)


def _clear_cache(module: torch.nn.Module) -> None:
    if hasattr(module, "variational_distribution") and hasattr(module, "_clear_cache"):
        module._clear_cache()  # type: ignore[operator]
