"""The posterior of some series as weighted draws of their warps, each with a Gaussian process given it."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from amtgp.inference import newton
from amtgp.inference.newton import Problem
from amtgp.inference.shared import Shared
from amtgp.inference.whitening import extra_noise, inverse_root
from amtgp.kernels.covariances import NOISE, residual_covariance
from amtgp.warps.table import WarpTable
from fpdgp.prediction import Mixture

PARTICLES = 64
NEIGHBOURS = (0, 1, 2, 3, 4, 5, 7, 9, 12, 16, 23, 32, 45, 64, 90, 128)  # On each side of a query, by rank.
TAIL = 8.0  # The degrees of freedom of the Student's t that the particles' variances make up.
KEPT_DITHER = 0.1  # The least share of the learnt noise that counts as real.


class Query(NamedTuple):
    """Points of the series in a batch: a time, and the clock, member and channel that it belongs to."""

    x: Tensor
    clock: Tensor
    member: Tensor
    channel: Tensor

    @property
    def series(self) -> tuple[Tensor, Tensor, Tensor]:
        """An index into ``clocks x members x channels``."""
        return self.clock, self.member, self.channel


class Kriging(NamedTuple):
    """The residual at each query given that at some neighbours: which, their weights, and the variance left."""

    neighbours: Tensor
    weights: Tensor
    variance: Tensor


class Particles:
    """Particles for a batch, from its ``modes`` and their ``weights``. They are the same at every call."""

    def __init__(self, shared: Shared, problem: Problem, modes: Tensor, weights: Tensor) -> None:
        self.shared, self.problem = shared, problem
        generator = torch.Generator().manual_seed(0)

        def normals(size: int) -> Tensor:
            half = torch.randn(PARTICLES // 2, size, generator=generator, dtype=modes.dtype).to(modes)
            return torch.stack([half, -half], 1).flatten(0, 1)

        self._normals = normals
        owners, ranks = weights.nonzero().T
        part = problem.take(owners)
        peaks = newton.evaluate(shared, part, modes[None, owners, ranks])
        laplace = newton.linearise(shared, part, peaks)
        departures = laplace.departures(normals(shared.drift.size)[:, None]) * (shared.settings.warp == "flow")
        shares = weights.sqrt() / weights.sqrt().sum(1, keepdim=True)
        marks = (torch.arange(PARTICLES // 2).to(weights) + 0.99) / (PARTICLES // 2)
        self.rank = (marks.repeat_interleave(2)[:, None, None] > shares.cumsum(1)).sum(-1)
        clocks = torch.arange(len(modes), device=modes.device)
        rows = torch.searchsorted(owners.contiguous(), clocks) + self.rank
        each = torch.arange(PARTICLES, device=modes.device)[:, None]
        self.trial = newton.draw(shared, problem, peaks.u[0, rows], peaks.energy[0, rows], departures[each, rows])
        counts = torch.zeros_like(weights).scatter_add_(1, self.rank.T, torch.ones_like(self.trial.energy).T)
        self.weights = (weights / counts)[clocks, self.rank]
        self.weights = self.weights / self.weights.sum(0)

    @cached_property
    def curves(self) -> Tensor:
        shared, trial = self.shared, self.trial
        channels, factors, nodes = shared.mean.shape
        wobble = (shared.template_root @ self._normals(channels * factors * nodes).T.reshape(channels, -1, PARTICLES)).view(channels, factors, nodes, -1)
        moves = trial.latent_draws(self._normals(factors)[:, None, None].expand_as(trial.latent))
        mean = torch.einsum("dgsr,crm->dgscm", trial.latent, shared.mean)
        other = torch.einsum("dgsr,crm->dgscm", moves, shared.mean) + torch.einsum("dgsr,crmd->dgscm", trial.latent + moves, wobble)
        return torch.stack([mean, other])

    @cached_property
    def residuals(self) -> Tensor:
        taps = self.shared.spline.taps(self.trial.times)
        values = (self.curves.gather(-1, taps.index.flatten(-2).expand(2, *[-1] * 5)).view(2, *taps.index.shape) * taps.weights).sum(-1)
        values[0] -= self.problem.batch.y
        return values * -self.trial.weights

    @cached_property
    def noise(self) -> Tensor:
        learnt = self.shared.residual_parameters[:, NOISE].exp()
        return torch.maximum(learnt - self.shared.dither, KEPT_DITHER * learnt)

    def krige(self, query: Query) -> Kriging:
        batch, parameters = self.problem.batch, self.shared.residual_parameters
        shape = batch.x.shape
        rows = (query.clock * shape[1] + query.member) * shape[2] + query.channel
        x, seen = batch.x.flatten(), batch.seen.flatten()
        keys = (batch.x.where(batch.seen, 40).clamp(-40, 40).flatten(0, 2) + 100 * torch.arange(shape[:3].numel())[:, None]).flatten()
        after = torch.searchsorted(keys, query.x.detach().clamp(-39, 39) + 100 * rows)
        after, which = after.unique(return_inverse=True) if False else torch.unique(after + rows, return_inverse=True)
        owner = after // (shape[3] + 1)
        offsets = torch.tensor([-1 - n for n in NEIGHBOURS[::-1]] + list(NEIGHBOURS), device=x.device)
        places = (after % (shape[3] + 1))[:, None] + offsets
        index = owner[:, None] * shape[3] + places.clamp(0, shape[3] - 1)
        real = seen[index] & (places >= 0) & (places < shape[3])
        channel = owner % shape[2]
        covariance = residual_covariance(parameters[channel, None, None], (x[index].unsqueeze(-1) - x[index].unsqueeze(-2)).abs())
        roots = inverse_root(covariance + torch.diag_embed(extra_noise(batch).flatten()[index] + self.noise[channel, None]), real)[which]
        index = index[which]
        projected = roots @ residual_covariance(parameters[query.channel, None], (query.x[:, None] - x[index]).abs()).unsqueeze(-1)
        variance = parameters[query.channel, :NOISE].exp().sum(-1) - projected.square().sum((-2, -1))
        return Kriging(index, (roots.mT @ projected).squeeze(-1), variance.clamp_min(0))

    def mixture(self, query: Query, noise: bool = True) -> Mixture:
        shared, table = self.shared, self.trial.flows.table
        times = WarpTable(table.knots, table.values[:, query.clock])(query.x[:, None])[..., 0]
        taps = shared.spline.taps(times)
        rows = (query.clock * self.curves.shape[3] + query.member) * self.curves.shape[4] + query.channel
        index = taps.index + (rows * len(shared.nodes))[:, None]
        values = (self.curves.flatten(2).gather(-1, index.flatten(1).expand(2, -1, -1)).view(2, *index.shape) * taps.weights).sum(-1)
        size = (shared.profile[query.channel[:, None], taps.index] * taps.weights).sum(-1).exp() * self.problem.scale[query.series].sqrt()
        kriging = self.krige(query)
        from amtgp.kernels.spline import Taps
        values = values + size * Taps(kriging.neighbours, kriging.weights).read(self.residuals.flatten(2).flatten(0, 1).T.contiguous()).T.reshape(2, PARTICLES, -1)
        weights = self.weights[:, query.clock]
        variance = size.square() * (kriging.variance + noise * self.noise[query.channel]) + (weights * values[1].square()).sum(0)
        import scipy.stats
        m = torch.tensor(TAIL / scipy.stats.chi2.ppf((torch.arange(PARTICLES).numpy() * 27 % PARTICLES + 0.5) / PARTICLES, TAIL))
        return Mixture(weights, values[0], variance * (m / m.mean() * INFLATE)[:, None])
INFLATE = 1.15
