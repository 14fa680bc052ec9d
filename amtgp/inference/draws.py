"""Draws of the warps and the latent positions, over which expectations are taken."""

from typing import NamedTuple

from torch import Tensor


class Draws(NamedTuple):
    """Draws of the warps, each with the latent positions given it. Every field starts with ``draws x clocks``.

    Attributes:
        times: the points on the common clock.
        weights: the inverse size of the residual at each point.
        latent: the mean of each member's latent position.
        latent_covariance: its covariance.
    """

    times: Tensor
    weights: Tensor
    latent: Tensor
    latent_covariance: Tensor

    def rotated(self, matrix: Tensor) -> "Draws":
        """With ``matrix @ z`` for each position z."""
        return self._replace(
            latent=self.latent @ matrix.T, latent_covariance=matrix @ self.latent_covariance @ matrix.T
        )

    def second_moments(self) -> Tensor:
        """E[zzᵀ]."""
        return self.latent_covariance + self.latent.unsqueeze(-1) * self.latent.unsqueeze(-2)
