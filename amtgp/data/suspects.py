"""Points that look wild before any model is fitted. They are set aside until the model can judge them."""

import scipy.special
import torch
from torch import Tensor

ODD = 1 + 1e-6  # Whole numbers and grids can meet a round threshold exactly, and then rounding would decide.
SPIKE = 8.0 * ODD  # A spike departs from the running median by this many times the usual departure,
HEIGHT = 0.5 * ODD  # and by this share of how far a typical series goes,
ISOLATION = 0.25 / ODD  # and its neighbours by at most this share of that.
EXCESS = 5.0 * ODD  # Or a point lies this many times further out than its series, and than any typical series, goes.
# Across a gap the neighbours say less. So a value that is within the range of the data must depart further:
ORDINARY = 1.3 * ODD  # that range, widened by this factor;
CLOSE = 1.5 * ODD  # in proportion to the gap, from so many times the series' median gap on;
END = 4  # with the end of a series counting as so many times the gap beside it.
# Narrow peaks look like spikes, but come at about one time in many series. So spikes of one sign are signal
WINDOW = 0.05 * ODD  # if within this share of the time range
MOST = 0.6  # there is one for this share of the series;
SOME = 0.25  # or if within twice that window there is a spike, or else an echo, for this share,
ECHO = 0.5  # an echo being this share of a spike,
CHANCE = 0.02  # and chance would bring so many together this rarely,
MODEST = 15.0 * ODD  # and they go at most so many times as far as a typical series, unlike codes for missing values.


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
    least, (low, high) = torch.maximum(SPIKE * usual, HEIGHT * reach), smooth.aminmax()
    before, after = ((x - shifted(x, side)).abs() for side in (-1, 1))
    gap = torch.maximum(before, after) * (1 + (END - 1) * ((places == first) | (places == last)))
    room = (gap / (CLOSE * quantiles(before, series, counts, 0.5))).nan_to_num(1, posinf=1).clamp_min(1)
    spikes = calm & (departure > least * room.where((2 * y - low - high).abs() < ORDINARY * (high - low), 1))
    far = (distance > EXCESS * reach) & (distance > EXCESS * quantiles(distance, series, counts, 0.9)) & (reach > 0)
    flags = (spikes | far) & (counts[series] > 4)
    recurring, echoed, half = torch.zeros_like(flags), torch.zeros_like(flags), WINDOW * (x.max() - x.min())
    for side in (y > smooth, y < smooth):
        if (own := flags & side).any():
            echoes, heights = own | (side & (departure > ECHO * least)), distance[own]
            most = _near(x[own], x[own], half) >= max(3, MOST * len(counts))
            recurring[own] = most & (heights < EXCESS * distance[echoes].median())
            for others in (own, echoes):  # Stray echoes can hide a crowd of spikes.
                near = _near(x[others], x[own], 2 * half)
                chance = x.new_tensor(scipy.special.bdtrc(near.cpu().numpy() - 2, int(others.sum()) - 1, 4 * WINDOW))
                like = heights < torch.minimum(EXCESS * distance[others].median(), MODEST * reach)
                echoed[own] |= like & (near >= SOME * len(counts)) & (chance < CHANCE)
    return torch.stack([flags & ~recurring & ~echoed, recurring])


def _near(times: Tensor, centres: Tensor, half: Tensor) -> Tensor:
    """How many of the times lie within ``half`` of each centre."""
    times = times.sort().values
    return torch.searchsorted(times, centres + half, right=True) - torch.searchsorted(times, centres - half)


def quantiles(values: Tensor, series: Tensor, counts: Tensor, level: float) -> Tensor:
    """For each point, the quantile of ``values`` within its series."""
    order = values.argsort()
    order = order[series[order].argsort(stable=True)]
    return values[order[(counts.cumsum(0) - counts + (level * (counts - 1)).long())[series]]]
