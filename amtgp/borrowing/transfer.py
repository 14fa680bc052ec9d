"""``transfer``: weigh no transfer, transfer on the same clock, and transfer through a warp, by their evidence."""

__lazy_modules__ = ["pandas"]

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor

import fpdgp
from amtgp.borrowing.warped import Frame, Table, Warped, infer
from amtgp.data.times import TimesOnly, restore_times
from fpdgp import gaussian
from fpdgp.arrays import exporter
from fpdgp.fitting import read_data
from fpdgp.learning import leave_one_out, shares
from fpdgp.prediction import Mixture, Prediction
from fpdgp.result import MAX_JOINT
from fpdgp.sources import NamedSource, SourceError

MAX_POINTS = 2000
WEIGHED_POINTS = 64  # Spread over the target's times: they infer the warps and weigh the hypotheses.
WARPED = 0.3  # The prior probability that a source helps through a warp.
REACH = 2.2  # In standard time, of the times at which a source is asked.
UNLIKE = 0.5  # If an end of the source's range is this far from the target's, their ranges may match instead.
NEGLIGIBLE = 1e-4


class Way(NamedTuple):
    """One source through a warp, with its posterior probability."""

    source: str
    warped: Warped
    weight: float


def transfer(x: Any, y: Any, *, source: Any, inputs: Any = None, seed: int = 0) -> "Transfer":
    """Fit a short series with the help of a source that has the same shape on another clock.

    The warp, the source's gain and offset, and the discrepancy are inferred together. The result averages that over
    plain transfer and no transfer, so a source on the same clock, or a useless one, does little harm.

    Args:
        x: the target's times: numbers, dates or durations.
        y: one value a time. Rows with a missing time or value are left out.
        source: anything that ``fpdgp.fit`` takes, on one input. Each of several sources gets its own warp.
        inputs: where a source that is only values was evaluated; or the times that a model or function covers.
        seed: of the Monte Carlo draws.
    """
    with torch.inference_mode(False), torch.no_grad():
        points, values, layout = read_data(x, y)
        if points.shape[1] != 1:
            raise ValueError(f"a warp needs one input, time; x has {points.shape[1]} columns. Use fpdgp.fit")
        if not 1 < len(points.unique()) <= len(points) <= MAX_POINTS:
            raise ValueError(
                f"x must hold from 2 to {MAX_POINTS:,} different times with values; got {len(points):,} rows"
            )
        plain = fpdgp.fit(x, y, source=source, inputs=inputs, seed=seed)
        if not plain.sources:
            raise ValueError("there is no source")
        low, high = points.min().item(), points.max().item()
        own = Frame((low + high) / 2, (high - low) / 2)
        rows = torch.linspace(0, len(values) - 1, min(len(values), WEIGHED_POINTS)).round().long().to(points.device)
        few = plain
        if len(rows) < len(values):
            few = fpdgp.fit(layout.restore(points[rows]), values[rows], source=source, inputs=inputs, seed=seed)
        known = None if inputs is None else layout.read(inputs, "inputs")
        tables = [
            (name, table) for name, named in plain.sources.items() for table in _tables(named, own, known, points)
        ]
        times, standard = (points[:, 0] - own.centre) / own.scale, (values - plain.centre) / plain.scale
        found = [infer(table, times, standard, rows, seed) for _, table in tables]
        same = points.new_tensor([candidate.log_weight for candidate in few.candidates]).logsumexp(0).item()
        same += len(rows) * (plain.scale / few.scale).log().item() + math.log(1 - WARPED)
        weights = points.new_tensor([same, *(evidence + math.log(WARPED / len(found)) for _, evidence in found)])
        rest, *others = weights.softmax(0).tolist()
    ways = [Way(name, warped, weight) for (name, _), (warped, _), weight in zip(tables, found, others, strict=True)]
    return Transfer(plain, rest, ways, own)


def _tables(source: NamedSource, own: Frame, inputs: Tensor | None, like: Tensor) -> Iterator[Table]:
    """The source about the target's own times; and, if it covers other times, stretched to match those."""
    covered = source.inputs if source.inputs is not None else inputs
    if covered is None or not len(covered) or covered.min() == covered.max():
        try:
            yield Table(source, own, -REACH, REACH, like)
        except SourceError:  # A function need not be defined beyond the target's times.
            yield Table(source, own, -1, 1, like)
        return
    first, last = covered.min().item(), covered.max().item()
    low, high = (first - own.centre) / own.scale, (last - own.centre) / own.scale
    if min(high, 1) - max(low, -1) > UNLIKE:
        yield Table(source, own, max(low, -3 * REACH), min(high, 3 * REACH), like)
    if max(abs(low + 1), abs(high - 1)) > UNLIKE:
        yield Table(source, Frame((first + last) / 2, (last - first) / 2), -1, 1, like)


@dataclass(frozen=True, repr=False, eq=False)
class Transfer:
    """The result of ``amtgp.transfer``.

    Attributes:
        plain: the result of ``fpdgp.fit`` on the same data: no transfer, or transfer on the same clock.
        plain_weight: its posterior probability.
    """

    plain: fpdgp.Result
    plain_weight: float
    ways: list[Way]
    frame: Frame

    def predict(self, x: Any, *, noise: bool = True) -> Prediction:
        """The distribution of y at ``x``; with ``noise=False``, that of the function."""
        points, plain = self._points(x), self.plain.posterior
        times, ways = self._standard(points), [way for way in self.ways if way.weight > NEGLIGIBLE]
        centre, scale = plain.centre, plain.scale
        parts = [self.plain_weight * plain.weights, *(self._weights(way) for way in ways)]
        weights = torch.cat(parts) / sum(part.sum() for part in parts)
        added = noise * torch.cat([plain.noise, *(scale.square() * way.warped.prior.noise for way in ways)])

        def mixture(part: slice) -> Mixture:
            warped = (way.warped.marginals(times[part]) for way in ways)
            moments = [plain.marginals(points[part]), *((centre + scale * m, scale.square() * v) for m, v in warped)]
            means, variances = (torch.cat(values) for values in zip(*moments, strict=True))
            return Mixture(weights[:, None], means, variances + added)

        def draw(count: int, generator: torch.Generator) -> Tensor:
            if len(points) > MAX_JOINT:
                raise ValueError(f"joint draws are limited to {MAX_JOINT:,} points; got {len(points):,}")
            chosen = torch.multinomial(weights.cpu(), count, replacement=True, generator=generator).to(points.device)
            given = self.plain.layout.restore(points)
            draws = torch.as_tensor(
                self.plain.predict(given, noise=noise).sample(count, seed=generator.initial_seed() + 1)
            )
            draws, normals = (
                draws.to(points),
                torch.randn(draws.shape, generator=generator, dtype=points.dtype).to(points),
            )
            first = len(plain.weights)
            for way, part in zip(ways, parts[1:], strict=True):
                for row in chosen[(chosen >= first) & (chosen < first + len(part))].unique()[:, None]:
                    mean, covariance = way.warped.joint(row - first, times)
                    factor = gaussian.root(
                        gaussian.add_diagonal(scale.square() * covariance, added[row][0] + plain.rounding)
                    )
                    draws[chosen == row] = centre + scale * mean + normals[chosen == row] @ factor.T
                first += len(part)
            return draws

        return Prediction(mixture, draw, (len(points),), exporter(x))

    def warp(self, x: Any, *, source: str | None = None) -> Prediction:
        """Where the target's times ``x`` lie on a source's clock, if it helps; by default the likeliest source's."""
        weights = self.report().weight
        name = weights.idxmax() if source is None else source
        if name not in weights.index:
            raise ValueError(f"source must be one of {list(weights.index)}; got {source!r}")
        points, ways = self._points(x), [way for way in self.ways if way.source == name]
        same = max(weights[name] - sum(way.weight for way in ways), 0)
        same *= any(way.warped.table.frame == self.frame for way in ways)  # Or it does not cover the target's times.
        shares = torch.cat([points.new_tensor([same]), *(self._weights(way) + 1e-300 for way in ways)])
        shares = shares / shares.sum()

        def images(part: slice) -> Tensor:
            times = self._standard(points[part])
            warped = (
                way.warped.table.frame.centre + way.warped.table.frame.scale * way.warped.warps(times) for way in ways
            )
            return torch.cat([points[part].T, *warped])

        def mixture(part: slice) -> Mixture:
            return Mixture(shares[:, None], values := images(part), torch.zeros_like(values))

        def draw(count: int, generator: torch.Generator) -> Tensor:
            return images(slice(None))[torch.multinomial(shares.cpu(), count, replacement=True, generator=generator)]

        layout = replace(self.plain.layout, names=None, flat=True)
        return TimesOnly(mixture, draw, (len(points),), lambda values: restore_times(layout, values, x), exporter(x))

    def report(self) -> "pd.DataFrame":
        """The report of ``fpdgp``, over warps too, with the column ``warped``: the probability of another clock."""
        table = self.plain.report()
        table[["gain", "weight"]] *= self.plain_weight
        table["warped"] = 0.0
        for way in self.ways:
            gain = (way.warped.gain() * self.plain.scale).item()
            table.loc[way.source, ["gain", "weight", "warped"]] += [way.weight * gain, way.weight, way.weight]
        table["loo_with"] = self._leave_one_out(None)
        table["loo_without"] = [self._leave_one_out(name) for name in table.index]
        return table

    def __repr__(self) -> str:
        return f"Transfer({len(self.plain.inputs)} points)\n{self.report().to_string(float_format='{:.3g}'.format)}"

    def _leave_one_out(self, without: str | None) -> float:
        plain, number = self.plain, None if without is None else list(self.plain.sources).index(without)
        kept = [
            pair
            for pair in zip(plain.candidates, shares(plain.candidates), strict=True)
            if number not in pair[0].sources
        ]
        posterior = replace(plain, candidates=[candidate for candidate, _ in kept]).posterior
        parts = [
            (self.plain_weight * sum(share for _, share in kept) * posterior.weights + 1e-300, posterior.conditioned)
        ]
        parts += [(self._weights(way), way.warped.conditioned) for way in self.ways if way.source != without]
        weights, conditioned = zip(*parts, strict=True)
        joined = gaussian.Conditioned(*(torch.cat(field) for field in zip(*conditioned, strict=True)))
        return (leave_one_out(torch.cat(weights) / torch.cat(weights).sum(), joined).mean() - plain.scale.log()).item()

    def _weights(self, way: Way) -> Tensor:
        noise = way.warped.prior.noise[:, 0]
        return torch.full_like(noise, way.weight / len(noise))

    def _points(self, x: Any) -> Tensor:
        return self.plain.layout.read(x, "x").to(self.plain.inputs)

    def _standard(self, points: Tensor) -> Tensor:
        return (points[:, 0] - self.frame.centre) / self.frame.scale
