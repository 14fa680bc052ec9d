"""What ``fit`` returns."""

__lazy_modules__ = ["pandas"]

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from fpdgp import gaussian, storage
from fpdgp.arrays import exporter
from fpdgp.belief import Belief
from fpdgp.inputs import Layout
from fpdgp.learning import Candidate, leave_one_out, mix, shares, take
from fpdgp.link import link_coefficients
from fpdgp.panel import Panel
from fpdgp.posterior import Data, Posterior
from fpdgp.prediction import Mixture, Prediction
from fpdgp.sources import NamedSource

MAX_JOINT = 5_000  # Points in one joint draw.


@dataclass(frozen=True, repr=False, eq=False)
class Result:
    """A fitted target. It is itself a source. Make one with ``fpdgp.fit`` or ``fpdgp.load``."""

    layout: Layout
    sources: dict[str, NamedSource]
    panel: Panel
    data: Data
    centre: Tensor
    scale: Tensor
    candidates: list[Candidate]

    @property
    def inputs(self) -> Tensor:
        """The inputs that were fitted, sorted: ``points x dimensions``."""
        return self.data.sites.x

    @cached_property
    def posterior(self) -> Posterior:
        """The mixture of GPs behind every prediction."""
        return self._given(self.candidates)

    def predict(self, x: Any, *, noise: bool = True) -> Prediction:
        """The distribution of y at ``x``; with ``noise=False``, that of the function."""
        points, posterior = self.layout.read(x, "x").to(self.inputs), self.posterior
        added = posterior.noise * noise

        def mixture(part: slice) -> Mixture:
            means, variances = posterior.marginals(points[part])
            return Mixture(posterior.weights[:, None], means, variances + added)

        return Prediction(mixture, partial(_draw, posterior, points, added), (len(points),), exporter(x))

    def belief(self, x: Tensor, others: Tensor) -> Belief:
        """The source protocol: the moments of the function, without noise."""
        return self.posterior.belief(x.to(self.inputs), others.to(self.inputs))

    def report(self) -> "pd.DataFrame":
        """A row for each source.

        - ``gain``: the mean change in y for a unit change in the source, near 0 for a source that is not used.
        - ``weight``: the probability, given the data, that the source matters. Before the data it is at most a half.
        - ``loo_with``, ``loo_without``: the mean log density of a point given the others, with all the sources and
          without this one. Higher is better. A target with no points has none.
        """
        posterior, rows = self.posterior, {}
        coefficients = link_coefficients(posterior.prior.link, self.data.sites.view, posterior.conditioned.solved())
        gains = (posterior.weights @ coefficients)[1:] * self.scale / self.panel.scales
        weighed, score = list(zip(self.candidates, shares(self.candidates), strict=True)), _leave_one_out(posterior)
        for number, name in enumerate(self.sources):
            rest = [candidate for candidate in self.candidates if number not in candidate.sources]
            weight = min(1.0, sum(share for candidate, share in weighed if number in candidate.sources))
            rows[name] = gains[number].item(), weight, score, _leave_one_out(self._given(rest)) if rest else score
        return pd.DataFrame.from_dict(rows, orient="index", columns=["gain", "weight", "loo_with", "loo_without"])

    def plot(self, ax: Any = None) -> Any:
        """Draw on Matplotlib axes, and return them.

        For one input: the data, the function with its 95% band, and the sources that matter, in the target's units.
        For more: each value against its prediction from the other points.
        """
        from fpdgp.plotting import plot

        return plot(self, ax)

    def save(self, path: storage.FilePath, *, inputs: Any = None) -> None:
        """Write the result, training data included, for ``fpdgp.load``.

        Sources that are results or portable sources are stored whole. Any other is code, so its prediction is stored
        instead: at the target's inputs, and at ``inputs``, which by default fill the space around them. A warning
        says if that changes the predictions; ``load(path, source=...)`` restores them exactly.
        """
        from fpdgp.files import save

        save(self, path, inputs)

    def __repr__(self) -> str:
        points, dimensions = self.inputs.shape
        return f"{type(self).__name__}({points} points, {dimensions} input column(s), sources={list(self.sources)})"

    def __str__(self) -> str:
        if not self.sources:
            return repr(self)
        return f"{self!r}\n{self.report().to_string(float_format='{:.3g}'.format)}"

    def _given(self, candidates: Sequence[Candidate]) -> Posterior:
        with torch.inference_mode(False):  # It is kept, and a later caller may want gradients through it.
            prior, weights = mix(candidates, len(self.data.y))
            conditioned = gaussian.condition(*prior.observe(self.data))
        return Posterior.of(prior, weights, conditioned, self.data, self.panel, self.centre, self.scale)


def _leave_one_out(posterior: Posterior) -> float:
    return (leave_one_out(posterior.weights, posterior.conditioned) - posterior.scale.log()).mean().item()


def _draw(posterior: Posterior, x: Tensor, noise: Tensor, count: int, generator: torch.Generator) -> Tensor:
    if len(x) > MAX_JOINT:
        raise ValueError(f"joint draws are limited to {MAX_JOINT:,} points; got {len(x):,}")
    chosen = torch.multinomial(posterior.weights.cpu(), count, replacement=True, generator=generator).to(x.device)
    draws = torch.randn(count, len(x), generator=generator, dtype=x.dtype).to(x)
    for row in chosen.unique()[:, None]:
        prior, conditioned = take(posterior.prior, row), take(posterior.conditioned, row)
        mean, covariance = replace(posterior, prior=prior, weights=x.new_ones(1), conditioned=conditioned).joint(x)
        factor = gaussian.root(gaussian.add_diagonal(covariance, noise[row][0] + posterior.rounding))
        draws[chosen == row] = mean + draws[chosen == row] @ factor.T
    return draws
