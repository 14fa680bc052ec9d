"""The posterior of some series as weighted draws of their warps, each with a Gaussian process given it."""

import copy
from functools import cache, cached_property

import scipy.special
import torch
from torch import Tensor

from amtgp.data.collection import Batch, at_once
from amtgp.inference import newton
from amtgp.inference.kriging import Kriging, Points, error_covariance, krige
from amtgp.inference.newton import Problem
from amtgp.inference.shared import Shared
from amtgp.kernels.spline import Taps
from amtgp.warps.table import WarpTable
from fpdgp.prediction import Mixture

PAIRS = 36  # Of opposite draws. With as many as the drift has values, their covariance is exact.
COUNT = 2 * PAIRS
STRIDES = (19, 29)  # Through the particles, for their clusters and their tails. They share no factor with the count.
WORKSPACE = 2**17  # Particles times points, at once.
TAIL = 5.0  # Each particle's variance has its own factor, so that together they make a Student's t of this order.
FAR = (1e2, 1e4, 1e6)  # Factors on the variance for wild misses,
FAR_WEIGHT = 0.01  # each with this weight over the factor to the power 1.5.


class Particles:
    """Particles for a batch, from its ``modes`` and their ``weights``. They are the same at every call.

    Attributes:
        weights: ``particles x clocks``.
        table: ``particles x clocks x knots``, the warps.
        latent: ``particles x clocks x members x factors``, the mean of the latent positions given each warp.
        latent_root: the Cholesky factor of their precision.
    """

    def __init__(self, shared: Shared, problem: Problem, modes: Tensor, weights: Tensor) -> None:
        self.shared, self.batch, self.scale = shared, problem.batch, problem.scale
        owners, ranks = weights.nonzero().T
        part = problem.take(owners)
        peaks = newton.evaluate(shared, part, modes[None, owners, ranks])
        normals = _design(shared.drift.size, 0).to(modes) * (shared.settings.warp == "flow")
        departures = newton.linearise(shared, part, peaks).departures(normals[:, None])

        # Lesser modes get more than their share of the particles, and each particle less weight.
        shares = weights.sqrt().cumsum(1)
        marks = ((torch.arange(COUNT, device=modes.device) // 2).to(modes) + 0.99) / PAIRS
        rank = (marks[:, None, None] * shares[:, -1:] > shares).sum(-1)
        counts = torch.zeros_like(weights).scatter_add_(1, rank.T, torch.ones_like(rank).T.to(weights))
        clocks = torch.arange(len(modes), device=modes.device)
        self.weights = (weights / counts)[clocks, rank]
        self.weights /= self.weights.sum(0)

        rows = torch.searchsorted(owners.contiguous(), clocks) + rank
        departures = departures.gather(1, rows.unsqueeze(-1).expand(-1, -1, shared.drift.size))
        size, parts = max(1, at_once(WORKSPACE, modes) // problem.batch.x.numel()), []
        levels = _levels(STRIDES[0]).to(modes)[:, None].expand_as(rows)
        for some, moves, own in zip(rows.split(size), departures.split(size), levels.split(size), strict=True):
            trial = newton.draw(shared, problem, peaks.u[0, some], peaks.energy[0, some], moves, own)
            parts.append((shared.drift.end(trial.path).values, trial.latent, trial.latent_root))
        values, self.latent, self.latent_root = (torch.cat(field) for field in zip(*parts, strict=True))
        self.table = WarpTable(shared.drift.knots, values)

    def only(self, clock: int, member: int) -> "Particles":
        """Those of one series."""
        own, one = copy.copy(self), (slice(clock, clock + 1), slice(member, member + 1))
        own.__dict__.pop("_curves", None)
        own.batch = Batch(*(field[one] for field in self.batch[:-1]), self.batch.anchors[one[0]])  # type: ignore[call-arg]
        own.scale = self.scale[one]
        own.weights, own.table = self.weights[:, one[0]], self.table._replace(values=self.table.values[:, one[0]])
        own.latent, own.latent_root = self.latent[:, *one], self.latent_root[:, *one]
        return own

    def mixture(self, queries: Points, noise: Tensor) -> Mixture:
        """The distribution at each query. ``noise`` is the variance to add there, relative to the series' size."""
        mixture, added = self.parts(queries, noise)
        return widened(mixture, self.shared.widening, added)

    def parts(self, queries: Points, noise: Tensor) -> tuple[Mixture, Tensor]:
        """The mixture for the function before it is widened, and the variance that the noise adds to each component."""
        kriging = krige(self.shared, self.batch, queries)
        (means, departures), sizes = self.conditioned(self.table, self._curves, queries, kriging)
        weights, heavy = self.weights[:, self._clock(queries)], tails().to(means)[:, None]
        variances = sizes.square() * kriging.variance + (weights * departures.square()).sum(0)
        return Mixture(weights, means, heavy * variances), heavy * sizes.square() * noise

    def joint(self, queries: Points, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the covariance of ``mixture``. Series on different clocks count as independent."""
        kriging = krige(self.shared, self.batch, queries)
        (means, departures), sizes = self.conditioned(self.table, self._curves, queries, kriging)
        clock = self._clock(queries)
        weights = self.weights[:, clock]
        heavy = weights * tails().to(means)[:, None]
        spread = torch.cat([_scatter(weights, means), (weights * heavy.sum(0)).sqrt() * departures])
        sizes = heavy.sqrt() * sizes
        errors = error_covariance(self.shared, kriging, queries) + noise.diag() / self.shared.widening
        covariance = self.shared.widening * (spread.T @ spread + (sizes.T @ sizes) * errors)
        return (weights * means).sum(0), covariance * (clock[:, None] == clock)

    def scatter(self, queries: Points, kriging: Kriging) -> Tensor:
        """``particles x queries``: a root of the covariance between the particles' means."""
        means = self.conditioned(self.table, self._curves, queries, kriging)[0][0]
        return _scatter(self.weights[:, self._clock(queries)], means)

    def conditioned(self, table: WarpTable, curves: Tensor, queries: Points, kriging: Kriging) -> tuple[Tensor, Tensor]:
        """Two sets of curves read through some warps, plus the residual that they leave, carried to the queries.

        ``curves`` is ``draws x rows x nodes x 3``: means, which should meet the data; departures from them, which
        should vanish there; and the profile. Also returns the residual's size at the queries.
        """
        values, sizes = self._read(table, curves, queries)
        known, known_sizes = self._read(table, curves, kriging.known)
        y = self.batch.y.flatten()[kriging.places]
        return values + sizes * kriging(torch.stack([y - known[0], -known[1]]) / known_sizes), sizes

    def curves(self, latent: Tensor, latent_root: Tensor, latent_normals: Tensor, wobble: Tensor) -> Tensor:
        """The argument of ``conditioned``, from normals for the positions and draws of the template's error."""
        moves = newton.latent_departures(latent_root, latent_normals.expand_as(latent))
        both = torch.einsum("kdgsr,crm->kdgscm", torch.stack([latent, moves]), self.shared.mean)
        both[1] += torch.einsum("dgsr,dcrm->dgscm", latent + moves, wobble)
        return torch.stack([*both, self.shared.profile.expand_as(both[0])], -1).flatten(1, 3)

    @cached_property
    def _curves(self) -> Tensor:
        mean = self.shared.mean
        wobble = self.shared.wobble(_design(mean.numel(), 1).to(mean))
        return self.curves(self.latent, self.latent_root, _design(mean.shape[1], 2).to(mean)[:, None, None], wobble)

    def _clock(self, points: Points) -> Tensor:
        return points.row // self.scale[0].numel()

    def _read(self, table: WarpTable, curves: Tensor, points: Points) -> tuple[Tensor, Tensor]:
        draws, rows, nodes, _ = curves.shape
        index, weights = self.shared.spline.taps(table.each(self._clock(points), points.x))
        firsts = (rows * torch.arange(draws, device=index.device)[:, None] + points.row) * nodes
        values = Taps(index.add_(firsts.unsqueeze(-1)), weights).read(curves.flatten(0, 2)).movedim(-1, 0)
        return values[:2], values[2].exp() * self.scale.flatten()[points.row].sqrt()


def widened(mixture: Mixture, factor: Tensor, noise: Tensor) -> Mixture:
    """With ``factor`` times the variance, plus ``noise``. The components grow, and their means stay where they are."""
    between = _scatter(mixture.weights, mixture.means).square().sum(0)
    return mixture._replace(variances=factor * mixture.variances + (factor - 1) * between + noise)


def with_far_tails(mixture: Mixture) -> Mixture:
    """With a few rare and very wide components, since so few particles cut Student's tails short.

    One narrow component makes up for them, so the mean and the variance are unchanged.
    """
    mean, variance = mixture.moments()
    factors = mean.new_tensor([0.5, *FAR])[:, None]
    weights = FAR_WEIGHT * factors**-1.5
    weights[0] = 2 * (weights * (factors - 1))[1:].sum()
    weights = weights.expand(-1, len(mean))
    own = mixture._replace(weights=mixture.weights * (1 - weights.sum(0)))
    return Mixture(*map(torch.cat, zip(own, (weights, mean.expand_as(weights), factors * variance), strict=True)))


def _scatter(weights: Tensor, means: Tensor) -> Tensor:
    return weights.sqrt() * (means - (weights * means).sum(0))


@cache
def tails() -> Tensor:
    """The factor on each particle's variance."""
    factors = torch.from_numpy(1 / scipy.special.chdtri(TAIL, _levels(STRIDES[1]).numpy()))
    return factors / factors.mean()


def _levels(stride: int) -> Tensor:
    """A probability for each particle. They are evenly spaced, in an order that spreads them over the modes."""
    return ((torch.arange(COUNT, device="cpu") * stride) % COUNT + 0.5).double() / COUNT


@cache
def _design(size: int, seed: int) -> Tensor:
    """``COUNT x size`` standard normals in opposite pairs, as nearly uncorrelated as that many can be."""
    generator = torch.Generator().manual_seed(seed)
    normals = torch.randn(max(PAIRS, size), min(PAIRS, size), generator=generator, dtype=torch.float64, device="cpu")
    orthogonal = torch.linalg.qr(normals).Q * len(normals) ** 0.5
    half = orthogonal if size <= PAIRS else orthogonal.T
    return torch.stack([half, -half], 1).flatten(0, 1)
