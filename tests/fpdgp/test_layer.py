import copy
import pickle

import gpytorch
import pytest
import torch
from torch.testing import assert_close

import fpdgp
from fpdgp import FPDTransfer


def source(x):
    return x.sum(-1).sin()


def update(mean, covariance, rows, values, noise):
    """Equations 15 and 18 as printed: condition a Gaussian on noisy values of some of its entries."""
    gain = covariance[:, rows] @ (covariance[rows, rows] + noise * torch.eye(len(values)).double()).inverse()
    return mean + gain @ (values - mean[rows]), covariance - gain @ covariance[rows]


def algorithm_1(model, inputs, queries):
    (x,), y, noise = model.train_inputs, model.train_targets, model.likelihood.noise
    prior = model.forward(torch.cat([x, inputs, queries]))
    learnt = update(prior.mean, prior.covariance_matrix, slice(len(x)), y, noise)
    mean, covariance = update(*learnt, slice(len(x), -len(queries)), source(inputs), noise)
    return mean[-len(queries) :], covariance[-len(queries) :, -len(queries) :]


@pytest.fixture
def model(models, rand):
    x = 4 * rand(15, 2)
    return models.Exact(x, 2 * source(x) + 0.2 * rand(15))


@pytest.mark.parametrize(("points", "transfers"), [(7, 11), (800, 11), (801, 11), (11, 801)])
def test_original_is_algorithm_1_on_both_sides_of_800_points(models, rand, points, transfers):
    x, inputs, queries = 4 * rand(points, 3), 4 * rand(transfers, 3), 4 * rand(5, 3)
    kernel = gpytorch.kernels.MaternKernel(ard_num_dims=3) + gpytorch.kernels.LinearKernel()
    model = models.Exact(x, x[:, 0].cos(), kernel, noise=2e-4)
    # GPyTorch's own default; importing BoTorch raises it for the whole process.
    with torch.no_grad(), gpytorch.settings.max_cholesky_size(800), gpytorch.settings.fast_computations():
        answer = FPDTransfer(model, source, inputs=inputs, method="original")(queries)
        assert_close((answer.mean, answer.covariance_matrix), algorithm_1(model, inputs, queries), rtol=0, atol=1e-6)


@pytest.mark.parametrize("method", ["original", "robust"])
def test_a_variational_target_at_its_optimum_equals_the_exact_one(models, method):
    x, inputs, queries = (torch.linspace(0, 6, size).double()[:, None] for size in (9, 6, 13))
    y = source(x) + 0.1 * x[:, 0].cos()
    exact, sparse = models.Exact(x, y), models.Variational(x)
    elbo = gpytorch.mlls.VariationalELBO(exact.likelihood, sparse, len(y))
    sparse.ascend(lambda: elbo(sparse(x), y), len(y))
    options = {"inputs": inputs, "method": method}
    found = FPDTransfer(sparse, source, likelihood=exact.likelihood, data=(x, y), **options)(queries)
    expected = FPDTransfer(exact, source, **options)(queries)
    assert_close((found.mean, found.covariance_matrix), (expected.mean, expected.covariance_matrix), rtol=0, atol=1e-4)


def test_robust_without_a_source_is_the_model(model, rand):
    layer, queries = FPDTransfer(model, None), rand(6, 2)
    assert_close(layer(queries).mean, model(queries).mean)
    assert_close(layer(queries).covariance_matrix, model(queries).covariance_matrix)
    marginal = model.likelihood(model.forward(*model.train_inputs))
    assert_close(layer.log_evidence(), marginal.log_prob(model.train_targets))


@pytest.mark.parametrize("method", ["original", "robust"])
@pytest.mark.parametrize("kind", ["torch", "black box", "model"])
def test_gradients_match_finite_differences(models, model, rand, method, kind):
    known = 4 * rand(20, 2)
    given = {"torch": source, "black box": lambda x: source(x.detach()), "model": models.Exact(known, source(known))}
    layer = FPDTransfer(model, given[kind], inputs=known[:9], method=method)
    x, direction, raw = (4 * rand(3, 2)).requires_grad_(), rand(3, 2), model.kernel.base_kernel.raw_lengthscale

    def value(step):
        raw.data += step
        answer = layer(x + step * direction)
        total = answer.mean.sum() + answer.covariance_matrix.sum()
        raw.data = raw.data - step
        return total

    by_x, by_raw = torch.autograd.grad(value(0), [x, raw])
    with torch.no_grad():
        assert_close((by_x * direction).sum() + by_raw.sum(), (value(1e-5) - value(-1e-5)) / 2e-5, rtol=1e-3, atol=0)


def test_batches_and_lazy_covariances_agree_with_one_call(model, rand):
    layer, x = FPDTransfer(model, source), rand(1100, 2)
    small, large, batched = layer(x[:24]), layer(x), layer(x[:24].reshape(2, 4, 3, 2))
    assert_close(large.mean[:24], small.mean)
    assert_close(large.variance[:24], small.variance)
    assert_close(large.lazy_covariance_matrix[:5, 5:24].to_dense(), small.covariance_matrix[:5, 5:])
    assert_close(batched.covariance_matrix[1, 2], small.covariance_matrix[18:21, 18:21])


def test_model_and_source_are_left_unchanged(models, model, rand):
    other = models.Exact(rand(9, 2), rand(9)).float().train()
    before = copy.deepcopy([model.state_dict(), other.state_dict()])
    FPDTransfer(model, other)(rand(4, 2)).mean.sum().backward()
    assert_close([model.state_dict(), other.state_dict()], before, rtol=0, atol=0)
    assert (model.training, other.training) == (False, True)
    assert all(parameter.requires_grad and parameter.grad is None for parameter in other.parameters())


def test_training_on_the_evidence_finds_the_noise(models, rand):
    x = 6 * rand(40, 1)
    y = 3 * (4 * x[:, 0]).sin() + 0.3 * torch.special.ndtri(rand(40))
    layer = FPDTransfer(models.Exact(x, y, noise=2.0), lambda x: (4 * x).sin())
    optimiser = torch.optim.Adam([layer.likelihood.raw_noise], lr=0.4, betas=(0.5, 0.9))
    for _ in range(15):
        optimiser.zero_grad()
        (-layer.log_evidence()).backward()
        optimiser.step()
    assert layer.likelihood.noise.sqrt().item() == pytest.approx(0.3, rel=0.3)


@pytest.mark.parametrize("method", ["original", "robust"])
def test_state_dict_copies_and_types(models, model, rand, method):
    known, x = 4 * rand(20, 2), rand(4, 2)
    other = models.Exact(known, source(known))
    layer = FPDTransfer(model, other, inputs=known, method=method)
    fresh = FPDTransfer(copy.deepcopy(model), other, inputs=known + 1, method=method)
    model.kernel.base_kernel.lengthscale = 1.7
    expected = layer(x.requires_grad_()).mean
    expected.sum().backward()
    assert not torch.allclose(fresh(x).mean, expected)
    fresh.load_state_dict(layer.state_dict())
    for twin in (fresh, copy.deepcopy(layer)):
        assert_close(twin(x).mean, expected)
    assert_close(layer.to(torch.float32)(x.float()).mean, expected.float(), rtol=0, atol=1e-3)


def test_a_prior_on_the_noise_is_counted_once(model):
    model.likelihood.register_prior("noise_prior", gpytorch.priors.GammaPrior(2, 1), "noise")
    assert len(list(FPDTransfer(model, source, likelihood=model.likelihood).named_priors())) == 1


def test_a_layer_over_a_portable_source_pickles(rand):
    from benchmarks.transfer_methods import FixedGP, Task

    x = rand(5, 1)
    layer = FPDTransfer(FixedGP(Task(x, source(x), 0.1)), fpdgp.tabulate(source, rand(9, 1)), method="original")
    assert_close(pickle.loads(pickle.dumps(layer))(x).mean, layer(x).mean)


@pytest.mark.parametrize("points", [0, 1, 2])
@pytest.mark.parametrize("method", ["original", "robust"])
def test_tiny_targets_lean_towards_the_source(models, points, method):
    inputs = torch.linspace(0, 12, 30).double()[:, None]
    x = inputs[[3, 12][:points]]
    model = models.Exact(x, source(x)) if points else models.Exact(None, None)
    answer = FPDTransfer(model, source, inputs=inputs, method=method)(inputs)
    error = answer.mean - source(inputs)
    assert error.norm() < 0.85 * (model(inputs + 1e-9).mean - source(inputs)).norm()
    assert (error.abs() < 2 * answer.stddev).all()


def test_misuse_is_named(models, model, rand):
    with pytest.raises(ValueError, match="needs inputs="):
        FPDTransfer(model, source, method="original")
    with pytest.raises(ValueError, match="'robust' or 'original'"):
        FPDTransfer(model, source, method="fpd")
    with pytest.raises(ValueError, match=r"pass data=\(x, y\)"):
        FPDTransfer(models.Variational(rand(3, 2)), source, likelihood=model.likelihood)
    with pytest.raises(TypeError, match="FPDTerm"):
        FPDTransfer(models.Variational(rand(3, 2)), source, method="original")
    with pytest.raises(ValueError, match="expected 2 input column"):
        FPDTransfer(model, source)(rand(4, 3))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_gpu_agrees_with_the_cpu(model, rand):
    layer, x = FPDTransfer(model, source, inputs=rand(9, 2)), rand(4, 2)
    expected = layer(x).covariance_matrix
    assert_close(layer.to("cuda")(x.cuda()).covariance_matrix, expected.cuda())
