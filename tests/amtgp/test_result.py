"""Questions to a fitted result."""

import numpy as np
import pandas as pd
import pytest
import scipy.integrate
import torch

import amtgp
from benchmarks.series import family, scores


def test_density_moments_and_interval_are_those_of_one_distribution(result):
    y = np.linspace(-1.5, 2.5, 8001)
    prediction = result.predict(np.full(len(y), 0.33), 1)
    density, (lower, upper) = np.exp(prediction.log_prob(y)), prediction.interval(0.9)
    mass = scipy.integrate.cumulative_trapezoid(density, y, initial=0)
    np.testing.assert_allclose(np.interp([lower[0], upper[0], y[-1]], y, mass), [0.05, 0.95, 1], atol=1e-3)
    assert scipy.integrate.trapezoid(density * y, y) == pytest.approx(prediction.mean[0], abs=1e-4)
    assert scipy.integrate.trapezoid(density * (y - prediction.mean[0]) ** 2, y) == pytest.approx(
        prediction.variance[0], rel=0.01
    )


def test_answers_follow_the_query_and_repeat(result, grid):
    table, order = result.predict(grid), np.random.default_rng(0).permutation(8 * 19)
    x, task, y = np.tile(grid, 8)[order], np.arange(8).repeat(19)[order], np.linspace(0, 1, 8 * 19)
    shuffled = result.predict(x, task)
    np.testing.assert_allclose(shuffled.mean, table.mean.ravel()[order], atol=1e-9)
    np.testing.assert_allclose(shuffled.log_prob(y[order]), table.log_prob(y.reshape(8, 19)).ravel()[order], atol=1e-6)
    np.testing.assert_allclose(result.predict(grid[4], 2).variance, table.variance[2, 4], rtol=1e-8)
    np.testing.assert_array_equal(shuffled.sample(3), result.predict(x, task).sample(3))
    assert result.predict([], 0).mean.shape == result.warp([], 0).mean.shape == (0,)
    tensor = result.predict(torch.tensor(grid, dtype=torch.float32), 2).mean
    torch.testing.assert_close(tensor, torch.tensor(table.mean[2], dtype=torch.float32), atol=1e-4, rtol=0)


@pytest.mark.parametrize("noise", [False, True])
def test_joint_draws_have_the_predictive_moments(result, noise):
    x = np.linspace(-0.1, 1.1, 25)
    prediction = result.predict(x, 4, noise=noise)
    draws = prediction.sample(4000)
    assert (np.abs(draws.mean(0) - prediction.mean) < 0.07 * np.sqrt(prediction.variance)).all()
    # The prediction knows the template's share of the variance from 36 pairs of draws, so to about 12% of its root.
    errors = draws.std(0) / np.sqrt(prediction.variance) - 1
    assert np.sqrt(np.mean(errors**2)) < 0.08
    assert np.abs(errors).max() < 0.25
    if not noise:
        points = torch.tensor(x)[:, None]
        mean, variance, covariance = result.source(4).belief(points, points)
        np.testing.assert_allclose([mean, variance], [prediction.mean, prediction.variance], rtol=1e-6)
        assert torch.linalg.eigvalsh(covariance).min() > -1e-12
        assert np.abs(np.corrcoef(draws.T) - (covariance / variance.outer(variance).sqrt()).numpy()).mean() < 0.06


def test_one_draw_reads_the_same_on_two_grids(result):
    functions, fine = result.draws(5, seed=1), np.linspace(0, 1, 101)
    np.testing.assert_allclose(functions(fine[::10], 3), functions(fine)[:, 3, ::10], atol=1e-8)
    assert np.abs(functions(fine, 3) - result.draws(5, seed=2)(fine, 3)).max() > 1e-3


def test_events_go_to_the_common_clock_and_back(result, grid):
    there = result.warp(grid, 2)
    np.testing.assert_allclose(result.unwarp(there.mean, 2).mean, grid, atol=1e-9)
    np.testing.assert_allclose(result.match(grid, 2, to=5).mean, result.unwarp(there.mean, 5).mean, atol=1e-9)
    np.testing.assert_allclose(result.match(grid, 2, to=2).interval(), [grid, grid], atol=1e-9)
    for prediction in (there, result.unwarp(grid, 2), result.match(grid, 2, to=5)):
        draws, (lower, upper) = prediction.sample(2000), prediction.interval(0.8)
        assert (np.diff(draws) > 0).all()
        np.testing.assert_allclose(draws.std(0), np.sqrt(prediction.variance), rtol=0.3)
        assert np.mean((lower < draws) & (draws < upper)) == pytest.approx(0.8, abs=0.06)
    with pytest.raises(TypeError, match="no density"):
        there.log_prob(grid)


def test_speed_is_the_slope_of_the_warp(result):
    x = np.linspace(0.1, 0.9, 400)
    speed = result.speed(x, 1)
    assert scipy.integrate.trapezoid(speed.mean, x) == pytest.approx(
        np.diff(result.warp(x[[0, -1]], 1).mean)[0], abs=1e-3
    )
    assert (speed.interval()[0] < speed.mean).all()


def test_registered_series_gather_about_the_template(result, frame, grid):
    registered, shape = result.registered(grid).mean, result.template(grid)
    assert registered.var(0).mean() < 0.15 * result.predict(grid).mean.var(0).mean()
    np.testing.assert_allclose(registered.mean(0), shape.mean, atol=0.03)
    assert (result.template(grid, spread=True).variance > shape.variance).all()
    np.testing.assert_allclose(shape.sample(4000).std(0), np.sqrt(shape.variance), rtol=0.06)
    table = result.to_frame()
    np.testing.assert_allclose(table[["task", "x", "y"]], frame[["task", "x", "y"]], atol=1e-12)
    np.testing.assert_allclose(table.t, result.warp(frame.x, frame.task).mean)
    assert table.t.between(table.t_lower, table.t_upper).all()
    assert (table.y - table.fitted).std() < 0.05


def test_forecasts_of_new_series_are_close_and_cover():
    found = []
    for seed in range(3):  # Ten series pin down the warps' prior only roughly, so coverage varies between families.
        frame = family("waves", series=30, points=60, seed=seed)
        new = frame[frame.task >= 10]
        result = amtgp.fit("x", "y", task="task", data=frame[frame.task < 10])
        extended, rest = result.extend("x", "y", task="task", data=new[new.x < 0.4]), new[new.x >= 0.4]
        found.append(scores(extended.predict(rest.x, rest.task), rest.y))
    assert pd.DataFrame(found).SMSE.max() < 0.3
    assert pd.DataFrame(found).coverage.mean() > 0.88


def test_new_series_leave_old_ones_untouched():
    frame = family("waves", series=18, points=60, seed=1)
    new, x = frame[frame.task >= 10], np.linspace(0, 1, 30)
    result = amtgp.fit("x", "y", task="task", data=frame[frame.task < 10])
    before = result.predict(x)
    extended = result.extend("x", "y", task="task", data=new[new.x < 0.4])
    assert (result.tasks, extended.tasks) == (list(range(10)), list(range(18)))
    np.testing.assert_allclose(
        extended.predict(x).interval(),
        np.concatenate([before.interval(), extended.predict(x).interval()], 1)[:, [*range(10), *range(20, 28)]],
        atol=1e-8,
    )
    np.testing.assert_allclose(extended.warp(x, 3).mean, result.warp(x, 3).mean, atol=1e-12)

    # A series is placed alike alone and in company, at once and in two instalments.
    own = new[new.task == 12]
    np.testing.assert_allclose(
        result.extend("x", "y", task="task", data=own[own.x < 0.4]).predict(x, 12).mean,
        extended.predict(x, 12).mean,
        atol=1e-6,
    )
    forecast = extended.predict(x, 12).mean
    updated, whole = extended.extend("x", "y", task="task", data=own[own.x >= 0.4]), result.extend(own.x, own.y)
    np.testing.assert_allclose(updated.predict(x, 12).mean, whole.predict(x, 10).mean, atol=0.02)
    np.testing.assert_array_equal(extended.predict(x, 12).mean, forecast)


def test_a_hidden_peak_may_be_anywhere_in_its_gap():
    x, generator = np.linspace(0, 1, 150), np.random.default_rng(0)
    values = np.exp(-0.5 * ((x - generator.uniform(0.3, 0.7, (12, 1))) / 0.015) ** 2) + 0.01 * generator.normal(
        size=(12, 150)
    )
    result = amtgp.fit(x, values)
    gap = (x > 0.35) & (x < 0.65)
    extended = result.extend(x[~gap], 0.01 * generator.normal(size=(~gap).sum()))
    lower, upper = extended.predict([0.45, 0.5, 0.55], 12).interval(0.98)
    assert (lower < 0.05).all()
    assert (upper > 0.5).all()


@pytest.mark.parametrize(
    ("ask", "error", "message"),
    [
        (lambda r: r.predict([0.1], "nobody"), ValueError, "unknown task 'nobody'"),
        (lambda r: r.predict([0.1, 0.2, 0.3], [0, 1]), ValueError, "2 for 3 times"),
        (lambda r: r.predict([np.nan], 0), ValueError, "missing value"),
        (lambda r: r.warp([np.inf], 0), ValueError, "infinity"),
        (lambda r: r.predict([1e12], 0), ValueError, "same units"),
        (lambda r: r.predict(np.array(["2020-01-01"], "datetime64[D]"), 0), TypeError, "holds dates"),
        (lambda r: r.predict([0.1], 0, noise=-1.0), ValueError, "noise"),
        (lambda r: r.predict(np.zeros((20_000, 1)), np.zeros(20_000, int)[None]), ValueError, "limited to"),
        (lambda r: r.extend([0.1], [1.0], noise=0.1), ValueError, "given to fit"),
        (lambda r: r.extend([0.1], [[1.0, 2.0]], task="a"), ValueError, "channels"),
        (lambda r: r.template([0.1], []), ValueError, "empty"),
    ],
)
def test_bad_questions_name_the_cause(result, ask, error, message):
    with pytest.raises(error, match=message):
        ask(result)
