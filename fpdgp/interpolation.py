"""Carry a mean and its uncertainty from fixed inputs to other points."""

from typing import NamedTuple

import torch
from torch import Tensor

from fpdgp import gaussian
from fpdgp.belief import Belief
from fpdgp.hypotheses import Hypothesis
from fpdgp.kernel import UNDERFLOW, Space
from fpdgp.learning import most_probable
from fpdgp.panel import Panel, Sites, standardisation
from fpdgp.posterior import Data, Prior

BLOCK = 128  # Points a block while the kernel is sought.
REACH = 1e-5  # In standard deviations of the inputs: this near to an input, a point counts as that input.


class Located(NamedTuple):
    """Points, with what ties them to the inputs: ``inputs x points`` each."""

    x: Tensor
    projection: Tensor
    weights: Tensor


class Interpolator:
    """The mean follows a GP through the stored values; the stored error follows a stable, nearly linear rule.

    The GP's kernel is learnt from the values, unless ``prior`` gives it. What that fit takes for noise is kept as
    detail of very short reach, so the stored values come back at the inputs. The stored error may be much rougher
    than the mean, and the GP's weights would magnify it, so it is carried by an exponential kernel's weights.
    """

    def __init__(self, inputs: Tensor, mean: Tensor, spread: Tensor, prior: Prior | None) -> None:
        self.inputs, places = inputs.unique(dim=0, return_inverse=True)
        mean = _merge(mean, places)
        self.error = (
            _merge(spread.clamp_min(0).sqrt(), places)
            if spread.dim() == 1
            else _merge(_merge(spread, places).T, places)
        )
        self.origin, self.spreads = standardisation(self.inputs)
        self.centre, self.scale = standardisation(mean)
        data = Data(*_ask(self.inputs, self.inputs), (mean - self.centre) / self.scale)
        if prior is None:
            space = Space(Hypothesis(), self.spreads, mean.new_zeros(0, 2))
            prior = space.prior(most_probable(space, data, BLOCK))
        self.prior = prior
        distances = self._distances(self.inputs, self.inputs)
        self.conditioned = gaussian.condition(self._covariance(self.inputs, self.inputs, distances), data.y)
        self.rough_factor = gaussian.root(_rough(distances))

    def belief(self, x: Tensor, others: Tensor) -> Belief:
        """The source protocol."""
        right = self._locate(others) if self.error.dim() == 2 else None
        rows = max(len(others), BLOCK, gaussian.batch_size(len(self.inputs)))
        means, variances, covariances = zip(*(self._belief(part, right) for part in x.split(rows)), strict=True)
        return Belief(torch.cat(means), torch.cat(variances), None if right is None else torch.cat(covariances))

    def _belief(self, x: Tensor, right: Located | None) -> Belief:
        _, projection, weights = self._locate(x)
        mean = self.centre + self.scale * self.conditioned.shift(projection)
        own = self.prior.marginals(_ask(x, x[:0])[0])[1][0] + self.prior.noise[0]
        variance = self.scale.square() * (own - projection.square().sum(0)).clamp_min(0)
        if right is None:
            return Belief(mean, variance + (self.error @ weights).square())
        own = self._covariance(x, right.x, self._distances(x, right.x)) - projection.T @ right.projection
        carried = self.error @ weights
        covariance = self.scale.square() * own + carried.T @ right.weights
        return Belief(mean, variance + (carried * weights).sum(0), covariance)

    def _locate(self, x: Tensor) -> Located:
        distances = self._distances(self.inputs, x)
        projection = self.conditioned.project(self._covariance(self.inputs, x, distances))
        return Located(x, projection, torch.cholesky_solve(_rough(distances), self.rough_factor))

    def _distances(self, left: Tensor, right: Tensor) -> Tensor:
        scaled = [(x - self.origin) / self.spreads for x in (left, right)]
        return torch.cdist(scaled[0], scaled[1], compute_mode="donot_use_mm_for_euclid_dist")

    def _covariance(self, left: Tensor, right: Tensor, distances: Tensor) -> Tensor:
        sites, joint = _ask(left, right)
        detail = self.prior.noise[0] * (-(distances / REACH).square()).clamp_min(UNDERFLOW).exp()
        return self.prior.covariance(sites, _ask(right, left)[0], joint)[0] + detail


def _ask(x: Tensor, others: Tensor) -> tuple[Sites, Tensor]:
    return Panel.raw({}, x).ask(x, others)


def _rough(distances: Tensor) -> Tensor:
    return 1 + (-distances).exp()  # With the constant, the error far away is a typical one and not zero.


def _merge(values: Tensor, places: Tensor) -> Tensor:
    """The mean of the rows that share a place."""
    counts = places.bincount()
    sums = values.new_zeros(len(counts), *values.shape[1:]).index_add(0, places, values)
    return (sums.movedim(0, -1) / counts).movedim(-1, 0)
