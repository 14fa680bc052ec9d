"""The residual at new times, given the residual at a fixed number of the series' own points."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding

from amtgp.data.collection import Batch, at_once
from amtgp.inference.shared import Shared
from amtgp.inference.whitening import extra_noise
from amtgp.kernels.covariances import NOISE, residual_covariance
from amtgp.kernels.spline import Taps
from fpdgp.gaussian import root

WINDOW = 160  # Neighbouring points on which a query is conditioned; shorter series are used whole.
STRIDE = 32  # Between windows.
DEEPEST = 512  # Queries in a tile, at most: a long gap would otherwise pad every other tile to its size.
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
        neighbours: ``tiles x window``, entries of ``known``. A tile is some queries that share their window.
        weights: ``tiles x slots x window``, those of each query on its neighbours.
        slots: where each query is among all the tiles' slots.
        variance: what is left at each query.
    """

    known: Points
    places: Tensor
    noise: Tensor
    neighbours: Tensor
    weights: Tensor
    slots: Tensor
    variance: Tensor

    def __call__(self, residuals: Tensor) -> Tensor:
        """From ``... x known`` to ``... x queries``."""
        table = residuals.flatten(0, -2).T.contiguous()
        size = max(1, at_once(WORKSPACE, table) // (self.neighbours.shape[1] * table.shape[1]))
        parts = zip(self.weights.split(size), self.neighbours.split(size), strict=True)
        spread = torch.cat([weights @ embedding(neighbours, table) for weights, neighbours in parts])
        return embedding(self.slots, spread.flatten(0, 1)).T.reshape(*residuals.shape[:-1], -1)

    def matrix(self) -> Tensor:
        """``queries x known``."""
        neighbours = self.neighbours[self.slots // self.weights.shape[1]]
        return Taps(neighbours, self.weights.flatten(0, 1)[self.slots]).dense(len(self.places))


def krige(shared: Shared, batch: Batch, queries: Points) -> Kriging:
    """Each query is given a window of points about it. Nearby queries share their window, and so its factorisation."""
    channels, length = batch.x.shape[2:]
    x, width = batch.x.flatten(), min(WINDOW, length)
    noise = (extra_noise(batch) + shared.noise[:, None]).flatten()
    last = (batch.seen.sum(-1).flatten() - width).clamp_min(0)[queries.row]
    first = torch.minimum((_rank(batch, queries) // STRIDE * STRIDE + (STRIDE - width) // 2).clamp_min(0), last)
    starts, slots, depth = _tiles(queries.row * length + first)
    index = starts[:, None] + torch.arange(width, device=x.device)
    seen, own = batch.seen.flatten()[index], shared.residual_parameters[starts // length % channels, None, None]
    asked = x.new_zeros(len(starts) * depth).index_put((slots,), queries.x).view(-1, depth, 1)
    size, weights, variances = max(1, at_once(WORKSPACE, x) // (width * max(width, depth))), [], []
    for points, real, parameters, at in zip(*(field.split(size) for field in (index, seen, own, asked)), strict=True):
        times, real = x[points, None].mT, real[:, None]
        covariance = residual_covariance(parameters, (times - times.mT).abs()) * (real & real.mT)
        covariance = covariance + noise[points].where(real[:, 0], 1).diag_embed()
        cross = residual_covariance(parameters, (at - times).abs()) * real
        weights.append(torch.cholesky_solve(cross.mT, root(covariance)).mT)
        variances.append(parameters[:, 0, :, :NOISE].exp().sum(-1) - (weights[-1] * cross).sum(-1))
    used, neighbours = index.unique(return_inverse=True)
    known, variance = Points(x[used], used // length), torch.cat(variances).flatten()[slots].clamp_min(0)
    return Kriging(known, used, noise[used], neighbours, torch.cat(weights), slots, variance)


def _tiles(keys: Tensor) -> tuple[Tensor, Tensor, int]:
    """Equal keys in tiles: the key of each tile, the slot of each entry, and the slots in a tile.

    A key that is far commoner than the others fills several tiles, so that few slots stay empty.
    """
    kinds, kind, counts = keys.unique(return_inverse=True, return_counts=True)
    depth = min(int(counts.max()), 2 * len(keys) // len(kinds), DEEPEST)
    tiles = -(-counts // depth)
    empty = tiles * depth - counts
    return kinds.repeat_interleave(tiles), kind.argsort(stable=True).argsort() + (empty.cumsum(0) - empty)[kind], depth


def error_covariance(shared: Shared, kriging: Kriging, queries: Points) -> Tensor:
    """``queries x queries``: the covariance of what the kriging misses."""
    x, row = (torch.cat(both) for both in zip(queries, kriging.known, strict=True))
    parameters = shared.residual_parameters[row % len(shared.residual_parameters), None]
    covariance = residual_covariance(parameters, (x[:, None] - x).abs()) * (row[:, None] == row)
    covariance = covariance + torch.cat([torch.zeros_like(queries.x), kriging.noise]).diag()
    errors = torch.cat([torch.ones_like(queries.x).diag(), -kriging.matrix()], 1)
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
