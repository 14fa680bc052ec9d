"""Coarse matching of series against reference curves, over a lattice of shifts and stretches."""

from typing import NamedTuple

import torch
from torch import Tensor

from amtgp.data.collection import Batch, at_once
from amtgp.warps.table import interpolate, locate

REACH = 1.8  # Of the references and the lattice.
STEP = 0.05  # Of the lattice.
FINE = 4097  # Points at which a reference is tabulated.
CELLS = 40  # Into which a series' own extent is cut.
GAINS = (0.7, 1.4)  # How much a reference may be scaled to match.
TIE = 1e-5  # The cost of (gain - 1)², which decides between references that differ only in size.
LEVEL = 0.8  # The share of a difference in level that is forgiven.
UNMATCHED = 0.5  # The share of its square that a value costs where the reference is unknown.
FLAT = 0.1  # Added to a series' variance, so that a flat series does not match anything well.
WORTH = 6.0  # The cost, in nats, of a mismatch e times as large.
PERFECT = 0.03  # Relative mismatches below this are alike.
MOST_STRETCH = 2.5
MOST_SHIFT = 1.0
SPREAD = 0.25  # The prior standard deviation of a shift, and of a log stretch, between two series.
WORKSPACE = 2**18  # Series times references times placements, at once.


class References(NamedTuple):
    """Curves on ``fine_grid``, and where they are known: both ``references x channels x FINE``."""

    values: Tensor
    known: Tensor


def fine_grid(like: Tensor) -> Tensor:
    """Where references are tabulated."""
    return torch.linspace(-REACH, REACH, FINE, dtype=like.dtype, device=like.device)


def placements(extent: Tensor) -> tuple[Tensor, Tensor]:
    """Pairs of times to which a clock's first and last may go, and ``clocks x placements``: which suit each."""
    marks = torch.arange(-round(REACH / STEP), round(REACH / STEP) + 1).to(extent) * STEP
    ends = torch.combinations(marks)
    stretch = ends.diff()[:, 0] / extent.diff()
    suits = (stretch * MOST_STRETCH > 1.001) & (stretch < MOST_STRETCH * 0.999)
    suits &= (ends.mean(1) - extent.mean(1, keepdim=True)).abs() < MOST_SHIFT * 0.999
    return ends[suits.any(0)], suits[:, suits.any(0)]


def mismatch(batch: Batch, references: References, ends: Tensor) -> Tensor:
    """``clocks x members x references x placements``: the squared error, as a share of the series' variance."""
    y, weights = _cells(batch)
    # The cells of all the placements have their edges on one finer lattice.
    grid, marks = fine_grid(ends), ((ends.T + REACH) / STEP).round().long()
    edges = marks[0] * CELLS + marks.diff(dim=0) * torch.arange(CELLS + 1, device=ends.device)[:, None]
    where = locate(grid, torch.arange(round(2 * REACH / STEP) * CELLS + 1).to(ends) * (STEP / CELLS) - REACH)
    density = (grid[1] - grid[0]) * CELLS / ends.diff()[:, 0]

    def box_means(values: Tensor) -> Tensor:
        """``channels x CELLS x (references · placements)``."""
        sums = interpolate(values.cumsum(-1), *where).transpose(0, 1)[:, None].expand(-1, CELLS + 1, -1, -1)
        return sums.gather(-1, edges[:, None].expand(*sums.shape[:-1], -1)).diff(dim=1).mul_(density).flatten(2)

    known = box_means(references.known)
    first = box_means(references.known * references.values)
    second = first.square() / known.clamp_min(1e-9)
    totals = (weights * y.square()).sum(-1, keepdim=True)
    errors = []
    size = max(1, at_once(WORKSPACE, known) // known.shape[-1])
    for w, wy, wyy, total in zip(
        *(v.split(size, 1) for v in (weights, weights * y, weights * y.square(), totals)), strict=True
    ):
        share = LEVEL / (w @ known).clamp_min_(1e-9)
        sum_y, sum_r, sum_yy = wy @ known, w @ first, wyy @ known
        cross = (wy @ first).addcmul_(share * sum_y, sum_r, value=-1).add_(TIE)
        own = (w @ second).addcmul_(share * sum_r, sum_r, value=-1).add_(TIE)
        gain = (cross / own).clamp_(*GAINS)
        error = (sum_yy * (1 - UNMATCHED)).add_(total, alpha=UNMATCHED).addcmul_(share * sum_y, sum_y, value=-1)
        errors.append(error.addcmul_(gain, own.mul_(gain).sub_(cross, alpha=2)).sum(0))
    spread = (totals - LEVEL * (weights * y).sum(-1, keepdim=True).square()).sum(0)
    relative = torch.cat(errors).clamp_min_(0) / (spread + FLAT * len(y))
    return relative.view(*batch.x.shape[:2], len(references.values), len(ends))


def cost(relative: Tensor) -> Tensor:
    """What a mismatch is worth in nats, roughly: it only ranks starting points."""
    return WORTH * (relative + PERFECT).log()


def likeliest(relative: Tensor, extent: Tensor, ends: Tensor, suits: Tensor) -> Tensor:
    """The best placement for each ``mismatch``, where nothing is known of the warps; its dimension is kept."""
    shift, stretch = ends.mean(1) - extent.mean(1, keepdim=True), (ends.diff()[:, 0] / extent.diff()).log()
    prior = ((shift.square() + stretch.square()) / (2 * SPREAD**2)).where(suits, torch.inf)
    return (cost(relative) + prior[:, None, None]).argmin(-1, keepdim=True)


def _cells(batch: Batch) -> tuple[Tensor, Tensor]:
    """The mean of each cell, and weights that sum to 1 over a series: ``channels x series x CELLS``."""
    first, last = batch.extent()[:, None, None, :, None].unbind(-2)
    # Odd margins, so that points on a regular grid do not fall on an edge, where rounding would decide.
    cell = ((batch.x - first) / (last - first).clamp_min(1e-9) * (CELLS - 1e-3) + 1.13e-4).long().clamp(0, CELLS - 1)
    used = batch.used.to(batch.y)
    counts, sums = (used.new_zeros(*cell.shape[:-1], CELLS).scatter_add_(-1, cell, v) for v in (used, used * batch.y))
    weights = counts / counts.sum(-1, keepdim=True).clamp_min(1)
    return (sums / counts.clamp_min(1)).flatten(0, 1).transpose(0, 1), weights.flatten(0, 1).transpose(0, 1)
