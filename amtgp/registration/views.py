"""Series on an even grid of the common clock, blurred to one scale."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from amtgp.data.collection import Batch
from amtgp.inference.start import resample
from amtgp.warps.table import WarpTable

WINDOWS = 96  # Across the grid, about three for each value of the drift.
CELLS_A_SCALE = 1.7  # At least.
POINTS_A_SCALE = 3  # Closer points are averaged before they are read on the grid.
REACH = 4  # Of a blur, in its standard deviations.
BASELINE = 0.6  # What varies more slowly than this is a baseline.


class View(NamedTuple):
    """What a lens shows.

    Attributes:
        curves: ``3 x series x channels x grid``, the value, the slope and the curvature.
        weights: ``series x channels x grid``: 1 amid a series' points, and 0 away from them.
        lost: for each channel, the mean square of what the blur took away.
    """

    curves: Tensor
    weights: Tensor
    lost: Tensor

    def mean(self, values: Tensor) -> Tensor:
        """Over the series, of ``... x series x channels x grid`` values; that dimension is kept."""
        return (self.weights * values).sum(-3, keepdim=True) / self.weights.sum(0).clamp_min(1e-9)


class Lens:
    """A blur of standard deviation ``scale`` over ``span``, for points that lie about ``spacing`` apart.

    Attributes:
        cells: the length of the grid, a whole number for each window.
        step: the width of a cell.
        run: how many neighbouring points are averaged.
    """

    def __init__(self, span: tuple[float, float], scale: float, spacing: float) -> None:
        low, high = span
        cells = WINDOWS * math.ceil(CELLS_A_SCALE * (high - low) / (WINDOWS * scale))
        self.low, self.high, self.cells, self.step = low, high, cells, (high - low) / (cells - 1)
        self.scale, self.run = scale, max(1, int(scale / (POINTS_A_SCALE * spacing)))

    def grid(self, like: Tensor) -> Tensor:
        """The common times."""
        return torch.linspace(self.low, self.high, self.cells, dtype=like.dtype, device=like.device)

    def view(self, batch: Batch, warps: WarpTable) -> View:
        """Of a batch with one series on each clock."""
        times = warps(batch.x.flatten(1)).view_as(batch.x)
        sums = torch.stack([times, batch.y, torch.ones_like(times)]).mul_(batch.used)[:, :, 0]
        run = min(self.run, sums.shape[-1])
        x, y, counts = pad(sums, (0, -sums.shape[-1] % run)).unflatten(-1, (-1, run)).sum(-1)
        values, known = resample(x / counts.clamp_min(1), y / counts.clamp_min(1), counts > 0, self.grid(x))
        smooth, inside = self.blur(torch.stack([values, known]))
        slope = torch.gradient(smooth, spacing=self.step, dim=-1)[0]
        curves = torch.stack([smooth, slope, torch.gradient(slope, spacing=self.step, dim=-1)[0]])
        lost = (known * (values - smooth).square()).sum((0, 2)) / known.sum((0, 2)).clamp_min(1)
        return View(curves, known * (2 * inside - 1).clamp_min(0).square(), lost)

    def blur(self, values: Tensor, times: int = 1) -> Tensor:
        """``... x grid`` values at so many ``times`` the scale."""
        width = times * self.scale / self.step
        reach = math.ceil(REACH * width)
        kernel = [math.exp(-0.5 * (offset / width) ** 2) for offset in range(-reach, reach + 1)]
        padded, total = pad(values.flatten(0, -2), (reach, reach), mode="replicate"), values.new_zeros(values.shape)
        for shifted, weight in zip(padded.unfold(-1, self.cells, 1).unbind(1), kernel, strict=True):
            total.view_as(shifted).add_(shifted, alpha=weight)
        return total / sum(kernel)

    def windows(self, values: Tensor) -> Tensor:
        """The sums of ``... x grid`` values in each window."""
        return values.unflatten(-1, (WINDOWS, -1)).sum(-1)

    def baseline(self, values: Tensor, weights: Tensor) -> Tensor:
        """The slow part of ``... x grid`` values."""
        places = self.grid(values)[:: self.cells // WINDOWS]
        kernel = (-0.5 * ((places[:, None] - places) / BASELINE).square()).exp()
        slow = (self.windows(values * weights) @ kernel) / (self.windows(weights) @ kernel + 1e-6)
        return slow.repeat_interleave(self.cells // WINDOWS, -1)
