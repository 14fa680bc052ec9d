"""Differences of level that dwarf what the series do. The excess is taken out of the data, and put back in answers.

Left in, it would set the units, and every search would match levels and not shapes. As much is kept as the series
vary within themselves. So the model still learns that levels differ, and allows for the mean of a partial series being
a poor guide to its level.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from amtgp.data.collection import Collection
from amtgp.data.suspects import quantiles, suspects

FLAT = 1e-9  # Series that vary by less than this share of the spread of their levels are nothing but levels.


@dataclass(frozen=True)
class Levels:
    """What is taken out, in the units of the collection. All is zero for a channel whose levels are close.

    Attributes:
        offsets: ``series x channels``, subtracted from the values.
        share: for each channel, the share of a series' mean that becomes its offset.
        variance: for each channel, what the offsets add to the variance of a series that has no values.
    """

    offsets: Tensor
    share: Tensor
    variance: Tensor

    @classmethod
    def none(cls, series: int, like: Tensor) -> "Levels":
        """With nothing taken out; ``like`` has an entry for each channel."""
        return cls(like.new_zeros(series, len(like)), torch.zeros_like(like), torch.zeros_like(like))

    def in_units(self, scale: Tensor) -> "Levels":
        """For values that are divided by ``scale``."""
        return Levels(self.offsets / scale, self.share, self.variance / scale.square())


def take_out(raw: Collection) -> tuple[Levels, Collection]:
    """Decide how much to take out of a collection in any units, and do so."""
    levels = _excess(raw)
    if levels.share.any():  # Outliers can hide among such levels, so look again.
        raw = replace(raw, wild=outliers(raw.x, raw.y, raw.counts, levels.share))
        levels = _excess(raw)
    return levels, replace(raw, y=raw.y - levels.offsets.take(raw.rows))


def outliers(x: Tensor, y: Tensor, counts: Tensor, share: Tensor) -> Tensor:
    """The suspects among sorted points. Where ``share`` is not zero, each series is judged about its own median."""
    if share.any():
        rows = torch.repeat_interleave(counts.flatten())
        y = y - quantiles(y, rows, counts.flatten(), 0.5) * (share > 0)[rows % len(share)]
    return suspects(x, y, counts)[0]


def means(values: Tensor, rows: Tensor, counts: Tensor) -> Tensor:
    """``series x channels``, as ``counts`` is: the mean of the values in each row, or zero."""
    sums = values.new_zeros(counts.numel()).index_add_(0, rows, values)
    return (sums / rows.bincount(minlength=len(sums)).clamp_min(1)).view_as(counts)


def _excess(raw: Collection) -> Levels:
    x, y, rows = (field[~raw.wild] for field in (raw.x, raw.y, raw.rows))
    weights = rows.bincount(minlength=raw.counts.numel()).view_as(raw.counts).to(y)
    weights /= weights.sum(0)

    def split(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each series' mean less the channel's; and the variances between series and within them."""
        own = means(values, rows, raw.counts)
        within = (weights * means((values - own.take(rows)).square(), rows, raw.counts)).sum(0)
        own = (own - (weights * own).sum(0)).where(weights > 0, 0)
        return own, (weights * own.square()).sum(0), within

    (departures, between, within), (_, apart, long) = split(y), split(x)
    # Series that each cover a part of the clock differ in level by any trend, so more is kept.
    kept = within * (1 + apart / long)
    share = (1 - (kept / between).sqrt()).where((between > kept) & (within > FLAT**2 * between), 0)
    return Levels(share * departures, share, (between - kept).where(share > 0, 0))
