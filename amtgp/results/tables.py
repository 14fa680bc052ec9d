"""A result as DataFrames, and in words."""

__lazy_modules__ = ["pandas"]

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch

from amtgp.data.labels import as_index, listing
from amtgp.results.clock import Passage, TimePrediction
from fpdgp.inputs import NUMBERS

if TYPE_CHECKING:
    from amtgp.results.result import Result

MAX_SIMILARITY = 10_000  # Series in a similarity matrix.
HELPED = 0.05  # The share of timing in the differences between series from which alignment counts as helpful.
INSTANT = 1e-12  # A series whose standard times spread less than this has one time.
BAD_FIT = 3.0  # The misfit from which a series is named in the summary.


def points(result: "Result", level: float | None) -> "pd.DataFrame":
    """See ``Result.to_frame``."""
    schema, collection = result.schema, result.fitted.collection
    series, channel = collection.rows // len(schema.y_scale), collection.rows % len(schema.y_scale)
    passage = result.clock.passage(result.fitted, collection.clock[series], None)
    columns = {"task": as_index(schema.tasks)[series.cpu().numpy()]}
    if schema.channels is not None:
        columns["channel"] = as_index(schema.channels)[channel.cpu().numpy()]
    times = TimePrediction(passage, collection.x, schema.restore_times, np.asarray)
    columns |= {"x": schema.restore_times(collection.x), "t": times.mean}
    if level is not None:
        columns["t_lower"], columns["t_upper"] = times.interval(level)
    centre, scale = schema.zero(series, channel), schema.y_scale[channel]
    numbers = {
        "y": centre + scale * collection.y,
        "fitted": centre + scale * result.survey.fitted,
        "speed": TimePrediction(passage, collection.x, torch.clone, np.asarray, speed=True).mean,
        "outlier": collection.wild,
    }
    return pd.DataFrame(columns | {name: values.cpu().numpy() for name, values in numbers.items()})


def series(result: "Result") -> "pd.DataFrame":
    """See ``Result.series``."""
    schema, collection, survey = result.schema, result.fitted.collection, result.survey
    owner, counts = collection.rows // len(schema.y_scale), survey.counts
    passage: Passage = result.clock.passage(result.fitted, collection.clock[owner], None)
    x, t = collection.x, passage.centre(collection.x)

    def mean(values: torch.Tensor) -> torch.Tensor:
        return values.new_zeros(len(counts)).index_add_(0, owner, values) / counts.clamp_min(1)

    def spread(values: torch.Tensor) -> torch.Tensor:
        return mean((values - mean(values)[owner]).square()).sqrt()

    sizes = ((survey.latent @ survey.metric[1]) * survey.latent).sum(1).clamp_min(0).sqrt()
    columns = {
        "points": counts,
        "delay": schema.x_scale * mean(x - t),
        "duration": (spread(x) / spread(t)).where(spread(x) > INSTANT, 1),
        "amplitude": (sizes / sizes[counts > 0].mean()).nan_to_num(1),
        "misfit": survey.misfit(),
        "outliers": torch.zeros_like(counts).index_add_(0, owner, collection.wild.long()),
    }
    noise = survey.noise.sqrt() * schema.y_scale
    names = ["noise"] if schema.channels is None else [f"noise_{channel}" for channel in schema.channels]
    columns |= dict(zip(names, noise.T, strict=True))
    frame = pd.DataFrame(
        {name: values.cpu().numpy() for name, values in columns.items()}, as_index(schema.tasks, "task")
    )
    return frame if schema.layout.kinds == (NUMBERS,) else frame.assign(delay=pd.to_timedelta(frame.delay, unit="s"))


def similarity(result: "Result") -> "pd.DataFrame":
    """See ``Result.similarity``."""
    index = as_index(result.schema.tasks, "task")
    if len(index) > MAX_SIMILARITY:
        raise ValueError(f"a similarity matrix is limited to {MAX_SIMILARITY:,} series. Use latent() instead")
    return pd.DataFrame(result.survey.similarity().cpu().numpy(), index, index)


def summary(result: "Result") -> str:
    """A few lines on the data, the fit and what it found."""
    schema, fitted, survey = result.schema, result.fitted, result.survey
    timing, amplitude, noise = survey.variance_split()
    channels = "" if schema.channels is None else f", {len(schema.channels)} channels"
    state = "converged" if result.converged else "did not converge"
    verdict = "helped" if timing >= HELPED else "made little difference"
    verdict = "was turned off" if fitted.shared.settings.warp == "none" else verdict
    lines = [
        f"Aligned fit of {len(schema.tasks):,} series ({len(fitted.collection.x):,} values{channels}): "
        f"{state} after {len(result.history)} rounds.",
        f"Alignment {verdict}: the series differ by timing {timing:.0%}, amplitude {amplitude:.0%}, noise {noise:.0%}.",
    ]
    misfit = survey.misfit()
    if bad := [schema.tasks[n] for n in misfit.argsort(descending=True)[: int((misfit > BAD_FIT).sum())].tolist()]:
        lines.append(f"Unlike the others: {listing(bad)}.")
    if outliers := int(fitted.collection.wild.sum()):
        lines.append(f"Set aside as outliers: {outliers:,} value(s).")
    return "\n".join(lines)
