"""The residual at new times, given the residual at a fixed number of the series' own points."""

from typing import NamedTuple

import torch
from torch import Tensor

from amtgp.data.collection import Batch, at_once
from amtgp.inference.shared import Shared
from amtgp.inference.whitening import extra_noise
from amtgp.kernels.covariances import NOISE, residual_covariance
from amtgp.kernels.spline import Taps
from fpdgp.gaussian import root

WINDOW = 160  # Neighbouring points on which a query is conditioned; shorter series are used whole.
STRIDE = 32  # Between windows.
WORKSPACE = 2**17  # Matrix entries at once.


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
        places: where they are in the flattened batch.
        noise: their noise variances.
        taps: ``queries x neighbours``, the weights on them.
        variance: what is left at each query.
    """

    known: Points
    places: Tensor
    noise: Tensor
    taps: Taps
    variance: Tensor

    def __call__(self, residuals: Tensor) -> Tensor:
        """From ``... x known`` to ``... x queries``."""
        spread = self.taps.read(residuals.flatten(0, -2).T.contiguous())
        return spread.T.reshape(*residuals.shape[:-1], -1)


def krige(shared: Shared, batch: Batch, queries: Points) -> Kriging:
    """Each query is given a window of points about it. Nearby queries share their window, and so its factorisation."""
    channels, length = batch.x.shape[2:]
    x, parameters, width = batch.x.flatten(), shared.residual_parameters, min(WINDOW, length)
    noise = (extra_noise(batch) + shared.noise[:, None]).flatten()
    last = (batch.seen.sum(-1).flatten() - width).clamp_min(0)[queries.row]
    first = torch.minimum((_rank(batch, queries) // STRIDE * STRIDE + (STRIDE - width) // 2).clamp_min(0), last)
    starts, window = (queries.row * length + first).unique(return_inverse=True)
    index = starts[:, None] + torch.arange(width, device=x.device)
    seen, own = batch.seen.flatten()[index], parameters[starts // length % channels]
    cross = residual_covariance(own[window, None], (queries.x[:, None] - x[index[window]]).abs()) * seen[window]
    weights, size = torch.zeros_like(cross), at_once(WORKSPACE, x) // width**2
    for low in range(0, len(starts), size):
        part = slice(low, low + size)
        times, real = x[index[part]], seen[part]
        covariance = residual_covariance(own[part, None, None], (times[:, None] - times[..., None]).abs())
        covariance = covariance * (real[:, None] & real[..., None]) + noise[index[part]].where(real, 1).diag_embed()
        asked = ((part.start <= window) & (window < part.stop)).nonzero()[:, 0]
        weights[asked] = _solve_each(root(covariance), window[asked] - low, cross[asked])
    variance = (own[window, :NOISE].exp().sum(-1) - (weights * cross).sum(-1)).clamp_min(0)
    used, neighbours = index.unique(return_inverse=True)
    return Kriging(Points(x[used], used // length), used, noise[used], Taps(neighbours[window], weights), variance)


def _solve_each(factors: Tensor, which: Tensor, vectors: Tensor) -> Tensor:
    """Each row of ``vectors`` against its own Cholesky factor, with the rows that share one solved together."""
    order, counts = which.argsort(stable=True), which.bincount(minlength=len(factors))
    column = torch.empty_like(which).scatter_(0, order, torch.arange(len(which), device=which.device))
    column -= (counts.cumsum(0) - counts)[which]
    columns = vectors.new_zeros(len(factors), int(counts.max()), vectors.shape[1]).index_put((which, column), vectors)
    return torch.cholesky_solve(columns.mT, factors).mT[which, column]


def error_covariance(shared: Shared, kriging: Kriging, queries: Points) -> Tensor:
    """``queries x queries``: the covariance of what the kriging misses."""
    x, row = (torch.cat(both) for both in zip(queries, kriging.known, strict=True))
    parameters = shared.residual_parameters[row % len(shared.residual_parameters), None]
    covariance = residual_covariance(parameters, (x[:, None] - x).abs()) * (row[:, None] == row)
    covariance = covariance + torch.cat([torch.zeros_like(queries.x), kriging.noise]).diag()
    errors = torch.cat([torch.ones_like(queries.x).diag(), -kriging.taps.dense(len(kriging.places))], 1)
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
