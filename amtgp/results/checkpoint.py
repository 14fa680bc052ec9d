"""A fit in progress, to a file and back."""

import hashlib
import time
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from amtgp.data.collection import Collection
from amtgp.data.levels import Levels, means
from amtgp.data.schema import Schema
from amtgp.inference.shared import Settings
from amtgp.inference.template import Statistics
from amtgp.inference.training import Training
from amtgp.results import files
from fpdgp import storage

KIND, VERSION = "amtgp checkpoint", 3
INTERVAL = 30.0  # Seconds between writes.
TOLERANCE = 1e-7  # Standard values that differ by less are the same but for rounding.


class Checkpoint:
    """The file at ``path``, for a fit with these settings and this seed."""

    def __init__(self, path: storage.FilePath, settings: Settings, seed: int) -> None:
        self.path, self.settings, self.seed, self.due = Path(path), settings, seed, 0.0
        self.fingerprint = ""  # Worked out once, when the data are first read or written.
        if not self.path.parent.is_dir():
            raise FileNotFoundError(f"cannot write {self.path}: the folder {self.path.parent} does not exist")

    def read(self, schema: Schema, collection: Collection) -> tuple[Schema, Training | None]:
        """What was written of the fit of this collection, if anything, and the units in which it goes on."""
        if not self.path.exists():
            return schema, None
        tensors, meta = storage.read(self.path, KIND, VERSION)
        tensors = {name: tensor.to(collection.x.device) for name, tensor in tensors.items()}
        fitted = files.unpack(tensors, self.settings)
        units = _units_of(fitted.collection, schema, collection)
        self.fingerprint = self._digest(fitted.collection)
        if units is None or meta["fingerprint"] != self.fingerprint:
            raise ValueError(f"{self.path} is the checkpoint of other data or settings. Remove it, or use another path")
        sums = Statistics(*(tensors[name] for name in Statistics._fields)) if "precision" in tensors else None
        return units, Training(fitted, tensors["incumbents"], meta["history"], meta["converged"], True, sums)

    def write(self, state: Training, *, now: bool = False) -> None:
        """Write the state if learning is over, and if it is time to or ``now`` is set."""
        if not state.learnt or not (now or time.monotonic() >= self.due):
            return
        tensors: dict[str, torch.Tensor] = files.pack(state.fitted) | {"incumbents": state.incumbents}
        self.fingerprint = self.fingerprint or self._digest(state.fitted.collection)
        meta = {"fingerprint": self.fingerprint, "history": state.history, "converged": state.converged}
        storage.write(self.path, KIND, VERSION, tensors | (state.sums._asdict() if state.sums else {}), meta)
        self.due = time.monotonic() + INTERVAL

    def _digest(self, collection: Collection) -> str:
        digest = hashlib.sha256(repr((self.settings, self.seed)).encode())
        for name in ("x", "y", "noise", "counts", "clock", "anchors"):
            digest.update(getattr(collection, name).cpu().numpy().tobytes())
        return digest.hexdigest()


def _units_of(kept: Collection, schema: Schema, given: Collection) -> Schema | None:
    """The units in which the ``given`` data are the ``kept`` ones, if any are.

    They need not be those of ``schema``: the file may come from another device, or a release that chose otherwise.
    """
    if not (kept.counts.equal(given.counts) and kept.clock.equal(given.clock)):
        return None
    rows, counts = kept.rows, kept.counts
    channel = rows % counts.shape[1]

    def variation(values: Tensor) -> Tensor:
        return (counts * means((values - means(values, rows, counts).take(rows)).square(), rows, counts)).sum(0).sqrt()

    stretch = given.x.std() / kept.x.std()
    shift = (given.x - stretch * kept.x).mean()
    size = variation(kept.y)
    gain = (variation(given.y) / size).where(size > TOLERANCE, 1)
    moves = means(given.y - gain[channel] * kept.y, rows, counts)
    pairs = [
        (given.x, shift + stretch * kept.x),
        (given.y, moves.take(rows) + gain[channel] * kept.y),
        (given.noise, gain[channel].square() * kept.noise),
        (given.anchors, shift + stretch * kept.anchors),
    ]
    if not all(a.shape == b.shape and a.allclose(b, TOLERANCE, TOLERANCE, equal_nan=True) for a, b in pairs):
        return None
    zeros, weights = schema.levels.offsets + moves, rows[~given.wild].bincount(minlength=counts.numel()).view_as(counts)
    centre = (weights * zeros).sum(0) / weights.sum(0)
    offsets = (zeros - centre) * (counts > 0)
    levelled = offsets.abs().amax(0) > TOLERANCE
    return replace(
        schema,
        x_centre=schema.x_centre + schema.x_scale * float(shift),
        x_scale=schema.x_scale * float(stretch),
        y_centre=schema.y_centre + schema.y_scale * centre,
        y_scale=schema.y_scale * gain,
        levels=Levels(offsets, schema.levels.share * levelled, schema.levels.variance * levelled).in_units(gain),
    )
