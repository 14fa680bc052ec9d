"""The baselines and the aligners' scores, against dense algebra, closed forms and known warps."""

import math
from itertools import islice

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import MaternKernel
from scipy.stats import multivariate_normal
from torch.distributions import MultivariateNormal, Normal, kl_divergence

from amtgp.datasets import two_shapes
from benchmarks import peer_aligners
from benchmarks.baselines import gplva, textbook
from benchmarks.baselines.sde import SDEFlow
from benchmarks.series import bump, scores

X = torch.tensor([-0.9, -0.2, 0.1, 0.5], dtype=torch.float64)
INDUCING = torch.linspace(-1, 1, 3, dtype=torch.float64)


@pytest.fixture(autouse=True)
def _seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


@pytest.fixture
def split():
    """Four ragged series of one shape, as training and test rows."""
    frame = two_shapes(1, series=8, points=35).query("shape == 0").iloc[:-3]
    return frame[~frame.hidden], frame[frame.hidden]


def sparse_gp(flow):
    """At X: the mean of the drift, its covariance from q, and its covariance given the inducing values."""
    kernel = MaternKernel(2.5).double().initialize(lengthscale=flow.log_length.exp())
    features = kernel(X, INDUCING).to_dense() @ torch.linalg.cholesky(kernel(INDUCING).to_dense()).inverse().T
    spread, scale = features @ flow.root[0].tril(), flow.log_scale.exp()
    rest = kernel(X).to_dense() - features @ features.T
    return scale * features @ flow.mean[0, :, 0], scale**2 * spread @ spread.T, scale**2 * rest


@torch.no_grad()
@pytest.mark.parametrize(("kind", "steps"), [(textbook.ODEFlow, 1), (textbook.ODEFlow, 4), (SDEFlow, 1), (SDEFlow, 4)])
def test_a_faint_flow_has_the_moments_of_its_sparse_gp(kind, steps, monkeypatch):
    monkeypatch.setattr(textbook, "FEATURES", 64)
    flow = kind(1, INDUCING, 1e-3, 0.6, steps)
    flow.mean.normal_()
    flow.root.normal_(0, 0.4)
    mean, spread, rest = sparse_gp(flow)
    moves = 1e3 * (flow(X, 10_000)[:, 0] - X)
    torch.testing.assert_close(moves.mean(0), 1e3 * mean, atol=0.04, rtol=0)
    torch.testing.assert_close(moves.T.cov(), 1e6 * (spread + rest), atol=0.05, rtol=0)


@torch.no_grad()
@pytest.mark.parametrize("kind", [textbook.ODEFlow, SDEFlow])
def test_a_linear_drift_gives_an_exponential(kind):
    inducing = torch.linspace(-2, 2, 41, dtype=torch.float64)
    flow = kind(1, inducing, 0.5, 2.0, 200)
    flow.root.zero_()
    flow.mean[0, :, 0] = torch.linalg.solve(flow.factor(), inducing)
    torch.testing.assert_close(flow(X, 2), (math.exp(0.5) * X).expand(2, 1, -1), atol=5e-3, rtol=0)


@torch.no_grad()
def test_the_sde_keeps_points_in_order_only_with_small_steps():
    x = torch.linspace(-1, 1, 15, dtype=torch.float64)
    coarse, fine = ((SDEFlow(1, INDUCING, 0.4, 0.4, n)(x, 50).diff() < -1e-4).any(-1).sum() for n in (1, 100))
    assert coarse > 25
    assert fine == 0


@torch.no_grad()
def test_the_textbook_bound_is_titsias_s_after_a_full_natural_step(split):
    model = textbook.TextbookAMTGP(split[0])
    model.flow.mean.normal_()
    (x, y, seen), noise = model.data, model.log_noise.exp()
    features = model.features(model.latent[None, :, None], x[None])
    model.natural_step(features, 1.0)

    def kernel(a, b):
        return (-0.5 * torch.cdist(a, b).square()).exp()

    length, identity = model.log_length.exp(), torch.eye(textbook.INDUCING, dtype=torch.float64)
    points = torch.column_stack([model.latent[seen.nonzero()[:, 0]], x[seen] / length])
    inducing = torch.column_stack([model.sites, model.times / length])
    cross = kernel(inducing, points)
    nystrom = cross.T @ torch.linalg.solve(kernel(inducing, inducing) + 1e-6 * identity, cross)
    collapsed = multivariate_normal(cov=nystrom + noise * torch.eye(len(points))).logpdf(y[seen])
    collapsed -= (1 - nystrom.diagonal()).sum() / (2 * noise)
    q = MultivariateNormal(
        torch.linalg.solve(model.precision, model.information[:, 0]), precision_matrix=model.precision
    )
    drifts = MultivariateNormal(model.flow.mean[..., 0], scale_tril=model.flow.root)
    white = [MultivariateNormal(identity[0, :n] * 0, identity[:n, :n]) for n in (50, 10)]
    latent = kl_divergence(Normal(model.latent, model.log_spread.exp()), Normal(0, math.sqrt(0.1))).sum()
    expected = collapsed - latent - kl_divergence(drifts, white[1]).sum()
    assert (model.bound(features) - kl_divergence(q, white[0])).item() == pytest.approx(expected.item(), abs=1e-3)


def recovered(model, warp, train, test):
    """The matching error over that of no warps, and the SMSE."""
    clock = warp.detach()[model.units.places(train)].numpy()
    found, raw = (peer_aligners.matching_error(train, values) for values in (clock, train.x.to_numpy()))
    return found / raw, scores(model.predict(test), test.y)["SMSE"]


def test_the_textbook_model_recovers_known_warps(split, monkeypatch):
    for name, value in {"FEATURES": 16, "STEPS": 2, "INDUCING": 20}.items():
        monkeypatch.setattr(textbook, name, value)
    model = textbook.TextbookAMTGP(split[0])
    list(islice(model.iterate(), 120))
    share, smse = recovered(model, model.flow(model.data.x, 50).mean(0), *split)
    assert share < 0.6
    assert smse < 0.15


def test_gplva_recovers_known_warps(split):
    model = gplva.GPLVA(split[0]).fit(150)
    share, smse = recovered(model, model.warp(model.data.x), *split)
    assert share < 0.6
    assert smse < 0.15


@torch.no_grad()
def test_gplva_predicts_by_dense_conditioning(split):
    train, test = split
    model = gplva.GPLVA(train)
    model.log_slopes.normal_(0, 0.3)
    model.log_length.normal_(-1.5, 0.2)
    rows = (test.task == 3).to_numpy()  # The short series, which is padded.
    known, new = (model.warp(torch.tensor(part.x[part.task == 3].to_numpy() / 5 - 1))[3] for part in split)
    assert (known.diff() > 0).all()
    t = torch.cat([model.grid, known, new])
    covariance = (-0.5 * ((t[:, None] - t) / model.log_length[3].exp()) ** 2).exp() + model.noise * torch.eye(len(t))
    centre, scale, n = train.y.mean(), train.y.std(), -len(new)
    values = torch.cat([model.aligned[3], torch.tensor((train.y[train.task == 3].to_numpy() - centre) / scale)])
    gain = covariance[n:, :n] @ covariance[:n, :n].inverse()
    variance = (covariance[n:, n:] - gain @ covariance[:n, n:]).diagonal()
    prediction = model.predict(test)
    np.testing.assert_allclose(prediction.mean[rows], centre + scale * (gain @ values).numpy(), atol=1e-4)
    np.testing.assert_allclose(prediction.variance[rows], scale**2 * variance.numpy(), atol=1e-4)


def test_gplva_s_log_density_is_scipy_s():
    root, columns = torch.randn(2, 5, 7, dtype=torch.float64)
    covariance = root @ root.T
    expected = multivariate_normal(cov=covariance).logpdf(columns.T).sum() + 35 / 2 * math.log(2 * math.pi)
    assert gplva.log_density(covariance, columns).item() == pytest.approx(expected, abs=1e-3)


def test_no_clock_wins_by_shrinking_or_collapsing():
    x, shifts = np.linspace(0, 1, 101), np.array([-0.103, 0.02, 0.086])
    t = (x - shifts[:, None]).ravel()
    frame = pd.DataFrame({"task": np.arange(3).repeat(101), "x": np.tile(x, 3), "y": bump(t, 0.5, 0.05), "t": t})
    collapsed = np.tile(peer_aligners.path_clock(np.stack([np.arange(101), np.zeros(101, int)], 1)), 3)
    halfway = (t + frame.x.to_numpy()) / 2
    for clock, spread in ((t, 0), (halfway, 0.5), (1e-6 * np.exp(3 * halfway), 0.5), (collapsed, 1)):
        row = peer_aligners.accuracy(frame, clock)
        assert row["peak spread"] == pytest.approx(spread, abs=0.01)
        assert (row["matching error"] < 1e-9) == (spread == 0)
