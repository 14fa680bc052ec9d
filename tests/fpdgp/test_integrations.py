import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from botorch import fit_gpytorch_mll
from botorch.acquisition import LogExpectedImprovement, qLogNoisyExpectedImprovement
from botorch.optim import optimize_acqf
from gpytorch.mlls import ExactMarginalLogLikelihood
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsRegressor
from sklearn.utils.estimator_checks import check_estimator
from torch.testing import assert_close

import fpdgp
from fpdgp.botorch import TransferGP
from fpdgp.sklearn import TransferRegressor

PEAK = torch.tensor([0.3, 0.7], dtype=torch.float64)


def bump(x):
    return (-8 * (x - PEAK).square().sum(-1, keepdim=True)).exp()


@pytest.fixture
def model(rand):
    x = rand(8, 2)
    model = TransferGP(x, bump(x), source=lambda x: 5 - 2 * bump(x.detach()).numpy())
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return model


def test_the_posterior_is_the_results_and_has_its_gradient(model, rand):
    x = rand(4, 3, 2)
    for noise in (False, True):
        posterior, prediction = model.posterior(x, observation_noise=noise), model.result.predict(x[2], noise=noise)
        assert_close((posterior.mean[2, :, 0], posterior.variance[2, :, 0]), (prediction.mean, prediction.variance))
    assert torch.autograd.gradcheck(lambda x: model.posterior(x).mean, x[:1].requires_grad_(), atol=1e-4)


@pytest.mark.parametrize("q", [1, 2])
def test_acquisition_finds_the_peak_that_the_source_shows(model, q):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        if q == 1:
            acquisition = LogExpectedImprovement(model, model.train_Y.max())
        else:
            acquisition = qLogNoisyExpectedImprovement(model, model.train_X)
        bounds = torch.tensor([[0.0, 0.0], [1.0, 1.0]]).double()
        found, _ = optimize_acqf(acquisition, bounds, q, num_restarts=2, raw_samples=16, options={"maxiter": 15})
    assert (found - PEAK).norm(dim=1).min() < 0.05


def test_copies_states_and_new_observations(model, rand):
    x = rand(3, 2)
    expected, fresh = model.posterior(x).mean, TransferGP(rand(8, 2), rand(8, 1), model.sources)
    assert not torch.allclose(fresh.posterior(x).mean, expected)
    fresh.load_state_dict(model.state_dict())
    assert_close([fresh.posterior(x).mean, copy.deepcopy(model).posterior(x).mean], [expected] * 2)
    assert_close(model.condition_on_observations(x, bump(x) + 0.1).train_Y[8:], bump(x) + 0.1)


def test_a_fitted_source_survives_cross_validation_and_pickling(wave):
    known, frame = pd.DataFrame({"t": np.linspace(0, 10, 300)}), pd.DataFrame({"t": wave.x})
    regressor = TransferRegressor(KNeighborsRegressor(2).fit(known, wave.f(known)))
    assert cross_val_score(regressor, frame, wave.y, cv=3, scoring="neg_root_mean_squared_error").min() > -0.15
    mean, deviation = pickle.loads(pickle.dumps(regressor.fit(frame, wave.y))).predict(known, return_std=True)
    expected = fpdgp.fit(frame, wave.y, source=regressor.source).predict(known)
    assert_allclose([mean, deviation**2], [expected.mean, expected.variance])


def test_the_estimator_checks_pass():
    check_estimator(TransferRegressor(), on_skip=None)


def test_a_source_for_other_columns_is_named():
    with pytest.raises(fpdgp.SourceError, match="3 features"):
        TransferRegressor(LinearRegression().fit(np.eye(3), np.ones(3))).fit(np.eye(2), [1, 2])
