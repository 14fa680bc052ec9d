import gpytorch
import numpy as np
import pytest
import torch
from gpytorch.kernels import MaternKernel, PeriodicKernel, RBFKernel, ScaleKernel
from hypothesis import given, settings
from hypothesis import strategies as st

from amtgp import FlowWarp, MonotonicGP
from amtgp.inference.drift import Drift, inducing_points
from amtgp.kernels.spline import Spline
from amtgp.warps.flow import SOLVERS, flow
from amtgp.warps.table import WarpTable

pytestmark = pytest.mark.usefixtures("double")


def scaled(kernel, variance, lengthscale):
    return ScaleKernel(kernel.initialize(lengthscale=lengthscale)).initialize(outputscale=variance)


@pytest.mark.parametrize(("solver", "order"), [("euler", 1), ("midpoint", 2), ("heun3", 3), ("rk4", 4)])
def test_solvers_have_their_order(solver, order):
    knots = torch.linspace(-1, 1, 21)
    errors = [
        (flow(knots, -0.8 * knots[None], solver=solver, steps=n).values - knots * np.exp(-0.8)).abs().max()
        for n in (8, 16)
    ]
    assert (errors[0] / errors[1]).log2() == pytest.approx(order, abs=0.1)


@pytest.mark.parametrize("solver", ["rk4", "dopri5"])
def test_flow_of_a_sine_has_its_closed_form(solver):
    knots = torch.linspace(-3.14, 3.14, 1201)
    exact = 2 * ((knots / 2).tan() * np.e).atan()
    torch.testing.assert_close(flow(knots, knots.sin()[None], solver=solver).values, exact, atol=2e-3, rtol=0)


def test_drift_that_varies_with_tau_has_its_closed_form():
    knots = torch.linspace(-1, 1, 21)
    drift = torch.stack([-0.2 * knots, -1.0 * knots, -0.4 * knots])  # The rate is piecewise linear, with mean 0.65.
    torch.testing.assert_close(flow(knots, drift, steps=8).values, knots * np.exp(-0.65), atol=1e-5, rtol=0)


@pytest.mark.parametrize("kernel", [MaternKernel(1.5), RBFKernel() + PeriodicKernel()])
def test_pathwise_draws_have_the_sparse_posteriors_moments(kernel):
    warp = FlowWarp(2, (0, 1), kernel=kernel, inducing_points=3, num_knots=7).requires_grad_(False)
    warp.variational_mean.normal_()
    factor = warp.variational_root.normal_().tril()
    draws = warp.drift(torch.randn(60_000, 2, warp.num_normals))[:, :, 0]
    inducing, knots = warp.inducing_points, warp.knots
    features = torch.linalg.solve(
        torch.linalg.cholesky(kernel(inducing).to_dense()), kernel(inducing, knots).to_dense()
    ).T
    for j in range(2):
        covariance = kernel(knots).to_dense() + features @ (factor[j] @ factor[j].T - torch.eye(3)) @ features.T
        torch.testing.assert_close(draws[:, j].mean(0), features @ warp.variational_mean[j], atol=0.04, rtol=0)
        torch.testing.assert_close(draws[:, j].T.cov(), covariance, atol=0.03 * covariance.max(), rtol=0)


def test_slices_of_a_varying_drift_are_correlated_as_stated():
    warp = FlowWarp(1, (0, 1), kernel=RBFKernel(), inducing_points=3, num_knots=5, num_slices=3).requires_grad_(False)
    warp.variational_root.copy_(torch.eye(9))
    draws = warp.drift(torch.randn(40_000, 1, warp.num_normals))[:, 0, :, 2]
    torch.testing.assert_close(draws.T.cov()[0], (-0.5 * torch.arange(3.0) ** 2).exp(), atol=0.03, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("solver", "steps"), [("rk4", None), ("euler", 1), ("rk4", 2), ("midpoint", 9)])
def test_a_violent_drift_never_folds(dtype, solver, steps):
    warp = FlowWarp(1, (0, 1), kernel=scaled(RBFKernel(), 1.0, 0.05), solver=solver, steps=steps).to(dtype)
    with torch.no_grad():
        warp.variational_root.copy_(torch.eye(12))
        images = warp(torch.linspace(-2, 3, 2001, dtype=dtype), 100)
    assert images.shape == (100, 1, 2001)
    assert (images.diff() >= 0).all()
    assert images.std(0).mean() > 0.05


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 1000), st.floats(1e-3, 0.3), st.floats(0.05, 1), st.sampled_from(SOLVERS[:5]))
def test_warps_increase_and_invert(seed, spread, lengthscale, solver):
    warp = FlowWarp(3, (0, 1), kernel=scaled(MaternKernel(), spread**2, lengthscale), solver=solver).double()
    table, x = warp.sample(2, torch.Generator().manual_seed(seed)), torch.linspace(-1, 2, 50, dtype=torch.float64)
    assert (table(x).diff() > 0).all()
    torch.testing.assert_close(table.inverse(table(x)), x.expand(2, 3, -1), atol=1e-8, rtol=0)
    which = torch.arange(50) % 3
    torch.testing.assert_close(table.each(which, x), table(x)[:, which, torch.arange(50)])
    torch.testing.assert_close(table.each_inverse(which, table.each(which, x)), x.expand(2, -1), atol=1e-8, rtol=0)


def test_table_is_linear_beyond_its_knots():
    table = WarpTable(torch.tensor([0.0, 1, 2]), torch.tensor([0.0, 2, 3]))
    assert table(torch.tensor([-1.0, 0.5, 5])).tolist() == [-2, 1, 6]


def test_spline_meets_its_values_and_reproduces_lines():
    spline, values = Spline(torch.tensor([0, 0.1, 0.5, 0.6, 2.0])), torch.randn(5, 1)
    t = torch.linspace(0.01, 1.99, 40).requires_grad_()
    torch.testing.assert_close(spline.taps(spline.nodes).read(values), values)
    torch.testing.assert_close(spline.basis(t) @ spline.nodes, t)
    (slope,) = torch.autograd.grad(spline.taps(t).read(values).sum(), t)
    torch.testing.assert_close(spline.slope_taps(t).read(values)[:, 0], slope)


def test_sensitivity_agrees_with_automatic_differentiation():
    nodes = inducing_points(torch.zeros(()))
    drift = Drift(scaled(MaternKernel(), 0.01, 0.5)(nodes).to_dense().detach(), nodes)
    v = torch.randn(len(nodes))
    exact = torch.autograd.functional.jacobian(lambda v: drift.warps(drift.root @ v).values, v)[16:-16]
    assert (drift.sensitivity(drift.path(drift.root @ v))[16:-16] - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize("sign", [1, -1])
def test_monotonic_gp_recovers_a_curve_with_the_stock_elbo(sign):
    x = torch.linspace(0, 10, 60)
    truth = sign * (x / 5 + torch.tanh(x - 4))
    model, likelihood = (
        MonotonicGP((0, 10), (-sign, 3 * sign), num_samples=8, steps=3),
        gpytorch.likelihoods.GaussianLikelihood(),
    )
    likelihood.noise, y = 0.05, truth + 0.1 * torch.randn(60)
    elbo = gpytorch.mlls.VariationalELBO(likelihood, model, num_data=60)
    optimiser = torch.optim.Adam(elbo.parameters(), 0.04)
    for _ in range(200):
        optimiser.zero_grad()
        (-elbo(model(x), y).mean()).backward()
        optimiser.step()
    draws = model.sample(x, 200).detach()
    assert (sign * draws.diff() > 0).all()
    assert (draws.mean(0) - truth).square().mean().sqrt() < 0.08
    assert ((draws.mean(0) - truth).abs() < 2.5 * draws.std(0)).double().mean() > 0.8
    assert torch.equal(model.eval()(x).mean, model(x).mean)


@pytest.mark.parametrize(
    ("options", "message"), [({"solver": "rk5"}, "solver"), ({"bounds": (1, 1)}, "bounds"), ({"steps": 0}, "steps")]
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        FlowWarp(**{"num_warps": 2, "bounds": (0, 1)} | options)
