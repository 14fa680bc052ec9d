"""The residual at new times, given the residual at a fixed number of the series' own points."""

from typing import NamedTuple

import torch
from torch import Tensor

from amtgp.data.collection import Batch
from amtgp.inference.shared import Shared
from amtgp.inference.whitening import extra_noise, inverse_root
from amtgp.kernels.covariances import NOISE, residual_covariance
from amtgp.kernels.spline import Taps

NEIGHBOURS = (0, 1, 2, 3, 4, 5, 7, 9, 12, 16, 23, 32, 45, 64, 90, 128)  # On each side of a query, by rank.


class Points(NamedTuple):
    """Times, each with its row in a batch: the flat index into ``clocks x members x channels``."""

    x: Tensor
    row: Tensor

    def take(self, index: Tensor | slice) -> "Points":
        """Some of them."""
        return Points(self.x[index], self.row[index])


class Kriging(NamedTuple):
    """The best linear prediction of the residual at unit size.

    Attributes:
        known: the points of the batch that are used.
        index: where they are in the flattened batch.
        noise: their noise variances.
        taps: ``queries x neighbours``, the weights on them.
        variance: what is left at each query.
    """

    known: Points
    index: Tensor
    noise: Tensor
    taps: Taps
    variance: Tensor

    def __call__(self, residuals: Tensor) -> Tensor:
        """From ``... x known`` to ``... x queries``."""
        spread = self.taps.read(residuals.flatten(0, -2).T.contiguous())
        return spread.T.reshape(*residuals.shape[:-1], -1)


def krige(shared: Shared, batch: Batch, queries: Points) -> Kriging:
    """Queries between the same two points share their neighbours, and so one factorisation."""
    channels, length = batch.x.shape[2:]
    x, seen, parameters = batch.x.flatten(), batch.seen.flatten(), shared.residual_parameters
    gaps, which = (_rank(batch, queries) + queries.row * (length + 1)).unique(return_inverse=True)
    rows = (gaps // (length + 1))[:, None]
    offsets = gaps.new_tensor([-1 - rank for rank in NEIGHBOURS[::-1]] + list(NEIGHBOURS))
    places = (gaps % (length + 1))[:, None] + offsets
    index = rows * length + places.clamp(0, length - 1)
    real = seen[index] & (places >= 0) & (places < length)
    times, noise = x[index], extra_noise(batch).flatten()
    covariance = residual_covariance(parameters[rows % channels, None], (times[:, None] - times[..., None]).abs())
    roots = inverse_root(covariance + torch.diag_embed(noise[index] + shared.noise[rows % channels]), real)[which]
    own = parameters[queries.row % channels]
    projected = roots @ residual_covariance(own[:, None], (queries.x[:, None] - times[which]).abs()).unsqueeze(-1)
    variance = (own[:, :NOISE].exp().sum(-1) - projected.square().sum((-2, -1))).clamp_min(0)
    used, neighbours = index.unique(return_inverse=True)
    known, taps = Points(x[used], used // length), Taps(neighbours[which], (roots.mT @ projected).squeeze(-1))
    return Kriging(known, used, noise[used] + shared.noise[known.row % channels], taps, variance)


def error_covariance(shared: Shared, kriging: Kriging, queries: Points) -> Tensor:
    """``queries x queries``: the covariance of what the kriging misses."""
    x, row = (torch.cat(both) for both in zip(queries, kriging.known, strict=True))
    parameters = shared.residual_parameters[row % len(shared.residual_parameters), None]
    covariance = residual_covariance(parameters, (x[:, None] - x).abs()) * (row[:, None] == row)
    covariance = covariance + torch.cat([torch.zeros_like(queries.x), kriging.noise]).diag()
    errors = torch.cat([torch.ones_like(queries.x).diag(), -kriging.taps.dense(len(kriging.index))], 1)
    return errors @ covariance @ errors.T


def _rank(batch: Batch, queries: Points) -> Tensor:
    """How many of its series' points come before each query, by bisection."""
    length = batch.x.shape[-1]
    x = batch.x.where(batch.seen, torch.inf).flatten()
    rank = torch.zeros_like(queries.row)
    for power in reversed(range(length.bit_length())):
        further = (rank + 2**power).clamp_max(length)
        # The margin keeps rounding from deciding the side of a query that repeats a point's time.
        rank = further.where(x[queries.row * length + further - 1] < queries.x - 1e-9, rank)
    return rank
