"""GP-LVA, after Kazlauskaite, Ek and Campbell (2019): MAP warps, a GP a series, and a GP-LVM over the aligned series.

Each series has pseudo-observations on an even grid of the common clock. Its GP ties them to its warped data, and the
GP-LVM ties them to those of the other series. Everything is a point estimate. The published warps keep both ends fixed;
here the ends are free, because they are in the data.
"""

import pandas as pd
import torch
from torch import Tensor, nn

from benchmarks.baselines.parts import (
    Units,
    cholesky,
    gaps,
    interpolated,
    logarithm,
    matern,
    principal_positions,
    rbf,
    whiten,
)
from fpdgp.prediction import Prediction

LATENT, GRID, KNOTS = 2, 40, 21
REACH = 1.1  # Of the grid, as the warps may carry points beyond [-1, 1].
WARP_SCALE, WARP_LENGTH = 0.1, 0.4
ITERATIONS, RATE = 300, 0.03
FLOOR = 1e-4  # Of both noise variances. Without it the density has no maximum.


def log_density(covariance: Tensor, columns: Tensor) -> Tensor:
    """The sum of the log densities of zero-mean Gaussian ``columns``, up to a constant."""
    factor = cholesky(covariance)
    log_determinant = 2 * factor.diagonal(dim1=-2, dim2=-1).log().sum()
    return -0.5 * (whiten(factor, columns).square().sum() + columns.shape[-1] * log_determinant)


class GPLVA(nn.Module):
    def __init__(self, train: pd.DataFrame) -> None:
        super().__init__()
        self.units = Units(train)
        self.data, series = self.units.pad(train), len(self.units.tasks)
        self.grid = torch.linspace(-REACH, REACH, GRID, dtype=torch.float64)
        self.knots = torch.linspace(-1, 1, KNOTS, dtype=torch.float64)
        self.seen = torch.cat([torch.ones(series, GRID, dtype=torch.bool), self.data.seen], 1)
        self.aligned = nn.Parameter(interpolated(self.data, self.grid))
        self.latent = nn.Parameter(principal_positions(self.data, LATENT))
        self.shift = nn.Parameter(torch.zeros(series, 1, dtype=torch.float64))
        self.log_slopes = logarithm(1, series, KNOTS - 1)
        self.log_variance, self.log_length = logarithm(1, series, 1, 1), logarithm(0.2, series, 1, 1)
        self.log_noise = logarithm(0.1)
        self.log_lvm_variance, self.log_lvm_length, self.log_lvm_noise = logarithm(1), logarithm(1), logarithm(0.1)

    @property
    def noise(self) -> Tensor:
        return FLOOR + self.log_noise.exp()

    def warp(self, x: Tensor) -> Tensor:
        """``series x points``: increasing, and linear between the knots."""
        covered = gaps(x, self.knots[:-1]).clamp(0, 2 / (KNOTS - 1))
        return x + 0.1 * self.shift + ((covered - 1 / (KNOTS - 1)) * self.log_slopes.expm1().unsqueeze(1)).sum(-1)

    def kernel(self, a: Tensor, b: Tensor) -> Tensor:
        return self.log_variance.exp() * rbf(gaps(a / self.log_length[..., 0].exp(), b / self.log_length[..., 0].exp()))

    def joint(self) -> tuple[Tensor, Tensor, Tensor]:
        """The times, values and covariance of each series' pseudo-observations and data. Padding stands apart."""
        t = torch.cat([self.grid.expand_as(self.aligned), self.warp(self.data.x)], 1)
        covariance = self.kernel(t, t) * (self.seen.unsqueeze(1) & self.seen.unsqueeze(2))
        values = torch.cat([self.aligned, self.data.y], 1).unsqueeze(-1)
        return t, values, covariance + self.noise.where(self.seen, 1).diag_embed()

    def log_posterior(self) -> Tensor:
        """Up to a constant. The latent positions and the GP-LVM's log parameters have standard normal priors."""
        _, values, covariance = self.joint()
        across = rbf((self.latent.unsqueeze(1) - self.latent) / self.log_lvm_length.exp()).prod(-1)
        lvm = self.log_lvm_variance.exp() * across + (FLOOR + self.log_lvm_noise.exp()) * torch.eye(len(across))
        warps = WARP_SCALE**2 * matern(gaps(self.knots, self.knots) / WARP_LENGTH)
        priors = self.latent.square().sum() + self.log_lvm_variance.square() + self.log_lvm_length.square()
        return (
            log_density(covariance, values)
            + log_density(lvm, self.aligned)
            + log_density(warps, (self.warp(self.knots) - self.knots).T)
            - priors / 2
        )

    def fit(self, iterations: int = ITERATIONS) -> "GPLVA":
        optimiser = torch.optim.Adam(self.parameters(), RATE, (0.9, 0.99))
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, iterations)
        for _ in range(iterations):
            optimiser.zero_grad()
            (-self.log_posterior()).backward()
            optimiser.step()
            schedule.step()
        return self

    @torch.no_grad()
    def predict(self, rows: pd.DataFrame) -> Prediction:
        """Each series' GP, given its data and its pseudo-observations."""
        t, values, covariance = self.joint()
        factor = cholesky(covariance)
        cross = whiten(factor, self.kernel(t, self.warp(self.units.pad(rows).x)) * self.seen.unsqueeze(-1))
        variance = self.log_variance.exp()[..., 0] - cross.square().sum(1) + self.noise
        return self.units.prediction(rows, (cross * whiten(factor, values)).sum(1)[None], variance[None])
