"""A fitted series, or the template, as a source for transfer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from amtgp.data.schema import Schema
from amtgp.inference.fitted import Fitted
from amtgp.results.values import Curve, joint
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


@dataclass(frozen=True)
class SeriesSource(_OnSchema):
    """The function of one series and channel, on the series' own clock."""

    fitted: Fitted
    series: int
    channel: int

    def belief(self, x: Tensor, others: Tensor) -> Belief:
        """The source protocol of ``fpdgp``."""
        parts, series = [], torch.tensor(self.series, device=self.fitted.modes.device)
        for part in x.split(max(CHUNK, len(others))):
            mean, covariance = joint(
                self.schema, self.fitted, torch.cat([part, others])[:, 0], series, self.channel, noise=False
            )
            parts.append((mean[: len(part)], covariance.diagonal()[: len(part)], covariance[: len(part), len(part) :]))
        return Belief(*(torch.cat(field) for field in zip(*parts, strict=True)))


@dataclass(frozen=True)
class TemplateSource(_OnSchema):
    """One channel of the template, on the common clock."""

    curve: Curve
    common: WarpTable
    channel: int

    def belief(self, x: Tensor, others: Tensor) -> Belief:
        """The source protocol of ``fpdgp``."""
        times, other_times = (
            self.common((points[:, 0].to(self.common.knots) - self.schema.x_centre) / self.schema.x_scale)
            for points in (x, others)
        )
        spline, _, covariance = self.curve
        cross = spline.taps(times).read(covariance[self.channel] @ spline.basis(other_times).T)
        mean, variance = self.curve.marginals(times, torch.full_like(times, self.channel, dtype=torch.long))
        return Belief(mean, variance, cross)
