"""Series whose levels differ by far more than they vary."""

import numpy as np
import pytest
import torch

import amtgp
from benchmarks.series import SHAPES

X, SHIFTS = np.linspace(0, 1, 50), np.linspace(-0.06, 0.06, 8)
LEVELS = 1000 * np.random.default_rng(0).normal(size=(8, 1))
CLEAN = LEVELS + SHAPES["waves"](X - SHIFTS[:, None])
VALUES = CLEAN + 0.02 * np.random.default_rng(1).normal(size=CLEAN.shape)


@pytest.fixture(scope="module")
def wide():
    """Series 0 has a gap, series 1 a spike, and series 8 no values."""
    values = np.vstack([VALUES, X * np.nan])
    values[0, 20:30], values[1, 10] = np.nan, values[1, 10] + 100
    return amtgp.fit(X, values)


def test_they_are_aligned_and_filled_in(wide):
    np.testing.assert_allclose(wide.series().delay[:8], SHIFTS, atol=0.004)
    np.testing.assert_allclose(wide.predict(X, noise=False).mean[:8], CLEAN, atol=0.1)
    table = wide.to_frame(level=None)
    np.testing.assert_allclose(table.y[table.outlier], [VALUES[1, 10] + 100])
    np.testing.assert_allclose(table.fitted[table.task == 3], CLEAN[3], atol=0.2)
    np.testing.assert_allclose(wide.source(3).belief(*[torch.tensor(X[:, None])] * 2).mean, CLEAN[3], atol=0.1)


def test_the_template_holds_the_levels(wide):
    np.testing.assert_allclose(wide.template(X, [2, 5]).mean, LEVELS[[2, 5]].mean() + SHAPES["waves"](X), atol=0.15)
    assert wide.template(0.5, spread=True).variance == pytest.approx(LEVELS.var(ddof=1) * (1 + 1 / 8), rel=0.01)


def test_a_series_with_no_values_could_be_at_any_level(wide):
    prediction = wide.predict([0.2, 0.7], 8, noise=False)
    np.testing.assert_allclose(prediction.variance, LEVELS.var(), rtol=0.1)
    np.testing.assert_allclose(np.cov(prediction.sample(2000).T), LEVELS.var(), rtol=0.15)
    np.testing.assert_allclose(wide.source(8).belief(*[torch.tensor([[0.2], [0.7]])] * 2)[2], LEVELS.var(), rtol=0.1)


def test_a_new_series_at_a_new_level_is_forecast_however_it_arrives(wide):
    new = 5000 + SHAPES["waves"](X - 0.03)
    at_once = wide.extend(X[:20], new[:20], task="new")
    in_steps = wide.extend(X[:1], new[:1], task="new").extend(X[1:20], new[1:20], task="new")
    for result in (at_once, in_steps):
        assert np.sqrt(np.mean((result.predict(X, "new").mean - new) ** 2)) < 0.1
    np.testing.assert_allclose(at_once.predict(X, 2).mean, wide.predict(X, 2).mean, atol=1e-6)


def test_pieces_of_one_trend_keep_their_levels():
    times = np.linspace(0, 0.85, 10)[:, None] + np.linspace(0, 0.15, 12)
    result = amtgp.fit(times, 10 * times + 0.02 * np.random.default_rng(0).normal(size=times.shape))
    assert result.predict(0.8, 0).mean == pytest.approx(8, abs=0.5)
