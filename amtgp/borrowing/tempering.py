"""Sequential Monte Carlo from a standard normal prior to a posterior that may have several narrow modes."""

import math

import torch
from torch import Tensor

from fpdgp.gaussian import root
from fpdgp.sampling import Draws, LogLikelihood, thin

PARTICLES = 320
FIRST_DRAWS = 2048  # From the prior, so that narrow modes are met at all.
KEPT = 0.45  # Each rise in temperature leaves this share of PARTICLES as the effective number.
MOVES = 5  # Metropolis steps at each temperature.
ACCEPTANCE = 0.3
STAGES = 40  # A cap: the last one goes straight to the posterior.


def sample(log_likelihood: LogLikelihood, size: int, seed: int, like: Tensor) -> Draws:
    """Equally weighted draws and the log evidence."""
    generator = torch.Generator().manual_seed(seed)

    def normals(count: int) -> Tensor:
        return torch.randn(count, size, generator=generator, dtype=like.dtype, device="cpu").to(like)

    z = normals(FIRST_DRAWS)
    heights, power, evidence, step = log_likelihood(z), 0.0, 0.0, 0.5
    for stage in range(STAGES):
        rise = _rise(heights, 1 - power) if stage < STAGES - 1 else 1 - power
        evidence += (rise * heights).logsumexp(0).item() - math.log(len(z))
        rows, shares = thin(torch.cat([(rise * heights).softmax(0), z.new_zeros(1)]), PARTICLES)
        rows = rows.clamp_max(len(z) - 1).repeat_interleave((shares * PARTICLES).round().long())
        z, heights, power = z[rows], heights[rows], power + rise
        # Crank-Nicolson steps about the particles' own Gaussian, whose efficiency does not fall with the dimension.
        centre, factor = z.mean(0), root(z.T.cov() + 1e-6 * torch.eye(size).to(z))
        whitened = torch.linalg.solve_triangular(factor, (z - centre).T, upper=False).T
        for _ in range(MOVES):
            uniform = torch.rand(2, len(z), generator=generator, dtype=like.dtype, device="cpu").to(like)
            sizes = (step * 4 ** (uniform[0, :, None] - 0.5)).clamp_max(1)
            moved = (1 - sizes.square()).sqrt() * whitened + sizes * normals(len(z))
            new = centre + moved @ factor.T
            new_heights = log_likelihood(new)
            change = (moved.square() - whitened.square() - new.square() + z.square()).sum(1) / 2
            taken = uniform[1].log() < power * (new_heights - heights) + change
            z, whitened = new.where(taken[:, None], z), moved.where(taken[:, None], whitened)
            heights, step = (
                new_heights.where(taken, heights),
                min(1.0, step * math.exp(2 * (taken.sum() / len(z) - ACCEPTANCE))),
            )
        if power >= 1 - 1e-9:
            break
    return Draws(z, torch.full_like(heights, 1 / len(z)), evidence)


def _rise(heights: Tensor, most: float) -> float:
    """The largest rise in the likelihood's power, up to ``most``, that keeps enough particles."""
    rises = most * torch.logspace(-8, 0, 129).to(heights)
    effective = 1 / (rises[:, None] * heights).softmax(1).square().sum(1)
    return rises[max(0, int((effective >= KEPT * PARTICLES).sum()) - 1)].item()
