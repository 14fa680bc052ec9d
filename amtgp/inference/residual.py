"""Learn the residual of each series: its kernel, the noise, and the profile of their size on the common clock."""

import math

import torch
from torch import Tensor

from amtgp.data.collection import Batch
from amtgp.inference.newton import Problem
from amtgp.inference.rprop import Rprop
from amtgp.inference.shared import by_channel
from amtgp.inference.whitening import Blocks, Whitener, covariance_gradient, extra_noise
from amtgp.kernels.covariances import NOISE, RESIDUAL, Hyper
from amtgp.kernels.spline import Spline

FIRST_VARIANCE = 1e-3  # Of each part of the residual: small, so that the warps explain what they can first.
ABSENT = -60.0  # The log variance of a residual that is turned off.
DITHER = 0.01  # Noise of this share of the residual's mean square is added, or noise-free data would set the kernel
# by its finest wiggles, which say nothing about gaps.
# The bound likes a slight residual even where warps are the truth, and it then blurs them. So it must earn its place:
THRIFT = 0.02  # each part pays this, in nats a point, for each e-fold of its variance
FADED = 0.1  # above this share of the noise,
SLIGHT = 0.01  # while the whole is under both the noise and this share of the data's variance.
PROFILE = Hyper(0.0, 3.0, -4.0, 4.0)
PROFILE_WALK = 0.04  # The profile's change from one node to the next has a Student's t prior of this scale,
PROFILE_TAIL = 2.0  # and this order: it is flat, but for a few steps.


class ResidualLearner:
    """Its state between rounds. ``problem`` and ``weights`` must come before each ``update``."""

    def __init__(self, blocks: Blocks, spline: Spline, lengthscale: float, noise: float, *, present: bool) -> None:
        channels, like = blocks.seen.shape[2], spline.nodes
        self.blocks, self.spline, self.present = blocks, spline, present
        self.kernel = Rprop(RESIDUAL, like, 0.5, (channels,))
        self.kernel.centre_on(smooth_length=math.log(lengthscale), rough_length=math.log(lengthscale))
        self.kernel.value[:, :NOISE] = math.log(FIRST_VARIANCE) if present else ABSENT
        self.kernel.value[:, NOISE] = math.log(noise)
        self.profile, self.dither = self._flat_profile(), like.new_zeros(channels)

    def regrid(self, spline: Spline) -> None:
        """Move the profile to new nodes."""
        values, self.spline = self.profile.value @ self.spline.basis(spline.nodes).T, spline
        self.profile = self._flat_profile()
        self.profile.value = values

    def problem(self, batch: Batch, scale: Tensor) -> Problem:
        """The batch under the present kernel."""
        self.blocks = self.blocks._replace(noise=extra_noise(batch)[..., self.blocks.places])
        covariance, self._descend = self.kernel.track(self.blocks.covariance)
        self._roots = self.blocks.inverse_roots(covariance)
        return Problem(batch, Whitener.from_roots(self.blocks, self._roots), scale)

    def weights(self, problem: Problem, times: Tensor) -> Tensor:
        """The inverse size of the residual at ``times`` on the common clock."""
        self._taps = by_channel(self.spline.taps(times), len(self.spline))
        return (-self._read(self.profile.value)).exp() * problem.scale.rsqrt().unsqueeze(-1)

    def update(
        self, problem: Problem, residuals: Tensor, normals: Tensor, *, kernel: bool, thrift: bool, profile: bool
    ) -> None:
        """A step on draws of the residual times ``weights``. The noise always moves; the rest if asked."""
        used = problem.batch.used
        if self.present:
            self.dither = DITHER * _channel_mean(residuals.square().mean(0), used)
        added = self.dither.sqrt()[:, None] * normals
        free = (torch.arange(len(RESIDUAL), device=used.device) == NOISE) | (kernel and self.present)
        penalty = self._thrift() * used.sum((0, 1, 3))[:, None] * thrift
        self._descend(covariance_gradient(self.blocks, self._roots, residuals + added), free, penalty)
        if not (profile and self.present):
            return

        def loss(values: Tensor) -> Tensor:
            change = self._read(values - values.detach())
            whitened = problem.whitener((residuals * (-change).exp() + added).unsqueeze(-1))
            walk = (PROFILE_TAIL + 1) / 2 * ((values.diff() / PROFILE_WALK).square() / PROFILE_TAIL).log1p().sum()
            return (0.5 * whitened.square().sum() + (change * used).sum()) / len(residuals) + walk

        value, descend = self.profile.track(loss)
        descend(torch.ones_like(value))
        level = _channel_mean(self._read(self.profile.value)[0], used)[:, None]  # It belongs to the variances.
        self.profile.value -= level
        self.kernel.value[:, : NOISE + 1] += 2 * level

    def _thrift(self) -> Tensor:
        """What is added, for each point, to the loss's gradient in the kernel's parameters."""
        variances, noise = self.kernel.value[:, : NOISE + 1].exp().split(NOISE, 1)
        size = variances.sum(1, keepdim=True) / noise.clamp_max(SLIGHT)
        slopes = THRIFT * variances / (variances + FADED * noise) / (1 + size**4)
        return torch.nn.functional.pad(slopes, (0, len(RESIDUAL) - NOISE))

    def _read(self, values: Tensor) -> Tensor:
        return self._taps.read(values.reshape(-1, 1))[..., 0]

    def _flat_profile(self) -> Rprop:
        table = {str(node): PROFILE for node in range(len(self.spline))}
        return Rprop(table, self.spline.nodes, 0.15, self.kernel.value.shape[:1])


def _channel_mean(values: Tensor, used: Tensor) -> Tensor:
    return (values * used).sum((0, 1, 3)) / used.sum((0, 1, 3)).clamp_min(1)
