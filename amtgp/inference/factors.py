"""The latent positions of a batch taken together: their number, their scale against the template's, and exemplars."""

import math

import torch
from torch import Tensor

from amtgp.inference.draws import Draws
from amtgp.inference.template import Template

MOST = 6
LEAST = 2
UNKNOWNS = 1100  # Factors times nodes, which sets the cost of a round; three factors are allowed regardless.
NEW_SIZE = 0.05  # Of the random loadings with which a late factor starts.
MOST_RESCALING = 2.0  # Of a factor in one round.
SHAPES = 6
NOTABLE = 0.01  # A further exemplar must explain this share of the series' energy.


def most(series: int, nodes: int) -> int:
    """How many factors to allow. Those that are not needed fade."""
    return min(MOST, max(LEAST, series // 2), max(3, UNKNOWNS // nodes))


def grown(draws: Draws, normals: Tensor) -> Draws:
    """With a further factor for each column of ``normals``, which is ``clocks x members x factors``."""
    extra = normals.shape[-1]
    latent = torch.cat([draws.latent, NEW_SIZE * normals.expand(len(draws.latent), -1, -1, -1)], -1)
    return draws._replace(
        latent=latent, latent_covariance=torch.nn.functional.pad(draws.latent_covariance, (0, extra) * 2)
    )


def rescaling(template: Template, precision: Tensor) -> Tensor:
    """The symmetric A such that A⁻¹h suits its prior best, whose ``precision`` is given; z becomes A z.

    This is MacKay's update in matrix form. It moves along the ridge on which zᵀh is constant, where EM is slow.
    """
    channels, factors, nodes = template.mean.shape
    identity = torch.eye(factors).to(precision)
    energy = (template.mean @ precision @ template.mean.mT).sum(0) + identity
    determined = _power((channels * nodes + 1) * identity - template.trace(precision).sum(0), -0.5, 1, math.inf)
    return _power(determined @ energy @ determined, 0.5, MOST_RESCALING**-2, MOST_RESCALING**2)


def exemplars(latent: Tensor, curves: Tensor) -> Tensor:
    """A few rows of ``latent`` whose shapes stand for all, by greedy k-medoids. ``curves`` is the template's mean."""
    shapes = (latent @ curves).transpose(0, 1).flatten(1)
    distances = torch.cdist(shapes, shapes).square()
    distances = distances * (1 + 1e-6 * torch.linspace(0, 1, len(latent)).to(latent))[:, None]  # Breaks ties.
    chosen = [distances.sum(1).argmin()]
    for _ in range(min(SHAPES, len(latent)) - 1):
        nearest = distances[torch.stack(chosen)].amin(0)
        total, best = torch.minimum(distances, nearest).sum(1).min(0)
        if nearest.sum() - total <= NOTABLE * shapes.square().sum():
            break
        chosen.append(best)
    return latent[torch.stack(chosen)]


def _power(matrix: Tensor, exponent: float, low: float, high: float) -> Tensor:
    sizes, axes = torch.linalg.eigh(matrix)
    return (axes * sizes.clamp(low, high).pow(exponent)) @ axes.T
