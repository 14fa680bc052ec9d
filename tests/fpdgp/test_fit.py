import subprocess
import sys

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import stats

import fpdgp


@pytest.mark.parametrize(("gain", "offset"), [(-1, 0), (3, 5)])
def test_the_report_recovers_the_gain(wave, alone, gain, offset):
    result = fpdgp.fit(wave.x, wave.y, source=lambda x: gain * wave.f(x) + offset)
    row = result.report().loc["source"]
    assert wave.error(result) < 0.2 * wave.error(alone)
    assert row.gain == pytest.approx(1 / gain, rel=0.1)
    assert row.weight > 0.99
    assert row.loo_with > row.loo_without + 1


def test_a_source_of_noise_does_no_harm(wave):
    ratios = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        x, noise = rng.uniform(0, 10, 25), rng.normal(size=5000)
        y = wave.f(x) + 0.1 * rng.normal(size=25)
        result = fpdgp.fit(x, y, source=lambda x, noise=noise: noise[(x * 499).astype(int)])
        ratios.append(wave.error(result) / wave.error(fpdgp.fit(x, y)))
    assert max(ratios) < 1.1


def cliff(x):
    return 1e-4 * np.sin(40 * x) + (x > 0.8)


@pytest.mark.parametrize("points", [3, 5, 8])
def test_a_chance_match_with_a_flat_source_is_not_carried_over_its_cliff(points):
    x = np.linspace(0, 0.7, points)
    y = np.cos(5 * x) + 1e3 * cliff(x)
    far = fpdgp.fit(x, y, source=cliff).predict([0.9])
    assert abs(far.mean[0]) < 5
    assert far.variance[0] > 100  # The data cannot rule the cliff out.


def test_a_well_supported_source_is_followed_over_its_cliff():
    x = np.linspace(0, 0.7, 15)
    assert fpdgp.fit(x, 7 * cliff(x) + 2, source=cliff).predict([0.9]).mean[0] == pytest.approx(9, rel=0.01)


def test_marginals_covariances_and_draws_agree_past_a_sources_reach():
    x, far = np.linspace(0, 0.7, 4), torch.tensor([0.5, 0.85, 0.95], dtype=torch.float64)
    result = fpdgp.fit(x, np.cos(5 * x), source=lambda x: 0.02 * np.sin(40 * x) + (x > 0.8))
    prediction, belief = result.predict(far, noise=False), result.belief(far[:, None], far[:, None])
    assert_allclose(belief.covariance.diagonal(), prediction.variance)
    assert_allclose(prediction.sample(40_000).T.cov()[1:, 1:], belief.covariance[1:, 1:], rtol=0.1)


def test_the_sources_that_matter_are_found_among_others(wave):
    x = np.linspace(0, 10, 20)
    parts = {"slow": lambda x: np.sin(2 * x), "idle": lambda x: np.sin(9 * x), "fast": lambda x: np.cos(5 * x)}
    report = fpdgp.fit(x, wave.f(x), source=parts).report()
    assert_allclose(report.gain, [1, 0, 0.5], atol=0.02)
    assert_allclose(report.weight, [1, 0, 1], atol=0.02)


def test_the_leave_one_out_score_agrees_with_refitting(wave, helped):
    folds = [(np.delete(wave.x, row), np.delete(wave.y, row), [row]) for row in range(len(wave.x))]
    scores = [fpdgp.fit(x, y).predict(wave.x[row]).log_prob(wave.y[row]) for x, y, row in folds]
    assert helped.report().loo_without.item() == pytest.approx(np.mean(scores), abs=0.15)


def test_density_interval_moments_and_draws_describe_one_distribution(alone):
    x = np.array([2.0, 2.1, 7.0])
    prediction, values = alone.predict(x), np.linspace(-15, 15, 6001)
    density = np.exp(alone.predict(np.full(len(values), x[0])).log_prob(values)) * (values[1] - values[0])
    lower, upper = prediction.interval(0.8)
    assert density.sum() == pytest.approx(1, abs=1e-4)
    assert density @ values == pytest.approx(prediction.mean[0], abs=1e-3)
    assert density[(lower[0] < values) & (values < upper[0])].sum() == pytest.approx(0.8, abs=0.01)
    draws, points = alone.predict(x, noise=False).sample(40_000), torch.tensor(x)[:, None]
    mean, _, covariance = alone.belief(points, points)
    assert_allclose(draws.mean(0), mean, atol=0.02)
    assert_allclose(np.cov(draws.T), covariance, atol=0.02)


def test_chunks_do_not_change_a_prediction(helped):
    x = np.linspace(0, 10, 5000)
    assert_allclose(helped.predict(x).variance[::499], helped.predict(x[::499]).variance, rtol=1e-8)
    assert helped.predict([]).mean.shape == (0,)


def test_800_and_801_points_agree_and_find_the_noise(wave):
    rng = np.random.default_rng(1)
    x = rng.uniform(0, 10, 801)
    y = wave.f(x) + rng.normal(0, 0.01, 801)
    fewer, more = (fpdgp.fit(x[:size], y[:size]).predict(wave.grid) for size in (800, 801))
    assert_allclose(fewer.mean, more.mean, atol=2e-3)
    assert_allclose(fewer.variance, more.variance, rtol=0.05)
    assert_allclose(np.sqrt(more.variance), 0.01, rtol=0.15)


@pytest.mark.parametrize("points", [0, 1, 2])
def test_tiny_targets_follow_the_source_with_honest_intervals(wave, expert, points):
    x, truth = wave.x[:points], 3 * wave.f(wave.grid) + 5
    prediction = fpdgp.fit(x, 3 * wave.f(x) + 5, source=expert).predict(wave.grid)
    lower, upper = prediction.interval()
    assert stats.pearsonr(prediction.mean, truth).statistic > 0.9
    assert np.mean((lower < truth) & (truth < upper)) > 0.9


@pytest.mark.parametrize(("x", "y"), [([1], [7]), ([1, 2, 3], [7, 7, 7]), ([2, 2, 2, 2], [6, 8, 6, 8])])
@pytest.mark.parametrize("source", [None, np.zeros_like, np.cos])
def test_degenerate_data_give_their_level(x, y, source):
    prediction = fpdgp.fit(x, y, source=source).predict(x)
    assert_allclose(prediction.mean, 7, atol=0.5)
    assert np.isfinite(prediction.log_prob(y)).all()


def test_repeated_noise_free_points_are_interpolated(wave):
    x = np.repeat(np.linspace(0, 10, 50), 2)
    assert wave.error(fpdgp.fit(x, wave.f(x), source=np.sin)) < 0.01


def test_a_fit_repeats_and_leaves_the_global_generators_alone(wave, helped):
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    again = fpdgp.fit(wave.x, wave.y, source=wave.f).predict(wave.grid)
    assert np.array_equal(again.sample(3), helped.predict(wave.grid).sample(3))
    assert torch.equal(torch.get_rng_state(), before[0])
    assert np.array_equal(np.random.get_state()[1], before[1])


def test_importing_loads_no_extra_and_changes_no_setting():
    code = """
import sys, torch
before = torch.get_default_dtype(), torch.get_num_threads(), torch.is_grad_enabled()
import fpdgp
assert before == (torch.get_default_dtype(), torch.get_num_threads(), torch.is_grad_enabled())
assert not {"botorch", "sklearn", "matplotlib", "amtgp"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("label", ["_hidden", r"$\bad{$ <b>"])
def test_labels_show_as_typed(wave, label):
    result, figure = fpdgp.fit(wave.x, wave.y, source={label: wave.f}), Figure()
    ax = result.plot(figure.subplots())
    figure.draw_without_rendering()
    assert any(text.get_text().startswith(label) for text in ax.get_legend().get_texts())
    assert f"\n{label} " in str(result)


def test_the_plot_of_several_inputs_shows_held_out_predictions(rand):
    x = rand(20, 2)
    predicted, observed = fpdgp.fit(x, 10 * x.sum(1)).plot(Figure().subplots()).lines[0].get_data()
    assert_allclose(np.sort(observed), np.sort(10 * x.sum(1)))
    assert_allclose(predicted, observed, atol=0.2)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_gpu_agrees_with_the_cpu(wave, expert):
    x, y, grid = (torch.tensor(values, device="cuda") for values in (wave.x, wave.y, wave.grid))
    mean = fpdgp.fit(x, y, source=expert).predict(grid).mean
    assert mean.is_cuda
    assert_allclose(mean.cpu(), fpdgp.fit(wave.x, wave.y, source=expert).predict(wave.grid).mean, atol=1e-3)
