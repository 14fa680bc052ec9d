"""A monotone map as a table: linear between evenly spaced knots, and beyond them."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

LEAST_SLOPE = 1e-3  # Keeps a table strictly increasing, in float32 too.


class WarpTable(NamedTuple):
    """Increasing maps, one for each leading index of ``values``.

    Attributes:
        knots: evenly spaced inputs.
        values: ``... x knots``, their images.

    Points are ``... x points``, and their leading dimensions broadcast with those of ``values``.
    """

    knots: Tensor
    values: Tensor

    @classmethod
    def increasing(cls, knots: Tensor, values: Tensor) -> Self:
        """The table of ``values``, raised wherever they fail to increase."""
        ramp = LEAST_SLOPE * (knots - knots[0])
        return cls(knots, (values - ramp).cummax(-1).values + ramp)

    def __call__(self, x: Tensor) -> Tensor:
        """The images of ``x``."""
        return interpolate(self.values, *locate(self.knots, x))

    def inverse(self, t: Tensor) -> Tensor:
        """The inputs whose images are ``t``."""
        values, t = _broadcast(self.values, t)
        cell = (torch.searchsorted(values.contiguous(), t.contiguous()) - 1).clamp(0, len(self.knots) - 2)
        return self._solve(values, cell, cell, t)

    def each(self, which: Tensor, x: Tensor) -> Tensor:
        """The image of each of ``... x points`` under its own map: ``which`` indexes the last leading dimension."""
        cell, fraction = locate(self.knots, x)
        return interpolate(self.values.flatten(-2), which * len(self.knots) + cell, fraction)

    def each_inverse(self, which: Tensor, t: Tensor) -> Tensor:
        """The inverse of ``each``, by bisection."""
        size = len(self.knots)
        values, t = _broadcast(self.values.flatten(-2), t)
        cell = torch.zeros_like(t, dtype=torch.long)
        for power in reversed(range(size.bit_length())):
            further = (cell + 2**power).clamp_max(size - 2)
            cell = further.where(values.gather(-1, which * size + further) < t, cell)
        return self._solve(values, which * size + cell, cell, t)

    def _solve(self, values: Tensor, place: Tensor, cell: Tensor, t: Tensor) -> Tensor:
        low = values.gather(-1, place)
        rise = (values.gather(-1, place + 1) - low).clamp_min(torch.finfo(t.dtype).tiny)
        return self.knots[0] + (cell + (t - low) / rise) * spacing(self.knots)


def spacing(knots: Tensor) -> Tensor:
    """The distance between evenly spaced knots."""
    return (knots[-1] - knots[0]) / (len(knots) - 1)


def locate(knots: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest cell between evenly spaced knots, and how far through it ``x`` lies."""
    position = (x - knots[0]) / spacing(knots)
    cell = position.detach().clamp(0, len(knots) - 2).long()
    return cell, position - cell


def interpolate(values: Tensor, cell: Tensor, fraction: Tensor) -> Tensor:
    """Read ``... x knots`` values linearly at the result of ``locate``."""
    values, cell = _broadcast(values, cell)
    low = values.gather(-1, cell)
    return torch.addcmul(low, fraction, values[..., 1:].gather(-1, cell) - low)


def _broadcast(values: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    batch = torch.broadcast_tensors(values[..., :0], points[..., :0])[0].shape[:-1]
    return values.expand(*batch, -1), points.expand(*batch, -1)
