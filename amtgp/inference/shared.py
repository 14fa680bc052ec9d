"""What all series have in common: everything needed to place a new one."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from amtgp.inference.clusters import Clusters
from amtgp.inference.drift import Drift, inducing_points
from amtgp.inference.template import Statistics, Template, solve
from amtgp.kernels.covariances import NOISE, STIFFNESS, drift_covariance, template_covariance
from amtgp.kernels.spline import Spline, Taps

LEAST_REAL_NOISE = 0.1  # The share of the learnt noise that is kept, however much of it the dither explains.


@dataclass(frozen=True)
class Settings:
    """The caller's choice of model, as in ``fit``."""

    warp: Literal["flow", "map", "none"] = "flow"
    residual: bool = True
    noise: Literal["series", "shared", "known"] = "series"
    stiffness: str = "free"

    def drift(self, parameters: Tensor) -> Drift:
        """The prior of the warps."""
        return Drift(None if self.warp == "none" else self.drift_covariance(parameters), parameters)

    def drift_covariance(self, parameters: Tensor) -> Tensor:
        """The covariance of the drift at its inducing points."""
        return drift_covariance(parameters, inducing_points(parameters), STIFFNESS[self.stiffness])


@dataclass(frozen=True)
class Shared:
    """The fitted model, apart from what belongs to each series.

    Attributes:
        settings: the choice of model.
        drift_parameters: as in ``covariances.DRIFT``.
        template_parameters: as in ``covariances.TEMPLATE``.
        residual_parameters: ``channels x 7``, as in ``covariances.RESIDUAL``.
        nodes: of the template and the profile.
        mean: of the template, as in ``Template``.
        covariance: of the template.
        profile: ``channels x nodes``, the log size of the residual and the noise along the common clock.
        centres: of the latent positions' prior, as in ``Clusters``.
        shares: the same.
        within: the same.
        doubt: ``channels x factors x factors``, the precision that the template's uncertainty adds to a latent
            position, for each point of a series.
        typical: for each channel, the mean over series of the log mean square of the whitened residual.
        dither: for each channel, the part of the noise variance that was added to the data while learning.
        shapes: the latent positions of a few unlike series, against which alignments are sought.
        span: the part of the common clock that the series cover.
        lengthscale: that of the series' finest features.
        landmarks: the times of known events on the common clock.
        widening: the factor on the variance of a predicted function.
    """

    settings: Settings
    drift_parameters: Tensor
    template_parameters: Tensor
    residual_parameters: Tensor
    nodes: Tensor
    mean: Tensor
    covariance: Tensor
    profile: Tensor
    centres: Tensor
    shares: Tensor
    within: Tensor
    doubt: Tensor
    typical: Tensor
    dither: Tensor
    shapes: Tensor
    span: Tensor
    lengthscale: Tensor
    landmarks: Tensor
    widening: Tensor

    @cached_property
    def drift(self) -> Drift:
        """The prior of the warps."""
        return self.settings.drift(self.drift_parameters)

    @cached_property
    def spline(self) -> Spline:
        """The spline of the template and the profile."""
        return Spline(self.nodes)

    @property
    def template(self) -> Template:
        """The template's posterior."""
        return Template(self.mean, self.covariance)

    @cached_property
    def template_root(self) -> Tensor:
        """A root of the template's covariance."""
        return self.template.root()

    @cached_property
    def noise(self) -> Tensor:
        """The learnt noise variance of each channel, without the dither."""
        learnt = self.residual_parameters[:, NOISE].exp()
        return torch.maximum(learnt - self.dither, LEAST_REAL_NOISE * learnt)

    @property
    def clusters(self) -> Clusters:
        """The prior of a latent position."""
        return Clusters(self.centres, self.shares, self.within)

    @cached_property
    def natural_prior(self) -> tuple[Tensor, Tensor, Tensor]:
        """The precision within a cluster; and for each, the precision times its centre, and the energy at zero."""
        precision = torch.linalg.inv(self.within)
        shifts = self.centres @ precision
        return precision, shifts.T, 0.5 * (shifts * self.centres).sum(1) - self.shares.log()

    def refitted(self, sums: Statistics) -> "Shared":
        """With the best template for these statistics."""
        template, _, _ = solve(sums, template_covariance(self.template_parameters, self.nodes))
        return replace(self, mean=template.mean, covariance=template.covariance, doubt=template.doubt(sums))

    def wobble(self, normals: Tensor) -> Tensor:
        """Draws of the template's error, ``draws x channels x factors x nodes``, from so many standard normals."""
        columns = normals.reshape(len(normals), len(self.mean), -1).permute(1, 2, 0)
        return (self.template_root @ columns).permute(2, 0, 1).unflatten(-1, self.mean.shape[1:])

    def read(self, taps: Taps) -> tuple[Tensor, Tensor]:
        """The template's curves (a last dimension for the factors) and the profile, at ``... x channels x points``."""
        values = by_channel(taps, len(self.nodes)).read(self._table)
        return values[..., :-1], values[..., -1]

    def values(self, times: Tensor, latent: Tensor) -> Tensor:
        """zᵀh(t), from ``... x channels x points`` times and ``... x factors`` positions."""
        return (self.read(self.spline.taps(times))[0] @ latent[..., None, :, None]).squeeze(-1)

    @cached_property
    def _table(self) -> Tensor:
        return torch.cat([self.mean, self.profile[:, None]], 1).mT.flatten(0, 1).contiguous()


def by_channel(taps: Taps, nodes: int) -> Taps:
    """Taps for ``... x channels x points`` into a table that holds the channels' nodes one after another."""
    channels = taps.places.shape[-3]
    if channels == 1:
        return taps
    return Taps(taps.places + nodes * torch.arange(channels, device=taps.places.device)[:, None, None], taps.weights)
