"""The parts of fit against dense algebra."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.integrate
import torch

from amtgp.data import reading
from amtgp.data.collection import Collection
from amtgp.data.schema import collect
from amtgp.inference import newton
from amtgp.inference.kriging import Points, error_covariance, krige
from amtgp.inference.particles import widened, with_far_tails
from amtgp.inference.whitening import Blocks, Whitener, covariance_gradient
from amtgp.kernels.covariances import NOISE, residual_covariance, residual_spectrum
from fpdgp.prediction import Mixture

pytestmark = pytest.mark.usefixtures("double")
PARAMETERS = torch.tensor([[0.3, 0.2, 0.5, 0.05, 0.2, 0.1, 1.0]], dtype=torch.float64).log()


def one_series(size):
    x = (2 * torch.rand(size) - 1).sort().values
    covariance = residual_covariance(PARAMETERS[0], (x[:, None] - x).abs()) + 0.05 * torch.eye(size)
    y = torch.linalg.cholesky(covariance) @ torch.randn(size)
    collection = Collection(x, y, 0 * x, x > 2, torch.tensor([[size]]), torch.tensor([0]), torch.zeros(1, 0))
    return collection.batch(torch.tensor([0])), y, covariance


def log_density(batch, parameters):
    whitener = Whitener.of(batch, parameters)
    return whitener.log_normaliser().sum() - 0.5 * whitener(batch.y[None, ..., None]).square().sum()


@pytest.mark.parametrize(("size", "tolerance"), [(13, 1e-9), (300, 0.01)])
def test_whitening_gives_the_dense_density_and_leave_one_out(size, tolerance):
    batch, y, covariance = one_series(size)
    exact = torch.distributions.MultivariateNormal(0 * y, covariance).log_prob(y)
    assert abs(log_density(batch, PARAMETERS) - exact) < tolerance * size
    departure, variance = (part.flatten()[:size] for part in Whitener.of(batch, PARAMETERS).leave_one_out(batch.y))
    precision = covariance.inverse()
    assert (departure - precision @ y / precision.diagonal()).abs().mean() < 2 * tolerance
    assert (variance * precision.diagonal() - 1).abs().mean() < 2 * tolerance


def test_the_residual_kernels_gradient_agrees_with_finite_differences():
    batch, _, _ = one_series(50)
    blocks, parameters = Blocks.of(batch).compressed(), PARAMETERS.clone().requires_grad_()
    covariance = blocks.covariance(parameters)
    covariance.backward(covariance_gradient(blocks, blocks.inverse_roots(covariance.detach()), batch.y[None]))
    for step, gradient in zip(1e-5 * torch.eye(7), parameters.grad[0], strict=True):
        difference = log_density(batch, PARAMETERS - step) - log_density(batch, PARAMETERS + step)
        assert gradient.item() == pytest.approx(difference.item() / 2e-5, abs=1e-5)


@pytest.mark.parametrize("lag", [0.0, 0.1, 0.7])
def test_the_spectrum_integrates_to_the_covariance(lag):
    frequencies = torch.linspace(0, 2000, 400_001)
    integral = scipy.integrate.trapezoid(
        residual_spectrum(PARAMETERS[0], frequencies) * (frequencies * lag).cos(), frequencies
    )
    assert integral == pytest.approx(residual_covariance(PARAMETERS[0], torch.tensor(lag)).item(), abs=1e-5)


def test_kriging_agrees_with_dense_conditioning(result):
    shared, batch = result.fitted.shared, result.fitted.collection.batch(torch.tensor([0]), 16)
    batch = batch.without(torch.arange(16) % 3 != 0)  # Six points, all of which are neighbours of any query.
    x, y, queries = (
        batch.x[batch.seen],
        batch.y[batch.seen],
        Points(torch.linspace(-1.1, 1.1, 7), torch.zeros(7).long()),
    )

    def kernel(a, b):
        return residual_covariance(shared.residual_parameters[0], (a[:, None] - b).abs())

    weights = kernel(queries.x, x) @ (kernel(x, x) + shared.noise * torch.eye(6)).inverse()
    covariance, kriging = kernel(queries.x, queries.x) - weights @ kernel(x, queries.x), krige(shared, batch, queries)
    torch.testing.assert_close(kriging(batch.y.flatten()[None, kriging.places])[0], weights @ y)
    torch.testing.assert_close(kriging.variance, covariance.diagonal())
    torch.testing.assert_close(error_covariance(shared, kriging, queries), covariance)


def test_kriging_answers_each_series_as_if_alone_however_unevenly_they_are_asked(result):
    shared, batch = result.fitted.shared, result.fitted.collection.batch(torch.arange(4))
    rows = torch.tensor([2] * 20 + [0, 3, 3, 1] + [2] * 17)
    queries = Points(torch.linspace(-1.1, 1.1, len(rows)), rows)
    together = krige(shared, batch, queries)
    y = batch.y.flatten()[None, together.places]
    assert len(together.weights) > 4
    torch.testing.assert_close(together(y), y @ together.matrix().T)
    for row in range(4):
        alone = krige(shared, batch, queries.take(rows == row))
        torch.testing.assert_close(together(y)[:, rows == row], alone(batch.y.flatten()[None, alone.places]))
        torch.testing.assert_close(together.variance[rows == row], alone.variance)


def test_energy_is_the_dense_density_with_the_position_integrated_out(result):
    shared = result.fitted.shared
    centres, shares = torch.cat([shared.centres, 0.98 * shared.centres]), torch.tensor([0.3, 0.7])
    shared = replace(shared, doubt=0 * shared.doubt, centres=centres, shares=shares)
    batch = result.fitted.collection.batch(torch.tensor([2]), 16)
    problem = newton.Problem(batch, Whitener.of(batch, shared.residual_parameters), torch.full((1, 1, 1), 1.7))
    v, x = 0.3 * torch.randn(2, shared.drift.size), batch.x.flatten()
    trial, exact = newton.evaluate(shared, problem, (v @ shared.drift.root.T)[:, None]), []
    for times, own in zip(trial.times.flatten(1), v, strict=True):
        basis = shared.spline.basis(times)
        curves, sizes = basis @ shared.mean[0].T, (basis @ shared.profile[0]).exp()
        residual = residual_covariance(shared.residual_parameters[0], (x[:, None] - x).abs())
        residual = residual + shared.residual_parameters[0, NOISE].exp() * torch.eye(16)
        covariance = curves @ shared.within @ curves.T + 1.7 * sizes.outer(sizes) * residual
        each = torch.distributions.MultivariateNormal(centres @ curves.T, covariance).log_prob(batch.y.flatten())
        density = (each + shares.log()).logsumexp(0)
        exact.append((0.5 * own.square().sum() - density).item())
    assert trial.energy.diff(dim=0).item() == pytest.approx(np.diff(exact)[0], abs=1e-6)


def test_widening_scales_the_variance_and_far_tails_bound_the_cost_of_a_miss():
    mixture = Mixture(torch.rand(5, 3).softmax(0), torch.randn(5, 3), torch.rand(5, 3))
    mean, variance = mixture.moments()
    changed = with_far_tails(widened(mixture, torch.tensor(2.5), torch.tensor(0.1)))
    torch.testing.assert_close(changed.moments(), (mean, 2.5 * variance + 0.1))
    torch.testing.assert_close(changed.weights.sum(0), torch.ones(3))
    assert (changed.log_prob(mean + 300 * variance.sqrt()) > -40).all()


def test_sharing_windows_changes_no_whitener():
    generator = np.random.default_rng(0)
    values = generator.normal(size=(5, 70, 2))
    values[0, 50:], values[1, 20:30, 1], values[2, 40, 0] = np.nan, np.nan, 1000
    noise = np.where(np.arange(5)[:, None, None] == 3, generator.random(values.shape), 0.1)
    records = reading.read(np.arange(70), values, None, None, noise, [0, 0, 1, 1, 2])
    batch = collect(records, torch.device("cpu"))[1].batch(torch.arange(3))
    blocks, parameters = Blocks.of(batch), torch.cat([PARAMETERS, PARAMETERS - 0.5])
    each = Whitener.from_roots(blocks, blocks.inverse_roots(blocks.covariance(parameters)))
    torch.testing.assert_close(Whitener.of(batch, parameters), each)
