"""A description of every series under its likeliest warp: its shape, and how it differs from the others."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from amtgp.inference import newton
from amtgp.inference.fitted import Fitted
from amtgp.results.values import Curve
from amtgp.warps.table import WarpTable

GRID = 512  # On which shapes are compared.
PEERS = 2000  # Series among which the nearest is sought.
CHUNK = 4096


class Differences(NamedTuple):
    """For each series, mean squares in standard units over its own points.

    Attributes:
        timing: of what its warp changes in its shape.
        shape: of its shape less the mean shape.
        residual: of what its shape leaves unexplained, noise included.
        noise: of the noise alone.
    """

    timing: Tensor
    shape: Tensor
    residual: Tensor
    noise: Tensor


class Survey:
    """One pass over the series.

    Attributes:
        latent: ``series x factors``, the mean of each latent position.
        latent_covariance: its covariance, with the warp's uncertainty.
        fitted: the template's value at each point.
        differences: see ``Differences``.
        noise: ``series x channels``, the mean noise variance over each one's points.
    """

    def __init__(self, fitted: Fitted, common: WarpTable) -> None:
        shared, collection = fitted.shared, fitted.collection
        self.shared, self.counts = shared, collection.counts.sum(1)
        series, factors = len(self.counts), shared.mean.shape[1]
        self.latent, self.latent_covariance = (shared.mean.new_zeros(series, *[factors] * n) for n in (1, 2))
        self.fitted, self.noise = torch.zeros_like(collection.y), fitted.noise * fitted.scale
        squares = shared.mean.new_zeros(4, series)
        for clocks in collection.split(torch.arange(len(fitted.modes), device=fitted.modes.device)):
            problem = fitted.problem(clocks)
            batch, members = problem.batch, collection.members(clocks)
            trial = newton.evaluate(shared, problem, fitted.modes[None, clocks, 0])
            laplace = newton.linearise(shared, problem, trial)
            moves = torch.linalg.solve_triangular(laplace.factor[:, None], laplace.coupling.mT, upper=False)
            real, own = members >= 0, members[members >= 0]
            self.latent[own] = trial.latent[0][real]
            self.latent_covariance[own] = (torch.cholesky_inverse(trial.latent_root[0]) + moves.mT @ moves)[real]
            residual = newton.residual(shared, batch, trial)
            values = batch.y - residual
            self.fitted[batch.source[batch.seen]] = values[batch.seen]
            unwarped = shared.values(common(batch.x), trial.latent[0])
            typical = shared.values(trial.times[0], (shared.shares @ shared.centres).expand_as(trial.latent[0]))
            noise = batch.noise + shared.noise[:, None] / trial.weights[0].square()
            parts = torch.stack([(values - unwarped).square(), (values - typical).square(), residual.square(), noise])
            sums, counts = (parts * batch.used).sum(-1), batch.used.sum(-1)
            squares[:, own] = (sums.sum(-1) / counts.sum(-1).clamp_min(1))[:, real]
            self.noise[own] = (sums[3] / counts)[real].where(counts[real] > 0, self.noise[own])
        self.differences = Differences(*squares)

    def variance_split(self) -> tuple[float, float, float]:
        """The shares of timing, amplitude and noise in the differences between series."""
        timing, shape, residual, noise = torch.stack(self.differences) @ self.counts.to(self.latent)
        parts = torch.stack([timing, shape + (residual - noise).clamp_min(0), noise])
        timing_share, amplitude_share, noise_share = (parts / parts.sum()).tolist()
        return timing_share, amplitude_share, noise_share

    def curve(self, series: Tensor, offsets: Tensor, spread: bool) -> Curve:
        """The mean shape of some series, with its uncertainty; or, with ``spread``, their variation about it too.

        Their ``offsets`` count as further factors, each with a curve that is 1 in its channel.
        """
        shared, (channels, factors, nodes) = self.shared, self.shared.mean.shape
        curves = torch.cat([shared.mean, torch.eye(channels).to(offsets)[..., None].expand(-1, -1, nodes)], 1)
        latent = torch.cat([self.latent[series], offsets], 1)
        mean = latent.mean(0)
        among = (latent - mean).T @ (latent - mean) / max(1, len(series) - 1)
        among[:factors, :factors] += self.latent_covariance[series].mean(0)
        covariance = torch.einsum("r,crmsn,s->cmn", mean[:factors], shared.covariance, mean[:factors])
        covariance = covariance + curves.mT @ among @ curves * (spread + 1 / len(series))
        return Curve(shared.spline, mean @ curves, covariance)

    @cached_property
    def metric(self) -> tuple[Tensor, Tensor]:
        """The mean products of the template's curves over the common clock: as they are, and centred."""
        shared = self.shared
        grid = torch.lerp(shared.span[0], shared.span[1], torch.linspace(0, 1, GRID).to(shared.span))
        curves = shared.mean @ shared.spline.basis(grid).T
        raw, centred = ((part @ part.mT).mean(0) / GRID for part in (curves, curves - curves.mean(-1, keepdim=True)))
        return raw, centred

    @cached_property
    def positions(self) -> tuple[Tensor, Tensor]:
        """The latent positions and their covariances, on principal axes where distance is that between shapes."""
        sizes, axes = torch.linalg.eigh(self.metric[0])
        matrix = axes * sizes.clamp_min(0).sqrt()
        centred = (self.latent - self.latent[self.counts > 0].mean(0)) @ matrix
        principal = torch.linalg.eigh(centred.T @ centred).eigenvectors.flip(1)
        scores = centred @ principal
        matrix = matrix @ principal * scores.pow(3).sum(0).sign().where(scores.pow(3).sum(0) != 0, 1)
        return (self.latent - self.latent[self.counts > 0].mean(0)) @ matrix, matrix.T @ self.latent_covariance @ matrix

    def similarity(self) -> Tensor:
        """The correlation between each pair of shapes."""
        products = self.latent @ self.metric[1] @ self.latent.T
        sizes = products.diagonal().clamp_min(1e-300).sqrt()
        return (products / sizes / sizes[:, None]).clamp(-1, 1).fill_diagonal_(1)

    def misfit(self) -> Tensor:
        """How far each series is from the nearest other shape, relative to the median series."""
        positions, real = self.positions[0], (self.counts > 0).nonzero()[:, 0]
        peers, nearest = real[:: 1 + len(real) // PEERS], []
        for rows in torch.arange(len(positions), device=real.device).split(CHUNK):
            distances = torch.cdist(positions[rows], positions[peers]).where(rows[:, None] != peers, torch.inf)
            nearest.append(distances.amin(1).nan_to_num(posinf=0))
        squares = self.differences.residual + torch.cat(nearest).square() + 1e-12
        return (squares / squares[real].median()).sqrt() * (self.counts > 0)
