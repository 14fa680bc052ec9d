"""The call that registers series, and what it returns."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from amtgp.data import reading
from amtgp.data.collection import Collection
from amtgp.data.schema import Schema, collect
from amtgp.inference.workers import computing
from amtgp.registration.descent import Clocks, align
from amtgp.results.values import Query
from fpdgp.arrays import exporter

SLACK = 1e-6  # A standard time so little beyond a series' end is at it. Dates and single precision round by less.


def register(
    x: Any, y: Any = None, *, task: Any = None, data: Any = None, device: str | torch.device | None = None
) -> "Registration":
    """Put series of one shape on a common clock, so that their peaks and troughs coincide.

    It takes a small part of the time of ``fit``, and gives only the best warps. For their uncertainty, for
    predictions, or for series of several shapes, use ``fit``. The arguments and the forms of data are the same.
    """
    with computing(device, y) as device:
        schema, collection = collect(reading.read(x, y, task, data, None, None), device)
        return Registration(schema, collection, align(collection))


@dataclass(frozen=True, repr=False, eq=False)
class Registration:
    """Series and their warps. Make one with ``amtgp.register``.

    Its methods take times and labels as those of ``Result`` do, and return plain values. The common clock is close to
    the mean of the series' own.
    """

    schema: Schema
    collection: Collection
    clocks: Clocks

    @property
    def tasks(self) -> list[Hashable]:
        """The labels of the series."""
        return list(self.schema.tasks)

    def warp(self, x: Any, task: Any = None) -> Any:
        """Where a series' times ``x`` lie on the common clock."""
        times, series = self.schema.points(x, task)
        return self.schema.restore_times(self.clocks.forward(series.flatten(), times.flatten()).view_as(times), x)

    def unwarp(self, t: Any, task: Any = None) -> Any:
        """Where the common times ``t`` lie on a series' clock."""
        return self.schema.restore_times(self._own(t, task)[0], t)

    def registered(self, t: Any, task: Any = None) -> Any:
        """The series at the common times ``t``: straight lines between their values, and NaN beyond their ends."""
        query, points = Query.of(self.schema, *self._own(t, task)), self.collection
        rows, (times, keys) = query.series * points.counts.shape[1] + query.channel, self._index
        counts = points.counts.take(rows)
        first = points.starts.take(rows).clamp_max(len(keys) - 1)
        last = first + (counts - 1).clamp_min(0)
        after = torch.searchsorted(keys, rows * (len(times) + 1) + torch.searchsorted(times, query.x))
        before, after = (after - 1).clamp(first, last), after.clamp(first, last)
        share = (query.x - points.x[before]) / (points.x[after] - points.x[before]).clamp_min(1e-300)
        values = torch.lerp(points.y[before], points.y[after], share.clamp(0, 1))
        inside = (counts > 0) & (points.x[first] - SLACK <= query.x) & (query.x <= points.x[last] + SLACK)
        values = self.schema.zero(query.series, query.channel) + self.schema.y_scale[query.channel] * values
        return exporter(t)(values.where(inside, torch.nan).view(query.shape))

    def __repr__(self) -> str:
        return f"Registration of {len(self.schema.tasks):,} series, with {len(self.collection.x):,} values"

    def _own(self, t: Any, task: Any) -> tuple[Tensor, Tensor]:
        times, series = self.schema.points(t, task, "t")
        return self.clocks.backward(series.flatten(), times.flatten()).view_as(times), series

    @cached_property
    def _index(self) -> tuple[Tensor, Tensor]:
        """The distinct times; and for each point a whole number that increases through the collection."""
        times, ranks = self.collection.x.unique(return_inverse=True)
        return times, self.collection.rows * (len(times) + 1) + ranks
