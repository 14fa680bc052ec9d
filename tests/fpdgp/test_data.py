import copy

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import fpdgp
from fpdgp import fitting, portable, sources

X, Y, QUERIES = np.array([0, 1, 3, 3, 4, 6, 9, 11]), np.array([2, 4, 7, 6, 5, 1, -3, 0]), np.array([2, 5, 12])
SEEDED = settings(max_examples=6, derandomize=True, deadline=None, database=None)


def read_only(values):
    return np.broadcast_to(values, values.shape)


def hours(values):
    return pd.to_timedelta(values, unit="h")


NUMBERS = {
    "list": np.ndarray.tolist,
    "integers": np.copy,
    "read-only": read_only,
    "reversed view": lambda values: values[::-1].copy()[::-1],
    "column": lambda values: values[:, None],
    "with gradients": lambda values: torch.tensor(values, dtype=torch.float32, requires_grad=True),
    "half": lambda values: torch.tensor(values, dtype=torch.bfloat16),
    "nullable": lambda values: pd.Series(values, dtype="Int64", index=["a"] * len(values)),
    "categorical": lambda values: pd.Series(values, dtype="category"),
    "frame": lambda values: pd.DataFrame({"v": values}),
}
TIMES = {
    "Unix seconds": lambda values: 1.7e9 + 3600.0 * values,
    "Unix nanoseconds": lambda values: 1_700_000_000 * 10**9 + 3600 * 10**9 * values,
    "durations": hours,
    "dates": lambda values: (pd.Timestamp("2024-03-31") + hours(values)).to_numpy(),
    "datetime objects": lambda values: list((pd.Timestamp("2024-03-31") + hours(values)).to_pydatetime()),
    "across a clock change": lambda values: pd.Series(pd.Timestamp("2024-03-31", tz="Europe/Prague") + hours(values)),
}


def moments(result, x):
    prediction = result.predict(x)
    return np.array([np.asarray(prediction.mean), np.asarray(prediction.variance)])


@pytest.fixture(scope="module")
def expected():
    return moments(fpdgp.fit(X.astype(float), Y.astype(float)), QUERIES)


@pytest.mark.parametrize("form", NUMBERS.values(), ids=NUMBERS)
def test_every_form_of_the_same_numbers_agrees(expected, form):
    x, y = form(X), form(Y)
    before = copy.deepcopy(repr((x, y)))
    assert_allclose(moments(fpdgp.fit(x, y), form(QUERIES)), expected, rtol=1e-6)
    assert repr((x, y)) == before


@pytest.mark.parametrize("form", TIMES.values(), ids=TIMES)
def test_every_form_of_the_same_times_agrees(expected, form):
    assert_allclose(moments(fpdgp.fit(form(X), Y), form(QUERIES)), expected, rtol=1e-6)


def test_a_function_is_given_dates_as_dates():
    dates = pd.date_range("2024-01-01", periods=14, freq="5h", tz="Asia/Tokyo")
    result = fpdgp.fit(dates[:12], 2.0 * dates[:12].hour, source=lambda dates: dates.hour)
    assert_allclose(result.predict(dates[12:].tz_convert("UTC")).mean, 2 * dates[12:].hour, atol=0.05)


@pytest.mark.parametrize(
    ("x", "y"),
    [
        ([*X, 5, np.nan], [*Y, None, 99]),
        (np.append(X, 5), np.ma.masked_equal(np.append(Y, 99), 99)),
        (pd.array([*X, pd.NA]), pd.array([*Y, 99])),
    ],
)
def test_missing_rows_are_left_out(expected, x, y):
    assert_allclose(moments(fpdgp.fit(x, y), QUERIES), expected)


def test_predictions_have_the_type_of_the_query(alone):
    assert isinstance(alone.predict([1.0]).mean, np.ndarray)
    assert alone.predict(torch.ones(2)).interval()[0].dtype == torch.float32


@SEEDED
@given(st.permutations(range(len(X))), st.sampled_from([1e-9, 1e9]), st.sampled_from([1e-9, 1e6, 1e9]), st.text())
def test_units_order_and_names_do_not_matter(order, width, unit, name):
    plain = moments(fpdgp.fit(X, Y, source=lambda x: 5 * np.sin(x / 2)), QUERIES)
    source = {name: lambda x: unit * (5 * np.sin(x / width / 2) + 3)}
    mean, variance = moments(fpdgp.fit(width * X[order], unit * (Y[order] + 3), source=source), width * QUERIES)
    assert_allclose([mean / unit - 3, variance / unit**2], plain, rtol=1e-5)


@SEEDED
@given(st.integers(0, 2**16), st.integers(1, 20), st.integers(1, 4))
def test_covariances_are_positive_and_saving_changes_nothing(tmp_path_factory, seed, points, dimensions):
    rng, path = np.random.default_rng(seed), tmp_path_factory.mktemp("files") / "result"
    x, known, queries = (rng.normal(size=(size, dimensions)) for size in (points, 15, 30))
    source = fpdgp.tabulate((np.sin(known[:, 0]), rng.random(15) / 10), known)
    result = fpdgp.fit(x, np.sin(x[:, 0]) + 0.1 * rng.normal(size=points), source=source)
    _, variance, covariance = result.belief(torch.tensor(queries), torch.tensor(queries))
    assert torch.linalg.eigvalsh(covariance).min() > -1e-10
    assert_allclose(covariance.diagonal(), variance, atol=1e-10)
    result.save(path)
    assert_allclose(moments(fpdgp.load(path), queries), moments(result, queries), rtol=1e-7)


@pytest.mark.parametrize(
    ("x", "y", "cause"),
    [
        ([], [], "nothing to learn from"),
        ([1, 2], [np.nan, np.nan], "nothing to learn from"),
        ([1, 2], [1, 2, 3], "each of the 2 rows"),
        ([1, 2], np.eye(2), "each of the 2 rows"),
        (np.ones((2, 2, 2)), [1, 2], "a row a point"),
        ([[1, 2], [3]], [1, 2], "not a regular array"),
        ([1, np.inf], [1, 2], "x holds an infinity, in row 1"),
        ([1, 2], [1, np.inf], "infinity"),
        (["2024-01-01", "2024-01-02"], [1, 2], "x must hold real numbers; got text"),
        (pd.DataFrame({"site": ["a", "b"]}), [1, 2], "column 'site'"),
        ([1, 2], [1j, 2], "real numbers"),
        (pd.Series([1, 2]), pd.Series([1, 2], index=[1, 0]), "different orders"),
        (np.zeros(fitting.MAX_POINTS + 1), np.zeros(fitting.MAX_POINTS + 1), "limit is 10,000"),
        (np.zeros((2, fitting.MAX_DIMENSIONS + 1)), [1, 2], "limit is 256"),
    ],
)
def test_bad_data_are_refused_with_the_cause(x, y, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        fpdgp.fit(x, y)


@pytest.mark.parametrize(
    ("x", "cause"),
    [([1, np.nan], "row 1 of x has a missing"), (np.eye(2), "expected 1 input column"), (hours(X), "got durations")],
)
def test_bad_queries_are_refused_with_the_cause(alone, x, cause):
    with pytest.raises(ValueError, match=cause):
        alone.predict(x)


def test_limits_are_checked_before_a_source_is_asked(alone):
    def unused(x):
        pytest.fail("the source was asked")

    with pytest.raises(ValueError, match="limit is 64"):
        fpdgp.fit(X, Y, source=[unused] * (sources.MAX_SOURCES + 1))
    with pytest.raises(ValueError, match="fewer sources or points"):
        fpdgp.fit(np.zeros(9000), np.zeros(9000), source=[unused] * 3)
    with pytest.raises(ValueError, match="1 to 5,000 points"):
        fpdgp.tabulate(unused, np.zeros(portable.MAX_INPUTS + 1))
    with pytest.raises(ValueError, match="limited to 5,000 points"):
        alone.predict(np.zeros(10**6)).sample(1)
