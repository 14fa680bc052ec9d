"""Expectations over the warps and the latent positions: the series-level bound, less its KL terms."""

from typing import NamedTuple

import torch
from torch import Tensor

from amtgp.inference.newton import Problem, Trial
from amtgp.inference.template import Statistics
from amtgp.kernels.spline import Spline, Taps


class Draws(NamedTuple):
    """Draws of the warps, each with the latent positions given it. Every field starts with ``draws x clocks``.

    Attributes:
        times: the points on the common clock.
        weights: the inverse size of the residual at each point.
        latent: the mean of each member's latent position.
        latent_covariance: its covariance.
    """

    times: Tensor
    weights: Tensor
    latent: Tensor
    latent_covariance: Tensor

    @classmethod
    def of(cls, trial: Trial) -> "Draws":
        """Those of a trial."""
        return cls(trial.times, trial.weights, trial.latent, torch.cholesky_inverse(trial.latent_root))

    def rotated(self, matrix: Tensor) -> "Draws":
        """With ``matrix @ z`` for each position z."""
        return self._replace(
            latent=self.latent @ matrix.T, latent_covariance=matrix @ self.latent_covariance @ matrix.T
        )

    def second_moments(self) -> Tensor:
        """E[zzᵀ]."""
        return self.latent_covariance + self.latent.unsqueeze(-1) * self.latent.unsqueeze(-2)


def gather(spline: Spline, problem: Problem, draws: Draws) -> Statistics:
    """The statistics of a batch, averaged over the draws."""
    batch, nodes = problem.batch, len(spline)
    count, channels, factors = len(draws.times), batch.x.shape[2], draws.latent.shape[-1]
    precision, shift, squares, gram = (batch.x.new_zeros(()) for _ in range(4))
    for times, weights, latent, moments in zip(
        draws.times, draws.weights, draws.latent, draws.second_moments(), strict=True
    ):
        index, shares = spline.taps(times)
        columns = Taps(index, shares * weights.unsqueeze(-1)).dense(nodes + 1)
        columns[..., -1] = batch.y * weights
        columns = problem.whitener(columns[None])[0].flatten(0, 1).transpose(0, 1)
        grams = columns.mT @ columns
        precision = precision + moments.flatten(0, 1).flatten(1).T @ grams.flatten(2)
        shift = shift + latent.flatten(0, 1).T @ grams[..., :-1, -1]
        squares, gram = squares + grams[..., -1, -1].sum(), gram + grams[..., :-1, :-1].sum(1)
    precision = precision.view(channels, factors, factors, nodes + 1, nodes + 1)[..., :-1, :-1].transpose(2, 3)
    constant = (
        problem.whitener.log_normaliser().sum() + ((draws.weights.log() * batch.seen).sum() - squares / 2) / count
    )
    weight = (batch.used.sum(-1) / problem.scale).sum((0, 1))
    return Statistics(
        precision.flatten(1, 2).flatten(2) / count, shift.flatten(1) / count, constant, gram / count, weight
    )
