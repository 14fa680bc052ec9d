"""Predictions of the series' values and of their template, in the caller's units."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amtgp.data.collection import at_once
from amtgp.data.schema import Schema
from amtgp.inference.fitted import Fitted
from amtgp.inference.particles import COUNT, with_far_tails
from amtgp.inference.paths import Paths
from amtgp.inference.workers import side_by_side
from amtgp.kernels.spline import Spline
from fpdgp.arrays import as_tensor
from fpdgp.gaussian import root
from fpdgp.prediction import Mixture, Prediction

KEPT_POINTS = 150_000  # Up to so many points, the components are kept between uses: about 250 MB.
JOINT_POINTS = 128  # Points whose covariance is worked out together, when many small batches are wanted.
MAX_DRAWN = 2 * 10**8  # Draws times points.


class Query(NamedTuple):
    """Flat standard times, each with its series and channel, and the shape in which the caller sees them."""

    x: Tensor
    series: Tensor
    channel: Tensor
    shape: tuple[int, ...]

    @classmethod
    def of(cls, schema: Schema, x: Tensor, series: Tensor) -> "Query":
        """Every channel at each time; ``x`` and ``series`` have one shape."""
        channels = torch.arange(len(schema.y_scale), device=x.device)
        flat = (part.flatten() for part in torch.broadcast_tensors(x[..., None], series[..., None], channels))
        x_flat, series_flat, channel = flat
        return cls(x_flat, series_flat, channel, (*x.shape, *([] if schema.channels is None else [len(channels)])))


class SeriesPrediction(Prediction):
    """The values of series. It works on the points clock by clock, and answers in the caller's order.

    ``noise`` is True for each series' own noise, False for none, or a variance for each point.
    """

    def __init__(
        self, schema: Schema, fitted: Fitted, query: Query, noise: Any, export: Callable[[Tensor], Any]
    ) -> None:
        self._order = fitted.collection.clock[query.series].argsort(stable=True)
        back, dimensions = self._order.argsort(), len(query.shape)

        def restore(values: Tensor) -> Any:
            return export(
                values.reshape(*values.shape[: values.dim() - dimensions], -1)[..., back].reshape(values.shape)
            )

        super().__init__(self._components, self._draws, query.shape, restore if len(back) else export)
        self._fitted, self._kept = fitted, dict[int, Mixture]()
        self._x, self._series, self._channel = (part[self._order] for part in query[:3])
        self._centre, self._scale = schema.zero(self._series, self._channel), schema.y_scale[self._channel]
        self._unknown = _unknown_level(schema, fitted, self._series, self._channel)
        self._own_noise = fitted.noise[self._series, self._channel] * (noise is True)
        self._given_noise = torch.zeros_like(self._x)
        if not isinstance(noise, bool):
            given = as_tensor(noise, "noise").to(self._x)
            if given.shape not in ((), query.shape) or not ((given >= 0) & given.isfinite()).all():
                raise ValueError(f"noise must be True, False, a variance, or variances of shape {query.shape}")
            self._given_noise = given.expand(query.shape).flatten()[self._order]

    def log_prob(self, y: Any) -> Any:
        """The log density of the mixture at ``y``, point by point. A missing value gives NaN."""
        values = as_tensor(y, "y").to(self._x)
        return super().log_prob(
            values.flatten()[self._order].view(self.shape) if values.shape == self.shape else values
        )

    def _chunk(self) -> int:
        return at_once(super()._chunk(), self._x)

    def _map(self, work: Callable[[slice], Tensor], parts: list[slice]) -> Iterable[Tensor]:
        self._fitted.placed(self._fitted.collection.clock[self._series])  # Or two threads might place one clock.
        return side_by_side(work, parts, self._x)

    def _components(self, part: slice) -> Mixture:
        if part.start in self._kept:
            return self._kept[part.start]
        x, noise, scale = self._x[part], self._own_noise[part], self._scale[part]
        found = x.new_empty(3, COUNT, len(x))
        for particles, entries, points in self._fitted.queries(x, self._series[part], self._channel[part]):
            found[..., entries] = torch.stack(particles.mixture(points, noise[entries]))
        weights, means, variances = found
        means.mul_(scale).add_(self._centre[part])
        added = self._given_noise[part] + scale.square() * self._unknown[part]
        mixture = with_far_tails(Mixture(weights, means, variances.mul_(scale.square()).add_(added)))
        if len(self._x) <= KEPT_POINTS:
            self._kept[part.start] = mixture
        return mixture

    def _draws(self, count: int, generator: torch.Generator) -> Tensor:
        if count * len(self._x) > MAX_DRAWN:
            raise ValueError(f"draws times points is limited to {MAX_DRAWN:,}; got {count * len(self._x):,}")
        fitted, paths = self._fitted, Paths(count, generator.initial_seed())
        wobble, values = (
            fitted.shared.wobble(paths.template_normals(fitted.shared.mean)),
            self._x.new_empty(count, len(self._x)),
        )
        for particles, entries, points in fitted.queries(self._x, self._series, self._channel):
            for series in self._series[entries].unique().tolist():
                own, numbers = self._series[entries] == series, (int(fitted.collection.clock[series]), series)
                values[:, entries[own]] = paths.read(
                    particles, wobble, numbers, points.take(own), self._own_noise[entries[own]]
                )
        for series in self._series[self._unknown > 0].unique().tolist():
            own, normals = self._series == series, paths.level_normals(series, fitted.shared.mean)
            values[:, own] += normals[:, self._channel[own]] * self._unknown[own].sqrt()
        noise = torch.randn(values.shape, generator=generator, dtype=values.dtype, device="cpu").to(values)
        return self._centre + self._scale * values + self._given_noise.sqrt() * noise


def joint(
    schema: Schema, fitted: Fitted, x: Tensor, series: Tensor, channel: int, *, noise: bool
) -> tuple[Tensor, Tensor]:
    """The mean and the covariance over the last dimension of ``x``, differentiable in it; all in the caller's units."""
    size, means, covariances = x.shape[-1], [], []
    times = ((x.to(schema.y_scale) - schema.x_centre) / schema.x_scale).reshape(x.shape[:-1].numel(), size)
    count = max(1, JOINT_POINTS // max(1, size))
    for part, owners in zip(times.split(count), series.expand(x.shape).reshape(times.shape).split(count), strict=True):
        flat, owners = part.flatten(), owners.flatten()
        mean, covariance = torch.zeros_like(flat), flat.new_zeros(len(flat), len(flat))
        for particles, entries, points in fitted.queries(flat, owners, torch.full_like(owners, channel)):
            added = fitted.noise[owners[entries], channel] * noise
            mean[entries], covariance[entries[:, None], entries] = particles.joint(points, added)
        covariance = covariance + _unknown_level(schema, fitted, owners, channel) * (owners[:, None] == owners)
        means.append(mean)
        covariances.append(covariance.view(*part.shape, *part.shape).diagonal(dim1=0, dim2=2).permute(2, 0, 1))
    centre, scale = schema.zero(series, channel), schema.y_scale[channel]
    covariance = torch.cat(covariances).reshape(*x.shape, size)
    return centre + scale * torch.cat(means).view(x.shape), scale.square() * (covariance + covariance.mT) / 2


def _unknown_level(schema: Schema, fitted: Fitted, series: Tensor, channel: Tensor | int) -> Tensor:
    """The standard variance of each one's offset, which is known once it has a value."""
    return schema.levels.variance[channel] * (fitted.collection.counts[series, channel] == 0)


class Curve(NamedTuple):
    """A Gaussian curve for each channel, by its ``channels x nodes`` mean and its covariance at the nodes."""

    spline: Spline
    mean: Tensor
    covariance: Tensor

    def marginals(self, t: Tensor, channel: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the variance at each time."""
        index, weights = self.spline.taps(t)
        block = self.covariance[channel[:, None, None], index.unsqueeze(-1), index.unsqueeze(-2)]
        variance = (block * weights.unsqueeze(-1) * weights.unsqueeze(-2)).sum((-2, -1))
        return (self.mean[channel[:, None], index] * weights).sum(-1), variance.clamp_min(0)

    def prediction(self, query: Query, export: Callable[[Tensor], Any]) -> Prediction:
        """The curve at a query."""

        def mixture(part: slice) -> Mixture:
            mean, variance = self.marginals(query.x[part], query.channel[part])
            return Mixture(mean.new_ones(1, 1), mean[None], variance[None])

        def draw(count: int, generator: torch.Generator) -> Tensor:
            normals = torch.randn(*self.mean.shape, count, generator=generator, dtype=self.mean.dtype, device="cpu")
            nodes = self.mean.unsqueeze(-1) + root(self.covariance) @ normals.to(self.mean)
            taps = self.spline.taps(query.x)
            return (
                taps._replace(places=taps.places + len(self.spline) * query.channel[:, None])
                .read(nodes.flatten(0, 1))
                .T
            )

        return Prediction(mixture, draw, query.shape, export)
