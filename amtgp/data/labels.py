"""Labels of any hashable kind: to numbers and back, and through JSON."""

__lazy_modules__ = ["pandas"]

import datetime
import decimal
import uuid
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

SHOWN = 6  # Labels in an error message.

# The kinds that a file can hold besides plain numbers and text, subclasses first: how each is written and read.
KINDS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "tuple": (tuple, lambda v: [encode(part) for part in v], lambda v: tuple(map(decode, v))),
    "frozenset": (frozenset, lambda v: [encode(part) for part in v], lambda v: frozenset(map(decode, v))),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "decimal": (decimal.Decimal, str, decimal.Decimal),
    "uuid": (uuid.UUID, str, uuid.UUID),
    "datetime": (
        datetime.datetime,
        lambda v: [v.isoformat(), getattr(v.tzinfo, "key", None)],
        lambda v: pd.Timestamp(v[0], tz=v[1]),
    ),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "timedelta": (datetime.timedelta, lambda v: pd.Timedelta(v).isoformat(), lambda v: pd.Timedelta(v)),
}


def is_one(value: Any) -> bool:
    """Whether this is one label and not a collection of them. A tuple is one label."""
    return isinstance(value, str | bytes | tuple | frozenset) or not pd.api.types.is_list_like(value)


def factorize(values: Any, name: str, *, sort: bool = False) -> tuple[np.ndarray, list[Hashable]]:
    """A number for each entry, -1 where it is missing, and the label of each number."""
    values = values.detach().cpu().numpy() if isinstance(values, Tensor) else values
    if is_one(values):
        values = [values[()] if isinstance(values, np.ndarray) else values]
    if isinstance(values, pd.DataFrame):
        values = values.iloc[:, 0] if values.shape[1] == 1 else list(values.itertuples(index=False, name=None))
    if isinstance(values, np.ndarray):
        values = values.ravel()
        values = np.ma.filled(values.astype(object), np.nan) if np.ma.isMaskedArray(values) else values
    elif not isinstance(values, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        values = np.fromiter((v.item() if isinstance(v, Tensor) else v for v in values), object)
    try:
        codes, uniques = pd.factorize(values)
    except TypeError as error:
        raise TypeError(f"{name} must hold labels, such as numbers, text or tuples: {error}") from None
    labels = [_plain(label) for label in uniques]
    if sort:
        with suppress(TypeError):  # Labels of mixed kinds keep the order in which they came.
            order = sorted(range(len(labels)), key=labels.__getitem__)
            codes, labels = np.append(np.argsort(order), -1)[codes].astype(np.int64), [labels[i] for i in order]
    return codes, labels


def look_up(values: Any, known: dict[Hashable, int], name: str) -> np.ndarray:
    """The number of each label in ``values``, which must be ``known``."""
    if isinstance(values, tuple) and values not in known and all(part in known for part in values):
        values = list(values)
    codes, labels = factorize(values, name)
    if (codes < 0).any():
        raise ValueError(f"{name} has a missing label, at position {int(np.argmin(codes))}")
    for label in labels:
        if label not in known:
            raise ValueError(f"unknown {name} {label!r}; the known ones are {listing(list(known))}")
    return np.array([known[label] for label in labels], dtype=np.int64)[codes]


def listing(labels: Sequence[Hashable]) -> str:
    """The first few labels, for a message."""
    return ", ".join(map(repr, labels[:SHOWN])) + (f" and {len(labels) - SHOWN:,} more" if labels[SHOWN:] else "")


def as_index(labels: Sequence[Hashable], name: str | None = None) -> "pd.Index":
    """The labels as they are, with tuples left whole and numbers of mixed kinds left unconverted."""
    alike = len(set(map(type, labels))) == 1
    return pd.Index(list(labels), name=name, tupleize_cols=False, dtype=None if alike else object)


def encode(label: Any) -> Any:
    """A label as JSON."""
    label = _plain(label)
    if label is None or isinstance(label, str | int | float):
        return label
    if isinstance(label, pd.Period):
        return ["period", [label.ordinal, label.freqstr]]
    for kind, (cls, write, _) in KINDS.items():
        if isinstance(label, cls):
            return [kind, write(label)]
    raise TypeError(f"the label {label!r} cannot be saved: use numbers, text, dates or tuples of these as labels")


def decode(item: Any) -> Any:
    """The inverse of ``encode``."""
    if not isinstance(item, list):
        return item
    kind, value = item
    return pd.Period(ordinal=value[0], freq=value[1]) if kind == "period" else KINDS[kind][2](value)


def _plain(label: Any) -> Any:
    if isinstance(label, np.datetime64 | np.timedelta64):
        return pd.Index([label])[0]
    return label.item() if isinstance(label, np.generic) else label
