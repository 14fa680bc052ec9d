import copy

import numpy as np
import pandas as pd
import pytest
import torch
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from gpytorch.distributions import MultivariateNormal
from sklearn.ensemble import RandomForestRegressor
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.linear_model import BayesianRidge, LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.distributions import Gamma, Normal, TransformedDistribution, transforms
from torch.testing import assert_close

import fpdgp

X = torch.linspace(0, 3, 5, dtype=torch.float64)[:, None]
MEAN, VARIANCE = X[:, 0].sin() + 2, X[:, 0] / 10 + 0.1
COVARIANCE = VARIANCE.diag() + 0.05
MEMBERS = np.random.default_rng(0).normal(size=(100, 5))


class Own:
    def belief(self, x, others):
        return fpdgp.Belief(x[:, 0].sin() + 2, x[:, 0] / 10 + 0.1)


def read(source, x=X):
    table = fpdgp.tabulate(source, x)
    return table.mean, table.spread


@pytest.mark.parametrize(
    ("source", "mean", "spread"),
    [
        (MEAN.tolist(), MEAN, 0 * MEAN),
        ((MEAN, VARIANCE), MEAN, VARIANCE),
        ((MEAN.numpy(), 0.5), MEAN, 0 * MEAN + 0.5),
        ((MEAN, COVARIANCE), MEAN, COVARIANCE),
        (MultivariateNormal(MEAN, COVARIANCE), MEAN, COVARIANCE),
        (Normal(MEAN, VARIANCE.sqrt()), MEAN, VARIANCE),
        (Gamma(MEAN, 2.0), MEAN / 2, MEAN / 4),
        (MEMBERS[:7], MEMBERS[:7].mean(0), MEMBERS[:7].var(0, ddof=1)),
        (MEMBERS, MEMBERS.mean(0), np.cov(MEMBERS.T)),
        (lambda x: np.sin(np.asarray(x)) + 2, MEAN, 0 * MEAN),
        (lambda x: Normal(x.sin() + 2, (x / 10 + 0.1).sqrt()), MEAN, VARIANCE),
        (Own(), MEAN, VARIANCE),
    ],
)
def test_each_kind_is_read_with_its_moments(source, mean, spread):
    assert_close(read(source), (torch.as_tensor(mean), torch.as_tensor(spread)))


def test_a_distribution_without_formulas_is_sampled():
    mean, variance = read(TransformedDistribution(Normal(MEAN, 0.3), transforms.ExpTransform()))
    exact = torch.distributions.LogNormal(MEAN, 0.3)
    assert_close(mean, exact.mean, rtol=0.03, atol=0)
    assert_close(variance, exact.variance, rtol=0.2, atol=0)


def test_models_answer_as_in_their_own_library(models):
    x = X + 0.2
    exact, process = models.Exact(X, MEAN), GaussianProcessRegressor(alpha=0.1, optimizer=None).fit(X, MEAN)
    assert_close(read(exact, x), (exact(x).mean, exact(x).covariance_matrix))
    assert_close(read(process, x), tuple(map(torch.tensor, process.predict(x, return_cov=True))))
    ridge = make_pipeline(StandardScaler(), BayesianRidge()).fit(X, MEAN)
    mean, deviation = map(torch.tensor, ridge.predict(x, return_std=True))
    assert_close(read(ridge, x), (mean, deviation.square()))
    single = SingleTaskGP(X, 100 * MEAN[:, None], input_transform=Normalize(1))
    posterior = single.posterior(x)
    for source in (single, posterior):
        assert_close(read(source, x), (posterior.mean[:, 0], posterior.distribution.covariance_matrix))


def test_a_gpytorch_source_is_exact_above_800_points(models, rand):
    x = 6 * rand(801, 1)
    model = models.Exact(x, x[:, 0].sin(), noise=2e-4)
    with torch.no_grad():
        cross, noisy = model.kernel(X, x).to_dense(), model.kernel(x).to_dense() + 2e-4 * torch.eye(801).double()
        expected = model.kernel(X).to_dense() - cross @ torch.linalg.solve(noisy, cross.T)
    assert_close(read(model)[1], expected, rtol=0, atol=1e-9)


def test_columns_reach_a_source_by_name(rand):
    frame = pd.DataFrame(rand(9, 3).numpy(), columns=["a", "b", "c"])
    linear = LinearRegression().fit(frame[["c", "a"]], frame.c - 2 * frame.a)
    table = fpdgp.tabulate(linear, frame)
    for source in (linear, table):
        assert_close(read(source, frame[["b", "c", "a"]])[0], torch.tensor((frame.c - 2 * frame.a).to_numpy()))


@pytest.mark.parametrize("kind", ["function", "with variance", "forest", "trees", "result", "values"])
def test_simulators_and_other_models_help(wave, alone, expert, kind):
    x = np.linspace(0, 10, 150)[:, None]
    forest = RandomForestRegressor(5, random_state=0).fit(x, wave.f(x))
    source = {
        "function": wave.f,
        "with variance": lambda x: (wave.f(x), np.full(len(x), 0.01)),
        "forest": forest,
        "trees": lambda x: [tree.predict(x[:, None]) for tree in forest.estimators_],
        "result": expert,
        "values": wave.f(x[::2]),
    }[kind]
    assert wave.error(fpdgp.fit(wave.x, wave.y, source=source, inputs=x[::2])) < 0.25 * wave.error(alone)


def test_a_standardised_botorch_model_in_other_units_helps_and_is_unchanged(wave, alone):
    x = torch.linspace(0, 10, 80, dtype=torch.float64)[:, None]
    model = SingleTaskGP(x, 1000 * torch.tensor(wave.f(x))[:, None] + 273, input_transform=Normalize(1))
    model.covar_module.lengthscale = 0.04
    before = copy.deepcopy(model.state_dict())
    result = fpdgp.fit(wave.x, wave.y, source=model)
    assert wave.error(result) < 0.2 * wave.error(alone)
    assert result.report().gain.item() == pytest.approx(1e-3, rel=0.1)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (lambda x: np.zeros(3), "one value for each of 12 points"),
        (lambda x: np.zeros((len(x), 2)), r"shape \(12, 2\)"),
        (lambda x: x * np.nan, "mean holds NaN"),
        (lambda x: (x, x + np.inf), "variance holds an infinity"),
        (lambda x: (x, -x), "negative variance"),
        (lambda x: (x, 2 - np.eye(len(x))), "not symmetric and positive"),
        (lambda x: {}["key"], "KeyError"),
        (LinearRegression().fit(np.eye(3), np.ones(3)), "3 features"),
        (LinearRegression(), "not fitted"),
        (fpdgp.tabulate(np.ones(3), np.eye(3)), "expected 3 input column"),
        ("model.safetensors", "fpdgp.load"),
        (np.ones(4), "give inputs="),
    ],
)
def test_a_bad_source_is_named_with_the_cause(wave, source, cause):
    with pytest.raises(fpdgp.SourceError, match=f"'faulty'.*{cause}"):
        fpdgp.fit(wave.x, wave.y, source={"sound": wave.f, "faulty": source})
