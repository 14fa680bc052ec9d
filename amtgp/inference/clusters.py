"""The prior of the latent positions: Gaussians of one covariance, more than one only if the shapes fall clearly apart.

Under a single Gaussian across unlike shapes, a series may borrow a little of another shape in place of a warp.
"""

from typing import NamedTuple

import numpy as np
import scipy.cluster.hierarchy
import scipy.spatial
import torch
from torch import Tensor

from amtgp.inference.draws import Draws
from fpdgp.gaussian import log_volume, root

MOST = 6
SERIES = 3  # There are at least so many for each cluster.
APART = 5.0  # The least distance between two centres, over the root mean square distance of a series from its own.
UNLIKE = 0.2  # And its square is at least this share of the mean square of the shapes.
COPIES = 15  # Unlike shapes tend to be copies of few originals, so the covariance is as if so many more were exact.
FLOOR = 0.002  # The covariance is as if one more series had this variance on each factor.


class Clusters(NamedTuple):
    """A mixture of Gaussians.

    Attributes:
        centres: ``clusters x factors``.
        shares: their probabilities.
        within: the covariance of each.
    """

    centres: Tensor
    shares: Tensor
    within: Tensor

    @classmethod
    def of(cls, draws: Draws, real: Tensor, curves: Tensor) -> "Clusters":
        """Those of the ``real`` series. ``curves`` is the template's mean, which says how unlike two positions are."""
        latent = draws.latent[:, real]
        sizes, axes = torch.linalg.eigh((curves @ curves.mT).sum(0))
        shapes = latent.mean(0) @ axes * sizes.clamp_min(0).sqrt()
        members = latent.new_tensor(_memberships(shapes.cpu().numpy()))
        centres = members.T @ latent.mean(0) / members.sum(0)[:, None]
        departures = (latent - members @ centres).flatten(0, 1)
        scatter = departures.T @ departures / len(latent) + draws.latent_covariance[:, real].mean(0).sum(0)
        freedom = len(members) - len(centres) + 1 + COPIES * (len(centres) > 1)
        within = (scatter + FLOOR * torch.eye(len(scatter)).to(scatter)) / freedom
        return cls(centres, members.mean(0), within)

    def moments(self) -> tuple[Tensor, Tensor]:
        """The mean and the covariance of the whole."""
        mean = self.shares @ self.centres
        return mean, self.within + (self.centres - mean).T * self.shares @ (self.centres - mean)

    def kl_divergence(self, draws: Draws) -> Tensor:
        """Of the positions, each in its nearest cluster, from this prior; averaged over the draws of the warps."""
        factor, departures = root(self.within), draws.latent.unsqueeze(-2) - self.centres
        precision = torch.cholesky_inverse(factor)
        nearest = ((departures @ precision * departures).sum(-1) - 2 * self.shares.log()).amin(-1)
        spread = (draws.latent_covariance * precision).sum((-2, -1)) - len(precision)
        return (0.5 * (nearest + spread) + log_volume(factor) - log_volume(root(draws.latent_covariance))).mean(0).sum()


def _memberships(points: np.ndarray) -> np.ndarray:
    """``points x clusters``, one-hot: the finest cut of Ward's tree whose clusters are all apart."""
    most = min(MOST, len(points) // SERIES)
    tree = scipy.cluster.hierarchy.ward(points) if most > 1 else None
    for count in range(most, 1, -1):
        labels = scipy.cluster.hierarchy.fcluster(tree, count, "maxclust") - 1
        members = np.eye(labels.max() + 1)[labels]
        centres = members.T @ points / members.sum(0)[:, None]
        spread = np.square(points - centres[labels]).sum() / (len(points) - len(centres))
        least = max(APART**2 * spread, UNLIKE * np.square(points).sum(1).mean())
        if (scipy.spatial.distance.pdist(centres, "sqeuclidean") > least).all():
            return members
    return np.ones((len(points), 1))
