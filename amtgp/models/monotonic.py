"""The flow on its own, for monotone regression."""

from typing import Any

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.variational import _VariationalStrategy
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from amtgp.warps.process import FlowWarp, check_bounds


class MonotonicGP(gpytorch.models.ApproximateGP):
    """A random monotone function: f(x) = y₀ + (y₁ - y₀) · g(s), with g a flow and s going from 0 to 1 over the bounds.

    ``model(x)`` is a batch of ``num_samples`` distributions, each a point mass at one draw of f. So the stock
    ``VariationalELBO`` gives a value for each draw, for any likelihood: average them. Draws are fresh in training
    mode and fixed in evaluation mode.

    Args:
        bounds: the least and the greatest x.
        output_bounds: roughly the values y₀ and y₁ there. If y₁ < y₀ the function decreases.
        num_samples: the draws in ``model(x)``.
        **options: passed to ``FlowWarp``. Its kernel sees s, not x.
    """

    ends: Tensor

    def __init__(
        self, bounds: tuple[float, float], output_bounds: tuple[float, float], *, num_samples: int = 16, **options: Any
    ) -> None:
        check_bounds((min(output_bounds), max(output_bounds)))
        super().__init__(_FlowStrategy(FlowWarp(1, (0, 1), **options)))
        self.register_buffer("ends", torch.tensor([check_bounds(bounds), tuple(map(float, output_bounds))]))
        self.num_samples = num_samples

    def sample(self, x: Tensor, num_samples: int, generator: torch.Generator | None = None) -> Tensor:
        """``samples x points``: draws of the function at ``x``, a vector or one column."""
        if x.shape[1:] not in ((), (1,)):
            raise ValueError(f"x must be a vector or one column; got shape {tuple(x.shape)}")
        (low, high), (first, last) = self.ends
        table = self.variational_strategy.warp.sample(num_samples, generator)
        return first + (last - first) * table((x.flatten() - low) / (high - low))[:, 0]

    def __call__(self, inputs: Tensor) -> MultivariateNormal:
        draws = self.sample(inputs, self.num_samples, None if self.training else torch.Generator().manual_seed(0))
        least = gpytorch.settings.min_variance.value(draws.dtype)  # GPyTorch warns of any less.
        return MultivariateNormal(draws, DiagLinearOperator(torch.full_like(draws, least)))


class _FlowStrategy(_VariationalStrategy):
    """What GPyTorch's objectives ask for the KL divergence."""

    def __init__(self, warp: FlowWarp) -> None:
        gpytorch.Module.__init__(self)
        self.warp = warp

    @property
    def prior_distribution(self) -> MultivariateNormal:
        zeros = torch.zeros_like(self.warp.variational_mean)
        return MultivariateNormal(zeros, DiagLinearOperator(zeros + 1))

    def kl_divergence(self) -> Tensor:
        return self.warp.kl_divergence()
