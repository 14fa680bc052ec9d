"""What ``fit`` returns."""

__lazy_modules__ = ["amtgp.results.export", "pandas"]

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from amtgp.data import reading
from amtgp.data.schema import Schema, extend, with_anchors
from amtgp.inference.fitted import Fitted
from amtgp.results import files, tables
from amtgp.results.clock import CommonClock, TimePrediction
from amtgp.results.export import as_gpytorch
from amtgp.results.source import SeriesSource, TemplateSource
from amtgp.results.survey import Survey
from amtgp.results.values import Curve, Query, SeriesPrediction
from fpdgp.arrays import exporter
from fpdgp.prediction import Prediction
from fpdgp.storage import FilePath

if TYPE_CHECKING:
    from amtgp.models.aligned import AlignedMTGP
    from amtgp.models.likelihood import SeriesLikelihood


class Latent(NamedTuple):
    """Latent positions, a row for each of ``Result.tasks``: ``series x dimensions`` and a covariance for each."""

    mean: np.ndarray
    covariance: np.ndarray


@dataclass(frozen=True, repr=False, eq=False)
class Result:
    """Fitted series. Make one with ``amtgp.fit`` or ``amtgp.load``; printing it gives a summary.

    Times and values are in the caller's units, and series go by their labels. ``task`` is one label, or a label for
    each time. Without it the answer has a row for each series, unless there is only one. Several channels add a last
    dimension. Tensors in give tensors out; anything else gives NumPy arrays, or dates for dates.

    Attributes:
        history: the variational bound after each round of learning, in nats a value.
        converged: whether it had stopped rising.
    """

    schema: Schema
    fitted: Fitted
    clock: CommonClock
    history: np.ndarray
    converged: bool

    @property
    def tasks(self) -> list[Hashable]:
        """The labels of the series."""
        return list(self.schema.tasks)

    def predict(self, x: Any, task: Any = None, *, noise: Any = True) -> Prediction:
        """The values at ``x``. With ``noise=False``, the function; ``noise`` may also give known variances."""
        noise = bool(noise) if isinstance(noise, np.bool_) else noise
        return SeriesPrediction(
            self.schema, self.fitted, Query.of(self.schema, *self.schema.points(x, task)), noise, exporter(x)
        )

    def warp(self, x: Any, task: Any = None) -> Prediction:
        """Where a series' times ``x`` lie on the common clock."""
        times, series = self.schema.points(x, task)
        return self._carry(times, series, None, x)

    def unwarp(self, t: Any, task: Any = None) -> Prediction:
        """Where the common times ``t`` lie on a series' clock. Its mean undoes that of ``warp`` exactly."""
        times, series = self.schema.points(t, task, "t")
        return self._carry(times, None, series, t)

    def match(self, x: Any, task: Any, *, to: Any = None) -> Prediction:
        """The times in the series ``to`` that match the times ``x`` in the series ``task``."""
        times, origin = self.schema.points(x, task)
        times, destination = self.schema.pair(times, to, "to")
        return self._carry(times, origin.expand_as(times), destination, x)

    def speed(self, x: Any, task: Any = None) -> Prediction:
        """How fast a series runs through the common clock at its times ``x``: above 1 is faster."""
        times, series = self.schema.points(x, task)
        passage = self.clock.passage(self.fitted, self.fitted.collection.clock[series.flatten()], None)
        return TimePrediction(passage, times, exporter(x), exporter(x), speed=True)

    def registered(self, t: Any, task: Any = None, *, noise: bool = False) -> Prediction:
        """The series on the common clock: each one's function at the times that its mean warp takes to ``t``."""
        times, series = self.schema.points(t, task, "t")
        passage = self.clock.passage(self.fitted, None, self.fitted.collection.clock[series.flatten()])
        query = Query.of(self.schema, passage.centre(times.flatten()).view_as(times), series)
        return SeriesPrediction(self.schema, self.fitted, query, noise, exporter(t))

    def template(self, t: Any, tasks: Any = None, *, spread: bool = False) -> Prediction:
        """The mean shape on the common clock, of all series or of ``tasks``.

        Its interval is the uncertainty of that mean; with ``spread``, it also holds the series' shapes about it.
        """
        times = self.clock.table(self.fitted)(self.schema.times(t, "t").flatten()).view(np.shape(t))
        return self._curve(tasks, spread).prediction(
            Query.of(self.schema, times, torch.zeros_like(times).long()), exporter(t)
        )

    def draws(self, n: int, *, seed: int = 0) -> Callable[..., Any]:
        """``n`` joint draws of the functions, as ``f(x, task)``, which reads the same draws on any grid."""
        return lambda x, task=None: self.predict(x, task, noise=False).sample(n, seed=seed)

    def extend(
        self,
        x: Any,
        y: Any = None,
        *,
        task: Any = None,
        data: Any = None,
        noise: Any = None,
        warp_group: Any = None,
        landmarks: Any = None,
    ) -> "Result":
        """A result with new series, or with more points for known ones. The arguments are as in ``fit``.

        Nothing is refitted: the other series keep their predictions, and this result is unchanged. New series without
        labels are numbered on from the largest whole-number label.
        """
        if (noise is None) == (self.fitted.shared.settings.noise == "known"):
            raise ValueError("noise variances must be given if, and only if, they were given to fit")
        with torch.inference_mode(False), torch.no_grad():
            records = reading.read(x, y, task, data, noise, warp_group)
            if not records.tasks:
                return self
            schema, collection, changed = extend(self.schema, self.fitted.collection, records)
            collection = with_anchors(schema, collection, self.clock.ends, landmarks, len(self.fitted.shared.landmarks))
            return replace(self, schema=schema, fitted=self.fitted.extended(collection, changed))

    def to_frame(self, *, level: float | None = 0.95) -> "pd.DataFrame":
        """A row for each value: ``task``, ``channel`` if there are several, ``x``, ``y``, and what the fit says.

        That is ``t`` (the common clock) with its interval ``t_lower`` to ``t_upper``, ``speed``, ``fitted`` (the
        series' shape without its residual) and ``outlier``. ``level=None`` leaves out the interval, which is the
        slow part.
        """
        return tables.points(self, level)

    def series(self) -> "pd.DataFrame":
        """A row for each series.

        - ``delay``: how much later than the common clock it is, on average over its points.
        - ``duration``: how many times longer it takes.
        - ``amplitude``: the size of its shape, relative to the mean.
        - ``misfit``: its distance from the nearest other shape, relative to the median. Look at any above 3.
        - ``noise``: the standard deviation of its noise; ``points`` and ``outliers`` are counts.

        A series with too few points to tell has a delay and misfit of 0 and a duration of 1.
        """
        return tables.series(self)

    def latent(self) -> Latent:
        """Who is alike. Distances are root mean square differences of shape, in standard deviations of y.

        Here, in ``misfit`` and in ``variance_split``, levels count as no further apart than the series vary.
        """
        return Latent(*(values.cpu().numpy().copy() for values in self.survey.positions))

    def similarity(self) -> "pd.DataFrame":
        """The correlation between the aligned shapes of each pair of series."""
        return tables.similarity(self)

    def variance_split(self) -> "pd.Series":
        """The shares of ``timing``, ``amplitude`` (shape and level too) and ``noise`` in how the series differ."""
        return pd.Series(self.survey.variance_split(), ["timing", "amplitude", "noise"], name="share")

    def source(self, task: Any = None, *, channel: Any = None) -> SeriesSource | TemplateSource:
        """One series on its own clock, or without ``task`` the template, as a source for ``fpdgp`` or ``transfer``."""
        if channel is None and len(self.schema.y_scale) > 1:
            raise ValueError(f"a source is one channel: give channel=, one of {self.schema.channels}")
        number = self.schema.channel(channel)
        if task is None:
            return TemplateSource(self.schema, self._curve(None, False), self.clock.table(self.fitted), number)
        if (series := self.schema.series(task)).dim():
            raise ValueError("a source is one series: give one label")
        return SeriesSource(self.schema, self.fitted, int(series), number)

    def save(self, path: FilePath) -> None:
        """Write the result, training data included, to one file for ``amtgp.load``."""
        files.save(path, self.schema, self.fitted, self.clock, self.history, self.converged)

    @property
    def model(self) -> "AlignedMTGP":
        """The template, latent positions and warps as a GPyTorch model, in the standard units of ``model_data``."""
        return self._gpytorch[0]

    @property
    def likelihood(self) -> "SeriesLikelihood":
        """The likelihood of ``model``. The residual, which that model lacks, counts as noise."""
        return self._gpytorch[1]

    def model_data(self) -> tuple[Tensor, Tensor]:
        """The inputs and targets of ``model``: times scaled to [-1, 1], series numbered as in ``tasks``, standard y.

        Wide differences of level are narrowed in it.
        """
        collection, channels = self.fitted.collection, len(self.schema.y_scale)
        columns = [collection.x, *[collection.rows % channels] * (channels > 1), collection.rows // channels]
        return torch.stack(columns, 1)[~collection.wild], collection.y[~collection.wild]

    @cached_property
    def survey(self) -> Survey:
        """One pass over the series, behind the tables and the template."""
        with torch.inference_mode(False), torch.no_grad():
            return Survey(self.fitted, self.clock.table(self.fitted))

    def __repr__(self) -> str:
        return tables.summary(self)

    @cached_property
    def _gpytorch(self) -> tuple["AlignedMTGP", "SeriesLikelihood"]:
        return as_gpytorch(self.fitted)

    def _carry(self, times: Tensor, origin: Tensor | None, destination: Tensor | None, like: Any) -> Prediction:
        clocks = (
            None if series is None else self.fitted.collection.clock[series.flatten()]
            for series in (origin, destination)
        )
        return TimePrediction(
            self.clock.passage(self.fitted, *clocks),
            times,
            lambda values: self.schema.restore_times(values, like),
            lambda variances: exporter(like)(variances * self.schema.x_scale**2),
        )

    def _curve(self, tasks: Any, spread: bool) -> Curve:
        series = self.survey.counts.nonzero()[:, 0] if tasks is None else self.schema.series(tasks).flatten()
        if not len(series):
            raise ValueError("tasks is empty")
        spline, mean, covariance = self.survey.curve(series, self.schema.levels.offsets[series], spread)
        centre, scale = self.schema.y_centre[:, None], self.schema.y_scale[:, None]
        return Curve(spline, centre + scale * mean, scale.square().unsqueeze(-1) * covariance)


def load(path: FilePath, *, device: str | torch.device = "cpu") -> Result:
    """Open a file that ``Result.save`` wrote. It runs no code from the file.

    Raises:
        ValueError: if the file is damaged, too large, of another kind or of a newer format.
    """
    return Result(*files.load(path, torch.device(device)))
