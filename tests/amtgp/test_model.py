import copy
import pickle

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch.likelihoods import GaussianLikelihood, StudentTLikelihood, _OneDimensionalLikelihood
from gpytorch.mlls import VariationalELBO
from torch.distributions import MultivariateNormal, Poisson, kl_divergence
from torch.utils.data import DataLoader, TensorDataset

import amtgp
from amtgp import AlignedMTGP, SeriesLikelihood
from amtgp.inference import statistics, template
from amtgp.kernels.covariances import template_covariance

pytestmark = pytest.mark.usefixtures("double")


def disturbed(**options):
    """A small model away from its starting values, with fixed draws."""
    model = AlignedMTGP(3, (0, 1), inducing_times=6, inducing_sites=4, num_samples=2, jitter=1e-12, **options)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model.eval()


def ragged(size, channels=1):
    columns = [torch.rand(size), *[torch.randint(channels, (size,))] * (channels > 1), torch.randint(5, (size,)) // 2]
    return torch.stack(columns, 1), torch.randn(size)


def standard_kl(mean, factor):
    posterior = MultivariateNormal(mean, factor.tril() @ factor.tril().mT)
    return kl_divergence(posterior, MultivariateNormal(0 * mean, torch.eye(mean.shape[-1]))).sum()


@pytest.mark.parametrize(("size", "channels"), [(10, 1), (1000, 1), (17, 2)])
def test_each_term_of_the_bound_equals_dense_algebra(size, channels):
    model, (x, y) = disturbed(num_channels=channels), ragged(size, channels)
    kernel, strategy, likelihood = model.covar_module, model.variational_strategy, SeriesLikelihood(3, channels)
    kernel.latents.coupling.data.zero_()
    likelihood.noise = noise = 0.1 + torch.rand(3, channels)
    data_term, kl_term, _ = VariationalELBO(likelihood, model, size, combine_terms=False)(model(x), y, inputs=x)

    q, channel = strategy._variational_distribution, x[:, 1].long() * (channels > 1)
    inducing = torch.linalg.cholesky(kernel.product(strategy.inducing_points).to_dense())
    for draw, points in enumerate(kernel.embed(x[:, [0, -1]], model.fixed_normals(2))):
        features = torch.linalg.solve(inducing, kernel.product(strategy.inducing_points, points).to_dense()).T
        spread = (features[:, None] @ q.chol_variational_covar.tril()[channel])[:, 0]
        mean, prior = (features * q.variational_mean[channel]).sum(1), kernel.product(points).to_dense()
        covariance = (prior - features @ features.T + spread @ spread.T) * (channel[:, None] == channel)
        own = noise[x[:, -1].long(), channel]
        expected = -0.5 * (((y - mean).square() + covariance.diagonal()) / own + (2 * np.pi * own).log())
        torch.testing.assert_close(data_term[draw], expected.mean(), atol=1e-6, rtol=0)
        torch.testing.assert_close(model(x).covariance_matrix[draw], covariance, atol=1e-6, rtol=0)
    kl = standard_kl(q.variational_mean, q.chol_variational_covar)
    kl = kl + sum(standard_kl(part.variational_mean, part.variational_root) for part in (kernel.warp, kernel.latents))
    torch.testing.assert_close(kl_term, kl / size)


def test_coupled_positions_have_the_joint_kl():
    kernel = disturbed().covar_module
    warp, latents = kernel.warp, kernel.latents
    top = torch.nn.functional.pad(warp.variational_root.tril(), (0, 2))
    factor = torch.cat([top, torch.cat([latents.coupling, latents.variational_root.tril()], -1)], 1)
    torch.testing.assert_close(
        kernel.kl_divergence(), standard_kl(torch.cat([warp.variational_mean, latents.variational_mean], 1), factor)
    )


@pytest.mark.parametrize("warp", ["flow", "map", "none"])
def test_shuffled_minibatch_bounds_average_to_the_full_one(warp):
    model, (x, y) = disturbed(warp=warp), ragged(60)
    elbo = VariationalELBO(GaussianLikelihood(), model, 60)
    parts = [elbo(model(xs), ys).mean() for xs, ys in DataLoader(TensorDataset(x, y), 5, shuffle=True)]
    torch.testing.assert_close(torch.stack(parts).mean(), elbo(model(x), y).mean())


def test_fresh_draws_have_the_law_of_the_fixed_ones_and_a_group_shares_its_warp():
    model, x = disturbed(warp_group=[0, 1, 0]), torch.tensor([[0.3, 0], [0.3, 1], [0.3, 2]])
    fresh, fixed = (model.covar_module.embed(x, normals) for normals in (4000, model.fixed_normals(4000)))
    torch.testing.assert_close(fresh.flatten(1).T.cov(), fixed.flatten(1).T.cov(), atol=0.005, rtol=0)
    assert torch.equal(fresh[:, 0, -1], fresh[:, 2, -1])
    assert not torch.equal(fresh[:, 0, -1], fresh[:, 1, -1])


def test_gradients_agree_with_finite_differences():
    model, (x, y) = disturbed(), ragged(30)
    elbo = VariationalELBO(GaussianLikelihood(), model, 30)
    elbo(model(x), y).mean().backward()
    for name, parameter in elbo.named_parameters():
        direction, values = torch.randn_like(parameter), []
        for step in (1e-6, -2e-6, 1e-6):
            parameter.data += step * direction
            values.append(elbo(model(x), y).mean().item())
        assert (values[0] - values[1]) / 2e-6 == pytest.approx(
            (parameter.grad * direction).sum().item(), rel=1e-3, abs=1e-7
        ), name


@pytest.mark.parametrize("warp", ["flow", "map", "none"])
def test_the_two_training_routes_give_the_same_bound(frame, warp):
    result = amtgp.fit("x", "y", task="task", data=frame, residual=False, warp=warp)
    model, (x, y), shared = result.model, result.model_data(), result.fitted.shared
    elbo = VariationalELBO(result.likelihood, model, len(y))
    stock = elbo(model(x), y, inputs=x).mean()

    problem = result.fitted.problem(torch.arange(8))
    padded = torch.stack([problem.batch.x, torch.arange(8.0).view(8, 1, 1, 1).expand_as(problem.batch.x)], -1)
    embedded = model.covar_module.embed(padded, model.fixed_normals(model.num_samples)).detach()
    times, latent = embedded[..., -1], embedded[..., 0, 0, :-1]
    weights = problem.scale.rsqrt().unsqueeze(-1).expand_as(times)
    sums = statistics.gather(
        shared.spline, problem, statistics.Draws(times, weights, latent, (0 * latent).diag_embed())
    )
    mean, covariance = shared.mean.flatten(), shared.covariance.reshape(sums.precision[0].shape)
    expected = sums.constant + sums.shift[0] @ mean - 0.5 * (sums.precision[0] * (covariance + mean.outer(mean))).sum()
    assert stock.item() == pytest.approx(
        ((expected - model.variational_strategy.kl_divergence()) / len(y)).item(), abs=1e-5
    )

    # The closed form that fit uses is the most that any q(h) reaches, and the fit's own q(h) is close to it.
    best = template.solve(sums, template_covariance(shared.template_parameters, shared.nodes))[2]
    assert 0 <= (best - model.covar_module.kl_divergence()) / len(y) - stock < 0.15
    assert elbo(model(x, num_samples=64), y, inputs=x).mean().item() == pytest.approx(result.history[-1], abs=0.15)


class Counts(_OneDimensionalLikelihood):
    def forward(self, function_samples):
        return Poisson((function_samples + 3).exp())


@pytest.mark.parametrize(("kind", "natural"), [("gaussian", True), ("student", False), ("poisson", False)])
def test_own_loop_finds_known_shifts(kind, natural):
    shifts, times = torch.tensor([-0.05, 0.0, 0.05]), torch.linspace(0, 1, 60)
    x, f = torch.cartesian_prod(torch.arange(3.0), times).flip(1), (9 * (times + shifts[:, None])).sin().flatten()
    y = torch.poisson((f + 3).exp()) if kind == "poisson" else f + 0.05 * torch.randn(180)
    y[::23] += 5 * (kind == "student")
    likelihood = {"gaussian": GaussianLikelihood, "student": StudentTLikelihood, "poisson": Counts}[kind]()
    if kind != "poisson":
        likelihood.noise = 0.03
    model = AlignedMTGP(3, (0, 1), inducing_times=12, inducing_sites=2, natural=natural)
    elbo = gpytorch.mlls.DeepApproximateMLL(VariationalELBO(likelihood, model, 180))
    optimisers = [
        torch.optim.Adam(
            [*(model.hyperparameters() if natural else model.parameters()), *likelihood.parameters()], 0.03
        )
    ]
    optimisers += [gpytorch.optim.NGD(model.variational_parameters(), 180, 0.1)] if natural else []
    for _ in range(50 if natural else 100):
        for xs, ys in DataLoader(TensorDataset(x, y), 90, shuffle=True):
            elbo.zero_grad()
            (-elbo(model(xs), ys)).backward()
            for optimiser in optimisers:
                optimiser.step()
    warped = model.eval().warp(x, 32).mean(0).view(3, 60)
    assert (warped[2] - warped[0]).mean().item() == pytest.approx(0.1, abs=0.03)
    assert (model(x, num_samples=32).mean.mean(0) - f).square().mean().sqrt() < 0.12


def test_copies_and_state_dicts_predict_alike():
    model, (x, y) = disturbed(), ragged(12)
    VariationalELBO(GaussianLikelihood(), model.train(), 12)(model(x), y).mean().backward()
    loaded = disturbed()
    loaded.load_state_dict(model.state_dict())
    expected = model.eval()(x)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), loaded):
        assert torch.equal(other(x).variance, expected.variance)
    torch.testing.assert_close(model.float()(x.float()).mean, expected.mean.float(), atol=1e-3, rtol=0)


def test_priors_count_once_and_constraints_hold():
    prior, bounded = gpytorch.priors.LogNormalPrior(0.0, 1.0), gpytorch.constraints.Interval(0.2, 0.3)
    kernels = [gpytorch.kernels.RBFKernel(lengthscale_prior=prior, lengthscale_constraint=bounded) for _ in range(3)]
    model = AlignedMTGP(
        3, (0, 1), time_kernel=kernels[0], task_kernel=kernels[1], warp=amtgp.FlowWarp(3, (0, 1), kernel=kernels[2])
    )
    likelihood, (x, y) = SeriesLikelihood(3, noise_prior=prior, noise_constraint=bounded), ragged(10)
    log_prior = VariationalELBO(likelihood, model, 10, combine_terms=False)(model(x), y, inputs=x)[2]
    torch.testing.assert_close(log_prior[0], 6 * prior.log_prob(torch.tensor(0.25)) / 10)


def test_two_equal_inducing_points_do_no_harm():
    x, _ = ragged(9)
    equal, distinct = (AlignedMTGP(3, (0, 1), inducing_times=torch.tensor(t)) for t in ([0, 0.5, 0.5, 1], [0, 0.5, 1]))
    torch.testing.assert_close(equal.eval()(x).variance, distinct.eval()(x).variance)


def test_wrong_inputs_are_named():
    model, (x, y) = disturbed(), ragged(5)
    with pytest.raises(ValueError, match="columns time, task"):
        model(x[:, 0])
    with pytest.raises(ValueError, match="inputs=x"):
        SeriesLikelihood(3).expected_log_prob(y, model(x))
    with pytest.raises(ValueError, match="'flow', 'map', 'none'"):
        AlignedMTGP(3, (0, 1), warp="dtw")
