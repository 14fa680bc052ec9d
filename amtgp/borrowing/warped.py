"""Robust transfer from one source read through a random warp: f(x) = offset + gain · source(g(x)) + δ(x)."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from amtgp.borrowing import tempering
from amtgp.inference.drift import Drift, inducing_points
from amtgp.kernels.covariances import STIFFNESS, drift_covariance
from amtgp.kernels.spline import Spline
from amtgp.warps.table import WarpTable, locate
from fpdgp import gaussian
from fpdgp.hypotheses import Hypothesis
from fpdgp.kernel import LogNormal, Space
from fpdgp.learning import take
from fpdgp.link import View, link_coefficients
from fpdgp.panel import Panel, Sites
from fpdgp.posterior import Data, Prior
from fpdgp.sources import NamedSource

GRID = 600  # Points at which the source is asked.
SPREADS = (0.25, 0.15, 0.1, 0.03, 0.25)  # Of the shift, the stretch, and the slow and fast bends; the fast lengthscale.
SIZE = LogNormal(1.0, 0.5)  # A factor on all of them.
DIRECTIONS = 10  # The leading eigenvectors of the drift's covariance.
FORGETTING = 0.3  # Beyond the grid, the source's uncertainty reaches its own spread over this distance.
COMPONENTS = 64
ENTRIES = 2**23  # Components times points squared, at most.


class Frame(NamedTuple):
    """A linear map from standard time, in which the target's data run from -1 to 1, to a clock."""

    centre: float
    scale: float


class Table:
    """A source in standard units, on an even grid of standard times from ``low`` to ``high``."""

    def __init__(self, source: NamedSource, frame: Frame, low: float, high: float, like: Tensor) -> None:
        self.grid = torch.linspace(low, high, GRID, dtype=like.dtype, device=like.device)
        x = (frame.centre + frame.scale * self.grid)[:, None]
        near = (self.grid.abs() <= 1) | (self.grid.abs() <= self.grid.abs().quantile(0.1))
        panel, _, _ = Panel.standard({source.name: source}, x[near], x[:0])
        sites, joint = panel.ask(x, x)
        self.frame, self.scale, self.view, self.joint = frame, panel.scales[0], sites.view, joint[0]
        self.spline = Spline(self.grid)

    def sites(self, x: Tensor, t: Tensor) -> tuple[Sites, Tensor]:
        """The source at ``components x points`` times ``t``, for the target's times ``x``; and the nearest entries."""
        cell, fraction = locate(self.grid, t.clamp(self.grid[0], self.grid[-1]))
        nearest = cell + (fraction > 0.5)
        unknown = ((t - t.clamp(self.grid[0], self.grid[-1])) / FORGETTING).square().clamp_max(1)
        means = self.spline.taps(t).read(self.view.means.T)[..., 0]
        parts = (
            means,
            self.view.variances[0, nearest] + unknown,
            (self.view.loose[0, nearest].square() + unknown).sqrt(),
        )
        return Sites(x[:, None], View(*(part.unsqueeze(-2) for part in parts))), nearest

    def covariance(self, left: Tensor, right: Tensor) -> Tensor:
        """The source's, between two results of ``sites``."""
        return self.joint.take(left.unsqueeze(-1) * GRID + right.unsqueeze(-2)).unsqueeze(-3)


@dataclass(frozen=True)
class Warped:
    """Components, each with its own warp and hyperparameters, and the target's standardised data."""

    table: Table
    warps: WarpTable
    prior: Prior
    x: Tensor
    y: Tensor

    @cached_property
    def observed(self) -> tuple[Data, Tensor]:
        """The data with the source at their warped times, and where those are in the table."""
        sites, nearest = self._sites(self.x)
        return Data(sites, self.table.covariance(nearest, nearest), self.y), nearest

    @cached_property
    def conditioned(self) -> gaussian.Conditioned:
        """Each component given the data."""
        return gaussian.condition(*self.prior.observe(self.observed[0]))

    def marginals(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the variance of f, ``components x points``."""
        parts = [
            self._update(part)[:2] for part in x.split(gaussian.batch_size(len(self.prior.noise) * len(self.x)) + 64)
        ]
        means, variances = (torch.cat(values, -1) for values in zip(*parts, strict=True))
        return means, variances

    def joint(self, row: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the covariance of f under the one component in ``row``."""
        own = Warped(
            self.table, self.warps._replace(values=self.warps.values[row]), take(self.prior, row), self.x, self.y
        )
        (sites, nearest), (mean, _, projection) = own._sites(x), own._update(x)
        covariance = own.prior.covariance(sites, sites, self.table.covariance(nearest, nearest))
        return mean[0], (covariance - projection.mT @ projection)[0]

    def gain(self) -> Tensor:
        """The mean change in standardised y for a unit change in the source."""
        gains = link_coefficients(self.prior.link, self.observed[0].sites.view, self.conditioned.solved())[:, 1]
        return gains.mean() / self.table.scale

    def _sites(self, x: Tensor) -> tuple[Sites, Tensor]:
        return self.table.sites(x, self.warps(x))

    def _update(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (sites, nearest), (data, known) = self._sites(x), self.observed
        means, variances = self.prior.marginals(sites)
        projection = self.conditioned.project(
            self.prior.covariance(sites, data.sites, self.table.covariance(nearest, known)).mT
        )
        return (
            means + self.conditioned.shift(projection),
            (variances - projection.square().sum(-2)).clamp_min(0),
            projection,
        )


def infer(table: Table, x: Tensor, y: Tensor, rows: Tensor, seed: int) -> tuple[Warped, float]:
    """Equally weighted components from the data in ``rows``, given all the data; and the log evidence of ``rows``."""
    parameters = torch.cat([x.new_tensor(SPREADS).log(), x.new_zeros(2)])
    covariance = drift_covariance(parameters, inducing_points(x), STIFFNESS["free"])
    sizes, axes = torch.linalg.eigh(covariance)
    basis = (axes * sizes.clamp_min(0).sqrt() * axes[-1].sign())[:, -DIRECTIONS:]
    drift, space = Drift(covariance, x), Space(Hypothesis((0,)), x.std()[None], x.new_tensor([[0.0, 1.0]]))

    def components(z: Tensor, rows: Tensor | slice) -> Warped:
        size, v, rest = z.tensor_split([1, 1 + DIRECTIONS], 1)
        return Warped(table, drift.warps(SIZE.value(size) * v @ basis.T), space.prior(rest), x[rows], y[rows])

    def log_likelihood(z: Tensor) -> Tensor:
        parts = (components(part, rows) for part in z.split(gaussian.batch_size(len(rows) ** 2)))
        return torch.cat([gaussian.log_evidence(*part.prior.observe(part.observed[0])) for part in parts])

    z, _, evidence = tempering.sample(log_likelihood, 1 + DIRECTIONS + space.size, seed, x)
    count = max(1, min(COMPONENTS, ENTRIES // len(x) ** 2))
    return components(z[torch.arange(count, device=z.device) * len(z) // count], slice(None)), evidence
