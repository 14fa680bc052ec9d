"""Points that look wild before any model is fitted. They are set aside until the model can judge them."""

import torch
from torch import Tensor

ODD = 1 + 1e-6  # Whole numbers and grids can meet a round threshold exactly, and then rounding would decide.
SPIKE = 8.0 * ODD  # A spike departs from the running median by this many times the usual departure,
HEIGHT = 0.5 * ODD  # and by this share of how far a typical series goes,
ISOLATION = 0.25 / ODD  # and its neighbours by at most this share of that.
EXCESS = 5.0 * ODD  # Or a point lies this many times further out than its series, and than any typical series, goes.
WINDOW = 0.05 * ODD  # Spikes of one sign within this share of the time range, in most series, are signal.


def suspects(x: Tensor, y: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Two flags for each point of a collection, in any units: a suspect; and a spike that recurs in most series.

    ``counts`` is ``series x channels``.
    """
    flags = torch.zeros(2, len(y), dtype=torch.bool, device=y.device)
    channel = torch.repeat_interleave(counts.flatten()) % counts.shape[1]
    for number, lengths in enumerate(counts.T):
        own = channel == number
        if lengths.any():
            flags[:, own] = _in_channel(x[own], y[own], lengths[lengths > 0])
    return flags[0], flags[1]


def _in_channel(x: Tensor, y: Tensor, counts: Tensor) -> Tensor:
    series, starts = torch.repeat_interleave(counts), counts.cumsum(0) - counts
    first, last = starts[series], (starts + counts - 1)[series]
    places = torch.arange(len(y), device=y.device)

    def shifted(values: Tensor, offset: int) -> Tensor:
        """Mirrored at the ends of each series."""
        other = places + offset
        return values[torch.minimum(first + (other - first).abs(), 2 * last - other).clamp(first, last)]

    smooth = torch.stack([shifted(y, offset) for offset in range(-2, 3)], 1).median(1).values
    departure = (y - smooth).abs()
    distance = (y - smooth.median()).abs()
    reach = y.new_zeros(len(counts)).scatter_reduce_(0, series, (smooth - smooth.median()).abs(), "amax").median()
    rough = (y - (shifted(y, -1) + shifted(y, 1)) / 2).abs()
    usual = torch.maximum(quantiles(rough, series, counts, 0.5), rough.median())
    calm = torch.maximum(shifted(departure, -1), shifted(departure, 1)) < ISOLATION * departure
    spikes = calm & (departure > SPIKE * usual) & (departure > HEIGHT * reach)
    far = (distance > EXCESS * reach) & (distance > EXCESS * quantiles(distance, series, counts, 0.9)) & (reach > 0)
    flags = (spikes | far) & (counts[series] > 4)
    recurring = torch.zeros_like(flags)
    for side in (flags & (y > smooth), flags & (y < smooth)):
        times, half = x[side].sort().values, WINDOW * (x.max() - x.min())
        near = torch.searchsorted(times, x[side] + half, right=True) - torch.searchsorted(times, x[side] - half)
        recurring[side] = near >= max(3, 0.6 * len(counts))
    return torch.stack([flags & ~recurring, recurring])


def quantiles(values: Tensor, series: Tensor, counts: Tensor, level: float) -> Tensor:
    """For each point, the quantile of ``values`` within its series."""
    order = values.argsort()
    order = order[series[order].argsort(stable=True)]
    return values[order[(counts.cumsum(0) - counts + (level * (counts - 1)).long())[series]]]
