"""The caller's labels and units, and the passage between them and the library's numbers."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from amtgp.data import labels
from amtgp.data.collection import Collection, stray
from amtgp.data.levels import Levels, means, outliers, take_out
from amtgp.data.reading import Records
from amtgp.data.times import read_times, restore_times
from fpdgp.inputs import Layout
from fpdgp.panel import standardisation

MAX_CLOCK_POINTS = 200_000  # The longest series on a clock, times its series and channels.
MAX_QUERY = 10**8  # Values in one prediction.
COARSEST = 1e-4  # Rounding may move a time by at most this share of the range of the times.
STRAYS = 0.005  # At most this share of the times at each end may be strays.
MAX_REACH = 1e6  # How many ranges of the fitted times away a later time may lie.


@dataclass(frozen=True)
class Schema:
    """Labels and units. In standard units the times, strays apart, run from -1 to 1, and y has variance 1.

    Attributes:
        tasks: the label of each series.
        groups: the label of each clock, if the caller grouped the series.
        channels: their labels; None if y has no dimension for them.
        layout: what the times are: numbers, dates or durations.
        x_centre: standard time is (x - x_centre) / x_scale, with dates and durations in seconds.
        x_scale: see ``x_centre``.
        y_centre: the same for the values, one for each channel.
        y_scale: see ``y_centre``.
        levels: what is then subtracted from each series.
    """

    tasks: list[Hashable]
    groups: list[Hashable] | None
    channels: list[Hashable] | None
    layout: Layout
    x_centre: float
    x_scale: float
    y_centre: Tensor
    y_scale: Tensor
    levels: Levels

    @cached_property
    def numbers(self) -> dict[Hashable, int]:
        """The number of each series."""
        return {task: number for number, task in enumerate(self.tasks)}

    def series(self, task: Any, name: str = "task") -> Tensor:
        """The numbers of some labels, in their shape; one label has no dimension."""
        numbers = torch.from_numpy(labels.look_up(task, self.numbers, name)).to(self.y_scale.device)
        if isinstance(task, np.ndarray | Tensor):
            return numbers.view(tuple(task.shape))
        return numbers[0] if labels.is_one(task) and len(numbers) == 1 else numbers

    def channel(self, label: Any) -> int:
        """The number of a channel; None stands for the first."""
        return (
            0
            if label is None
            else int(labels.look_up(label, {c: n for n, c in enumerate(self.channels or [])}, "channel")[0])
        )

    def zero(self, series: Tensor, channel: Tensor | int) -> Tensor:
        """The caller's value for a standard value of zero."""
        return self.y_centre[channel] + self.y_scale[channel] * self.levels.offsets[series, channel]

    def times(self, x: Any, name: str = "x", *, missing: bool = False) -> Tensor:
        """The caller's times in standard units, in their shape."""
        values, layout = read_times(x, name)
        if not missing and values.isnan().any():
            raise ValueError(f"{name} has a missing value, at position {int(values.flatten().isnan().nonzero()[0])}")
        return self._standard_times(values, layout, name)

    def points(self, x: Any, task: Any, name: str = "x") -> tuple[Tensor, Tensor]:
        """The standard times and the series of a query, in one shape."""
        return self.pair(self.times(x, name), task, "task")

    def pair(self, times: Tensor, task: Any, name: str) -> tuple[Tensor, Tensor]:
        """Standard times, each with the number of a series. Without ``task`` there is a row for each series."""
        if task is not None:
            series = self.series(task, name)
            if times.dim() == 2 and series.shape == times.shape[:1]:
                series = series[:, None]
        else:
            series = torch.arange(len(self.tasks), device=times.device)
            series = series.view(-1, *[1] * times.dim()) if len(series) > 1 else series[0]
        try:
            shape = np.broadcast_shapes(times.shape, series.shape)
        except ValueError:
            raise ValueError(
                f"{name} must be one label or a label for each time; got {series.numel():,} for {times.numel():,} times"
            ) from None
        if np.prod(shape) * len(self.y_scale) > MAX_QUERY:
            raise ValueError(f"a prediction is limited to {MAX_QUERY:,} values; ask for fewer at a time")
        return times.expand(shape).contiguous(), series.expand(shape)

    def restore_times(self, standard: Tensor, like: Any = None) -> Any:
        """Standard times as the caller holds times: dates for dates, tensors if ``like`` is one."""
        return restore_times(self.layout, self.x_centre + self.x_scale * standard, like)

    def _standard_times(self, values: Tensor, layout: Layout, name: str) -> Tensor:
        if layout.kinds != self.layout.kinds and not values.isnan().all():
            raise TypeError(f"{name} holds {layout.kinds[0]}, but the fitted times are {self.layout.kinds[0]}")
        standard = (values.to(self.y_scale.device) - self.x_centre) / self.x_scale
        if (standard.abs() > MAX_REACH).any():
            raise ValueError(f"{name} lies over {MAX_REACH:g} times the fitted range away. Is it in the same units?")
        return standard


def collect(records: Records, device: torch.device) -> tuple[Schema, Collection]:
    """Choose the units for some records, and sort them into a collection.

    Neither stray times nor wide differences of level set the units.
    """
    if not len(records.x):
        raise ValueError("there is no data: no time in x has a value in y")
    low, high = _bulk(records.x)
    if low == high:
        raise ValueError("x holds only one time. A series needs values at several")
    if np.spacing(max(abs(low), abs(high))) > COARSEST * (high - low):
        raise ValueError("the times are too close together for their size. Subtract the first from all of them")
    ones = torch.ones(records.y.shape[1], dtype=torch.float64, device=device)
    groups: list[Hashable] | None = None if records.groups is None else []
    times = records.layout, (low + high) / 2, (high - low) / 2
    schema = Schema([], groups, records.channels, *times, 0 * ones, ones, Levels.none(0, ones))
    none, numbers = ones[:0], ones[:0].long()
    empty = Collection(none, none, none, none.bool(), numbers.view(0, len(ones)), numbers, none.view(0, 0))
    schema, raw, _ = extend(schema, empty, records)
    channel = raw.rows % len(ones)
    for number in range(len(ones)):
        if not (channel == number).any():
            raise ValueError(f"channel {(records.channels or [0])[number]!r} of y has no values")
    levels, raw = take_out(raw)
    units = [standardisation(raw.y[(channel == number) & ~raw.wild]) for number in range(len(ones))]
    centre, scale = (torch.stack(values) for values in zip(*units, strict=True))
    standard = replace(raw, y=(raw.y - centre[channel]) / scale[channel], noise=raw.noise / scale[channel].square())
    return replace(schema, y_centre=centre, y_scale=scale, levels=levels.in_units(scale)), standard


def extend(schema: Schema, old: Collection, records: Records) -> tuple[Schema, Collection, Tensor]:
    """Add records to a collection, in its units. Also returns the clocks that they touch."""
    device, channels = schema.y_scale.device, len(schema.y_scale)
    order = _channel_order(schema, records)
    names = records.tasks
    if records.numbered:
        first = max((task + 1 for task in schema.tasks if isinstance(task, int)), default=0)
        names = list(range(first, first + len(names)))
    numbers = dict(schema.numbers)
    series = torch.tensor([numbers.setdefault(task, len(numbers)) for task in names], dtype=torch.long, device=device)
    groups, clock = _clocks(schema, old, records, series)
    y = (records.y.to(device)[:, order] - schema.y_centre) / schema.y_scale
    noise = torch.zeros_like(y) if records.noise is None else records.noise.to(device)[:, order] / schema.y_scale**2
    x = schema._standard_times(records.x, records.layout, "x")[:, None].expand_as(y)
    rows = series[records.series.to(device), None] * channels + torch.arange(channels, device=device)

    # Series that gain points are sorted and levelled afresh, together with their old points.
    again, given = torch.isin(old.rows // channels, series), ~y.isnan()
    olds = old.rows[again], old.x[again], (old.y + schema.levels.offsets.take(old.rows))[again], old.noise[again]
    fresh = [torch.cat([before, new[given]]) for before, new in zip(olds, (rows, x, y, noise), strict=True)]
    ranks = _sorting(fresh)
    rows, x, y, noise = (part[ranks] for part in fresh)
    counts = rows.bincount(minlength=len(numbers) * channels).view(-1, channels)
    wild = outliers(x, y, counts, schema.levels.share)
    offsets = pad(schema.levels.offsets, (0, 0, 0, len(numbers) - len(old.counts)))
    offsets[series] = schema.levels.share * means(y[~wild], rows[~wild], counts)[series]
    pairs = zip(
        (old.rows, old.x, old.y, old.noise, old.wild), (rows, x, y - offsets.take(rows), noise, wild), strict=True
    )
    rows, *fields = (torch.cat([before[~again], new]) for before, new in pairs)
    ranks = rows.argsort(stable=True)
    x, y, noise, wild = (field[ranks] for field in fields)
    anchors = pad(old.anchors, (0, 0, 0, int(clock.max()) + 1 - len(old.anchors)), value=torch.nan)
    counts = rows.bincount(minlength=counts.numel()).view_as(counts)
    collection = Collection(x, y, noise, wild, counts, clock, anchors)
    schema = replace(schema, tasks=list(numbers), groups=groups, levels=replace(schema.levels, offsets=offsets))
    _check_size(schema, collection)
    return schema, collection, clock[series].unique()


def with_anchors(schema: Schema, collection: Collection, ends: bool, landmarks: Any, width: int | None) -> Collection:
    """Record known events: the landmarks given, after each clock's first and last time if the ``ends`` are pinned.

    ``width`` is the number of anchors that a fitted model has, or None before the fit.
    """
    given = {} if landmarks is None else landmarks
    given = dict(given.iterrows()) if hasattr(given, "iterrows") else given
    if not isinstance(given, Mapping) and not hasattr(given, "items"):
        raise TypeError(
            "landmarks must be a dict from a series' label to its times, or a DataFrame with a row a series"
        )
    rows = {task: schema.times(times, f"landmarks[{task!r}]", missing=True).flatten() for task, times in given.items()}
    count = max(map(len, rows.values()), default=0) if width is None else width - 2 * ends
    anchors = (
        collection.anchors.clone()
        if width
        else collection.x.new_full((len(collection.anchors), count + 2 * ends), torch.nan)
    )
    for task, times in rows.items():
        known = times[~times.isnan()]
        if len(times) != count or (known.diff() <= 0).any():
            raise ValueError(f"series {task!r} needs {count} landmarks in increasing order, with NaN for any unknown")
        anchors[collection.clock[schema.series(task)], 2 * ends :] = times
    if ends:
        near = ~stray(collection.x)
        owners = collection.clock[collection.rows[near] // collection.counts.shape[1]]
        for column, reduction in enumerate(("amin", "amax")):
            anchors[:, column].scatter_reduce_(0, owners, collection.x[near], reduction, include_self=False)
        anchors[anchors[:, 0] == anchors[:, 1], :2] = torch.nan
    return replace(collection, anchors=anchors)


def _bulk(x: Tensor) -> tuple[float, float]:
    """The first and the last time, but for a few strays."""
    low, high = (x.topk(round(STRAYS * len(x)) + 1, largest=last).values[-1] for last in (False, True))
    if high > low:
        x = x[~stray((2 * x - low - high) / (high - low))]
    return x.min().item(), x.max().item()


def _sorting(keys: list[Tensor]) -> Tensor:
    """The order of points by their row, the first key, and then by each later key where they still tie."""
    ranks = keys[0].argsort(stable=True)
    same = keys[0][ranks].diff() == 0
    for key in keys[1:]:
        if (same & (key[ranks].diff() < 0)).any():  # Most data need no more sorting.
            runs, order = pad((~same).cumsum(0), (1, 0)), key[ranks].argsort(stable=True)
            ranks = ranks[order[runs[order].argsort(stable=True)]]
        same &= key[ranks].diff() == 0
    return ranks


def _channel_order(schema: Schema, records: Records) -> list[int]:
    own, given = schema.channels or [0], records.channels or [0]
    if set(own) == set(given):
        return [given.index(name) for name in own]
    if len(own) != len(given) or (own != list(range(len(own))) and given != list(range(len(given)))):
        raise ValueError(f"y must have the channels {labels.listing(own)}; got {labels.listing(given)}")
    return list(range(len(own)))


def _clocks(schema: Schema, old: Collection, records: Records, series: Tensor) -> tuple[list[Hashable] | None, Tensor]:
    clock = old.clock.tolist()
    if schema.groups is None:
        if records.groups is not None:
            raise ValueError("warp_group was not used in the fit, so new series cannot have one")
        return None, torch.arange(max(len(clock), int(series.max()) + 1), device=series.device)
    numbers = {group: number for number, group in enumerate(schema.groups)}
    for place, own in enumerate(series.tolist()):
        if records.groups is None:
            if own >= len(clock):
                raise ValueError(f"the fit used warp_group, so series {records.tasks[place]!r} needs one")
            continue
        number = numbers.setdefault(records.groups[place], len(numbers))
        if own == len(clock):
            clock.append(number)
        elif clock[own] != number:
            raise ValueError(f"series {records.tasks[place]!r} is already in warp_group {schema.groups[clock[own]]!r}")
    return list(numbers), series.new_tensor(clock)


def _check_size(schema: Schema, collection: Collection) -> None:
    sizes = (collection.lengths * collection.sizes * collection.counts.shape[1])[collection.clock]
    if sizes.max() > MAX_CLOCK_POINTS:
        raise ValueError(
            f"series {schema.tasks[int(sizes.argmax())]!r} is too large: its points, times the channels and the series "
            f"that share its warp, come to {int(sizes.max()):,}, and the limit is {MAX_CLOCK_POINTS:,}. "
            "Thin it or cut it"
        )
