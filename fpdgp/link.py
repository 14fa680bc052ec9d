"""The prior that robust transfer designs for the target, as plain batched tensor functions.

With m_s and K_s the mean and covariance of source s, and δ the target's own GP,

    f = offset + Σ_s gain_s · m_s + Σ_s error_s · (f_s - m_s) + δ.

The offset and the gains are Gaussian and integrated out, so f is a GP. Leading dimensions of every argument
broadcast, and all values are standardised.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Link(NamedTuple):
    """How the target depends on the sources.

    Attributes:
        means: ``... x (1 + sources)``, the prior means of the offset and the gains.
        variances: their prior variances.
        errors: ``... x sources``, the squares of the factors on the sources' own errors.
    """

    means: Tensor
    variances: Tensor
    errors: Tensor


class View(NamedTuple):
    """The sources' marginals at some points, each ``... x sources x points``.

    Attributes:
        means: their means.
        variances: their variances.
        loose: the standard deviations of sources that give no covariance, and zeros for the others.
            These errors borrow the correlations of δ.
    """

    means: Tensor
    variances: Tensor
    loose: Tensor

    def features(self) -> Tensor:
        """What the offset and the gains multiply: ``... x (1 + sources) x points``."""
        return torch.nn.functional.pad(self.means, (0, 0, 1, 0), value=1.0)


def link_mean(link: Link, view: View) -> Tensor:
    """The prior mean of f less that of δ: ``... x points``."""
    return _weigh(link.means, view.features())


def link_variance(link: Link, own: Tensor, view: View) -> Tensor:
    """The prior variance of f, from the variance ``own`` of δ: ``... x points``."""
    return own + _weigh(link.variances, view.features().square()) + _weigh(link.errors, view.variances)


def link_covariance(
    link: Link, own: Tensor, left: View, right: View, joint: Tensor, own_variances: tuple[Tensor, Tensor]
) -> Tensor:
    """The prior covariance of f between two sets of points.

    Args:
        link: the link.
        own: ``... x left x right``, the covariance of δ.
        left: the sources at the first set.
        right: the sources at the second set.
        joint: ``... x sources x left x right``, the sources' covariances; zeros for those that give none.
        own_variances: the variance of δ at each set, ``... x points`` or ``... x 1``.
    """
    if left.loose.any():
        floor = torch.finfo(own.dtype).eps ** 2
        scales = [variance.clamp_min(floor).rsqrt().unsqueeze(-2) for variance in own_variances]
        own = own * (1 + _outer(link.errors, left.loose * scales[0], right.loose * scales[1]))
    total = own + _outer(link.variances, left.features(), right.features())
    for error, covariance in zip(link.errors.unbind(-1), joint.unbind(-3), strict=True):
        total = total.addcmul(error[..., None, None], covariance)
    return total


def link_coefficients(link: Link, view: View, solved: Tensor) -> Tensor:
    """The posterior means of the offset and the gains, from ``Conditioned.solved()`` at the data."""
    return link.means + link.variances * (view.features() * solved.unsqueeze(-2)).sum(-1)


def _weigh(weights: Tensor, rows: Tensor) -> Tensor:
    return (weights.unsqueeze(-2) @ rows).squeeze(-2)


def _outer(weights: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return (left.mT * weights.unsqueeze(-2)) @ right
