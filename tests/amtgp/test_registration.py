"""``register`` against known warps, known peaks and NumPy's interpolation."""

import numpy as np
import pandas as pd
import pytest
import torch

import amtgp
from benchmarks.peer_aligners import matching_error
from benchmarks.series import SHAPES, baselines, bump, clock, family, hide_segments, narrow_peaks


def register(frame, y="y"):
    return amtgp.register("x", y, task="task", data=frame)


def times(frame, y="y"):
    return register(frame, y).warp(frame.x, frame.task)


def error_ratio(frame, found):
    return matching_error(frame, found) / matching_error(frame, frame.x.to_numpy())


@pytest.fixture(scope="module")
def registration(frame):
    return register(frame)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("noise", [0, 0.03])
def test_known_warps_are_recovered_across_gaps(shape, noise):
    frame = hide_segments(family(shape, series=12, points=200, noise=noise, seed=1), 0)[0]
    assert error_ratio(frame, times(frame)) < 0.3


def test_series_beyond_the_sample_are_aligned_as_well():
    frame = family("waves", series=150, points=100, seed=2)
    misses = pd.Series(times(frame) - frame.t).groupby(frame.task).apply(lambda own: np.sqrt(np.mean(own**2)))
    assert misses.max() < 0.02
    assert misses.median() < 0.007


def test_the_tops_of_peaks_coincide_whatever_their_height_and_skew():
    generator, x = np.random.default_rng(0), np.linspace(0, 1, 400)
    warps, tops = [clock(generator) for _ in range(10)], np.array([0.3, 0.7])
    rows = []
    for warp in warps:
        t, heights, skews = warp(x)[:, None], generator.uniform(0.6, 1.4, 2), generator.uniform(-0.3, 0.3, 2)
        rows.append(bump(t, tops, 0.015 * (1 + skews * np.tanh((t - tops) / 0.015))) @ heights)
    found = amtgp.register(x, np.array(rows)).warp(np.array([np.interp(tops, warp(x), x) for warp in warps]), range(10))
    assert found.std(0).max() < 0.1 * x[1]


def test_narrow_peaks_in_long_series_coincide():
    frame = narrow_peaks(0)[0]
    curves = register(frame).registered(np.linspace(0.1, 0.9, 4000))
    assert np.nanmean(curves, 0).max() > 0.9 * frame.groupby("task").y.max().mean()


def test_baselines_that_differ_and_drift_do_not_mislead_it():
    frame = baselines(0)[0]
    assert error_ratio(frame, times(frame)) < 0.35


def test_aligned_series_stay_nearly_where_they_are():
    frame = family("waves", size=0)
    assert np.abs(times(frame) - frame.x).mean() < 0.004


def test_channels_share_a_clock():
    frame = family("waves", series=10, noise=0.01)
    frame = frame.assign(early=bump(frame.t, 0.25, 0.05), late=100 * bump(frame.t, 0.75, 0.05))
    both, one = (matching_error(frame, times(frame, y)) for y in (["early", "late"], "early"))
    assert both < 0.5 * one


def test_warps_increase_and_invert(registration):
    x = np.linspace(-3, 4, 500)
    t = registration.warp(x)
    assert (np.diff(t) > 0).all()
    np.testing.assert_allclose(registration.unwarp(t, registration.tasks), np.tile(x, (8, 1)), atol=1e-9)
    np.testing.assert_allclose(t.mean(0)[(x > 0) & (x < 1)], x[(x > 0) & (x < 1)], atol=0.005)


def test_registered_values_are_the_data_at_the_unwarped_times(frame):
    frame = frame.assign(y=frame.y + 1000 * frame.task, other=frame.y.where(frame.x > 0.3))
    registration, t = register(frame, ["y", "other"]), np.linspace(-0.2, 1.2, 57)
    found = registration.registered(t)
    for task, own in frame.groupby("task"):
        for channel, name in enumerate(["y", "other"]):
            seen = own.dropna(subset=name)
            expected = np.interp(registration.unwarp(t, task), seen.x, seen[name], left=np.nan, right=np.nan)
            np.testing.assert_allclose(found[task, :, channel], expected, atol=1e-8)
    back = registration.registered(registration.warp(frame.x, frame.task), frame.task)
    np.testing.assert_allclose(back[:, 0], frame.y, atol=1e-8)


def test_units_order_labels_and_dates_change_nothing(frame, registration):
    start, day = pd.Timestamp("2024-03-01", tz="Europe/Oslo"), pd.Timedelta(days=1)
    held = frame.assign(x=start + frame.x * day, y=5e-9 * frame.y - 1e-7, task="$" + (7 - frame.task).astype(str))
    found = register(held.sample(frac=1, random_state=0)).warp(held.x, held.task)
    np.testing.assert_allclose((found - start) / day, registration.warp(frame.x, frame.task), atol=1e-6)


def test_tensors_give_tensors(frame, registration):
    x, y, task = (torch.tensor(frame[name].to_numpy()) for name in ("x", "y", "task"))
    found = amtgp.register(x, y.requires_grad_(), task=task).warp(x, task)
    torch.testing.assert_close(found, torch.from_numpy(registration.warp(frame.x, frame.task)))


@pytest.mark.parametrize("series", [8, 120])
def test_awkward_series_leave_the_others_aligned(series):
    frame = family("two peaks", series=series, points=60)
    odd = {
        "one point": ([0.4], 0.2),
        "empty": ([0.1], np.nan),
        "flat": (np.linspace(0, 1, 60), 0.3),
        "once": ([0.5] * 9, 1),
    }
    parts = [pd.DataFrame({"task": task, "x": x, "y": y}) for task, (x, y) in odd.items()]
    stray = pd.DataFrame({"task": [0], "x": 500.0, "y": 0.0})
    registration = register(pd.concat([frame, *parts, stray]))
    assert (np.diff(registration.warp(np.linspace(0, 1, 9))) > 0).all()
    assert np.isnan(registration.registered([0.1, 0.5], "empty")).all()
    some = frame[frame.task < 8]
    assert error_ratio(some, registration.warp(some.x, some.task)) < 0.3


@pytest.mark.parametrize(
    ("x", "y"),
    [
        ([np.arange(30.0)], [np.sin(np.arange(30.0))]),
        ([np.arange(30.0)] * 3, [np.ones(30)] * 3),
        ([[0.0], [1.0], [2.0]], [[1.0], [5.0], [2.0]]),
        ([start + 1e-9 * np.arange(30.0) for start in range(3)], [np.sin(np.arange(30.0))] * 3),
    ],
    ids=["alone", "constant", "a point each", "an instant each"],
)
def test_with_nothing_to_match_nothing_moves(x, y):
    registration = amtgp.register(x, y)
    for task, own in enumerate(x):
        np.testing.assert_allclose(registration.warp(own, task), own, atol=1e-3)


def test_errors_name_the_cause(frame, registration):
    with pytest.raises(ValueError, match="series 3"):
        register(frame.assign(y=frame.y.where(frame.task != 3, np.inf)))
    with pytest.raises((KeyError, ValueError), match="'b'"):
        registration.warp([0.5], "b")
