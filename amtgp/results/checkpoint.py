"""A fit in progress, to a file and back."""

import hashlib
import time
from pathlib import Path

import torch

from amtgp.data.collection import Collection
from amtgp.inference.shared import Settings
from amtgp.inference.template import Statistics
from amtgp.inference.training import Training
from amtgp.results import files
from fpdgp import storage

KIND, VERSION = "amtgp checkpoint", 2
INTERVAL = 30.0  # Seconds between writes.


def robust_units(path: storage.FilePath | None) -> bool:
    """Whether a fit with this checkpoint chooses robust units. One that began in format 1 goes on as it began."""
    return path is None or not Path(path).exists() or storage.read(path, KIND, VERSION)[1].get("robust_units", False)


class Checkpoint:
    """The file at ``path``, for the fit of this data with these settings and this seed.

    ``robust`` is what ``robust_units`` said of it.
    """

    def __init__(
        self, path: storage.FilePath, collection: Collection, settings: Settings, seed: int, *, robust: bool
    ) -> None:
        self.path, self.settings, self.device, self.due = Path(path), settings, collection.x.device, 0.0
        if not self.path.parent.is_dir():
            raise FileNotFoundError(f"cannot write {self.path}: the folder {self.path.parent} does not exist")
        self.robust_units = robust
        digest = hashlib.sha256(repr((settings, seed)).encode())
        for values in (
            collection.x,
            collection.y,
            collection.noise,
            collection.counts,
            collection.clock,
            collection.anchors,
        ):
            digest.update(values.cpu().numpy().tobytes())
        self.fingerprint = digest.hexdigest()

    def read(self) -> Training | None:
        """What was written, if anything."""
        if not self.path.exists():
            return None
        tensors, meta = storage.read(self.path, KIND, VERSION)
        if meta["fingerprint"] != self.fingerprint:
            raise ValueError(f"{self.path} is the checkpoint of other data or settings. Remove it, or use another path")
        tensors = {name: tensor.to(self.device) for name, tensor in tensors.items()}
        sums = Statistics(*(tensors[name] for name in Statistics._fields)) if "precision" in tensors else None
        fitted = files.unpack(tensors, self.settings)
        return Training(fitted, tensors["incumbents"], meta["history"], meta["converged"], True, sums)

    def write(self, state: Training, *, now: bool = False) -> None:
        """Write the state if learning is over, and if it is time to or ``now`` is set."""
        if not state.learnt or not (now or time.monotonic() >= self.due):
            return
        tensors: dict[str, torch.Tensor] = files.pack(state.fitted) | {"incumbents": state.incumbents}
        meta = {"fingerprint": self.fingerprint, "history": state.history, "converged": state.converged}
        meta["robust_units"] = self.robust_units
        storage.write(self.path, KIND, VERSION, tensors | (state.sums._asdict() if state.sums else {}), meta)
        self.due = time.monotonic() + INTERVAL
