"""Cubic interpolation between uneven nodes. A point reads four of them, so it costs O(1)."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor


class Taps(NamedTuple):
    """A sparse matrix, by the columns and the weights of each row: both ``... x taps``."""

    places: Tensor
    weights: Tensor

    def read(self, table: Tensor) -> Tensor:
        """The product with a matrix: ``... x`` its columns."""
        if not (self.places.numel() and table.numel()):
            return table.new_zeros(*self.places.shape[:-1], table.shape[-1])
        index, weights = self.places.flatten(0, -2), self.weights.flatten(0, -2)
        rows = torch.nn.functional.embedding_bag(index, table, per_sample_weights=weights, mode="sum")
        return rows.view(*self.places.shape[:-1], table.shape[-1])

    def dense(self, columns: int) -> Tensor:
        """The matrix itself."""
        return self.weights.new_zeros(*self.places.shape[:-1], columns).scatter_add_(-1, self.places, self.weights)


class Spline:
    """The Catmull-Rom spline through values at increasing ``nodes``. It is constant beyond them."""

    def __init__(self, nodes: Tensor) -> None:
        self.nodes = nodes

    def __len__(self) -> int:
        return len(self.nodes)

    def taps(self, t: Tensor) -> Taps:
        """What gives the values at ``t`` from those at the nodes."""
        index, s, first, last, _ = self._locate(t)
        rest = 1 - s
        bulge = s * rest
        return _hermite(index, s.addcmul(bulge, s - rest), first * bulge * rest, last * bulge * s, 1)

    def slope_taps(self, t: Tensor) -> Taps:
        """The same for the slopes."""
        index, s, first, last, density = self._locate(t)
        rest, density = 1 - s, density * ((self.nodes[0] <= t) & (t <= self.nodes[-1]))
        early, late = rest * density, s * density
        return _hermite(index, 6 * s * early, first * early * (1 - 3 * s), last * late * (2 - 3 * s), 0)

    def basis(self, t: Tensor) -> Tensor:
        """``taps`` as a dense matrix, ``... x nodes``."""
        return self.taps(t).dense(len(self))

    def _locate(self, t: Tensor) -> tuple[Tensor, ...]:
        t, (index, table) = t.clamp(self.nodes[0], self.nodes[-1]), self._cells
        cell = torch.bucketize(t.detach().contiguous(), self.nodes[1:-1], right=True)
        low, first, last, density = table.gather(1, cell.view(1, -1).expand(4, -1)).view(4, *t.shape).unbind()
        return torch.nn.functional.embedding(cell, index), (t - low) * density, first, last, density

    @cached_property
    def _cells(self) -> tuple[Tensor, Tensor]:
        """Each cell's four nodes; and its start, its share of the span that sets each end's slope, and 1 / width."""
        nodes = self.nodes
        offsets = torch.arange(-1, 3, device=nodes.device)
        index = (torch.arange(len(nodes) - 1, device=nodes.device)[:, None] + offsets).clamp(0, len(nodes) - 1)
        before, low, high, after = nodes[index].T
        width = high - low
        return index, torch.stack([low, width / (high - before), width / (after - low), 1 / width])


def _hermite(index: Tensor, step: Tensor, first: Tensor, last: Tensor, total: int) -> Taps:
    """From the weights on the rise across a cell and on the differences about its ends. They sum to ``total``."""
    return Taps(index, torch.stack([-first, total - step + last, step + first, -last], -1))
