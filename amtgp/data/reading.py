"""The forms in which series may be given, all turned into one long table in the caller's units."""

__lazy_modules__ = ["pandas"]

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from amtgp.data import labels
from amtgp.data.times import read_times
from fpdgp.arrays import as_tensor
from fpdgp.inputs import Layout

MAX_VALUES = 25_000_000
MAX_CHANNELS = 32
LARGEST = 1e100  # Squares and products of larger values overflow.


class Records(NamedTuple):
    """A row for each time at which a series was measured.

    Attributes:
        x: the time, in seconds for dates and durations; NaN where missing.
        y: ``rows x channels``; NaN where missing.
        noise: the known noise variance of each value, or None.
        series: the number of each row's series.
        tasks: the label of each series.
        groups: the label of each series' warp group, or None.
        channels: their labels; None if y had no dimension for them.
        layout: what the times are: numbers, dates or durations.
        numbered: whether the series came without labels.
    """

    x: Tensor
    y: Tensor
    noise: Tensor | None
    series: Tensor
    tasks: list[Hashable]
    groups: list[Hashable] | None
    channels: list[Hashable] | None
    layout: Layout
    numbered: bool


def read(x: Any, y: Any, task: Any, data: Any, noise: Any, warp_group: Any) -> Records:
    """The arguments of ``fit`` as records. The caller's data is copied, never changed."""
    if data is not None:
        x, y, task, warp_group = (_column(data, key) for key in (x, y, task, warp_group))
        noise = _column(data, noise) if isinstance(noise, str | list) else noise
    elif isinstance(x, str) or isinstance(y, str):
        raise TypeError("x and y are text. To name the columns of a DataFrame, pass it as data=")
    if y is None:
        if not isinstance(x, pd.DataFrame):
            raise TypeError("y is missing. Only a DataFrame with times as its index and a column a series needs none")
        x, y = x.index, x
    if isinstance(y, Mapping):
        x = [_entry(x, key, "x") for key in y] if isinstance(x, Mapping) else x
        y, task = list(y.values()), list(y) if task is None else task
    _check_indexes(x, y, task)
    if sum(_size(part) for part in (y if _is_nested(y) else [y])) > MAX_VALUES:
        raise ValueError(
            f"y holds more than {MAX_VALUES:,} values, which is the limit. Fit some, and extend the result"
        )
    if isinstance(y, pd.DataFrame) and task is None and data is None:
        y, task = _wide(x, y)
        return _checked(*_from_rows(x, y, noise), task, warp_group, None, by_row=False)
    if task is None and data is not None:
        task = 0
    names = list(y.columns) if isinstance(y, pd.DataFrame) else None
    if not _is_nested(x) and _is_long(x, y, task):
        return _checked(*_from_long(x, y, noise), task, warp_group, names, by_row=True)
    if _is_nested(y) and isinstance(y[0], pd.DataFrame):
        return _checked(*_from_rows(x, [part[y[0].columns] for part in y], noise), task, warp_group, list(y[0]), False)
    return _checked(*_from_rows(x, y, noise), task, warp_group, None, by_row=False)


type Table = tuple[Tensor, Tensor, Tensor | None, Tensor, Layout]  # x, y, noise, the length of each series, the layout.


def _from_long(x: Any, y: Any, noise: Any) -> Table:
    (times, layout), values = read_times(x, "x", infinite=True), as_tensor(y, "y").cpu()
    if times.shape[1:] not in ((), (1,)) or not times.dim():
        raise ValueError(f"x must hold one time for each value; got shape {tuple(times.shape)}")
    if values.dim() not in (1, 2) or len(values) != len(times):
        raise ValueError(f"x has {len(times):,} times, but y has shape {tuple(values.shape)}")
    return times.flatten(), values, _noise(noise, values), torch.tensor([len(values)]), layout


def _from_rows(x: Any, y: Any, noise: Any) -> Table:
    """From a matrix or a list with an entry for each series."""
    if _is_nested(x) or (_is_nested(y) and len({np.shape(part) for part in y}) > 1):
        if not _is_nested(x) and np.ndim(x) < 2:
            raise ValueError("the series in y differ in length, so x must be a list with the times of each")
        if len(x) != len(y):
            raise ValueError(f"x holds {len(x):,} series, but y holds {len(y):,}")
        noises = noise if _is_nested(noise) else [noise] * len(y)
        return _joined([_numbered(number, *parts) for number, parts in enumerate(zip(x, y, noises, strict=True))])
    values = torch.stack([as_tensor(part, "y") for part in y]) if _is_nested(y) else as_tensor(y, "y")
    (times, layout), values = read_times(x, "x", infinite=True), values.cpu()
    if values.dim() not in (2, 3) or times.shape not in (values.shape[1:2], values.shape[:2]):
        raise ValueError(
            f"x has shape {tuple(times.shape)} and y has shape {tuple(values.shape)}. A matrix y needs a row for each "
            "series and a column for each time; transpose it, or pass task= if its columns are channels"
        )
    known = _noise(noise, values)
    lengths = torch.full((len(values),), values.shape[1])
    flat = None if known is None else known.flatten(0, 1)
    return times.expand(values.shape[:2]).flatten(), values.flatten(0, 1), flat, lengths, layout


def _numbered(number: int, x: Any, y: Any, noise: Any) -> Table:
    try:
        return _from_long(x, y, noise)
    except (ValueError, TypeError) as error:
        raise type(error)(f"in series {number}, {error}") from None


def _joined(tables: list[Table]) -> Table:
    full = [table for table in tables if not table[0].isnan().all()] or tables
    for table in full:
        if table[4].kinds != full[0][4].kinds or table[1].shape[1:] != full[0][1].shape[1:]:
            number = next(number for number, other in enumerate(tables) if other is table)
            raise ValueError(f"series {number} differs from the first in its kind of times or its number of channels")
    x, y, noise, lengths, _ = zip(*tables, strict=True)
    width = full[0][1].shape[1:]
    known = None if noise[0] is None else torch.cat([part.reshape(len(part), *width) for part in noise])
    return (
        torch.cat(x),
        torch.cat([part.reshape(len(part), *width) for part in y]),
        known,
        torch.cat(lengths),
        full[0][4],
    )


def _checked(
    x: Tensor,
    y: Tensor,
    noise: Tensor | None,
    lengths: Tensor,
    layout: Layout,
    task: Any,
    warp_group: Any,
    names: list[Hashable] | None,
    by_row: bool,
) -> Records:
    channels = None if y.dim() == 1 else names or list(range(y.shape[1]))
    if channels is None:
        y, noise = y[:, None], None if noise is None else noise[:, None]
    if not 1 <= y.shape[1] <= MAX_CHANNELS:
        raise ValueError(f"y has {y.shape[1]:,} channels, and the limit is {MAX_CHANNELS}. Is it the right way round?")
    present = ~x.isnan() & ~y.isnan().all(1)
    series, tasks = _series(task, lengths, present, by_row)
    faults = [("x or y holds an infinity, or a value beyond 1e100", (y.abs() > LARGEST).any(1) | (x.abs() > LARGEST))]
    if noise is not None:
        faults.append(("noise must be a variance of at least 0", ~((noise >= 0) & noise.isfinite() | y.isnan()).all(1)))
    for fault, rows in faults:
        if (rows & present).any():
            raise ValueError(f"in series {tasks[int(series[rows & present][0])]!r}, {fault}")
    groups = None if warp_group is None else _groups(warp_group, series, tasks, by_row)
    kept = None if noise is None else noise[present]
    return Records(x[present], y[present], kept, series[present], tasks, groups, channels, layout, task is None)


def _series(task: Any, lengths: Tensor, present: Tensor, by_row: bool) -> tuple[Tensor, list[Hashable]]:
    if task is None:
        return torch.repeat_interleave(lengths), list(range(len(lengths)))
    codes, tasks = labels.factorize(task, "task", sort=by_row)
    series = torch.from_numpy(codes)
    if by_row and not labels.is_one(task):
        if len(series) != len(present):
            raise ValueError(f"task has {len(series):,} labels, but x has {len(present):,} times")
    elif len(series) != len(lengths):
        raise ValueError(f"task has {len(series):,} label(s), but there are {len(lengths):,} series")
    else:
        series = series.repeat_interleave(lengths)
    if (series[present] < 0).any():
        raise ValueError(f"task has a missing label, for value {int((present & (series < 0)).nonzero()[0])}")
    return series, tasks


def _groups(warp_group: Any, series: Tensor, tasks: list[Hashable], by_row: bool) -> list[Hashable]:
    """The group of each series, from a mapping, a label for each row (long format) or one for each series."""
    if isinstance(warp_group, Mapping):
        warp_group, by_row = [_entry(warp_group, task, "warp_group") for task in tasks], False
    codes, groups = labels.factorize(warp_group, "warp_group")
    owners = series.numpy() if by_row else np.arange(len(tasks))
    codes = np.broadcast_to(codes, owners.shape) if labels.is_one(warp_group) else codes
    if len(codes) != len(owners):
        each = "row" if by_row else "series"
        raise ValueError(f"warp_group needs a label for each {each} ({len(owners):,}), or a dict; got {len(codes):,}")
    chosen, given = np.full(len(tasks), -1), (owners >= 0) & (codes >= 0)
    chosen[owners[given]] = codes[given]
    wrong = np.append(owners[given & (chosen[owners] != codes)], np.flatnonzero(chosen < 0))
    if len(wrong):
        raise ValueError(f"series {tasks[wrong[0]]!r} must be in exactly one warp_group")
    return [groups[code] for code in chosen]


def _noise(noise: Any, y: Tensor) -> Tensor | None:
    if noise is None:
        return None
    values = as_tensor(noise, "noise").cpu()
    if values.shape != y.shape[: values.dim()]:
        raise ValueError(f"noise must be one variance, or one for each value of y; got shape {tuple(values.shape)}")
    return values.reshape(*values.shape, *[1] * (y.dim() - values.dim())).expand_as(y)


def _is_long(x: Any, y: Any, task: Any) -> bool:
    """Whether ``x``, ``y`` and ``task`` run along the same rows. A square matrix with distinct labels does not."""
    if _is_nested(y) and len({np.shape(part) for part in y}) > 1:
        return False
    shape = (len(y), *np.shape(y[0])) if _is_nested(y) else np.shape(y)
    if len(shape) < 2 or (shape[1:] == (1,) and np.size(x) == shape[0]):
        return True
    if task is None or len(shape) > 2 or np.shape(x) != shape[:1]:
        return False
    return labels.is_one(task) or shape[0] != shape[1] or len(labels.factorize(task, "task")[1]) < shape[0]


def _is_nested(values: Any) -> bool:
    listed = isinstance(values, Sequence) or (getattr(values, "dtype", None) == np.dtype(object) and values.ndim == 1)
    return listed and not isinstance(values, str) and len(values) > 0 and np.ndim(next(iter(values))) > 0


def _wide(x: Any, frame: "pd.DataFrame") -> tuple[Any, Any]:
    """The series of a wide frame as rows, and their labels. They are its columns if ``x`` is its index."""
    if not _is_nested(x) and np.ndim(x) == 1:
        times = pd.Index(x.cpu().numpy() if isinstance(x, Tensor) else x)
        frame = frame.T if times.equals(frame.index) and not times.equals(frame.columns) else frame
    if not frame.index.is_unique:
        raise ValueError(f"two series have the label {frame.index[frame.index.duplicated()][0]!r}; reset the index")
    return frame, frame.index


def _check_indexes(*values: Any) -> None:
    first, *others = [v.index for v in values if isinstance(v, pd.Series | pd.DataFrame)] or [None]
    if any(len(other) == len(first) and not other.equals(first) and other.isin(first).all() for other in others):
        raise ValueError("x, y and task have the same index in different orders. Align them, or pass arrays")


def _column(data: Any, key: Any) -> Any:
    if key is None or not (isinstance(key, list) or labels.is_one(key)):
        return key
    frame = data if isinstance(data, pd.DataFrame) else pd.DataFrame(data)
    if isinstance(key, list):
        return pd.DataFrame({name: _column(frame, name) for name in key})
    if key not in frame.columns and key in frame.index.names:
        return frame.index.get_level_values(key)
    if list(frame.columns).count(key) != 1:
        raise ValueError(f"data needs one column named {key!r}; it has {labels.listing(list(frame.columns))}")
    return frame[key]


def _entry(mapping: Mapping[Any, Any], key: Hashable, name: str) -> Any:
    if key not in mapping:
        raise ValueError(f"{name} has no entry for series {key!r}")
    return mapping[key]


def _size(values: Any) -> int:
    return len(values) if isinstance(values, Sequence) else int(np.prod(np.shape(values)))
