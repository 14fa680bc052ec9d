"""Check the model's uncertainty on segments that are hidden from it, and widen it as far as they ask.

No family of real series follows the model exactly, and what it gets wrong shows most in long gaps.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from amtgp.data.collection import Batch
from amtgp.inference import newton, placing, statistics
from amtgp.inference.kriging import Points
from amtgp.inference.newton import Problem
from amtgp.inference.particles import Particles, widened, with_far_tails
from amtgp.inference.shared import Shared
from amtgp.inference.whitening import Whitener

HIDDEN = 0.2  # The share of each series' points.
SCORED = 10  # Points of each hidden segment.
CLOCKS = 48  # At most so many are scored.
FACTORS = (0.0, 2.5, 21)  # The least and the greatest log factor, and how many are tried.
SPREAD = 0.6  # Of the prior on the log factor.
# The 95% intervals should cover a little more than that here, since the kernels were learnt from the hidden points too.
AIM = 0.965
SHORTFALL = 0.05  # Missing the aim by so much costs half a nat a segment.
EDGE, SOFTNESS = math.log(0.975 / 0.025), 0.24  # Of a 95% interval, in log odds.


class Check(NamedTuple):
    """The factor on the function's variance with which intervals hold the segments, and their mean log density then."""

    widening: Tensor
    density: float


def check(shared: Shared, batch: Batch, u: Tensor, scale: Tensor, seed: int) -> Check:
    """Hide a segment of every series, the same one for a seed, and predict it."""
    generator = torch.Generator().manual_seed(seed)
    counts = batch.seen.sum(-1, keepdim=True)
    sizes = (HIDDEN * counts + 1e-6).long()
    places = torch.rand(*counts.shape[:2], 1, 1, generator=generator, dtype=u.dtype, device="cpu").to(u)
    first, ranks = (places * (counts - sizes + 1)).long(), torch.arange(batch.x.shape[-1], device=u.device)
    rest = batch.without((first <= ranks) & (ranks < first + sizes))
    if not sizes.any():
        return Check(u.new_ones(()), 0.0)

    # The template forgets the segments; the warps forget them as they are placed again.
    problem = Problem(rest, Whitener.of(rest, shared.residual_parameters), scale)
    draws = newton.evaluate(shared, problem, u[None]).draws()
    shared = shared.refitted(statistics.gather(shared.spline, problem, draws))
    some = slice(None, None, -(-len(u) // CLOCKS))
    problem, _, placement = placing.place(shared, rest.take(some), u[some])
    particles = Particles(shared, problem, *placement)

    batch, marks = batch.take(some), (2 * torch.arange(SCORED, device=u.device) + 1)
    index = (first[some] + marks * sizes[some] // (2 * SCORED)).clamp_max(len(ranks) - 1)
    scored = (sizes[some] > 0) & batch.used.gather(-1, index)
    rows = torch.arange(scored[..., 0].numel(), device=u.device).view_as(sizes[some]).expand_as(index)[scored]
    points, y = Points(batch.x.gather(-1, index)[scored], rows), batch.y.gather(-1, index)[scored]
    noise = shared.noise[rows % len(shared.noise)] + batch.noise.gather(-1, index)[scored]
    mixture, added = particles.parts(points, noise)
    logs = torch.linspace(*FACTORS, dtype=u.dtype, device=u.device)
    shares = torch.stack([widened(mixture, factor, added).cdf(y) for factor in logs.exp()])
    coverage = ((EDGE - shares.clamp(0, 1).logit().abs()) / SOFTNESS).sigmoid().mean(1)
    shortfall = (AIM - coverage).clamp_min(0) / SHORTFALL
    factor = logs[(scored.any(-1).sum() * shortfall.square() + (logs / SPREAD).square()).argmin()].exp()
    return Check(factor, float(with_far_tails(widened(mixture, factor, added)).log_prob(y).mean()))
