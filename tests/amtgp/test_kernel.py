import unittest

import gpytorch
import pytest
import torch
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel
from gpytorch.test.base_kernel_test_case import BaseKernelTestCase

from amtgp import AlignedMultitaskKernel, FlowWarp, SeriesLikelihood


def inputs(*shape, columns=2):
    """Every column is a valid task, since the stock tests pick any as the last; the first is any time."""
    values = torch.randint(3, (*shape, columns)).float()
    values[..., 0] = torch.rand(shape)
    return values


class TestStockCases(unittest.TestCase, BaseKernelTestCase):
    def create_kernel_no_ard(self, batch_shape=torch.Size(), ard_num_dims=None, **options):  # noqa: B008
        time_kernel = RBFKernel(batch_shape=batch_shape, ard_num_dims=ard_num_dims)
        kernel = AlignedMultitaskKernel(3, FlowWarp(3, (0, 2), steps=4), time_kernel=time_kernel, **options)
        kernel.resample(torch.Generator().manual_seed(0))
        return kernel

    def create_kernel_ard(self, num_dims, **options):
        return self.create_kernel_no_ard(ard_num_dims=num_dims - 1, **options)

    def create_data_no_batch(self):
        return inputs(50, columns=10)

    def create_data_single_batch(self):
        return inputs(2, 3)

    def create_data_double_batch(self):
        return inputs(3, 2, 50)


@pytest.mark.usefixtures("double")
def test_kernel_is_the_product_on_positions_and_warped_times():
    warp = FlowWarp(2, (0, 1))
    kernel = AlignedMultitaskKernel(3, warp, time_kernel=MaternKernel(0.5), warp_group=[1, 0, 1])
    warp.variational_mean.data.normal_()
    x = inputs(7).double()
    task = x[:, 1].long()
    t = warp.table(torch.zeros(2, warp.num_normals))(x[:, 0])[torch.tensor([1, 0, 1])[task], torch.arange(7)]
    z, length = kernel.latents.variational_mean[task], kernel.time_kernel.lengthscale
    expected = (-(t[:, None] - t).abs() / length - 0.5 * (torch.cdist(z, z) / length).square()).exp()
    torch.testing.assert_close(kernel(x).to_dense(), expected, atol=1e-6, rtol=0)
    kernel.resample()
    held = kernel(x).to_dense()
    assert (held - expected).abs().max() > 1e-3
    torch.testing.assert_close(kernel(x[:3], x[3:]).to_dense(), held[:3, 3:], atol=1e-6, rtol=0)


class Exact(gpytorch.models.ExactGP):
    def __init__(self, x, y, kernel):
        super().__init__(x, y, SeriesLikelihood(3))
        self.covar_module = ScaleKernel(kernel) + ScaleKernel(RBFKernel(active_dims=[0])).initialize(outputscale=0.01)

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(torch.zeros(len(x)), self.covar_module(x))


@pytest.mark.usefixtures("double")
def test_exact_gp_bound_holds_the_kl_and_finds_known_shifts():
    shifts, times = torch.tensor([-0.05, 0.0, 0.05]), torch.linspace(0, 1, 25)
    x = torch.cartesian_prod(torch.arange(3.0), times).flip(1)
    y = (9 * (times + shifts[:, None])).sin().flatten() + 0.03 * torch.randn(75)
    kernel = AlignedMultitaskKernel(3, FlowWarp(3, (0, 1)), time_kernel=RBFKernel().initialize(lengthscale=0.2))
    kernel.task_kernel.lengthscale = 5.0
    model = Exact(x, y, kernel)
    model.likelihood.noise = 0.02
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    dense = torch.distributions.MultivariateNormal(0 * y, model.covar_module(x).to_dense() + 0.02 * torch.eye(75))
    torch.testing.assert_close(75 * mll(model(x), y, x), dense.log_prob(y) - kernel.kl_divergence())
    optimiser = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(200):
        optimiser.zero_grad()
        kernel.resample()
        (-mll(model(x), y, x)).backward()
        optimiser.step()
    kernel.use_mean()
    warped = kernel.embed(x, kernel.normals)[0, :, -1].view(3, 25)
    assert (warped[2] - warped[0]).mean().item() == pytest.approx(0.1, abs=0.025)
    inner = x + torch.tensor([0.01, 0])
    assert (model.eval()(inner).mean - (9 * (times + 0.01 + shifts[:, None])).sin().flatten()).abs().mean() < 0.05


@pytest.mark.parametrize("task", [-1.0, 3.0, 0.5, float("nan")])
def test_a_task_that_does_not_exist_is_refused(task):
    with pytest.raises(ValueError, match="whole number from 0 to 2"):
        AlignedMultitaskKernel(3, None)(torch.tensor([[0.1, task]])).to_dense()
