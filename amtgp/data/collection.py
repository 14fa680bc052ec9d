"""Ragged series in standard units, and the padded batches in which they are worked on."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

BLOCK = 16  # A padded series is a whole number of blocks.
RUN = 4  # A thinned series keeps runs of neighbours, which show its noise.
BATCH_POINTS = 2**15  # Padded points worked on at once: about what the processor's cache holds.
ACCELERATED = 32  # How many times more on a GPU, where the cost is in the number of operations.
CLOCK_POINTS = 64  # A clock costs about as much as this many points, however few it has.
STRAY = 5.02  # A standard time further out is a stray: it sets neither the units nor the template's span.
WILDEST = 30.0  # An outlier's value is cut here, in standard deviations.


class Batch(NamedTuple):
    """Some clocks with their series. Members of a clock are the series that share its warp.

    Attributes:
        x: ``clocks x members x channels x points``, increasing along the points.
        y: the values; zero where padded.
        seen: true for a real point.
        wild: true for a real point that is set aside as an outlier.
        noise: known noise variances, or zeros.
        source: where each point is in the collection.
        anchors: ``clocks x landmarks``, the times of known events; NaN where unknown.
    """

    x: Tensor
    y: Tensor
    seen: Tensor
    wild: Tensor
    noise: Tensor
    source: Tensor
    anchors: Tensor

    @property
    def used(self) -> Tensor:
        """True for the points that inform the fit."""
        return self.seen & ~self.wild

    def take(self, clocks: Tensor | slice) -> "Batch":
        """Some of the clocks; they may repeat."""
        return Batch(*(field[clocks] for field in self))

    def without(self, hidden: Tensor) -> "Batch":
        """With the points that are left moved to the front."""
        seen = self.seen & ~hidden
        order = (~seen).to(torch.uint8).argsort(dim=-1, stable=True)
        fields = self.x, self.y * seen, seen, self.wild & seen, self.noise, self.source
        x, y, seen, wild, noise, source = (field.gather(-1, order) for field in fields)
        return Batch(x, y, seen, wild, noise, source, self.anchors)

    def extent(self) -> Tensor:
        """``clocks x 2``: the first and the last time seen on each clock, strays apart, or zeros."""
        seen = self.seen & ~stray(self.x)
        first = self.x.where(seen, torch.inf).flatten(1).amin(1)
        last = self.x.where(seen, -torch.inf).flatten(1).amax(1)
        return torch.stack([first, last], 1).nan_to_num(posinf=0, neginf=0)


@dataclass(frozen=True)
class Collection:
    """All the points, sorted by series, channel and time.

    Attributes:
        x: a time for each point.
        y: its value.
        noise: its known noise variance, or zero.
        wild: whether it is set aside as an outlier.
        counts: ``series x channels``, the number of points.
        clock: for each series, the number of its warp.
        anchors: ``clocks x landmarks``, as in ``Batch``.
    """

    x: Tensor
    y: Tensor
    noise: Tensor
    wild: Tensor
    counts: Tensor
    clock: Tensor
    anchors: Tensor

    @cached_property
    def member(self) -> Tensor:
        """For each series, its place among those on its clock."""
        order = self.clock.argsort(stable=True)
        places = torch.arange(len(order), device=order.device) - (self.sizes.cumsum(0) - self.sizes)[self.clock[order]]
        return torch.empty_like(places).scatter_(0, order, places)

    @cached_property
    def sizes(self) -> Tensor:
        """The number of series on each clock."""
        return self.clock.bincount(minlength=len(self.anchors))

    @cached_property
    def rows(self) -> Tensor:
        """For each point, series · channels + channel."""
        return torch.repeat_interleave(self.counts.flatten())

    @cached_property
    def lengths(self) -> Tensor:
        """For each clock, the padded length of its longest series."""
        longest = torch.zeros_like(self.sizes).scatter_reduce_(0, self.clock, self.counts.amax(1), "amax")
        return _padded(longest.clamp_min(1))

    def members(self, clocks: Tensor) -> Tensor:
        """``clocks x members``: the series on each clock, padded with -1."""
        places = torch.arange(int(self.sizes[clocks].max()), device=clocks.device)
        order, starts = self._by_clock
        found = order[(starts[clocks, None] + places).clamp_max(len(order) - 1)]
        return found.where(places < self.sizes[clocks, None], -1)

    def batch(self, clocks: Tensor, most: int | None = None) -> Batch:
        """The series on ``clocks``, each thinned to at most ``most`` points."""
        members = self.members(clocks)
        counts = (self.counts[members] * (members >= 0).unsqueeze(-1)).unsqueeze(-1)
        length = int(self.lengths[clocks].max())
        length = min(length, _padded(most or length))
        places = torch.arange(length, device=clocks.device)
        seen = places < counts
        skipped = (counts - length).clamp_min(0) * (places // RUN) // (length // RUN - 1)
        source = self.starts[members].unsqueeze(-1) + torch.minimum(places + skipped, counts - 1)
        source = source.clamp(0, len(self.x) - 1)
        wild = self.wild[source] & seen
        y = self.y[source].where(seen, 0)
        y = y.clamp(-WILDEST, WILDEST).where(wild, y)
        return Batch(
            self.x[source].where(counts > 0, 0), y, seen, wild, self.noise[source], source, self.anchors[clocks]
        )

    def split(self, clocks: Tensor, points: int | None = None) -> Iterator[Tensor]:
        """``clocks`` in groups of like size, so that a batch holds about ``points`` points and little padding."""
        points = at_once(points or BATCH_POINTS, clocks)
        members, lengths = self.sizes[clocks], self.lengths[clocks]
        kinds = members.log2().ceil() * 64 + (2 * lengths.log2()).ceil()
        for kind in kinds.unique():
            alike = (kinds == kind).nonzero()[:, 0]
            alike = alike[lengths[alike].argsort(stable=True)]
            each = int(members[alike].max() * lengths[alike].max()) * self.counts.shape[1] + CLOCK_POINTS
            yield from clocks[alike].tensor_split(min(len(alike), -(-len(alike) * each // points)))

    def canonical(self) -> Tensor:
        """The clocks, in an order that depends on their data and not on labels or on the order of the rows."""
        # Any irregular function will do: it only has to tell different series apart.
        marks = self.y.clamp(-WILDEST, WILDEST) * (2.3 * self.x + 1).cos() + 0.37 * self.x + 0.011
        owners = self.clock[self.rows // self.counts.shape[1]]
        return self.x.new_zeros(len(self.anchors)).index_add_(0, owners, marks).argsort(stable=True)

    @cached_property
    def starts(self) -> Tensor:
        """``series x channels``: the place of the first point."""
        return self.counts.flatten().cumsum(0).view_as(self.counts) - self.counts

    @cached_property
    def _by_clock(self) -> tuple[Tensor, Tensor]:
        return self.clock.argsort(stable=True), self.sizes.cumsum(0) - self.sizes


def stray(x: Tensor) -> Tensor:
    """Which standard times are strays."""
    return x.abs() >= STRAY


def at_once(size: int, like: Tensor) -> int:
    """How much to work on at once where ``like`` is, given the ``size`` that suits a CPU."""
    return size if like.is_cpu else size * ACCELERATED


def _padded[Length: (int, Tensor)](length: Length) -> Length:
    return (length + BLOCK - 1) // BLOCK * BLOCK
