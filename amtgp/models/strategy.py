"""Sparse variational inference on a product inducing set: latent sites by times."""

from typing import Any

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.variational import _VariationalDistribution, _VariationalStrategy
from linear_operator.operators import DiagLinearOperator, LinearOperator, MatmulLinearOperator
from torch import Tensor

from amtgp.kernels.aligned import AlignedMultitaskKernel, whole_numbers
from amtgp.warps.process import kernel_root, whitened_kl

VARIANCE_FLOOR = {torch.float32: 1e-6, torch.float64: 1e-12}  # Relative to the prior's; it covers rounding.


class ProductStrategy(_VariationalStrategy):
    """With whitened features a(z) at the sites and φ(t) at the times, f = (a ⊗ φ)ᵀh plus what they miss.

    Each channel has its own h, whose prior is a standard normal. Nothing is cached.
    """

    def __init__(
        self,
        kernel: AlignedMultitaskKernel,
        sites: Tensor,
        times: Tensor,
        distribution: _VariationalDistribution,
        jitter: float | None,
    ) -> None:
        gpytorch.Module.__init__(self)
        object.__setattr__(self, "kernel", kernel)  # Not a submodule, or its priors would count twice.
        self.inducing_sites, self.inducing_times = torch.nn.Parameter(sites.clone()), torch.nn.Parameter(times.clone())
        self._variational_distribution, self.jitter = distribution, jitter

    @property
    def inducing_points(self) -> Tensor:
        """``(sites · times) x (latent_dim + 1)``."""
        sites, times = self.inducing_sites, self.inducing_times
        return torch.cat([sites.repeat_interleave(len(times), 0), times.repeat(len(sites))[:, None]], 1)

    @property
    def variational_distribution(self) -> MultivariateNormal:
        """q(h), with a batch dimension for the channels."""
        return self._variational_distribution()

    @property
    def prior_distribution(self) -> MultivariateNormal:
        """p(h)."""
        zeros = self.inducing_times.new_zeros(self._variational_distribution.shape())
        return MultivariateNormal(zeros, DiagLinearOperator(zeros + 1))

    def kl_divergence(self) -> Tensor:
        """Of h, the warps and the latent positions together."""
        return whitened_kl(*self._mean_and_root()) + self.kernel.kl_divergence()

    def features(self, embedded: Tensor) -> Tensor:
        """a ⊗ φ at the result of the kernel's ``embed``."""
        kernel = self.kernel
        a = self._whitened(kernel.task_kernel, self.inducing_sites, embedded[..., :-1])
        phi = self._whitened(kernel.time_kernel, self.inducing_times[:, None], embedded[..., -1:])
        return (a.unsqueeze(-1) * phi.unsqueeze(-2)).flatten(-2)

    def __call__(self, x: Tensor, normals: Tensor | int, prior: bool = False) -> MultivariateNormal:
        """f given each draw of the warps and positions; ``normals`` is as in the kernel's ``embed``."""
        mean, factor = self._mean_and_root()
        channels = len(mean)
        if x.dim() < 2 or x.shape[-1] != (2 if channels == 1 else 3):
            columns = "time, task" if channels == 1 else "time, channel, task"
            raise ValueError(f"inputs must have a row a point and the columns {columns}; got shape {tuple(x.shape)}")
        channel = whole_numbers(x[..., 1], channels, "channel") if channels > 1 else torch.zeros_like(x[..., 0]).long()
        embedded = self.kernel.embed(x[..., [0, -1]], normals)
        tagged = torch.cat([embedded, channel.to(x).expand(embedded.shape[:-1]).unsqueeze(-1)], -1)
        covariance: LinearOperator = _WithinChannels(self.kernel.product)(tagged)
        if prior:
            return MultivariateNormal(torch.zeros_like(embedded[..., 0]), covariance)
        features = self.features(embedded).unsqueeze(-2) * torch.eye(channels).to(x)[channel].unsqueeze(-1)
        change = factor @ factor.mT - torch.eye(factor.shape[-1]).to(x)
        changed = torch.einsum("...cm,cmn->...cn", features, change).flatten(-2)
        floor = DiagLinearOperator(VARIANCE_FLOOR[x.dtype] * self.kernel.product(embedded, diag=True))
        features = features.flatten(-2)
        covariance = covariance + MatmulLinearOperator(changed, features.mT) + floor
        return MultivariateNormal(features @ mean.flatten(), covariance)

    def _mean_and_root(self) -> tuple[Tensor, Tensor]:
        posterior = self.variational_distribution
        return posterior.mean, posterior.lazy_covariance_matrix.cholesky().to_dense()

    def _whitened(self, kernel: Kernel, inducing: Tensor, points: Tensor) -> Tensor:
        cross = kernel(points.flatten(0, -2), inducing).to_dense()
        solved = torch.linalg.solve_triangular(
            kernel_root(kernel, inducing, self.jitter).T, cross, upper=True, left=False
        )
        return solved.view(*points.shape[:-1], len(inducing))


class _WithinChannels(Kernel):
    """A kernel on all but the last column, and zero between points whose last columns differ."""

    def __init__(self, base: Kernel) -> None:
        super().__init__()
        self.base = base

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **_: Any) -> Tensor:
        same = x1[..., -1] == x2[..., -1] if diag else x1[..., -1:] == x2[..., -1:].mT
        return self.base.forward(x1[..., :-1], x2[..., :-1], diag=diag) * same
