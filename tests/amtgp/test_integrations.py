import numpy as np
import pytest
import torch
from botorch import fit_gpytorch_mll
from botorch.acquisition import LogExpectedImprovement, qLogNoisyExpectedImprovement
from botorch.optim import optimize_acqf
from gpytorch.mlls import VariationalELBO
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from amtgp.botorch import AlignedGP
from amtgp.inference import learning, matching, start
from amtgp.sklearn import Aligner
from benchmarks.series import bump, family


@pytest.fixture(scope="module")
def model(frame):
    data = torch.tensor(frame[["x", "task", "y"]].to_numpy())
    model = AlignedGP(data[:, :2], data[:, 2:])
    fit_gpytorch_mll(VariationalELBO(model.likelihood, model, len(data)))
    return model


def test_the_posterior_is_the_results_and_has_its_gradient(model, result):
    X = torch.stack([torch.rand(3, 4), torch.randint(8, (3, 4))], -1).double()
    for noise in (False, True):
        posterior, expected = (
            model.posterior(X, observation_noise=noise),
            result.predict(X[..., 0], X[..., 1], noise=noise),
        )
        torch.testing.assert_close(posterior.mean[..., 0], expected.mean)
        torch.testing.assert_close(posterior.variance[..., 0], expected.variance)

    def moments(times):
        posterior = model.posterior(torch.stack([times, X[0, :, 1]], -1))
        return posterior.mean, posterior.distribution.covariance_matrix

    assert torch.autograd.gradcheck(moments, X[0, :, 0].clone().requires_grad_(), atol=1e-4)


def test_acquisitions_find_the_peak_of_a_series_seen_only_late(model):
    own = family("two peaks", series=9, points=60).query("task == 8")
    late = torch.tensor(own.query("x > 0.5")[["x", "task", "y"]].to_numpy())
    updated = model.condition_on_observations(late[:, :2], late[:, 2:])
    bounds = torch.tensor([[0.0, 8], [1, 8]], dtype=torch.float64)
    for acquisition in (
        LogExpectedImprovement(updated, late[:, 2].max()),
        qLogNoisyExpectedImprovement(updated, late[:, :2]),
    ):
        best, _ = optimize_acqf(acquisition, bounds, q=1, num_restarts=2, raw_samples=16, fixed_features={1: 8.0})
        assert best[0, 0].item() == pytest.approx(np.interp(0.3, own.t, own.x), abs=0.05)


def test_alignment_lets_a_simple_classifier_see_a_small_difference():
    generator, x, kind = np.random.default_rng(0), np.linspace(0, 1, 60), np.arange(24) % 2
    t = x - generator.uniform(-0.15, 0.15, (24, 1))
    rows = (
        bump(t, 0.4, 0.04) + (0.4 + 0.15 * kind[:, None]) * bump(t, 0.6, 0.04) + 0.02 * generator.normal(size=t.shape)
    )
    rows[0, :5] = np.nan
    assert cross_val_score(make_pipeline(Aligner(), NearestCentroid()), rows, kind, cv=2).mean() == 1
    assert cross_val_score(NearestCentroid(), np.nan_to_num(rows), kind, cv=2).mean() < 0.75


def test_the_transformer_passes_the_estimator_checks(monkeypatch):
    monkeypatch.setattr(learning, "ROUNDS", (1, 1))  # The checks are of the interface, and fit some sixty times.
    monkeypatch.setattr(matching, "STEP", 0.3)
    monkeypatch.setattr(start, "LENGTHSCALES", (0.5, 2.0, 2))
    results = check_estimator(Aligner(stiffness="shift"), on_fail=None, on_skip=None)
    assert [(each["check_name"], each["exception"]) for each in results if each["status"] == "failed"] == []
    assert sum(each["status"] == "passed" for each in results) > 30
