"""The example of Papež and Quinn (2019), and the methods that are compared on it, all with fixed hyperparameters."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from torch import Tensor

import fpdgp
from fpdgp.gaussian import add_diagonal

type Function = Callable[[Tensor], Tensor]  # From ``points x dimensions`` to a value a point.
type Moments = tuple[Tensor, Tensor]  # The mean and the covariance of the function at the queries.

SIGNAL, LENGTHSCALE = 2.0, 0.5
GRID = torch.linspace(-10, 10, 101, dtype=torch.float64)[:, None]


def paper_source(x: Tensor) -> Tensor:
    """x sin(x) / 2."""
    return x[:, 0] / 2 * x[:, 0].sin()


def paper_target(x: Tensor) -> Tensor:
    """x^0.95 sin(x) / 1.9, where the power keeps the sign of x."""
    return x[:, 0].sign() * x[:, 0].abs() ** 0.95 / 1.9 * x[:, 0].sin()


class Task(NamedTuple):
    """Data, their noise variance, and the lengthscale of the kernel."""

    x: Tensor
    y: Tensor
    noise: float
    lengthscale: float = LENGTHSCALE


def observe(function: Function, size: int, noise: float, generator: torch.Generator, dimensions: int = 1) -> Task:
    """Noisy values at uniform inputs between -10 and 10."""
    x = 20 * torch.rand(size, dimensions, generator=generator, dtype=torch.float64) - 10
    return Task(x, function(x) + math.sqrt(noise) * torch.randn(size, generator=generator, dtype=x.dtype), noise)


class FixedGP(gpytorch.models.ExactGP):
    """A zero-mean GP with the paper's kernel, as a user of GPyTorch writes it."""

    def __init__(self, task: Task) -> None:
        positive = gpytorch.constraints.Positive()
        super().__init__(task.x, task.y, gpytorch.likelihoods.GaussianLikelihood(noise_constraint=positive))
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())
        values = task.x.new_tensor([task.noise, SIGNAL, task.lengthscale])
        self.double().eval().requires_grad_(False)
        self.likelihood.noise, self.kernel.outputscale, self.kernel.base_kernel.lengthscale = values

    def forward(self, x: Tensor) -> MultivariateNormal:
        return MultivariateNormal(x.new_zeros(x.shape[:-1]), self.kernel(x))


def alone(task: Task, queries: Tensor) -> Moments:
    """No transfer: SNT for the source's task, NT for the target's."""
    covariance = _kernel(torch.cat([task.x, queries]), task.lengthscale)
    return _conditioned(covariance.new_zeros(len(covariance)), covariance, task.y, task.noise)


def lmc(source: Task, target: Task, queries: Tensor, correlation: float = 1.0) -> Moments:
    """The linear model of coregionalisation, which reads the source's raw data."""
    x = torch.cat([source.x, target.x, queries])
    in_source = torch.arange(len(x)) < len(source.x)
    covariance = _kernel(x, target.lengthscale)
    covariance = covariance.where(in_source[:, None] == in_source, correlation * covariance)
    noise = torch.cat([torch.full_like(task.y, task.noise) for task in (source, target)])
    return _conditioned(x.new_zeros(len(x)), covariance, torch.cat([source.y, target.y]), noise)


def shgp(source: Task, target: Task, queries: Tensor) -> Moments:
    """The sequential hierarchical GP of Tighineanu et al. (2022): the source's posterior plus a residual GP.

    The residual's variance is the share of the target's that has the highest evidence.
    """
    x, size = torch.cat([target.x, queries]), len(target.y)
    (mean, covariance), residual = alone(source, x), _kernel(x, target.lengthscale)
    shares = torch.logspace(-4, 1, 21, dtype=x.dtype)[:, None, None]
    observed = add_diagonal(covariance[:size, :size] + shares * residual[:size, :size], x.new_tensor(target.noise))
    evidence = torch.distributions.MultivariateNormal(mean[:size], observed, validate_args=False).log_prob(target.y)
    return _conditioned(mean, covariance + shares[evidence.argmax()] * residual, target.y, target.noise)


def fpd(source: Any, target: Task, queries: Tensor, method: Literal["original", "robust"]) -> Moments:
    """The layer. As in the paper, the transfer inputs are the queries."""
    answer = fpdgp.FPDTransfer(FixedGP(target), source, inputs=queries, method=method)(queries)
    return answer.mean, answer.covariance_matrix


def score(moments: Moments, truth: Tensor) -> dict[str, float]:
    """The norm of the error, and the share of the truth that lies within the 95% intervals."""
    error = moments[0] - truth
    covered = error.abs() <= 1.96 * moments[1].diagonal().sqrt()
    return {"error": error.norm().item(), "coverage": covered.double().mean().item()}


def _kernel(x: Tensor, lengthscale: float) -> Tensor:
    return SIGNAL * (-0.5 * (torch.cdist(x, x) / lengthscale).square()).clamp_min(-100).exp()


def _conditioned(mean: Tensor, covariance: Tensor, y: Tensor, noise: Tensor | float) -> Moments:
    """The later entries of a Gaussian, given noisy values of the first."""
    size = len(y)
    factor = torch.linalg.cholesky(add_diagonal(covariance[:size, :size], torch.as_tensor(noise, dtype=y.dtype)))
    gain = torch.cholesky_solve(covariance[:size, size:], factor).T
    return mean[size:] + gain @ (y - mean[:size]), covariance[size:, size:] - gain @ covariance[:size, size:]
