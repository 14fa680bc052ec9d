"""A fitted model in standard units: the shared parts, the data, and what is inferred for each clock."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from amtgp.data.collection import Batch, Collection
from amtgp.inference import placing
from amtgp.inference.kriging import Points
from amtgp.inference.newton import Problem
from amtgp.inference.particles import Particles
from amtgp.inference.shared import Shared
from amtgp.inference.whitening import Whitener
from amtgp.inference.workers import side_by_side
from amtgp.warps.table import WarpTable

PARTICLE_POINTS = 2**13  # Points whose particles are made together.
REMEMBERED = 4  # Batches of particles that are kept for the next query.
TABLES = 4096  # Warps solved at once.


@dataclass(frozen=True)
class Fitted:
    """Clocks are placed once: by ``fit`` or ``extend``, or, after an interrupted fit, when first needed.

    Attributes:
        shared: what the series have in common.
        collection: their data.
        modes: for each clock, as in ``Placement``.
        weights: the same; all zero for a clock that is not placed yet.
        scale: ``series x channels``, the factor on the variance of each one's residual and noise.
    """

    shared: Shared
    collection: Collection
    modes: Tensor
    weights: Tensor
    scale: Tensor
    _recent: dict[tuple[int, ...], Particles] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def unplaced(cls, shared: Shared, collection: Collection) -> "Fitted":
        """With no clock placed."""
        x, shape = collection.x, (len(collection.anchors), placing.MODES)
        modes = x.new_zeros(*shape, len(shared.drift.spline))
        return cls(shared, collection, modes, x.new_zeros(shape), x.new_ones(collection.counts.shape))

    def extended(self, collection: Collection, changed: Tensor) -> "Fitted":
        """With more data, on the ``changed`` clocks only."""
        new = Fitted.unplaced(self.shared, collection)
        for own, old in ((new.modes, self.modes), (new.weights, self.weights), (new.scale, self.scale)):
            own[: len(old)] = old
        new.weights[changed] = 0

        def place(clocks: Tensor) -> None:
            new.place(clocks, new.modes[clocks, 0] if (clocks < len(self.modes)).any() else None)

        list(side_by_side(place, list(collection.split(changed)), changed))
        return new

    def place(self, clocks: Tensor, incumbent: Tensor | None = None) -> None:
        """Place one batch of clocks."""
        problem, _, placement = placing.place(self.shared, self.collection.batch(clocks), incumbent)
        self.record(clocks, problem.batch, problem.scale, placement)

    def record(self, clocks: Tensor, batch: Batch, scale: Tensor, placement: placing.Placement) -> None:
        """Keep what ``placing.place`` found for them."""
        members = self.collection.members(clocks)
        self.scale[members[members >= 0]] = scale[members >= 0]
        self.collection.wild[batch.source[batch.seen]] = batch.wild[batch.seen]
        self.modes[clocks], self.weights[clocks] = placement.modes, placement.weights

    def placed(self, clocks: Tensor) -> Tensor:
        """``clocks``, once each is placed."""
        for part in self.collection.split(clocks[self.weights[clocks, 0] == 0].unique()):
            self.place(part)
        return clocks

    def problem(self, clocks: Tensor) -> Problem:
        """One batch of placed clocks."""
        batch: Batch = self.collection.batch(self.placed(clocks))
        scale = self.scale[self.collection.members(clocks)]
        return Problem(batch, Whitener.of(batch, self.shared.residual_parameters), scale)

    def mean_warps(self, clocks: Tensor) -> WarpTable:
        """The average of each clock's modes."""
        weights, drift = self.weights[self.placed(clocks)], self.shared.drift
        values = weights.new_zeros(len(clocks), len(drift.knots))
        for pairs in weights.nonzero().split(TABLES):
            rows, ranks = pairs.T
            tables = drift.warps(self.modes[clocks[rows], ranks])
            values.index_add_(0, rows, weights[rows, ranks, None] * tables.values)
        return WarpTable(drift.knots, values)

    def particles(self, clocks: Tensor) -> Iterator[tuple[Particles, Tensor, Tensor]]:
        """Particles for ``clocks``, a batch at a time, with the entries of ``clocks`` in it and their places in it."""
        places = torch.empty_like(self.collection.sizes)
        for part in self.collection.split(clocks.unique(), PARTICLE_POINTS):
            key = tuple(part.tolist())
            if (found := self._recent.pop(key, None)) is None:
                with torch.inference_mode(False), torch.no_grad():  # They are kept, and may meet gradients later.
                    found = Particles(self.shared, self.problem(part), self.modes[part], self.weights[part])
            self._recent[key] = found
            for old in list(self._recent)[:-REMEMBERED]:
                self._recent.pop(old, None)
            entries = torch.isin(clocks, part).nonzero()[:, 0]
            places[part] = torch.arange(len(part), device=part.device)
            yield found, entries, places[clocks[entries]]

    def queries(self, x: Tensor, series: Tensor, channel: Tensor) -> Iterator[tuple[Particles, Tensor, Points]]:
        """As ``particles``, for points of series."""
        for particles, entries, places in self.particles(self.collection.clock[series]):
            members, channels = particles.scale.shape[1:]
            rows = (places * members + self.collection.member[series[entries]]) * channels + channel[entries]
            yield particles, entries, Points(x[entries], rows)

    @cached_property
    def noise(self) -> Tensor:
        """``series x channels``: the noise variance of a new point, before the series' scale and the profile."""
        collection, counts = self.collection, self.collection.counts
        known = torch.zeros_like(self.scale).flatten().index_add_(0, collection.rows, collection.noise).view_as(counts)
        return self.shared.noise + (known / counts).where(counts > 0, known.sum(0) / counts.sum(0))
