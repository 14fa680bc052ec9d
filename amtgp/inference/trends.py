"""A drifting baseline can dwarf the features that tell the time. So series are also matched without their trends."""

from typing import NamedTuple

import torch
from torch import Tensor

STEEP = 0.6  # A trend that holds this share of the variance may hide the features.
STRAIGHT = 1e-8  # Values that vary less about their line have none.


class Trends(NamedTuple):
    """The straight line through each of ``... x points`` values.

    Attributes:
        coefficients: ``... x 2``, its value at time zero and its slope.
        rest: the values less the line, and zero where they are not used.
        sums: ``... x 3``, the number of values, and their sums of squares about the mean and about the line.
    """

    coefficients: Tensor
    rest: Tensor
    sums: Tensor

    @classmethod
    def of(cls, x: Tensor, y: Tensor, used: Tensor) -> "Trends":
        """By least squares."""
        count = used.sum(-1, keepdim=True).clamp_min(1)
        middle, level = ((values * used).sum(-1, keepdim=True) / count for values in (x, y))
        x, y = (x - middle) * used, (y - level) * used
        slope = (x * y).sum(-1, keepdim=True) / (x.square().sum(-1, keepdim=True) + 1e-6)
        rest = y - slope * x
        sums = torch.stack([used.to(y), y.square(), rest.square()], -1).sum(-2)
        return cls(torch.cat([level - slope * middle, slope], -1), rest, sums)

    def variance(self, kept: int = 0) -> Tensor:
        """That of ``rest``, for each index of the first ``kept`` dimensions."""
        count, _, rest = self.sums.flatten(kept, -2).sum(-2).unbind(-1)
        return rest / count.clamp_min(1)

    def steep(self, kept: int = 0) -> Tensor:
        """Whether the trends dominate, and leave something to match; likewise."""
        _, whole, rest = self.sums.flatten(kept, -2).sum(-2).unbind(-1)
        return (rest < (1 - STEEP) * whole) & (self.variance(kept) > STRAIGHT)

    def standard(self, kept: int = 0) -> Tensor:
        """``rest`` over the root of ``variance``."""
        variance = self.variance(kept).clamp_min(STRAIGHT)
        return self.rest / variance.sqrt().view(*variance.shape, *[1] * (self.rest.dim() - kept))
