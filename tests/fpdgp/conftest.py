from types import SimpleNamespace

import gpytorch
import numpy as np
import pytest
import torch

import fpdgp


class Exact(gpytorch.models.ExactGP):
    def __init__(self, x, y, kernel=None, noise=0.04):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean = gpytorch.means.ConstantMean()
        self.kernel = gpytorch.kernels.ScaleKernel(kernel or gpytorch.kernels.RBFKernel())
        self.double().eval()
        self.likelihood.noise, self.mean.constant = noise, 0.3

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


class Variational(gpytorch.models.ApproximateGP):
    def __init__(self, inducing):
        q = gpytorch.variational.NaturalVariationalDistribution(len(inducing), mean_init_std=0)
        super().__init__(gpytorch.variational.VariationalStrategy(self, inducing, q, False))
        self.mean = gpytorch.means.ConstantMean()
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())
        self.double()
        self.mean.constant = 0.3

    forward = Exact.forward

    def ascend(self, bound, size, steps=1, rate=1.0):
        optimiser = gpytorch.optim.NGD(self.variational_parameters(), size, rate)
        for _ in range(steps):
            optimiser.zero_grad()
            (-bound()).backward()
            optimiser.step()
        return self.eval()


@pytest.fixture(scope="session")
def models():
    """GPyTorch models as users write them."""
    return SimpleNamespace(Exact=Exact, Variational=Variational)


@pytest.fixture(scope="session")
def wave():
    """Twelve noisy points of a function that they undersample, and a grid with the truth."""

    def function(x):
        return np.sin(2 * np.ravel(x)) + 0.5 * np.cos(5 * np.ravel(x))

    rng = np.random.default_rng(0)
    x, grid = rng.uniform(0, 10, 12), np.linspace(0.2, 9.8, 61)
    y = function(x) + 0.05 * rng.normal(size=12)

    def error(result):
        return np.sqrt(np.mean((result.predict(grid).mean - function(grid)) ** 2))

    return SimpleNamespace(f=function, x=x, y=y, grid=grid, error=error)


@pytest.fixture(scope="session")
def alone(wave):
    return fpdgp.fit(wave.x, wave.y)


@pytest.fixture(scope="session")
def helped(wave):
    return fpdgp.fit(wave.x, wave.y, source=wave.f)


@pytest.fixture(scope="session")
def expert(wave):
    """A result that has seen the function closely, in other units."""
    x = np.linspace(0, 10, 60)
    return fpdgp.fit(x, 3 * wave.f(x) + 5)


@pytest.fixture
def rand():
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.rand(*shape, generator=generator, dtype=torch.float64)
