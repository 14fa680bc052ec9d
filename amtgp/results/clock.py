"""Times carried between clocks, with their uncertainty."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from amtgp.data.times import TimesOnly
from amtgp.inference.fitted import Fitted
from amtgp.inference.particles import COUNT
from amtgp.inference.paths import Paths
from amtgp.warps.table import WarpTable, spacing
from fpdgp.prediction import Mixture

CENTRINGS = 4
SHRINKAGE = 0.85  # Particles are pulled to their mean by this factor and given the variance lost, to smooth them.
PAIRING = 25  # Particle d of one clock goes with particle PAIRING · d + 7 of another. It shares no factor with COUNT.


def centred_clock(fitted: Fitted, clocks: Tensor) -> Tensor:
    """The table from the common clock to the model's own, such that the mean warp of ``clocks`` is the identity."""
    warps, sizes = fitted.mean_warps(clocks), fitted.collection.sizes[clocks].to(fitted.modes)
    knots, tried = warps.knots, []
    common = WarpTable(knots, knots)
    for _ in range(CENTRINGS):
        mean = sizes @ common.inverse(warps.values) / sizes.sum()
        tried.append(((mean - knots)[knots.abs() <= 1].square().mean().item(), common.values))
        common = WarpTable.increasing(knots, common(mean))
    return min(tried, key=lambda pair: pair[0])[1]


@dataclass(frozen=True)
class Passage:
    """From one clock to another, for each of some points. None stands for the ``common`` clock, which is certain."""

    fitted: Fitted
    common: WarpTable
    origin: Tensor | None
    destination: Tensor | None

    def centre(self, x: Tensor) -> Tensor:
        """Through the mean warps, so that going there and back is exact."""

        def mean(clocks: Tensor) -> tuple[WarpTable, Tensor]:
            unique, which = clocks.unique(return_inverse=True)
            return self.fitted.mean_warps(unique), which

        t = self.common(x) if self.origin is None else WarpTable.each(*mean(self.origin), x)
        return (
            self.common.inverse(t) if self.destination is None else WarpTable.each_inverse(*mean(self.destination), t)
        )

    def particles(self, x: Tensor, part: slice) -> tuple[Tensor, Tensor]:
        """Images of ``... x points`` for a slice of the points, ``... x particles x points``, and their weights."""
        t = x.unsqueeze(-2).expand(*x.shape[:-1], COUNT, -1)
        weights = torch.ones_like(t.flatten(0, -3)[0] if t.dim() > 2 else t)
        if self.origin is None:
            t = self.common(t)
        else:
            t, weights = self._through(self.origin[part], t, WarpTable.each)
        if self.destination is None:
            return self.common.inverse(t), weights
        order = (PAIRING * torch.arange(COUNT, device=x.device) + 7) % COUNT
        images, others = self._through(self.destination[part], t[..., order, :], WarpTable.each_inverse)
        weights = weights[order] * others
        if self.origin is not None:
            images = x.unsqueeze(-2).where(self.origin[part] == self.destination[part], images)
        return images, weights / weights.sum(0)

    def draws(self, x: Tensor, paths: Paths) -> Tensor:
        """Joint draws of the images of ``... x points``: ``... x draws x points``."""
        t = x.unsqueeze(-2).expand(*x.shape[:-1], paths.count, -1)
        t = self.common(t) if self.origin is None else self._through(self.origin, t, WarpTable.each, paths)[0]
        if self.destination is None:
            return self.common.inverse(t)
        return self._through(self.destination, t, WarpTable.each_inverse, paths)[0]

    def _through(self, clocks: Tensor, x: Tensor, read: Callable[..., Tensor], paths: Paths | None = None) -> Any:
        images, weights = x.new_empty(x.shape), x.new_empty(COUNT, len(clocks))
        for particles, entries, places in self.fitted.particles(clocks):
            table = particles.table
            if paths:
                numbers = torch.zeros_like(particles.weights[0]).long().scatter_(0, places, clocks[entries]).tolist()
                chosen = torch.stack(
                    [paths.choose(*pair) for pair in zip(particles.weights.T, numbers, strict=True)], 1
                )
                table = table._replace(values=table.values.take_along_dim(chosen.unsqueeze(-1), 0))
            images[..., entries], weights[:, entries] = (
                read(table, places, x[..., entries]),
                particles.weights[:, places],
            )
        return images, weights


class TimePrediction(TimesOnly):
    """Times on another clock, or a clock's speeds. The mean is that of the modes; the particles are centred on it."""

    def __init__(
        self,
        passage: Passage,
        x: Tensor,
        export: Callable[[Tensor], Any],
        export_variance: Callable[[Tensor], Any],
        *,
        speed: bool = False,
    ) -> None:
        super().__init__(self._components, self._draws, tuple(x.shape), export, export_variance)
        self._passage = passage
        self._step = spacing(passage.common.knots) if speed else None
        # A speed is a central difference, for which every time is read twice.
        self._x = x.reshape(1, -1) if self._step is None else x.flatten() + self._step * x.new_tensor([[-0.5], [0.5]])

    @property
    def mean(self) -> Any:
        """The time, or the speed."""
        return self._export(self._centre.reshape(self.shape).clone())

    @cached_property
    def _centre(self) -> Tensor:
        return self._reduce(self._passage.centre(self._x))

    def _reduce(self, images: Tensor) -> Tensor:
        return images[0] if self._step is None else (images[1] - images[0]) / self._step

    def _components(self, part: slice) -> Mixture:
        images, weights = self._passage.particles(self._x[:, part], part)
        spread = self._reduce(images)
        spread = spread - (weights * spread).sum(0)
        variance = (1 - SHRINKAGE**2) * (weights * spread.square()).sum(0)
        return Mixture(weights, self._centre[part] + SHRINKAGE * spread, variance.expand_as(spread))

    def _draws(self, count: int, generator: torch.Generator) -> Tensor:
        return self._reduce(self._passage.draws(self._x, Paths(count, generator.initial_seed())))


@dataclass(frozen=True)
class CommonClock:
    """The caller's choice of the common clock.

    Attributes:
        centred: the result of ``centred_clock``.
        reference: the number of the clock that is the common one instead, or None.
        ends: whether each clock's first and last time are pinned.
    """

    centred: Tensor
    reference: int | None
    ends: bool

    def table(self, fitted: Fitted) -> WarpTable:
        """From the common clock to the model's own."""
        if self.reference is None:
            return WarpTable(fitted.shared.drift.knots, self.centred)
        warps = fitted.mean_warps(torch.tensor([self.reference], device=self.centred.device))
        return WarpTable(warps.knots, warps.values[0])

    def passage(self, fitted: Fitted, origin: Tensor | None, destination: Tensor | None) -> Passage:
        """Between clocks, where None is the common one."""
        if self.reference is not None:
            given = next(clocks for clocks in (origin, destination) if clocks is not None)
            reference = torch.full_like(given, self.reference)
            origin, destination = (reference if clocks is None else clocks for clocks in (origin, destination))
        return Passage(fitted, self.table(fitted), origin, destination)
