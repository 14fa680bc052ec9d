"""Data as people hold it."""

import datetime
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import amtgp
from amtgp.data import reading
from amtgp.data.schema import _sorting, collect
from benchmarks.series import family, hide_segments

X = np.array([0, 1, 2, 4, 7])
Y = np.array([[3, 1, 4, 1, 5], [9, 2, np.nan, 5, 3], [5, 8, 9, 7, 9]])
SEEN = ~np.isnan(Y)
LONG = pd.DataFrame({"x": np.tile(X, 3), "y": Y.ravel(), "task": np.arange(3).repeat(5)})
START = pd.Timestamp("2024-03-30 22:00", tz="Europe/Berlin")  # The clocks go forward within the series.


def standard(x, y=None, *, task=None, data=None, noise=None, warp_group=None):
    """All that a fit sees of its arguments."""
    return collect(reading.read(x, y, task, data, noise, warp_group), torch.device("cpu"))


def read_only(values):
    values = values.copy()
    values.flags.writeable = False
    return values


FORMS = {
    "lists": lambda: standard(X.tolist(), Y.tolist()),
    "lists with None": lambda: standard(X, np.where(SEEN, Y, None).tolist()),
    "ragged": lambda: standard([X[seen] for seen in SEEN], [row[seen] for row, seen in zip(Y, SEEN, strict=True)]),
    "dicts": lambda: standard({j: X[SEEN[j]] for j in (2, 0, 1)}, {j: Y[j, SEEN[j]] for j in range(3)}),
    "masked integers": lambda: standard(X, np.ma.array(np.nan_to_num(Y).astype(np.uint8), mask=~SEEN)),
    "read-only and reversed": lambda: standard(read_only(X)[::-1], read_only(Y)[:, ::-1]),
    "a matrix of times": lambda: standard(np.where(SEEN, X, np.nan), np.nan_to_num(Y)),
    "tensors": lambda: standard(torch.tensor(X), torch.tensor(Y, dtype=torch.float16, requires_grad=True)),
    "long tensors": lambda: standard(*torch.tensor(LONG.to_numpy()).bfloat16().T[:2], task=torch.tensor(LONG.task)),
    "columns": lambda: standard(LONG[["x"]].to_numpy(), LONG[["y"]].to_numpy(), task=LONG[["task"]].to_numpy()),
    "shuffled": lambda: standard("x", "y", task="task", data=LONG.sample(frac=1, random_state=0)),
    "nullable": lambda: standard("x", "y", task="task", data=LONG.convert_dtypes()),
    "categorical": lambda: standard(
        "x", "y", task="task", data=LONG.astype({"task": pd.CategoricalDtype([5, 2, 1, 0]), "x": "category"})
    ),
    "index levels": lambda: standard("x", "y", task="task", data=LONG.set_index(["task", "x"])),
    "repeated index": lambda: standard(*(LONG[c].set_axis([0] * 15) for c in "xy"), task=LONG.task.set_axis([0] * 15)),
    "empty rows": lambda: standard("x", "y", task="task", data=LONG.reindex(range(-2, 18))),
    "a row a series": lambda: standard(X, pd.DataFrame(Y, columns=X)),
    "a column a series": lambda: standard(pd.DataFrame(Y.T, index=X)),
    "tuples as labels": lambda: standard(LONG.x, LONG.y, task=[("a", task) for task in LONG.task]),
    "two columns as labels": lambda: standard("x", "y", task=["site", "task"], data=LONG.assign(site="a")),
    "tiny and huge": lambda: standard(1e-9 * X, 1e9 * Y),
    "huge and tiny": lambda: standard(1e9 * X, 1e-9 * Y),
    "nanoseconds": lambda: standard(START.value + 3600 * 10**9 * X, Y),
    "zoned dates": lambda: standard(START + pd.to_timedelta(X, "h"), Y),
    "numpy dates": lambda: standard(np.datetime64("2024-02-27") + X.astype("m8[D]"), Y),
    "python dates": lambda: standard([datetime.date(2024, 2, 27) + datetime.timedelta(int(day)) for day in X], Y),
    "periods": lambda: standard(pd.period_range("2024-02-27", periods=8, freq="D")[X], Y),
    "durations": lambda: standard("x", "y", task="task", data=LONG.assign(x=pd.to_timedelta(LONG.x, "ms"))),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_numbers(form):
    schema, collection = FORMS[form]()
    y = collection.y + schema.levels.offsets.take(collection.rows)
    np.testing.assert_allclose(collection.x, (np.tile(X, (3, 1)) / 3.5 - 1)[SEEN], atol=1e-9)
    np.testing.assert_allclose(y / y.std(), (Y[SEEN] - np.nanmean(Y)) / np.nanstd(Y, ddof=1), atol=1e-9)
    np.testing.assert_allclose(collection.y, standard(X, Y)[1].y, atol=1e-9)
    assert collection.y.std() == pytest.approx(1)
    assert collection.counts.tolist() == [[5], [4], [5]]


def test_a_square_matrix_has_a_row_a_series_unless_its_labels_repeat():
    square = np.arange(16.0).reshape(4, 4)
    assert (
        standard(X[:4], square)[1].counts.shape == standard(X[:4], square, task=list("abcd"))[1].counts.shape == (4, 1)
    )
    assert standard(X[:4], square, task=list("aabb"))[1].counts.shape == (2, 4)


@pytest.fixture(scope="module")
def vital_signs():
    """Eight series of 3 to 60 points, with repeated times, and their fit."""
    generator, sizes = np.random.default_rng(0), [3, 7, 12, 20, 31, 40, 52, 60]
    frame = pd.DataFrame({"task": np.arange(8).repeat(sizes), "x": generator.uniform(size=sum(sizes)).round(2)})
    frame["y"] = np.sin(8 * (frame.x + 0.02 * frame.task)) + 0.05 * generator.normal(size=len(frame))
    frame = frame.sort_values(["task", "x"])
    return frame, amtgp.fit("x", "y", task="task", data=frame)


@settings(max_examples=3, derandomize=True, deadline=None, database=None, phases=["generate"])
@given(seed=st.integers(1, 100), x_unit=st.sampled_from([1e-9, 3600.0, 1e9]), y_unit=st.sampled_from([1e6, 1e-9, 1e9]))
def test_results_do_not_depend_on_units_order_labels_or_padding(vital_signs, grid, seed, x_unit, y_unit):
    frame, clean = vital_signs
    names = np.random.default_rng(seed).permutation(list("abcdefgh"))
    messy = pd.concat([frame, frame.assign(y=np.nan)[::2]]).sample(frac=1, random_state=seed)
    copy = messy.copy()
    result = amtgp.fit(x_unit * (messy.x + 3), y_unit * (messy.y - 7), task=names[messy.task])
    prediction, expected = result.predict(x_unit * (grid + 3), names[:, None]), clean.predict(grid)
    np.testing.assert_allclose(np.array(prediction.interval()) / y_unit + 7, expected.interval(), atol=1e-6)
    np.testing.assert_allclose(
        result.warp(x_unit * (grid + 3), names[:, None]).mean / x_unit - 3, clean.warp(grid).mean, atol=1e-5
    )
    np.testing.assert_allclose(result.history, clean.history, atol=1e-6)
    pd.testing.assert_frame_equal(messy, copy)


@pytest.mark.parametrize("shape", ["two peaks", "spurt"])
def test_rounding_errors_decide_nothing_on_a_grid_of_whole_numbers(shape, grid):
    frame = hide_segments(family(shape, series=8, points=21), 0)[0]
    whole = (20 * frame.y).round()
    errors = 1 + 1e-15 * np.random.default_rng(0).normal(size=(2, len(frame)))
    first, second = (amtgp.fit(frame.x * dx, whole * dy, task=frame.task) for dx, dy in [(1, 1), errors])
    np.testing.assert_allclose(first.predict(grid).interval(), second.predict(grid).interval(), atol=1e-5)


def test_points_are_sorted_as_numpy_sorts_them():
    keys = np.random.default_rng(0).integers(3, size=(4, 200))
    assert _sorting(list(torch.from_numpy(keys))).tolist() == np.lexsort(keys[::-1]).tolist()


def test_float32_agrees_and_the_global_generator_is_untouched(vital_signs, grid):
    frame, clean = vital_signs
    state, (x, y) = torch.get_rng_state(), torch.tensor(frame[["x", "y"]].to_numpy(), dtype=torch.float32).T
    with torch.inference_mode():
        result = amtgp.fit(x, y, task=frame.task)
        np.testing.assert_allclose(result.predict(grid).mean, clean.predict(grid).mean, atol=5e-3)
    assert torch.equal(state, torch.get_rng_state())
    np.testing.assert_array_equal(amtgp.fit("x", "y", task="task", data=frame).history, clean.history)


def test_dates_in_give_dates_out(vital_signs, grid):
    frame, clean = vital_signs
    result = amtgp.fit(START + pd.to_timedelta(frame.x, "D"), frame.y, task=frame.task)
    warp = result.warp(START + pd.to_timedelta(grid, "D"), 7)
    assert warp.mean.tz == warp.interval()[0].tz == warp.sample(2)[0, 0].tz == result.to_frame().t.dt.tz == START.tz
    np.testing.assert_allclose((warp.mean - START) / pd.Timedelta(days=1), clean.warp(grid, 7).mean, atol=1e-5)
    np.testing.assert_allclose(warp.variance / 86400**2, clean.warp(grid, 7).variance, rtol=1e-3)
    np.testing.assert_allclose(result.series().delay / pd.Timedelta(days=1), clean.series().delay, atol=1e-5)


T = np.linspace(0, 1, 20)
AWKWARD = {
    "one series": ([T], [np.sin(5 * T)]),
    "flat, one-point, empty and all-NaN series": (
        [T, T, T, [0.5], [], T],
        [np.sin(5 * T), np.sin(5 * T), 0 * T + 0.3, [0.6], [], T * np.nan],
    ),
    "all constant": ([T, T], [0 * T + 4, 0 * T + 4]),
    "no overlap": ([T, T + 5, T + 9], [np.sin(5 * T)] * 3),
    "two points": ([[0.0], [1.0]], [[1.0], [2.0]]),
}


@pytest.mark.parametrize("case", AWKWARD)
def test_awkward_series_give_sound_results(case):
    times, values = AWKWARD[case]
    result = amtgp.fit(times, values)
    for task, (x, y) in enumerate(zip(times, values, strict=True)):
        lower, upper = result.predict(x, task).interval(0.999)
        assert not ((y < lower) | (y > upper)).any()
    wide = np.linspace(-3, 12, 40)
    assert np.isfinite(result.predict(wide).interval()).all()
    assert (np.diff(result.warp(wide).mean) > 0).all()
    assert np.isfinite(result.series().to_numpy()).all()
    assert f"{len(times)} series" in repr(result)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        (([], []), {}, ValueError, "no data"),
        ((X, Y * np.nan), {}, ValueError, "no data"),
        ((0 * X, Y), {}, ValueError, "only one time"),
        ((X, Y.T), {}, ValueError, "transpose"),
        ((X, X[:4]), {}, ValueError, r"5 times, but y has shape \(4,\)"),
        (([X, X], [X, X[:4]]), {}, ValueError, "in series 1, x has 5 times"),
        ((X, X), {"task": [0, 1]}, ValueError, "task has 2 labels"),
        ((X, X), {"task": ["a", None, "a", "b", "b"]}, ValueError, "missing label"),
        ((X, np.where(Y == 8, np.inf, Y)), {"task": list("abc")}, ValueError, "series 'c'.*infinity"),
        (([0, 1, np.inf], [1, 2, 3]), {"task": list("aab")}, ValueError, "series 'b'.*infinity"),
        ((["2020-01-01", "2020-01-02"], [1, 2]), {}, TypeError, "text.*to_datetime"),
        (("x", "y"), {}, TypeError, "data="),
        (("x", "height"), {"data": LONG}, ValueError, "column named 'height'"),
        ((LONG.x, LONG.y[::-1]), {}, ValueError, "different orders"),
        ((START.value + 1000 * X, Y), {}, ValueError, "Subtract the first"),
        ((X, Y), {"warp": "dtw"}, ValueError, "warp must be one of"),
        ((X, Y), {"noise": "own"}, ValueError, "noise must be one of"),
        ((X, Y), {"noise": [0.1, -1, 0.1]}, ValueError, "series 1.*variance"),
        ((X, Y), {"reference": 9}, ValueError, "unknown reference 9"),
        ((X, Y), {"landmarks": {0: [3, 1]}}, ValueError, "series 0.*increasing"),
        ((X, Y), {"landmarks": {0: [1, 3]}, "stiffness": "shift"}, ValueError, "cannot meet"),
        ((X, X), {"task": list("aabbb"), "warp_group": [0, 1, 1, 1, 1]}, ValueError, "series 'a'.*one warp_group"),
        ((X, Y), {"warps": "flow"}, TypeError, "warps"),
        ((np.arange(200_001), np.zeros(200_001)), {"task": "long"}, ValueError, "'long' is too large"),
        ((X, np.zeros((5, 33))), {"task": "a"}, ValueError, "33 channels"),
    ],
)
def test_bad_input_names_the_cause(arguments, options, error, message):
    with pytest.raises(error, match=message):
        amtgp.fit(*arguments, **options)


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
def test_import_is_clean_and_too_much_data_is_refused_before_any_is_copied():
    script = """
import resource, sys, numpy as np, torch
state = torch.get_rng_state(), torch.get_default_dtype(), torch.get_num_threads()
import amtgp
assert torch.equal(state[0], torch.get_rng_state())
assert state[1:] == (torch.get_default_dtype(), torch.get_num_threads())
assert not {"matplotlib", "sklearn", "botorch"} & set(sys.modules)
resource.setrlimit(resource.RLIMIT_DATA, (2**32, 2**32))
amtgp.fit(np.arange(10**5), np.broadcast_to(0.0, (10**5, 10**5)))
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120, check=False)
    assert "which is the limit" in run.stderr
