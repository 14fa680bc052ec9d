"""Draws of whole functions: a prior draw of the residual by Fourier features, corrected at the data (Matheron)."""

import math

import numpy as np
import torch
from torch import Tensor

from amtgp.inference.kriging import Points, krige
from amtgp.inference.particles import Particles, tails
from amtgp.kernels.covariances import NOISE, residual_spectrum
from amtgp.warps.table import WarpTable

FREQUENCIES = 64  # For each draw, one from each of so many bands of equal width in the logarithm.
BAND = (0.003, 100.0)  # The lowest frequency times the longest lengthscale, and the highest times the shortest.
WORKSPACE = 2**21


class Paths:
    """``count`` draws of every series. Each has its own stream of random numbers, so no query affects another."""

    def __init__(self, count: int, seed: int) -> None:
        self.count, self.seed = count, seed

    def choose(self, weights: Tensor, clock: int) -> Tensor:
        """The particle behind each draw of a clock."""
        marks = weights.new_tensor(np.random.default_rng([self.seed, 0, clock]).random(self.count))
        return torch.searchsorted(weights.cumsum(0), marks).clamp_max(len(weights) - 1)

    def template_normals(self, like: Tensor) -> Tensor:
        """Those of the template, which all series share; ``like`` is its mean."""
        return like.new_tensor(np.random.default_rng([self.seed, 1]).normal(size=(self.count, like.numel())))

    def level_normals(self, series: int, like: Tensor) -> Tensor:
        """``count x channels``, for the level of a series with no values; ``like`` is the template's mean."""
        return like.new_tensor(np.random.default_rng([self.seed, 5, series]).normal(size=(self.count, len(like))))

    def read(
        self, particles: Particles, wobble: Tensor, numbers: tuple[int, int], queries: Points, noise: Tensor
    ) -> Tensor:
        """``count x queries`` for one series. ``numbers`` are those of its clock and of itself."""
        shared, batch = particles.shared, particles.batch
        members, channels, length = batch.x.shape[1:]
        clock, member = divmod(int(queries.row[0]) // channels, members)
        generator = np.random.default_rng([self.seed, 2, numbers[1]])
        chosen = self.choose(particles.weights[:, clock], numbers[0])
        latent, latent_root = (
            v[chosen, clock, member][:, None, None] for v in (particles.latent, particles.latent_root)
        )
        curves = particles.curves(latent, latent_root, latent.new_tensor(generator.normal(size=latent.shape)), wobble)
        uniform = latent.new_tensor(generator.random((2, channels, self.count, FREQUENCIES)))
        errors = latent.new_tensor(generator.normal(size=(length, channels, self.count)))  # Last, as its size varies.

        own = particles.only(clock, member)
        queries = Points(queries.x, queries.row % channels)
        kriging = krige(shared, own.batch, queries)
        table = WarpTable(own.table.knots, own.table.values[chosen])
        (means, departures), sizes = own.conditioned(table, curves, queries, kriging)
        observed = _prior_residual(shared.residual_parameters, uniform, kriging.known)
        observed += kriging.noise.sqrt() * errors[kriging.places % length, kriging.known.row].T
        residual = _prior_residual(shared.residual_parameters, uniform, queries) - kriging(observed)
        fresh = np.random.default_rng([self.seed, 3, numbers[1]]).normal(size=residual.shape)
        residual += (noise / shared.widening).sqrt() * latent.new_tensor(fresh)
        scatter = own.scatter(queries, kriging)
        normals = np.random.default_rng([self.seed, 4, numbers[0]]).normal(size=(self.count, len(scatter)))
        means = means + (shared.widening - 1).sqrt() * latent.new_tensor(normals) @ scatter
        return means + (shared.widening * tails().to(means)[chosen, None]).sqrt() * (departures + sizes * residual)


def _prior_residual(parameters: Tensor, uniform: Tensor, points: Points) -> Tensor:
    """``draws x points``, with exactly the residual's covariance on average over ``uniform``."""
    values = points.x.new_zeros(uniform.shape[2], len(points.x))
    for channel, (own, places, phases) in enumerate(zip(parameters, *uniform, strict=True)):
        low, high = math.log(BAND[0]) - own[NOISE + 1 :].max(), math.log(BAND[1]) - own[NOISE + 1 :].min()
        width = (high - low) / FREQUENCIES
        frequencies = (low + width * (torch.arange(FREQUENCIES).to(places) + places)).exp()
        amplitudes = (2 * residual_spectrum(own, frequencies) * frequencies * width).sqrt().unsqueeze(1)
        for index in (points.row == channel).nonzero()[:, 0].split(max(1, WORKSPACE // places.numel())):
            angles = torch.addcmul(2 * math.pi * phases.unsqueeze(-1), frequencies.unsqueeze(-1), points.x[index])
            values[:, index] = (amplitudes @ angles.cos_()).squeeze(1)
    return values
