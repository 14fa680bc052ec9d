"""A fitted series, or the template, as a source for transfer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from amtgp.data.schema import Schema
from amtgp.inference.fitted import Fitted
from amtgp.results.values import Curve
from amtgp.warps.table import WarpTable
from fpdgp.belief import Belief
from fpdgp.inputs import Layout

CHUNK = 512  # Points whose covariance with the others is worked out together.
INPUTS = 64  # Evenly spaced times that show a target where the source is defined.


@dataclass(frozen=True)
class _OnSchema:
    schema: Schema

    @property
    def layout(self) -> Layout:
        """What the times are: numbers, dates or durations."""
        return self.schema.layout

    @property
    def inputs(self) -> Tensor:
        """Times across the fitted range, as one column."""
        return self.schema.x_centre + self.schema.x_scale * torch.linspace(-1, 1, INPUTS, dtype=torch.float64)[:, None]

    def _standard(self, x: Tensor) -> Tensor:
        return (x[:, 0].to(self.schema.y_scale) - self.schema.x_centre) / self.schema.x_scale


@dataclass(frozen=True)
class SeriesSource(_OnSchema):
    """The function of one series and channel, on the series' own clock."""

    fitted: Fitted
    series: int
    channel: int

    def belief(self, x: Tensor, others: Tensor) -> Belief:
        """The source protocol of ``fpdgp``."""
        parts = []
        for part in x.split(max(CHUNK, len(others))):
            times = self._standard(torch.cat([part, others]))
            numbers = (torch.full_like(times, n, dtype=torch.long) for n in (self.series, self.channel))
            ((particles, _, points),) = self.fitted.queries(times, *numbers)
            mean, covariance = particles.joint(points)
            parts.append((mean[: len(part)], covariance.diagonal()[: len(part)], covariance[: len(part), len(part) :]))
        mean, variance, covariance = (torch.cat(field) for field in zip(*parts, strict=True))
        centre, scale = self.schema.y_centre[self.channel], self.schema.y_scale[self.channel]
        return Belief(centre + scale * mean, scale.square() * variance, scale.square() * covariance)


@dataclass(frozen=True)
class TemplateSource(_OnSchema):
    """One channel of the template, on the common clock."""

    curve: Curve
    common: WarpTable
    channel: int

    def belief(self, x: Tensor, others: Tensor) -> Belief:
        """The source protocol of ``fpdgp``."""
        times, other_times = (self.common(self._standard(points)) for points in (x, others))
        spline, _, covariance = self.curve
        cross = spline.taps(times).read(covariance[self.channel] @ spline.basis(other_times).T) if len(others) else None
        mean, variance = self.curve.marginals(times, torch.full_like(times, self.channel, dtype=torch.long))
        return Belief(mean, variance, mean.new_zeros(len(x), 0) if cross is None else cross)
