"""Inputs as users hold them, to a float64 matrix and back. Dates and durations become seconds."""

__lazy_modules__ = ["pandas"]

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fpdgp.arrays import as_tensor

NUMBERS, DURATIONS, DATES, ZONED = "numbers", "durations", "dates", "dates with a time zone"


@dataclass(frozen=True)
class Layout:
    """How a caller holds inputs.

    Attributes:
        kinds: what each column holds.
        zones: the time zone of each column that has one.
        names: the columns of a DataFrame, else None.
        flat: whether the inputs were a vector.
        dtype: the name of a tensor's floating type; None for anything but a tensor.
    """

    kinds: tuple[str, ...]
    zones: tuple[str | None, ...]
    names: tuple[str, ...] | None = None
    flat: bool = False
    dtype: str | None = None

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """The inverse of ``dataclasses.asdict`` after a trip through JSON."""
        values: dict[str, Any] = {key: tuple(item) if isinstance(item, list) else item for key, item in fields.items()}
        return cls(**values)

    def columns_in(self, given: "Layout") -> list[int]:
        """Where each of these columns is in ``given``: by name if both have names, else by position."""
        order = list(range(len(self.kinds)))
        if self.names and given.names and self.names != given.names:
            if not set(self.names) <= set(given.names):
                raise ValueError(f"expected the columns {list(self.names)}; got {list(given.names)}")
            order = [given.names.index(name) for name in self.names]
        elif len(given.kinds) != len(order):
            raise ValueError(f"expected {len(order)} input column(s), with a row a point; got {len(given.kinds)}")
        for kind, column in zip(self.kinds, order, strict=True):
            if kind != given.kinds[column]:
                raise ValueError(f"expected {kind} in input column {column}; got {given.kinds[column]}")
        return order

    def read(self, values: Any, name: str) -> Tensor:
        """More inputs of this layout, none of them missing."""
        if self.names and isinstance(values, pd.DataFrame) and set(self.names) <= set(map(str, values.columns)):
            values = values.loc[:, values.columns.map(str).isin(self.names)]
        x, layout = read_inputs(values, name)
        if not len(x):
            return x.new_zeros(0, len(self.kinds))
        try:
            return complete(x[:, self.columns_in(layout)], name)
        except ValueError as error:
            raise ValueError(f"{name} does not suit: {error}") from None

    def restore(self, x: Tensor) -> Any:
        """A copy of ``x`` as the caller would hold it."""
        if self.dtype:
            return (x[:, 0] if self.flat else x).to(getattr(torch, self.dtype), copy=True)
        array = x.detach().cpu().numpy().copy()
        if not self.flat and not self.names:
            return array
        columns = [_from_seconds(*column) for column in zip(array.T, self.kinds, self.zones, strict=True)]
        return pd.DataFrame(dict(zip(self.names, columns, strict=True))) if self.names else columns[0]


def read_inputs(values: Any, name: str) -> tuple[Tensor, Layout]:
    """``points x dimensions``, with NaN where a value is missing, and how the caller held it."""
    if isinstance(values, pd.DataFrame):
        names = tuple(map(str, values.columns))
        if not names or len(set(names)) < len(names):
            raise ValueError(f"{name} needs at least one column, each with a name of its own; got {list(names)}")
        read = [_to_seconds(column, f"column {label!r} of {name}") for label, column in values.items()]
        columns, kinds, zones = zip(*read, strict=True)
        x, layout = torch.stack(columns, 1), Layout(kinds, zones, names)
    else:
        x, kind, zone = _to_seconds(values, name)
        if x.dim() > 2 or x.shape[1:] == (0,):
            raise ValueError(f"{name} must be a vector, or a matrix with a row a point; got shape {tuple(x.shape)}")
        flat = x.dim() < 2
        x = x.reshape(-1, 1) if flat else x
        dtype = ("float32" if values.dtype == torch.float32 else "float64") if isinstance(values, Tensor) else None
        layout = Layout((kind,) * x.shape[1], (zone,) * x.shape[1], None, flat, dtype)
    if x.isinf().any():
        raise ValueError(f"{name} holds an infinity, in row {int(x.isinf().any(1).nonzero()[0])}")
    return x, layout


def complete(x: Tensor, name: str) -> Tensor:
    """``x``, or an error if a value is missing."""
    if x.isnan().any():
        raise ValueError(f"row {int(x.isnan().any(1).nonzero()[0])} of {name} has a missing value")
    return x


def _to_seconds(values: Any, name: str) -> tuple[Tensor, str, str | None]:
    if isinstance(values, Tensor) or not _holds_times(values):
        return as_tensor(values, name), NUMBERS, None
    times = pd.Index(np.ravel(values).tolist() if np.asarray(values).dtype == object else np.ravel(values))
    if isinstance(times, pd.TimedeltaIndex):
        kind, zone = DURATIONS, None
    elif getattr(times.dropna()[0], "tzinfo", None) is None:
        kind, zone, times = DATES, None, pd.DatetimeIndex(times) - pd.Timestamp(0, unit="s")
    else:
        kind, zone = ZONED, str(getattr(times, "tz", "UTC"))
        times = pd.to_datetime(times, utc=True) - pd.Timestamp(0, unit="s", tz="UTC")
    return as_tensor(times / pd.Timedelta(seconds=1), name).reshape(np.shape(values)), kind, zone


def _holds_times(values: Any) -> bool:
    try:
        array = np.ravel(values)
    except (ValueError, RuntimeError):
        return False  # Not an array at all: as_tensor says why.
    kinds = ("date", "datetime", "datetime64", "timedelta", "timedelta64")
    return array.dtype.kind in "OMm" and pd.api.types.infer_dtype(array) in kinds and bool(pd.notna(array).any())


def _from_seconds(seconds: np.ndarray, kind: str, zone: str | None) -> Any:
    if kind == NUMBERS:
        return seconds
    if kind == DURATIONS:
        return pd.to_timedelta(seconds, unit="s")
    return pd.to_datetime(seconds, unit="s", utc=True).round("us").tz_convert(zone)
