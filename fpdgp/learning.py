"""Weigh the hypotheses, and the hyperparameters under each, by the target's data."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpdgp import gaussian, sampling
from fpdgp.hypotheses import Hypothesis, explore
from fpdgp.kernel import Space
from fpdgp.posterior import Data, Prior

AVERAGED = 128  # Up to so many points, average over the hyperparameters. More points pin them down.
BLOCK = 400  # More points are cut into blocks of neighbours while the hyperparameters are sought.
COMPONENTS = 64  # Of the predictive mixture, at most.
COMPONENT_POINTS = 2048  # Components times points, at most: the cost of a prediction.
DISCOUNT = 0.5  # How far odds move from the evidence's to the leave-one-out score's, which is noisier.
NEGLIGIBLE = 1e-4  # A hypothesis with less weight is left out of predictions.


class Candidate(NamedTuple):
    """One hypothesis after the data: its sources, its log weight, and weighted components."""

    sources: tuple[int, ...]
    log_weight: float
    weights: Tensor
    prior: Prior


def learn(data: Data, spreads: Tensor, identities: Tensor, seed: int) -> list[Candidate]:
    """The hypotheses worth weighing. ``spreads`` and ``identities`` are as in ``Space``."""
    candidates, surpluses = [], []

    def weigh(hypothesis: Hypothesis) -> float:
        space = Space(hypothesis, spreads, identities)
        if len(data.y) <= AVERAGED:
            z, weights, evidence = sampling.sample(partial(log_likelihood, space, [data]), space.size, seed, data.y)
            rows, weights = sampling.thin(weights, COMPONENTS)
            z = z[rows]
        else:
            z, weights = most_probable(space, data, BLOCK), data.y.new_ones(1)
        conditioned = gaussian.condition(*space.prior(z).observe(data))
        if len(data.y) > AVERAGED:
            evidence = (conditioned.log_evidence() - 0.5 * z.square().sum()).item()
        # Without data the target has no units, so only a source taken as it is can say anything.
        if len(data.y) or hypothesis.same:
            log_weight = evidence + hypothesis.log_prior(len(identities))
            candidates.append(Candidate(hypothesis.sources, log_weight, weights, space.prior(z)))
            surpluses.append(leave_one_out(weights, conditioned).sum().item() - evidence)
        return evidence

    explore(weigh, identities, data.sites.view.means, data.y)
    return _discounted(candidates, surpluses)


def leave_one_out(weights: Tensor, conditioned: gaussian.Conditioned) -> Tensor:
    """log p(y_i | the rest) under weighted components: 1 / p is the posterior mean of the same for each of them."""
    return -(weights.log()[:, None] - conditioned.leave_one_out()).logsumexp(0)


def log_likelihood(space: Space, blocks: Sequence[Data], z: Tensor) -> Tensor:
    """The evidence of independent blocks of data, for each row of ``z``."""
    total = z.new_zeros(len(z))
    for block in blocks:
        parts = z.split(gaussian.batch_size(len(block.y) ** 2))
        total = total + torch.cat([gaussian.log_evidence(*space.prior(part).observe(block)) for part in parts])
    return total


def most_probable(space: Space, data: Data, block: int) -> Tensor:
    """The best coordinates, as one row, at a cost linear in the number of points."""
    rows = _neighbours(data.sites.x, torch.arange(len(data.y), device=data.y.device), block, 0)
    likelihood = partial(log_likelihood, space, [data.take(part) for part in rows])
    return sampling.best_mode(likelihood, space.ladder(len(data.y)))


def shares(candidates: Sequence[Candidate]) -> list[float]:
    """The posterior probability of each candidate."""
    return torch.tensor([candidate.log_weight for candidate in candidates], dtype=torch.float64).softmax(0).tolist()


def mix(candidates: Sequence[Candidate], points: int) -> tuple[Prior, Tensor]:
    """A few weighted components that stand for all the candidates."""
    count = min(COMPONENTS, COMPONENT_POINTS // max(1, points)) or 1
    priors, weights = [], []
    for candidate, share in zip(candidates, shares(candidates), strict=True):
        if share > NEGLIGIBLE:
            rows, thinned = sampling.thin(candidate.weights, math.ceil(count * share))
            priors.append(take(candidate.prior, rows))
            weights.append(share * thinned)
    joined = torch.cat(weights)
    return join(priors), joined / joined.sum()


def take[Rows](components: Rows, rows: Tensor) -> Rows:
    """Some rows of every tensor in nested named tuples."""
    return _across(lambda tensors: tensors[0][rows], [components])


def join[Rows](parts: Sequence[Rows]) -> Rows:
    """Nested named tuples of tensors, with their rows end to end."""
    return _across(torch.cat, parts)


def _discounted(candidates: list[Candidate], surpluses: list[float]) -> list[Candidate]:
    """Lower the odds of each hypothesis against no transfer where left-out points support it less than the evidence.

    The evidence scores the points one after another, so it credits a mediocre source for the first few even when the
    target's own data have since overtaken it. ``surpluses`` holds each leave-one-out sum less the log evidence.
    """
    pairs = list(zip(candidates, surpluses, strict=True))
    alone = next((surplus for candidate, surplus in pairs if not candidate.sources), 0.0)
    return [each._replace(log_weight=each.log_weight - DISCOUNT * max(0, alone - surplus)) for each, surplus in pairs]


def _across(function: Callable[[Any], Tensor], trees: Sequence[Any]) -> Any:
    if isinstance(trees[0], Tensor):
        return function(trees)
    return type(trees[0])(*(_across(function, fields) for fields in zip(*trees, strict=True)))


def _neighbours(x: Tensor, rows: Tensor, block: int, depth: int) -> list[Tensor]:
    if len(rows) <= block:
        return [rows]
    halves = rows[x[rows, depth % x.shape[1]].argsort(stable=True)].chunk(2)
    return [part for half in halves for part in _neighbours(x, half, block, depth + 1)]
