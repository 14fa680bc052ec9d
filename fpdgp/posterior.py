"""A mixture of GPs, one for each link and setting of the hyperparameters, conditioned on the target's data."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

from fpdgp import gaussian
from fpdgp.belief import Belief
from fpdgp.link import Link, link_covariance, link_mean, link_variance
from fpdgp.panel import Panel, Sites

LEAST_CHUNK = 256  # Points asked of a source at once, however many data there are.
ROUNDING = 1e-11  # Of a posterior variance, in standard units.
JOINT_CHUNK = 64  # Points whose covariance is computed together when many small batches are wanted.
# A source that is nearly flat at the data can match them by chance, with a gain that is absurd where it is not flat.
REACH = 2.5  # So a learnt gain holds up to this standardised value, over the root of the weight of no transfer.
LEAST_WEIGHT = 1e-100  # Of no transfer, which keeps that root and its slope finite.


class Discrepancy(Protocol):
    """The target's own GP δ in standard units, with a leading dimension for the components."""

    def marginals(self, sites: Sites) -> tuple[Tensor, Tensor]:
        """The mean and the variance; each broadcasts to ``components x points``."""
        ...

    def covariance(self, left: Sites, right: Sites) -> Tensor:
        """``components x left x right``."""
        ...


class Data(NamedTuple):
    """The target's standardised values, the sources at its inputs, and their covariances there."""

    sites: Sites
    joint: Tensor
    y: Tensor

    def take(self, rows: Tensor) -> "Data":
        """Some of the points."""
        return Data(self.sites.take(rows), self.joint[:, rows[:, None], rows], self.y[rows])


class Prior(NamedTuple):
    """The components before the data. ``noise`` holds variances: ``components x 1``, or one a datum."""

    link: Link
    discrepancy: Discrepancy
    noise: Tensor

    def marginals(self, sites: Sites) -> tuple[Tensor, Tensor]:
        """The mean and the variance of f, ``components x points``."""
        mean, variance = self.discrepancy.marginals(sites)
        return mean + link_mean(self.link, sites.view), link_variance(self.link, variance, sites.view)

    def covariance(self, left: Sites, right: Sites, joint: Tensor) -> Tensor:
        """The covariance of f, ``components x left x right``."""
        own = self.discrepancy.covariance(left, right)
        variances = own, own  # Unread unless a source borrows the correlations of δ; a user's kernel is slow to ask.
        if left.view.loose.any():
            variances = self.discrepancy.marginals(left)[1], self.discrepancy.marginals(right)[1]
        return link_covariance(self.link, own, left.view, right.view, joint, variances)

    def observe(self, data: Data) -> tuple[Tensor, Tensor]:
        """The covariance of the data and their residual: the arguments of ``condition`` and ``log_evidence``."""
        covariance = gaussian.add_diagonal(self.covariance(data.sites, data.sites, data.joint), self.noise)
        mean = self.discrepancy.marginals(data.sites)[0] + link_mean(self.link, data.sites.view)
        return covariance, data.y - mean


class _Updated(NamedTuple):
    """Some points given the data.

    ``joint`` holds the sources' covariances between them and other points. ``sites`` holds the sources' means within
    their reach, and ``beyond`` the rest.
    """

    sites: Sites
    joint: Tensor
    means: Tensor
    variances: Tensor
    projection: Tensor
    beyond: Tensor


@dataclass(frozen=True)
class Posterior:
    """The weighted components given the data. It answers in the caller's units, y = centre + scale · f.

    The part of a source's mean that is past its ``reach`` has a gain of its own, of which the data say nothing.
    """

    prior: Prior
    weights: Tensor
    conditioned: gaussian.Conditioned
    data: Data
    panel: Panel
    centre: Tensor
    scale: Tensor
    reach: Tensor

    @classmethod
    def of(
        cls,
        prior: Prior,
        weights: Tensor,
        conditioned: gaussian.Conditioned,
        data: Data,
        panel: Panel,
        centre: Tensor,
        scale: Tensor,
    ) -> Self:
        """With the reach that these weights allow, which covers the data."""
        unaided = (weights * (prior.link.variances[:, 1:] == 0).all(1)).sum().clamp_min(LEAST_WEIGHT)
        seen = torch.nn.functional.pad(data.sites.view.means.abs(), (1, 0)).amax(1, keepdim=True)
        return cls(prior, weights, conditioned, data, panel, centre, scale, seen.maximum(REACH * unaided.rsqrt()))

    @property
    def noise(self) -> Tensor:
        """The noise variance of each component, ``components x 1``."""
        return self.prior.noise.mean(-1, keepdim=True) * self.scale.square()

    @property
    def rounding(self) -> Tensor:
        """A variance that covers the rounding in ``joint``, for callers that factorise its covariance."""
        return ROUNDING * self.scale.square()

    def marginals(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each component's mean and variance of f, ``components x points``."""
        parts = [self._update(part, x[:0])[2:4] for part in self._split(x)]
        means, variances = (torch.cat(values, -1) for values in zip(*parts, strict=True))
        return self.centre + self.scale * means, self.scale.square() * variances

    def joint(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mixture's mean and covariance for each batch of ``x``, which is ``... x points x dimensions``."""
        size = x.shape[-2]
        means, covariances = [], []
        for batches in x.reshape(x.shape[:-2].numel(), *x.shape[-2:]).split(max(1, JOINT_CHUNK // max(1, size))):
            flat, count = batches.flatten(0, 1), len(batches)
            mean, _, covariance = self.moments(flat, flat)
            means.append(mean)
            covariances.append(covariance.reshape(count, size, count, size).diagonal(dim1=0, dim2=2).permute(2, 0, 1))
        covariance = torch.cat(covariances).reshape(*x.shape[:-1], size)
        return torch.cat(means).reshape(x.shape[:-1]), (covariance + covariance.mT) / 2

    def moments(self, x: Tensor, others: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The mixture's mean and variance at ``x``, and its covariance with ``others``."""
        chunks = self._split(x, len(others))
        shared = x is others and len(chunks) == 1
        right = self._update(others, others if shared else others[:0])
        weights = self.weights[:, None]
        right_spread = weights * (right.means - self.weights @ right.means)
        right_projection = (weights[..., None] * right.projection).flatten(0, 1)
        right_beyond = (self.weights @ self.prior.link.variances)[1:, None] * right.beyond
        parts = []
        for chunk in chunks:
            sites, joint, means, variances, projection, beyond = right if shared else self._update(chunk, others)
            mean = self.weights @ means
            covariance = torch.tensordot(self.weights, self.prior.covariance(sites, right.sites, joint), 1)
            covariance = covariance.addmm(beyond.T, right_beyond)
            covariance = covariance - projection.flatten(0, 1).T @ right_projection + (means - mean).T @ right_spread
            parts.append((mean, self.weights @ (variances + (means - mean).square()), covariance))
        mean, variance, covariance = (torch.cat(values) for values in zip(*parts, strict=True))
        return self.centre + self.scale * mean, self.scale.square() * variance, self.scale.square() * covariance

    def belief(self, x: Tensor, others: Tensor) -> Belief:
        """The source protocol."""
        return Belief(*self.moments(x, others))

    def _update(self, x: Tensor, others: Tensor) -> _Updated:
        known = self.data.sites
        sites, joint = self.panel.ask(x, torch.cat([known.x, others]))
        with_data, with_others = joint.tensor_split([len(known.x)], -1)
        means, variances = self.prior.marginals(sites)
        within = sites.view.means.clamp(-self.reach, self.reach)
        sites, beyond = Sites(x, sites.view._replace(means=within)), sites.view.means - within
        variances = variances - 2 * self.prior.link.variances[:, 1:] @ (within * beyond)  # Two independent gains.
        projection = self.conditioned.project(self.prior.covariance(sites, known, with_data).mT)
        variances = (variances - projection.square().sum(-2)).clamp_min(0)
        return _Updated(sites, with_others, means + self.conditioned.shift(projection), variances, projection, beyond)

    def _split(self, x: Tensor, others: int = 0) -> tuple[Tensor, ...]:
        return x.split(max(LEAST_CHUNK, gaussian.batch_size(len(self.weights) * (len(self.data.y) + others))))
