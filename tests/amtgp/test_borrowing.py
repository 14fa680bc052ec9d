"""Transfer through a warp, and fitted series as sources."""

import math

import numpy as np
import pandas as pd
import pytest
import torch

import amtgp
import fpdgp
from amtgp.borrowing import tempering
from benchmarks.series import SHAPES, scores

SHAPE, GRID = SHAPES["waves"], np.linspace(0, 1, 100)
X = np.sort(np.random.default_rng(0).uniform(size=18))
NOISE = 0.03 * np.random.default_rng(1).normal(size=18)


def bent(x):
    return x + 0.08 + 0.04 * np.sin(4 * x)


def test_tempering_finds_a_gaussians_moments_and_evidence():
    y, variance = torch.tensor([2.0, -1.0, 0.0], dtype=torch.float64), 0.01
    draws = tempering.sample(lambda z: torch.distributions.Normal(z, variance**0.5).log_prob(y).sum(1), 3, 0, y)
    torch.testing.assert_close(draws.values.mean(0), y / (1 + variance), atol=0.03, rtol=0)
    np.testing.assert_allclose(draws.values.std(0), 0.1, rtol=0.2)
    assert draws.log_evidence == pytest.approx(
        -2.5 / (1 + variance) - 1.5 * math.log(2 * math.pi * (1 + variance)), abs=0.4
    )


def test_a_source_on_another_clock_is_used_and_its_warp_comes_back():
    result, truth = amtgp.transfer(X, 5 + 2 * (SHAPE(bent(X)) + NOISE), source=SHAPE), 5 + 2 * SHAPE(bent(GRID))
    found, plain = (scores(each.predict(GRID), truth) for each in (result, result.plain))
    assert found["SMSE"] < 0.5 * plain["SMSE"]
    assert found["coverage"] > 0.9
    np.testing.assert_allclose(result.warp(GRID[10:-10]).mean, bent(GRID[10:-10]), atol=0.015)
    row = result.report().loc["source"]
    assert (row.warped > 0.95, row.loo_with > row.loo_without) == (True, True)
    assert row.gain == pytest.approx(2, abs=0.15)
    prediction = result.predict(GRID[::10])
    draws = prediction.sample(3000)
    np.testing.assert_allclose(draws.mean(0), prediction.mean, atol=0.02)
    np.testing.assert_allclose(draws.std(0), np.sqrt(prediction.variance), rtol=0.15)


def test_a_useless_source_does_no_harm_and_the_right_one_is_picked():
    y, sources = SHAPE(X) + NOISE, {"useless": SHAPES["spurt"], "right": SHAPE}
    alone, useless = fpdgp.fit(X, y), amtgp.transfer(X, y, source=sources["useless"])
    assert scores(useless.predict(GRID), SHAPE(GRID))["SMSE"] < 1.15 * scores(alone.predict(GRID), SHAPE(GRID))["SMSE"]
    both = amtgp.transfer(X, y, source=sources)
    assert both.report().weight.idxmax() == "right"
    np.testing.assert_allclose(both.warp(GRID).mean, GRID, atol=0.005)


def test_last_years_dated_file_is_matched_by_its_range(tmp_path):
    def dates(year, x):
        return pd.Timestamp(year, 3, 1) + pd.to_timedelta(100 * x, "D")

    fpdgp.tabulate((SHAPE(GRID), np.full(100, 1e-4)), dates(2023, GRID)).save(tmp_path / "source")
    x, noise = np.linspace(0, 1, 72), np.tile(NOISE, 4)
    result = amtgp.transfer(
        dates(2024, x), SHAPE(x + 0.05 * np.sin(np.pi * x)) + noise, source=fpdgp.load(tmp_path / "source")
    )
    assert abs(result.warp(dates(2024, np.array([0.5]))).mean[0] - dates(2023, 0.55)) < pd.Timedelta(days=1)


@pytest.mark.parametrize(("x", "message"), [(np.ones((18, 2)), "one input"), (np.ones(18), "different times")])
def test_bad_targets_are_named(x, message):
    with pytest.raises(ValueError, match=message):
        amtgp.transfer(x, NOISE, source=SHAPE)


@pytest.mark.parametrize("task", [3, None])
def test_a_series_or_the_template_is_a_portable_source(result, task, tmp_path):
    expected = result.template(GRID) if task is None else result.predict(GRID, task, noise=False)
    fpdgp.tabulate(result.source(task), GRID).save(tmp_path / "source")
    source = fpdgp.load(tmp_path / "source")
    np.testing.assert_allclose([source.mean, source.spread.diagonal()], [expected.mean, expected.variance], atol=1e-9)
    for each in (source, result.source(task)):
        assert fpdgp.fit(GRID[::12], 3 * expected.mean[::12], source=each).report().gain.item() == pytest.approx(
            3, abs=0.2
        )
