"""The aligned multi-task GP of Mikheeva et al. (2022) as they describe it, with their sizes.

Random features are evaluated at every point in every solver step, and the inducing points are free.
"""

import math
from collections.abc import Iterator

import pandas as pd
import torch
from torch import Tensor, nn

from benchmarks.baselines.parts import Drifts, Units, cholesky, gaps, logarithm, principal_positions, rbf, whiten
from fpdgp.prediction import Prediction

LATENT, LATENT_VARIANCE = 2, 0.1
INDUCING, DRIFT_INDUCING = 50, 10
PATHS, FEATURES, STEPS = 8, 1024, 9
ITERATIONS, RATE, DECAY, NATURAL_RATE = 1000, 0.05, 0.996, 0.5
PREDICTIONS = 16  # Batches of paths in a prediction.


class ODEFlow(Drifts):
    """du = w(u) dτ by Euler's method. A draw of w is a prior draw in random features plus an update (Wilson et al.)."""

    def forward(self, x: Tensor, samples: int) -> Tensor:
        """``samples x count x points``: where the flows carry ``x`` by τ = 1."""
        factor, values = self.factor(), self.whitened(samples)
        like = values.new_empty(*values.shape[:2], 1, FEATURES)
        # The spectrum of a Matérn-5/2 kernel is Student's t with 5 degrees of freedom.
        spectrum = torch.distributions.StudentT(like.new_tensor(5.0)).sample(like.shape)
        # The features are nearly all of the cost, and single precision is enough for them.
        frequencies = (spectrum / self.log_length.exp()).float()
        phases = 2 * math.pi * torch.rand_like(frequencies)
        weights = math.sqrt(2 / FEATURES) * torch.randn_like(frequencies).mT

        def prior(u: Tensor) -> Tensor:
            waves = torch.stack([u, torch.ones_like(u)], -1).float() @ torch.cat([frequencies, phases], -2)
            return (waves.cos() @ weights).double()

        update = torch.cholesky_solve(factor @ values - prior(self.inducing), factor)
        u = x.expand(*values.shape[:2], -1)
        for _ in range(self.steps):
            drift = prior(u) + self.correlation(u, self.inducing) @ update
            u = u + self.log_scale.exp() * drift.squeeze(-1) / self.steps
        return u


class TextbookAMTGP(nn.Module):
    """y = f(z, g(x)) + noise. The whitened inducing values of f are held as the natural parameters of q."""

    def __init__(self, train: pd.DataFrame, device: str = "cpu") -> None:
        super().__init__()
        self.units = Units(train, device)
        self.data, series = self.units.pad(train), len(self.units.tasks)
        self.flow = ODEFlow(series, torch.linspace(-1, 1, DRIFT_INDUCING), 0.1, 0.4, STEPS)
        self.latent = nn.Parameter(math.sqrt(LATENT_VARIANCE) * principal_positions(self.data, LATENT))
        self.log_spread = logarithm(0.05, series, LATENT)
        self.sites = nn.Parameter(self.latent.detach()[torch.arange(INDUCING) % series])
        self.times = nn.Parameter(torch.linspace(-1, 1, INDUCING, dtype=torch.float64))
        self.log_variance, self.log_length, self.log_noise = logarithm(1), logarithm(0.2), logarithm(0.1)
        self.register_buffer("precision", torch.eye(INDUCING, dtype=torch.float64))
        self.register_buffer("information", torch.zeros(INDUCING, 1, dtype=torch.float64))
        self.to(device)

    def correlation(self, z: Tensor, t: Tensor) -> Tensor:
        """``... x points x inducing``, between the inducing points and the times ``t`` at the positions ``z``."""
        across = rbf(z.unsqueeze(-2) - self.sites).prod(-1)
        return across * rbf(gaps(t, self.times) / self.log_length.exp())

    def features(self, z: Tensor, t: Tensor) -> Tensor:
        """Given the whitened inducing values, f's mean is their product with these."""
        factor = cholesky(self.correlation(self.sites, self.times))
        return (self.log_variance / 2).exp() * whiten(factor, self.correlation(z, t).mT).mT

    def draw_features(self, x: Tensor) -> Tensor:
        """``paths x series x points x inducing``, under fresh draws of the positions and the warps."""
        z = self.latent + self.log_spread.exp() * torch.randn_like(self.latent.expand(PATHS, -1, -1))
        return self.features(z.unsqueeze(-2), self.flow(x, PATHS))

    def moments(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the variance of f."""
        covariance = self.precision.inverse()
        variance = self.log_variance.exp() + ((features @ covariance - features) * features).sum(-1)
        return (features @ (covariance @ self.information)).squeeze(-1), variance

    @torch.no_grad()
    def natural_step(self, features: Tensor, rate: float) -> None:
        """For a Gaussian likelihood, a natural gradient points straight at the best natural parameters."""
        seen, y = features[:, self.data.seen], self.data.y[self.data.seen, None]
        self.precision.lerp_(torch.eye(INDUCING).to(y) + (seen.mT @ seen).mean(0) / self.log_noise.exp(), rate)
        self.information.lerp_((seen.mT @ y).mean(0) / self.log_noise.exp(), rate)

    def bound(self, features: Tensor) -> Tensor:
        """The variational bound, less the KL term of q(f), which only the natural step changes."""
        mean, variance = self.moments(features)
        misfit = ((self.data.y - mean).square() + variance).mean(0)[self.data.seen]
        likelihood = -0.5 * (misfit / self.log_noise.exp() + self.log_noise + math.log(2 * math.pi)).sum()
        ratio = (2 * self.log_spread).exp() / LATENT_VARIANCE
        latent = 0.5 * (self.latent.square() / LATENT_VARIANCE + ratio - 1 - ratio.log()).sum()
        return likelihood - latent - self.flow.kl_divergence()

    def iterate(self) -> Iterator[float]:
        """Train, giving the bound after each iteration of a natural gradient and Adam."""
        optimiser = torch.optim.Adam(self.parameters(), RATE)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimiser, DECAY)
        for _ in range(ITERATIONS):
            optimiser.zero_grad()
            features = self.draw_features(self.data.x)
            self.natural_step(features, NATURAL_RATE)
            (loss := -self.bound(features)).backward()
            optimiser.step()
            schedule.step()
            yield -loss.item()

    @torch.no_grad()
    def predict(self, rows: pd.DataFrame) -> Prediction:
        x = self.units.pad(rows).x
        means, variances = zip(*(self.moments(self.draw_features(x)) for _ in range(PREDICTIONS)), strict=True)
        return self.units.prediction(rows, torch.cat(means), torch.cat(variances) + self.log_noise.exp())
