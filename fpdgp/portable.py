"""A source known only at chosen inputs, which can be written to a file."""

from dataclasses import asdict
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from fpdgp import storage
from fpdgp.belief import Belief, check_definite, checked
from fpdgp.inputs import Layout
from fpdgp.interpolation import Interpolator
from fpdgp.kernel import pack_prior, prior_shapes, unpack_prior
from fpdgp.posterior import Prior

KIND, VERSION = "fpdgp", 1  # Of portable sources and saved results alike.
MAX_INPUTS = 5_000


class PortableSource:
    """A mean, with variances or a covariance, at fixed inputs. Make one with ``fpdgp.tabulate``.

    At its inputs it answers with the stored values. Elsewhere it answers with a GP through them, whose variance grows
    with the distance from the inputs.

    Attributes:
        inputs: ``points x dimensions``; dates and durations are in seconds.
        mean: one value a point.
        spread: one variance a point, or their covariance.
    """

    def __init__(self, inputs: Tensor, layout: Layout, mean: Tensor, spread: Tensor, prior: Prior | None = None):
        self.inputs, self.layout, self._prior = inputs, layout, prior
        self.mean, self.spread = (values.detach().to(inputs, copy=True) for values in (mean, spread))
        covariance = checked(self._stored(len(inputs)), len(inputs), len(inputs)).covariance
        if covariance is not None:
            check_definite(covariance, self.mean)

    def belief(self, x: Tensor, others: Tensor) -> Belief:
        """The source protocol."""
        x, others = x.to(self.inputs), others.to(self.inputs)
        if not len(others) and not x.requires_grad and torch.equal(x, self.inputs):
            return self._stored(0)
        return self._interpolator.belief(x, others)

    def save(self, path: storage.FilePath) -> None:
        """Write the inputs, the mean and the spread, and no training data. ``fpdgp.load`` reads the file."""
        storage.write(path, KIND, VERSION, *self.packed())

    def packed(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The content of the file. The interpolating kernel goes along, so that readers need not seek it again."""
        tensors = {"inputs": self.inputs, "mean": self.mean, "spread": self.spread}
        return tensors | pack_prior(self._interpolator.prior), {"type": "portable", "layout": asdict(self.layout)}

    @classmethod
    def unpacked(cls, tensors: dict[str, Tensor], meta: dict[str, Any]) -> Self:
        """The inverse of ``packed``."""
        inputs, layout = check_inputs(tensors["inputs"]), Layout.from_json(meta["layout"])
        dimensions = len(layout.kinds)
        storage.check_shapes(tensors, prior_shapes(1, dimensions, 0) | {"inputs": (len(inputs), dimensions)})
        return cls(inputs, layout, tensors["mean"], tensors["spread"], unpack_prior(tensors))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self.inputs)} points, {self.inputs.shape[1]} input column(s))"

    def _stored(self, others: int) -> Belief:
        if self.spread.dim() == 1:
            return Belief(self.mean, self.spread)
        return Belief(self.mean, self.spread.diagonal(), self.spread[:, :others])

    @cached_property
    def _interpolator(self) -> Interpolator:
        with torch.inference_mode(False), torch.no_grad():
            return Interpolator(self.inputs, self.mean, self.spread, self._prior)


def check_inputs(inputs: Tensor) -> Tensor:
    """``inputs``, or an error if there are none or too many."""
    if not 0 < len(inputs) <= MAX_INPUTS:
        raise ValueError(f"inputs must hold 1 to {MAX_INPUTS:,} points; got {len(inputs):,}")
    return inputs
