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

ROUGH_POWER = 24  # Even, which keeps a kernel valid. A squared exponential's lengthscale shrinks to a fifth.
FAINT = 0.01  # Correlations are cut here, because arithmetic on subnormal numbers is slow.


class Reader:
    """The user's GP in float64. Its values at ``x``, the data's inputs, are computed once."""

    def __init__(self, law: Law, x: Tensor, rough: bool) -> None:
        self.law, self.x, self.rough = law, x, rough
        self._marginals, self._covariances = marginals(law, x), self._blocks(x, x)

    def marginals(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the variance."""
        return self._marginals if x is self.x else marginals(self.law, x)

    def covariances(self, left: Tensor, right: Tensor) -> Tensor:
        """``parts x left x right``: the covariance and, with ``rough``, the same with its correlations to a power.

        That gives any kernel a part of short reach, for a source's errors that are rougher than the target.
        """
        return self._covariances if left is right is self.x else self._blocks(left, right)

    def _blocks(self, left: Tensor, right: Tensor) -> Tensor:
        size = len(left)
        if not size or not len(right):
            return left.new_zeros(1 + self.rough, size, len(right))
        both = self.law(left if left is right else torch.cat([left, right])).lazy_covariance_matrix
        block = (both if left is right else both[:size, size:]).to_dense().double()
        if not self.rough:
            return block[None]
        scales = both.diagonal().double().clamp_min(torch.finfo(block.dtype).eps ** 2).rsqrt()
        correlations = (block * scales[:size, None] * scales[-len(right) :]).abs().clamp(FAINT, 1)
        return torch.stack([block, block * (ROUGH_POWER * correlations.log()).exp()])


class Scaled(NamedTuple):
    """The user's GP as a discrepancy.

    Attributes:
        reader: the GP.
        keeps: ``components x 1``, the factor on its mean.
        sizes: ``components x parts``, the factors on its covariances.
    """

    reader: Reader
    keeps: Tensor
    sizes: Tensor

    def marginals(self, sites: Sites) -> tuple[Tensor, Tensor]:
        """The mean and the variance, ``components x points``."""
        mean, variance = self.reader.marginals(sites.x)
        return self.keeps * mean, self.sizes.sum(1, keepdim=True) * variance

    def covariance(self, left: Sites, right: Sites) -> Tensor:
        """``components x left x right``."""
        return torch.tensordot(self.sizes, self.reader.covariances(left.x, right.x), 1)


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
