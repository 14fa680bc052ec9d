"""Weighted draws from a posterior of few dimensions, and its evidence. The prior is always a standard normal."""

__lazy_modules__ = ["scipy.optimize"]

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import Bounds, minimize
from torch import Tensor

from fpdgp import gaussian

type LogLikelihood = Callable[[Tensor], Tensor]  # From ``draws x size`` to one value a draw.

BOUND = 8.0  # In prior standard deviations.
BATCH = 192  # Draws from each proposal.
ROUNDS = 8  # Proposals, at most.
CLIMBING_ROUND = 5  # If the draws have not found the posterior by this round, gradients do.
ENOUGH = 100  # The effective number of draws at which to stop.
LOST = 30  # The effective number below which they have not found it.
ELITE = 32  # So many of the best draws weigh alike in the next proposal, which keeps it from collapsing.
SHRINKAGE = 0.2  # Of a proposal's covariance towards its diagonal.
WIDENING = 1.2  # A proposal must be wider than its target.
EVALUATIONS = 60  # Of the gradient, in one climb.
TOLERANCE = 1e-5  # The relative gain in height at which a climb stops.
STEP = 1e-2  # For the curvature at a mode.


class Draws(NamedTuple):
    """Values, ``draws x size``, with weights that sum to 1, and the log evidence."""

    values: Tensor
    weights: Tensor
    log_evidence: float


class Proposal(NamedTuple):
    """A Gaussian, by its mean and Cholesky factor."""

    mean: Tensor
    factor: Tensor

    def log_density(self, z: Tensor) -> Tensor:
        """Up to a constant that all proposals share."""
        whitened = torch.linalg.solve_triangular(self.factor, (z - self.mean).T, upper=False)
        return -0.5 * whitened.square().sum(0) - gaussian.log_volume(self.factor)


def sample(log_likelihood: LogLikelihood, size: int, seed: int, like: Tensor) -> Draws:
    """Adaptive importance sampling on Sobol points: each draw is weighed against the mixture of all proposals."""
    uniform = torch.quasirandom.SobolEngine(size, scramble=True, seed=seed).draw(ROUNDS * BATCH, dtype=torch.float64)
    prior = Proposal(like.new_zeros(size), torch.eye(size).to(like))
    proposals, z, heights = [prior], like.new_zeros(0, size), like.new_zeros(0)
    for normals in torch.special.ndtri(uniform).clamp(-BOUND, BOUND).to(like).split(BATCH):
        new = (proposals[-1].mean + normals @ proposals[-1].factor.T).clamp(-BOUND, BOUND)
        z, heights = torch.cat([z, new]), torch.cat([heights, _height(log_likelihood, new)])
        log_weights = heights - torch.stack([proposal.log_density(z) for proposal in proposals]).logsumexp(0)
        effective = 1 / log_weights.softmax(0).square().sum()
        if effective >= ENOUGH:
            break
        if len(proposals) == CLIMBING_ROUND and effective < LOST:
            proposals.append(_laplace(log_likelihood, _climb(log_likelihood, z[heights.argmax()])))
        else:
            proposals.append(_matched(z, log_weights))
    return Draws(z, log_weights.softmax(0), log_weights.logsumexp(0).item() - math.log(BATCH))


def best_mode(log_likelihood: LogLikelihood, starts: Tensor) -> Tensor:
    """The higher of the modes reached from the best start in each half of ``starts``, as one row."""
    best = [half[_height(log_likelihood, half).argmax()] for half in starts.chunk(2)]
    modes = torch.stack([_climb(log_likelihood, start) for start in best])
    return modes[_height(log_likelihood, modes).argmax()][None]


def thin(weights: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The rows and new weights of at most ``count`` draws that stand for all, by systematic resampling."""
    if len(weights) <= count:
        return torch.arange(len(weights), device=weights.device), weights
    # Not at a half, where a mark could tie with the sum of weights that were thinned before.
    marks = (torch.arange(count).to(weights) + math.sqrt(0.2)) / count
    rows, repeats = torch.searchsorted(weights.cumsum(0), marks).unique(return_counts=True)
    return rows, repeats.to(weights) / count


def _height(log_likelihood: LogLikelihood, z: Tensor) -> Tensor:
    return log_likelihood(z) - 0.5 * z.square().sum(-1)


def _slope(log_likelihood: LogLikelihood, z: Tensor) -> tuple[Tensor, Tensor]:
    with torch.enable_grad():
        z = z.detach().requires_grad_()
        height = _height(log_likelihood, z)
        return height.detach(), torch.autograd.grad(height.sum(), z)[0]


def _climb(log_likelihood: LogLikelihood, start: Tensor) -> Tensor:
    # Scaled to a unit slope, or the first step would jump to a corner of the bounds.
    first, slope = _slope(log_likelihood, start[None])
    if not first.isfinite():
        return start
    scale = slope.norm().clamp_min(1).item()
    worst = 1 - first.item() / scale  # Stands in where the covariance is singular, so that the search backs off.

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        height, slope = _slope(log_likelihood, start.new_tensor(flat)[None])
        return -height.item() / scale if height.isfinite() else worst, -slope[0].cpu().numpy() / scale

    found = minimize(
        loss,
        start.cpu().numpy(),
        jac=True,
        method="L-BFGS-B",
        bounds=Bounds(-BOUND, BOUND),
        options={"maxfun": EVALUATIONS, "ftol": TOLERANCE},
    )
    return start.new_tensor(found.x)


def _laplace(log_likelihood: LogLikelihood, mode: Tensor) -> Proposal:
    _, slopes = _slope(log_likelihood, torch.cat([mode[None], mode + STEP * torch.eye(len(mode)).to(mode)]))
    curvature = (slopes[0] - slopes[1:]) / STEP
    sizes, axes = torch.linalg.eigh((curvature + curvature.T) / 2)
    return Proposal(mode, WIDENING * gaussian.root((axes / sizes.clamp_min(1)) @ axes.T))  # No wider than the prior.


def _matched(z: Tensor, log_weights: Tensor) -> Proposal:
    finite = log_weights[log_weights.isfinite()]
    weights = log_weights.clamp_max(finite.topk(min(ELITE, len(finite))).values[-1]).softmax(0)
    mean = weights @ z
    covariance = (weights[:, None] * (z - mean)).T @ (z - mean)
    return Proposal(mean, WIDENING * gaussian.root(covariance.lerp(covariance.diagonal().diag(), SHRINKAGE)))
