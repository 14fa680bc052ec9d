"""Bring series to their mean: a shift and a stretch from a search, and then a flow, from coarse scales to fine.

A sample of the series finds the mean. The others then follow the same steps, each on its own.
"""

import math
from contextlib import closing
from typing import NamedTuple

import torch
from torch import Tensor

from amtgp.data.collection import Batch, Collection, stray
from amtgp.inference import matching, start, training
from amtgp.inference.drift import Drift, inducing_points
from amtgp.inference.rprop import Rprop
from amtgp.inference.shared import Settings
from amtgp.inference.trends import Trends
from amtgp.inference.workers import side_by_side
from amtgp.kernels.covariances import DRIFT
from amtgp.registration.guide import Guide, Pulls
from amtgp.registration.views import Lens
from amtgp.warps.table import WarpTable
from fpdgp.gaussian import root

REFERENCES = 10  # Series that each of the sample is matched against.
STEEPEST = 1.2  # Of an affine drift; a stretch of 4 times.
COARSEST = 0.06  # The first scale, which spans what the search leaves.
REFINEMENT = 2  # Each step divides the scale by this, until the blur takes away only noise,
FINEST = (0.7, 2.5e-4)  # or it is this share of the points' spacing, or this small.
SETTLING = 4  # Steps at the last scale,
FOLLOWED = 2  # of which the other series take the last so many.
MARGIN = 0.1  # Of the grid beyond the series.
LEAST_NOISE = 1e-5  # Its variance. Without any, every ripple would be a turning point.
FIRST_SIZES = {"shift": 0.1, "stretch": 0.1, "slow": 0.05, "fast": 0.02, "fast_length": 0.15}  # Of the drift.


class Clocks(NamedTuple):
    """A warp for each series: a line, whose offset and slope are ``series x 2``, and then a table."""

    lines: Tensor
    table: WarpTable

    def forward(self, series: Tensor, x: Tensor) -> Tensor:
        """The common time of each of ``x``, in its own series."""
        offset, slope = self.lines[series].unbind(-1)
        return self.table.each(series, offset + slope * x)

    def backward(self, series: Tensor, t: Tensor) -> Tensor:
        """The inverse."""
        offset, slope = self.lines[series].unbind(-1)
        return (self.table.each_inverse(series, t) - offset) / slope


class Step(NamedTuple):
    """One step of the sample, for others to follow: what pulled it, and the prior of its drifts."""

    guide: Guide
    drift: Drift


def align(collection: Collection) -> Clocks:
    """The warps of a collection with one series on each clock."""
    sampled = training.sample(collection)[0]
    batch = collection.batch(sampled)
    drifting = _drifting(batch)
    flat = _flat(batch, drifting)
    lines = _lines(start.affine_drifts(flat, REFERENCES, alike=True))
    batch = _moved(batch, lines)
    values, known = start.resample(batch.x, flat.y, batch.used, matching.fine_grid(lines))
    mean = matching.References((values * known).sum(0) / known.sum(0).clamp_min(1), known.amax(0))
    steps, table = _lead(batch)

    def follow(clocks: Tensor) -> tuple[Tensor, Tensor]:
        batch = collection.batch(clocks)
        lines = _matched(_flat(batch, drifting), mean)
        batch, u = _moved(batch, lines), lines.new_zeros(len(lines), steps[0].drift.size)
        for guide, drift in steps[:-SETTLING] + steps[-FOLLOWED:]:
            path = drift.path(u)
            u = _pulled(drift, u, path, guide.pulls(guide.lens.view(batch, drift.end(path))))[0] @ drift.root.T
        return lines, drift.warps(u).values

    count = len(collection.counts)
    found = Clocks(lines.new_tensor([0, 1]).repeat(count, 1), table._replace(values=table.knots.repeat(count, 1)))
    found.lines[sampled], found.table.values[sampled] = lines, table.values
    batches = list(collection.split(collection.counts.any(1).index_fill(0, sampled, False).nonzero()[:, 0]))
    with closing(side_by_side(follow, batches, lines)) as results:
        for clocks, own in zip(batches, results, strict=True):
            found.lines[clocks], found.table.values[clocks] = own
    return found


def _lead(batch: Batch) -> tuple[list[Step], WarpTable]:
    """The steps of the sample, and its warps at the end. It learns their prior as it goes."""
    kernel = Rprop(DRIFT, batch.x, 0.3)
    kernel.centre_on(**{name: math.log(size) for name, size in FIRST_SIZES.items()})
    extent, noise = batch.extent(), _noise(batch)
    span = float(extent.min()) - MARGIN, float(extent.max()) + MARGIN
    gaps = (batch.seen & ~stray(batch.x))[..., 1:].sum(-1).amax(-1).sum()
    spacing = float(extent.diff().sum() / gaps.clamp_min(1)) or COARSEST
    finest = max(FINEST[0] * spacing, FINEST[1])
    scale, settled, steps = max(COARSEST, finest), 0, []
    u = extent.new_zeros(len(extent), len(inducing_points(extent)))
    while settled < SETTLING:
        covariance, descend = kernel.track(Settings().drift_covariance)
        # A drift that all series share only relabels the common clock.
        lens, drift, u = Lens(span, scale, spacing), Drift(covariance, u), u - u.mean(0)
        path = drift.path(u)
        view = lens.view(batch, drift.end(path))
        settled += bool(settled or scale <= finest or (view.lost * lens.run < noise).all())
        guide, pulls = Guide.of(lens, view, noise * spacing if settled else noise + torch.inf)
        steps.append(Step(guide, drift))
        v, factor = _pulled(drift, u, path, pulls)
        descend(drift.prior_gradient(v.T @ v + torch.cholesky_inverse(factor).sum(0), len(v) - 1))
        u, scale = v @ drift.root.T, scale if settled else max(scale / REFINEMENT, finest)
    return steps, drift.warps(u)


def _pulled(drift: Drift, u: Tensor, path: Tensor, pulls: Pulls) -> tuple[Tensor, Tensor]:
    """The whitened inducing values after a Gauss-Newton step, and the Cholesky factor of their precision."""
    weights, v = pulls.precision.sqrt(), drift.whiten(u).unsqueeze(-1)
    rows = drift.jacobian(drift.sensitivity(path), drift.end(path).inverse(pulls.times), weights)
    factor, gradient = root(drift.identity + rows.mT @ rows), rows.mT @ (weights * pulls.moves).unsqueeze(-1) - v
    return (v + torch.cholesky_solve(gradient, factor)).squeeze(-1), factor


def _drifting(batch: Batch) -> bool:
    """Whether trends that differ between the series would mislead the search. One that all share helps it."""
    shared = Trends.of(batch.x, batch.y, batch.used).coefficients[..., 1:].mean(0)
    return bool(Trends.of(batch.x, batch.y - shared * batch.x, batch.used).steep())


def _flat(batch: Batch, drifting: bool) -> Batch:
    """What the search matches."""
    return batch._replace(y=Trends.of(batch.x, batch.y, batch.used).standard(1)) if drifting else batch


def _lines(drifts: Tensor) -> Tensor:
    """From affine drifts less their mean. Each gives the move at the midpoint of a time and its image."""
    offset, slope = (drifts - drifts.mean(0)).T
    half = slope.clamp(-STEEPEST, STEEPEST) / 2
    return torch.stack([offset, 1 + half], 1) / (1 - half[:, None])


def _matched(batch: Batch, mean: matching.References) -> Tensor:
    """The lines that best take each series to the mean; the identity for one too short to match."""
    extent = batch.extent()
    ends, suits = matching.placements(extent)
    identity = extent.new_tensor([0, 1]).expand_as(extent)
    if not len(ends):
        return identity
    best = ends[matching.likeliest(matching.mismatch(batch, mean, ends), extent, ends, suits).flatten()]
    slope = best.diff() / extent.diff()
    return torch.cat([best[:, :1] - slope * extent[:, :1], slope], 1).where(suits.any(1, keepdim=True), identity)


def _moved(batch: Batch, lines: Tensor) -> Batch:
    offset, slope = lines.T[..., None, None, None]
    return batch._replace(x=offset + slope * batch.x)


def _noise(batch: Batch) -> Tensor:
    """Its variance in each channel, from the median of third differences, whose variance is 20 times that."""
    whole = batch.used.unfold(-1, 4, 1).all(-1)
    median = batch.y.diff(3).abs().where(whole, torch.nan).movedim(2, 0).flatten(1).nanmedian(1).values
    return (median.nan_to_num() / 0.6745).square() / 20 + LEAST_NOISE
