"""The parts of a result, to a file and back. The format is described in docs/limits.md."""

from dataclasses import asdict, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from amtgp.data import labels
from amtgp.data.collection import Collection
from amtgp.data.levels import Levels
from amtgp.data.schema import Schema
from amtgp.inference.fitted import Fitted
from amtgp.inference.shared import Settings, Shared
from amtgp.results.clock import CommonClock
from fpdgp import storage
from fpdgp.inputs import Layout

KIND, VERSION = "amtgp result", 2
LABELLED = ("tasks", "groups", "channels")


def save(
    path: storage.FilePath, schema: Schema, fitted: Fitted, clock: CommonClock, history: np.ndarray, converged: bool
) -> None:
    """Write a result."""
    tensors = pack(fitted) | _tensors(schema, "schema") | _tensors(schema.levels, "levels") | _tensors(clock, "clock")
    tensors["history"] = torch.tensor(history)
    names = {
        name: None if (own := getattr(schema, name)) is None else list(map(labels.encode, own)) for name in LABELLED
    }
    meta = {
        "settings": asdict(fitted.shared.settings),
        "schema": names | {"layout": asdict(schema.layout), "x_centre": schema.x_centre, "x_scale": schema.x_scale},
        "clock": {"reference": clock.reference, "ends": clock.ends},
        "converged": converged,
    }
    storage.write(path, KIND, VERSION, tensors, meta)


def load(path: storage.FilePath, device: torch.device) -> tuple[Schema, Fitted, CommonClock, np.ndarray, bool]:
    """The arguments of ``save``."""
    tensors, meta = storage.read(path, KIND, VERSION)
    tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
    try:
        own = meta["schema"]
        own |= {name: None if own[name] is None else list(map(labels.decode, own[name])) for name in LABELLED}
        units, levels = _part(tensors, "schema"), _part(tensors, "levels")  # Format 1 has no levels.
        own["levels"] = Levels(**levels) if levels else Levels.none(len(own["tasks"]), units["y_scale"])
        schema = Schema(**own | {"layout": Layout.from_json(own["layout"])}, **units)
        clock = CommonClock(**meta["clock"], **_part(tensors, "clock"))
        fitted = unpack(tensors, Settings(**meta["settings"]))
        counts = fitted.collection.counts
        shapes = {counts.shape, schema.levels.offsets.shape, (len(schema.tasks), len(schema.y_scale))}
        if len(shapes) > 1 or counts.sum() != len(fitted.collection.x):
            raise ValueError("its series and its points do not agree")
        return schema, fitted, clock, tensors["history"].cpu().numpy(), meta["converged"]
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error


def pack(fitted: Fitted) -> dict[str, Tensor]:
    """Every tensor of a fitted model, by name."""
    return _tensors(fitted, "fitted") | _tensors(fitted.shared, "shared") | _tensors(fitted.collection, "collection")


def unpack(tensors: dict[str, Tensor], settings: Settings) -> Fitted:
    """The inverse of ``pack``."""
    shared, collection = Shared(settings, **_part(tensors, "shared")), Collection(**_part(tensors, "collection"))
    return Fitted(shared, collection, **_part(tensors, "fitted"))


def _tensors(holder: Any, prefix: str) -> dict[str, Tensor]:
    values = {field.name: getattr(holder, field.name) for field in fields(holder)}
    return {f"{prefix}.{name}": value for name, value in values.items() if isinstance(value, Tensor)}


def _part(tensors: dict[str, Tensor], prefix: str) -> dict[str, Any]:
    return {name.removeprefix(f"{prefix}."): value for name, value in tensors.items() if name.startswith(f"{prefix}.")}
