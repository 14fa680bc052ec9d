"""What fit finds, against known clocks and shapes."""

import numpy as np
import pandas as pd
import pytest
import torch

import amtgp
from amtgp.data.suspects import suspects
from benchmarks.peer_aligners import matching_error
from benchmarks.series import SHAPES, bump, family, hide_segments, like_peaks, scores

X = np.linspace(0, 1, 80)


def noisy(values, noise=0.02, seed=0):
    return np.asarray(values) + noise * np.random.default_rng(seed).normal(size=np.shape(values))


def fit(frame, **options):
    return amtgp.fit("x", "y", task="task", data=frame, **options)


def test_the_papers_series_are_filled_in_far_better_with_warps():
    def scored(seed, warp):
        frame = amtgp.datasets.two_shapes(seed)
        hidden = frame[frame.hidden]
        return scores(fit(frame[~frame.hidden], warp=warp).predict(hidden.x, hidden.task), hidden.y)

    aligned, unaligned = (pd.DataFrame([scored(seed, warp) for seed in (1, 2)]).mean() for warp in ("flow", "none"))
    assert aligned["SMSE"] < 0.6 * unaligned["SMSE"]
    assert aligned["NLPD"] < unaligned["NLPD"]
    assert aligned["coverage"] > 0.9


def test_one_shape_does_not_stand_in_for_the_warps_of_another():
    frame = amtgp.datasets.two_shapes(3)
    result = fit(frame)
    assert result.fitted.shared.shares.tolist() == [0.5, 0.5]
    assert matching_error(frame.assign(group=frame["shape"]), result.warp(frame.x, frame.task).mean) < 0.07


def test_a_new_series_that_could_be_either_shape_is_forecast_as_both():
    signs, shifts = np.arange(12) % 2 * 2 - 1, np.linspace(-0.02, 0.02, 12)
    values = noisy(
        [bump(X, 0.2 + s, 0.05) + sign * bump(X, 0.7 + s, 0.08) for sign, s in zip(signs, shifts, strict=True)]
    )
    peaks = (
        amtgp.fit(X, values)
        .extend(X[:30], noisy(bump(X[:30], 0.2, 0.05), seed=1), task="new")
        .predict(0.68, "new")
        .sample(400)
    )
    assert min(np.mean(peaks > 0.5), np.mean(peaks < -0.5)) > 0.15
    assert np.mean(np.abs(peaks) < 0.5) < 0.1


def test_a_peak_that_could_be_in_either_of_two_gaps_is_allowed_for_in_both():
    seen, hidden = like_peaks(2)
    assert scores(fit(seen).predict(hidden.x, hidden.task), hidden.y)["coverage"] > 0.93


def test_series_that_are_aligned_already_lose_nothing_to_the_warps():
    seen, hidden = hide_segments(family("waves", series=4, points=50, noise=0.003, size=0), 0)
    warped, plain = (scores(fit(seen, warp=w).predict(hidden.x, hidden.task), hidden.y) for w in ("flow", "none"))
    assert warped["NLPD"] < plain["NLPD"] + 0.1


def test_matching_times_are_right_and_their_intervals_cover():
    frame = family("waves", series=10, points=80, seed=3)
    result, true = fit(frame), frame.t.to_numpy().reshape(10, 80)
    errors, covered = [], []
    for i in range(10):
        j, inner = (i + 1) % 10, slice(16, -16)
        matched, expected = result.match(X[inner], i, to=j), np.interp(true[i, inner], true[j], X)
        lower, upper = matched.interval()
        errors.append(matched.mean - expected)
        covered.append((lower <= expected) & (expected <= upper))
    assert np.sqrt(np.mean(np.square(errors))) < 0.006
    assert np.mean(covered) >= 0.85


def test_narrow_peaks_far_apart_in_long_series_are_found():
    x, shifts = np.linspace(0, 1, 3000), np.linspace(-0.2, 0.2, 6)
    result = amtgp.fit(x, noisy([bump(x, 0.4 + s, 0.003) + 0.6 * bump(x, 0.55 + s, 0.003) for s in shifts]))
    assert result.warp(0.4 + shifts, np.arange(6)).mean.std() < 5e-4
    assert result.template(x).mean.max() == pytest.approx(1, abs=0.05)


def test_peaks_that_move_independently_give_a_template_at_full_height():
    places = np.random.default_rng(0).uniform(-0.07, 0.07, (12, 2)) + np.array([0.3, 0.7])
    result = amtgp.fit(X, noisy([bump(X, a, 0.03) + 0.8 * bump(X, b, 0.03) for a, b in places]))
    shape = result.template(np.linspace(0, 1, 500)).mean
    peaks = shape[1:-1][(shape[1:-1] > shape[:-2]) & (shape[1:-1] > shape[2:]) & (shape[1:-1] > 0.1)]
    np.testing.assert_allclose(peaks, [1, 0.8], atol=0.04)


def test_trials_of_unequal_length_have_one_peak_and_a_short_one_is_not_stretched():
    lengths = np.array([0.8, 1.0, 1.5])
    times = [np.arange(0, length, 0.0125) for length in lengths]
    result = amtgp.fit(
        times, [noisy(bump(t / length, 0.5, 0.08), seed=len(t)) for t, length in zip(times, lengths, strict=True)]
    )
    assert np.ptp(result.warp(lengths / 2, [0, 1, 2]).mean) < 0.01
    values = noisy(np.tile(SHAPES["waves"](X), (6, 1)))
    values[0, 40:] = np.nan
    np.testing.assert_allclose(amtgp.fit(X, values).warp(X[:40], 0).mean, X[:40], atol=0.01)


def test_differences_of_amplitude_and_level_leave_the_clocks_alone():
    gains, levels = np.linspace(0.4, 1.8, 10)[:, None], np.random.default_rng(0).normal(0, 0.3, (10, 1))
    result = amtgp.fit(X, noisy(gains * SHAPES["two peaks"](X) + levels))
    assert np.abs(result.warp(X).mean - X).max() < 0.006
    assert "little difference" in repr(result)
    np.testing.assert_allclose(result.series().amplitude, gains[:, 0] / gains.mean(), atol=0.05)


def test_timing_and_amplitude_come_apart():
    late, tall = np.arange(12) % 2, np.arange(12) // 6
    result = amtgp.fit(
        X, noisy([(1 + 0.2 * a) * SHAPES["two peaks"](X - 0.05 * s) for s, a in zip(late, tall, strict=True)])
    )
    table = result.series()
    np.testing.assert_allclose(table.delay, 0.05 * late - 0.025, atol=0.004)
    np.testing.assert_allclose(table.amplitude, (1 + 0.2 * tall) / 1.1, atol=0.03)
    shape = SHAPES["two peaks"]
    timing, amplitude = 1.22 * np.mean((shape(X) - shape(X - 0.025)) ** 2), 0.01 * np.mean(shape(X) ** 2)
    np.testing.assert_allclose(
        result.variance_split(), np.array([timing, amplitude, 4e-4]) / (timing + amplitude + 4e-4), atol=0.03
    )
    assert "Alignment helped" in repr(result)


def test_unrelated_series_are_predicted_as_well_as_by_a_gp_each():
    generator = np.random.default_rng(0)
    waves = np.cos(generator.normal(0, 12, (12, 30, 1)) * X + generator.uniform(0, 7, (12, 30, 1))).sum(1) / 15**0.5
    frame = pd.DataFrame({"task": np.arange(12).repeat(80), "x": np.tile(X, 12), "y": noisy(waves, 0.1).ravel()})
    seen, hidden = hide_segments(frame, 0)

    def kernel(a, b):  # The true one, which is more than a GP for each series would know.
        return np.exp(-72 * np.subtract.outer(a.to_numpy(), b.to_numpy()) ** 2)

    each = [
        kernel(hidden.x[hidden.task == task], own.x) @ np.linalg.solve(kernel(own.x, own.x) + 0.01 * np.eye(64), own.y)
        for task, own in seen.groupby("task")
    ]
    result = fit(seen)
    found = scores(result.predict(hidden.x, hidden.task), hidden.y)
    assert found["SMSE"] < 1.1 * np.mean((np.concatenate(each) - hidden.y) ** 2) / hidden.y.var(ddof=0)
    assert found["coverage"] > 0.9
    assert "little difference" in repr(result)


def test_clusters_with_unknown_onsets_and_three_channels_come_back():
    onsets, kind = np.random.default_rng(0).uniform(-0.2, 0.2, 12), np.arange(12) // 6
    x = np.linspace(0, 1, 40)
    shapes = [
        lambda t: [bump(t, 0.5, 0.1), np.tanh(8 * (t - 0.5)), 100 * bump(t, 0.4, 0.08)],
        lambda t: [-bump(t, 0.5, 0.1), bump(t, 0.6, 0.15), 100 * np.tanh(6 * (0.5 - t))],
    ]
    values = np.array([shapes[k](x - onset) for k, onset in zip(kind, onsets, strict=True)]).transpose(0, 2, 1)
    result = amtgp.fit(x, values + noisy(0 * values, 0.03) * [1, 1, 100])
    first = result.latent().mean[:, 0]
    assert ((first > 0) == (first[0] > 0)).tolist() == (kind == 0).tolist()
    assert ((result.similarity().to_numpy() > 0.9) == (kind[:, None] == kind)).all()
    for members in (range(6), range(6, 12)):
        centre = result.warp(0.5 + onsets[members], list(members)).mean
        assert centre.std() < 0.005
        np.testing.assert_allclose(
            result.template(centre.mean(), list(members)).mean / [1, 1, 100],
            np.array(shapes[members[0] // 6](0.5)) / [1, 1, 100],
            atol=0.07,
        )
    assert np.mean(((result.predict(x, noise=False).mean - values) / [1, 1, 100]) ** 2) < 0.02**2


def test_a_group_shares_one_warp_and_lends_it_to_a_sparse_member():
    shifts = np.linspace(-0.1, 0.1, 5)
    values = noisy([shape(X - s) for s in shifts for shape in (SHAPES["waves"], SHAPES["two peaks"])])
    truth, values[1, 8:] = values[1].copy(), np.nan
    values[1, 30:36] = truth[30:36]
    result = amtgp.fit(X, values, warp_group=np.arange(10) // 2)
    np.testing.assert_array_equal(result.warp(X, 0).mean, result.warp(X, 1).mean)
    assert result.warp(0.5 + shifts, np.arange(0, 10, 2)).mean.std() < 0.003
    assert abs(X[result.predict(X, 1).mean.argmax()] - 0.2) < 0.02


def test_wild_outliers_change_nothing_else(frame, result, grid):
    rows = frame.index[[5, 70, 71, 130, 200, 333]]
    spoilt = frame.copy()
    spoilt.loc[rows, "y"] += [3, 9999, 9999, -4, 1e6, 2]
    found = fit(spoilt)
    assert np.flatnonzero(found.to_frame(level=None).outlier).tolist() == [5, 70, 71, 130, 200, 333]
    assert np.sqrt(np.mean((found.predict(grid).mean - result.predict(grid).mean) ** 2)) < 0.02


@pytest.mark.parametrize("stray", [-300.0, 50.0])
def test_a_stray_time_changes_nothing_else(frame, result, grid, stray):
    found = fit(pd.concat([frame, frame[:1].assign(x=stray)]))
    assert np.sqrt(np.mean((found.predict(grid).mean - result.predict(grid).mean) ** 2)) < 0.02
    np.testing.assert_allclose(found.warp(grid[4:14]).mean, result.warp(grid[4:14]).mean, atol=0.01)
    assert stray in found.to_frame(level=None).x.round(6).tolist()


def test_a_stray_time_is_not_pinned_as_an_end(frame):
    found = fit(pd.concat([frame, frame[:1].assign(x=50.0)]), pin_ends=True)
    assert np.ptp(found.warp(frame.groupby("task").x.max(), np.arange(8)).mean) < 2e-3


def test_peaks_on_drifting_baselines_are_aligned_and_so_are_new_ones():
    shifts, slopes = np.linspace(-0.15, 0.15, 11), np.random.default_rng(0).normal(0, 4, (11, 1))
    values = noisy(bump(X, 0.5 + shifts[:, None], 0.03) + slopes * (X - 0.5))
    result = amtgp.fit(X, values[1::2]).extend(X, values[::2])
    assert result.warp(0.5 + np.r_[shifts[1::2], shifts[::2]], np.arange(11)).mean.std() < 0.005


def outliers(result):
    return result.to_frame(level=None).outlier.to_numpy()


def test_a_true_value_beside_a_gap_or_at_a_steep_end_is_kept_but_a_glitch_there_is_not():
    values = noisy(np.tanh((X - 0.3 - np.linspace(-0.03, 0.03, 4)[:, None]) / 0.02))
    values[0, (X > 0) & (X < 0.4)] = np.nan
    result = amtgp.fit(X, values)
    assert not outliers(result).any()
    np.testing.assert_allclose(result.predict(0.1, 0).mean, -1, atol=0.15)
    values[0, 0] = 6
    assert np.flatnonzero(outliers(amtgp.fit(X, values))).tolist() == [0]


def test_a_narrow_peak_that_only_some_series_catch_is_kept_but_a_code_there_is_not():
    values = noisy(np.tile(np.sin(4 * X), (12, 1)))
    values[[0, 3, 4, 7, 9], [29, 30, 31, 30, 32]] += 2
    assert not suspects(*flat(values))[0].any()
    values[5, 30] = 999
    assert suspects(*flat(values))[0].nonzero().flatten().tolist() == [5 * len(X) + 30]
    values[:] = noisy(np.sin(4 * X) + 0 * values)
    values[[0, 3, 4, 7, 9], [5, 17, 31, 42, 53]] += 2
    assert suspects(*flat(values))[0].sum() == 5


def test_slight_spikes_elsewhere_do_not_hide_a_narrow_peak():
    values = noisy(np.tile(np.sin(4 * X), (12, 1)))
    values[np.arange(12), [3, 8, 12, 16, 44, 48, 52, 56, 6, 10, 50, 54]] += 0.55
    values[[0, 3, 4, 7, 9], [29, 30, 31, 30, 32]] += 2
    assert not suspects(*flat(values))[0].any()


def flat(values):
    return torch.tensor(X).repeat(len(values)), torch.tensor(values).flatten(), torch.full((len(values), 1), len(X))


def test_short_series_that_share_a_rough_signal_get_it_back_from_a_modest_template():
    x, signal = np.linspace(0, 1, 50), np.random.default_rng(1).normal(size=50)
    values = noisy(np.tile(signal, (6, 1)), 0.1)
    values[0, 20:30] = np.nan
    result = amtgp.fit(x, values)
    assert len(result.fitted.shared.nodes) <= 110
    assert np.sqrt(np.mean((result.predict(x[20:30], 0).mean - signal[20:30]) ** 2)) < 0.25


def test_a_spike_in_every_series_is_signal():
    values = noisy(np.tile(np.sin(4 * X), (8, 1)))
    values[:, 30] += 3
    result = amtgp.fit(X, values)
    assert not result.to_frame(level=None).outlier.any()
    lower, upper = result.predict(X[30]).interval(0.99)
    assert np.mean((lower < values[:, 30]) & (values[:, 30] < upper)) > 0.8


def test_noise_is_found_for_each_series_or_taken_as_known():
    sizes = np.array([[0.01], [0.5]])
    values = np.sin(6 * X) + noisy(np.zeros((2, 80)), sizes)
    ratios = amtgp.fit(X, values).series().noise / sizes[:, 0]
    assert ratios.between(0.5, 2).all()
    assert amtgp.fit(X, values, noise="shared", residual=False).series().noise.std() < 1e-12

    known = np.where(np.arange(80) % 2, 1.0, 0.01)
    result = amtgp.fit(X, np.sin(6 * X) + noisy(np.zeros((3, 80)), known), noise=np.tile(known**2, (3, 1)))
    function = result.predict(X, 0, noise=False)
    assert np.abs(function.mean - np.sin(6 * X)).mean() < 0.01
    np.testing.assert_allclose(result.predict(X, 0, noise=known**2).variance, function.variance + known**2)


def test_heavy_noise_is_not_taken_for_fine_detail():
    x = np.sort(np.random.default_rng(1).uniform(size=(12, 20)))
    result = amtgp.fit(x, noisy(np.sin(4 * x), 3.0), warp="none")
    assert len(result.fitted.shared.nodes) < 100
    assert result.series().noise.median() == pytest.approx(3, rel=0.15)


def test_repeated_times_without_noise_are_fitted():
    x = np.repeat(np.linspace(0, 1, 25), 2)
    values = np.array([np.sin(6 * (x + shift)) for shift in (-0.05, 0, 0, 0.05)])
    np.testing.assert_allclose(amtgp.fit(x, values).predict(x).mean, values, atol=0.01)


def test_a_series_unlike_the_others_is_flagged():
    values = family("two peaks", series=10, points=80).y.to_numpy().reshape(10, 80).copy()
    values[7] = noisy(0.5 * np.sin(25 * X))
    result = amtgp.fit(X, values)
    assert np.flatnonzero(result.series().misfit > 3).tolist() == [7]
    assert "Unlike the others: 7." in repr(result)


def test_the_mean_warp_is_the_identity_unless_there_is_a_reference(frame, result, grid):
    np.testing.assert_allclose(result.warp(grid).mean.mean(0), grid, atol=1e-3)
    fixed = fit(frame, reference=3)
    np.testing.assert_allclose(fixed.warp(grid, 3).interval(), [grid, grid], atol=1e-9)
    np.testing.assert_allclose(fixed.warp(grid, 5).mean, result.match(grid, 5, to=3).mean)


def test_pinned_ends_and_landmarks_are_met():
    bends = np.linspace(-0.12, 0.12, 6)
    values = noisy([np.sin(2 * np.pi * (X + bend * np.sin(np.pi * X))) for bend in bends])
    result = amtgp.fit(X, values, pin_ends=True)
    np.testing.assert_allclose(result.warp([0, 1]).interval(), np.broadcast_to([0, 1], (2, 6, 2)), atol=2e-3)
    assert np.ptp(result.warp(0.5).mean - bends) < 0.01

    # Only the landmarks can tell which of these identical cycles is which.
    events = {task: [0.4 + 0.1 * task, np.nan if task == 1 else 0.6 + 0.1 * task] for task in range(3)}
    marked = amtgp.fit(X, noisy(np.tile(np.sin(20 * np.pi * X), (3, 1))), landmarks=events)
    np.testing.assert_allclose(marked.warp([0.4, 0.5, 0.6], [0, 1, 2]).mean, 0.5, atol=2e-3)
    np.testing.assert_allclose(marked.match(0.6, 0, to=1).mean, 0.7, atol=0.01)


@pytest.mark.parametrize(("stiffness", "degree"), [("shift", 0), ("stretch", 1)])
def test_stiff_warps_are_shifts_or_lines(frame, grid, stiffness, degree):
    moves = fit(frame, stiffness=stiffness).warp(grid).mean - grid
    line = np.polynomial.polynomial.polyfit(grid, moves.T, degree)
    np.testing.assert_allclose(moves, np.polynomial.polynomial.polyval(grid, line), atol=5e-4)
    assert line[degree].std() > 0.01
