"""Cubic interpolation between uneven nodes. A point reads four of them, so it costs O(1)."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor


class Taps(NamedTuple):
    """A sparse matrix, by the columns and the weights of each row: both ``... x taps``."""

    index: Tensor
    weights: Tensor

    def read(self, table: Tensor) -> Tensor:
        """The product with a matrix: ``... x`` its columns."""
        if not (self.index.numel() and table.numel()):
            return table.new_zeros(*self.index.shape[:-1], table.shape[-1])
        index, weights = self.index.flatten(0, -2), self.weights.flatten(0, -2)
        rows = torch.nn.functional.embedding_bag(index, table, per_sample_weights=weights, mode="sum")
        return rows.view(*self.index.shape[:-1], table.shape[-1])

    def dense(self, columns: int) -> Tensor:
        """The matrix itself."""
        return self.weights.new_zeros(*self.index.shape[:-1], columns).scatter_add_(-1, self.index, self.weights)


class Spline:
    """The Catmull-Rom spline through values at increasing ``nodes``. It is constant beyond them."""

    def __init__(self, nodes: Tensor) -> None:
        self.nodes = nodes

    def __len__(self) -> int:
        return len(self.nodes)

    def taps(self, t: Tensor) -> Taps:
        """What gives the values at ``t`` from those at the nodes."""
        index, (a, b, c, d), s, _ = self._locate(t)
        return Taps(index, a.addcmul(s, b.addcmul(s, c.addcmul(s, d))))

    def slope_taps(self, t: Tensor) -> Taps:
        """The same for the slopes."""
        index, (_, b, c, d), s, width = self._locate(t)
        inside = ((self.nodes[0] <= t) & (t <= self.nodes[-1])).unsqueeze(-1)
        return Taps(index, b.addcmul(s, c.addcmul(s, d, value=1.5), value=2) * (inside / width))

    def basis(self, t: Tensor) -> Tensor:
        """``taps`` as a dense matrix, ``... x nodes``."""
        return self.taps(t).dense(len(self))

    def _locate(self, t: Tensor) -> tuple[Tensor, tuple[Tensor, ...], Tensor, Tensor]:
        t = t.clamp(self.nodes[0], self.nodes[-1])
        cell = torch.bucketize(t.detach().contiguous(), self.nodes[1:-1], right=True)
        index, rows = (torch.nn.functional.embedding(cell, table) for table in self._cells)
        low, width = rows[..., -2:-1], rows[..., -1:]
        return index, rows[..., :-2].split(4, -1), (t.unsqueeze(-1) - low) / width, width

    @cached_property
    def _cells(self) -> tuple[Tensor, Tensor]:
        """For each cell its four nodes; and the coefficients of their cubic weights, its start and its width."""
        nodes = self.nodes
        offsets = torch.arange(-1, 3, device=nodes.device)
        index = (torch.arange(len(nodes) - 1, device=nodes.device)[:, None] + offsets).clamp(0, len(nodes) - 1)
        before, low, high, after = nodes[index].split(1, -1)
        unit = torch.eye(4, dtype=nodes.dtype, device=nodes.device)
        width, rise = high - low, unit[2] - unit[1]
        first, last = width / (high - before) * (unit[2] - unit[0]), width / (after - low) * (unit[3] - unit[1])
        powers = unit[1].expand_as(first), first, 3 * rise - 2 * first - last, first + last - 2 * rise
        return index, torch.cat([*powers, low, width], -1)
