"""The two transfer rules for a target whose kernel and noise are given. Each returns a posterior and its evidence."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fpdgp import gaussian
from fpdgp.belief import Source
from fpdgp.hypotheses import Hypothesis, explore
from fpdgp.learning import join, take
from fpdgp.link import Link
from fpdgp.panel import FEW, Panel
from fpdgp.posterior import Data, Posterior, Prior
from fpdgp.targets import Law, Reader, Scaled, marginals

# The grid over which robust transfer averages, with equal weights before the data.
SIZES = (1.0, 0.7, 0.45, 0.3, 0.18, 0.1, 0.05, 0.02, 0.005)  # Of δ, as a share of the model's own prior.
ERRORS = (0.5, 1.2)  # Factors on a source's own error, when its gain is free.
ROUGHS = (0.0, 0.8)  # The share of δ's variance that has a short reach.
NEGLIGIBLE = 1e-6  # A component with less weight is dropped.


class Grid(NamedTuple):
    """Components: their links, their discrepancies as in ``Scaled``, and their log priors."""

    link: Link
    keeps: Tensor
    sizes: Tensor
    log_priors: Tensor


def original(
    law: Law, x: Tensor, y: Tensor, noise: Tensor, sources: Mapping[str, Source], inputs: Tensor
) -> tuple[Posterior, Tensor]:
    """Equations 15 and 18 in one step: condition on the data, and on each source's mean as if it were data.

    m°(x) = m_n(x) + k_n(x, x*) (k_n(x*, x*) + σ²I)⁻¹ (m_S(x*) - m_n(x*)). If the data have a noise variance each,
    σ² is their mean.
    """
    means = [source.belief(inputs, inputs[:0]).mean for source in sources.values()]
    x, values = torch.cat([x, *[inputs] * len(means)]), torch.cat([y, *means])
    noise = torch.cat([noise.expand(len(y)), noise.mean().expand(len(values) - len(y))])
    panel, one = Panel.raw({}, x), x.new_ones(1, 1)
    data = Data(*panel.ask(x, x), values)
    prior = Prior(Link(0 * one, 0 * one, one[:, :0]), Scaled(Reader(law, x, rough=False), one, one), noise[None])
    conditioned = gaussian.condition(*prior.observe(data))
    return Posterior.of(prior, one[0], conditioned, data, panel, 0 * one[0], one[0]), conditioned.log_evidence()[0]


def robust(
    law: Law, x: Tensor, y: Tensor, noise: Tensor, sources: Mapping[str, Source], inputs: Tensor
) -> tuple[Posterior, Tensor]:
    """Average by the evidence over the hypotheses and a grid of links. One component is the model as it is."""
    extra = inputs if len(x) < FEW else inputs[:0]
    if len(inputs):
        sources = {**sources, **_smoothed(law, noise, sources, torch.cat([x, inputs]))}
    panel, sites, joint = Panel.standard(sources, x, extra)
    variance = marginals(law, torch.cat([x, extra]))[1]
    scale = variance.mean().sqrt() if len(variance) else x.new_ones(())
    data, identities = Data(sites, joint, y / scale), panel.identities(0 * scale, scale)
    reader, grids, heights = Reader(law, sites.x, rough=True), [], []

    def prior(grid: Grid) -> Prior:
        discrepancy = Scaled(reader, grid.keeps / scale, grid.sizes / scale.square())
        return Prior(grid.link, discrepancy, noise[None] / scale.square())

    def weigh(hypothesis: Hypothesis) -> float:
        grid = _grid(hypothesis, identities)
        parts = torch.arange(len(grid.sizes)).split(gaussian.batch_size(len(y) ** 2))
        with torch.no_grad():
            evidence = torch.cat([gaussian.log_evidence(*prior(take(grid, rows)).observe(data)) for rows in parts])
        grids.append(grid)
        heights.append(grid.log_priors + evidence)
        return heights[-1].logsumexp(0).item() - hypothesis.log_prior(len(identities))

    explore(weigh, identities, sites.view.means, data.y)
    # If none factorises without jitter the weights are NaN, and all are kept.
    grid = take(join(grids), ~(torch.cat(heights).softmax(0) < NEGLIGIBLE))
    conditioned = gaussian.condition(*prior(grid).observe(data))
    height = grid.log_priors + conditioned.log_evidence()
    evidence = height.logsumexp(0) - len(y) * scale.log()
    return Posterior.of(prior(grid), height.softmax(0), conditioned, data, panel, 0 * scale, scale), evidence


def _smoothed(law: Law, noise: Tensor, sources: Mapping[str, Source], inputs: Tensor) -> dict[str, Posterior]:
    """Each source as equation 18 passes it to a target without data: with what the target's kernel rules out removed.

    ``inputs`` must include those of the data, or the data would judge a vaguer source than the one that predicts.
    """
    rule = partial(original, law, inputs[:0], noise[:0], noise.mean()[None])
    return {f"{name!r}, smoothed": rule({name: source}, inputs)[0] for name, source in sources.items()}


def _grid(hypothesis: Hypothesis, identities: Tensor) -> Grid:
    axes = (SIZES, (1.0,) if hypothesis.same else ERRORS, ROUGHS) if hypothesis.sources else ((1.0,), (1.0,), (0.0,))
    sizes, errors, roughs = torch.cartesian_prod(*map(identities.new_tensor, axes)).chunk(3, 1)
    sizes, errors = sizes.square(), errors.square()
    link = hypothesis.link(identities, sizes, errors.expand(-1, len(hypothesis.sources)))
    if not hypothesis.sources:
        link = link._replace(variances=0 * link.variances)  # Not even an offset: the model as it is.
    log_priors = hypothesis.log_prior(len(identities)) + torch.zeros_like(sizes[:, 0]).log_softmax(0)
    keeps = torch.full_like(sizes, not hypothesis.same)
    return Grid(link, keeps, sizes * torch.cat([1 - roughs, roughs], 1), log_priors)
