"""Plots of a result. Needs the ``plot`` extra. Each takes Matplotlib axes, or makes them, and returns them."""

from collections.abc import Hashable, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.patches import Ellipse

from amtgp.results.result import Result

NAMED = 10  # Up to so many series each have a colour and a name.
DRAWN = 300  # More series than this are thinned.
BANDED = 30  # Up to so many have their uncertainty drawn.
GRID = 300


def alignment(result: Result, axes: Sequence[Axes] | None = None, *, channel: Any = None) -> Sequence[Axes]:
    """The series on their own clocks and on the common one, side by side, with the template."""
    before, after = axes = (
        plt.subplots(1, 2, figsize=(11, 4), sharey=True, layout="constrained")[1] if axes is None else axes
    )
    number, frame, styles = result.schema.channel(channel), _points(result, channel), _styles(result)
    for task, style in styles.items():
        rows = frame.iloc[np.flatnonzero((frame.series == result.schema.numbers[task]) & ~frame.outlier)]
        y = rows.y.to_numpy()
        breaks = np.flatnonzero(rows.x.diff() > 5 * rows.x.diff().median())  # No line is drawn across a gap.
        for ax, times in ((before, rows.x), (after, rows.t)):
            again = np.insert(np.arange(len(y)), breaks, breaks)
            ax.plot(_plain(times.iloc[again]), np.insert(y, breaks, np.nan), marker="." if len(y) < 3 else "", **style)
    grid = _between(result, frame.t)
    after.plot(_plain(grid), _of_channel(result.template(grid).mean, number), "k--", linewidth=1.2)
    before.set(title="As observed", xlabel=_label(result, "own clock"))
    after.set(title="Aligned, with the mean shape", xlabel=_label(result, "common clock"))
    _legend(before, styles)
    return axes


def warps(result: Result, ax: Axes | None = None) -> Axes:
    """How far ahead of the common clock each series is, with 95% bands if there are few."""
    ax, frame, styles = _axes(ax), _points(result, None, every=True), _styles(result)
    for task, style in styles.items():
        own = frame.x[frame.series == result.schema.numbers[task]]
        grid = _between(result, own if len(own) else frame.x)
        warp = result.warp(grid, task)
        ax.plot(_plain(grid), _plain(warp.mean - grid), **style)
        if len(styles) <= BANDED:
            lower, upper = (_plain(end - grid) for end in warp.interval(0.95))
            ax.fill_between(_plain(grid), lower, upper, color=style["color"], alpha=0.15, linewidth=0)
    ax.axhline(0, color="k", linewidth=0.6)
    unit = "" if result.schema.layout.kinds == ("numbers",) else ", seconds"
    ax.set(title="Warps", xlabel=_label(result, "own clock"), ylabel=f"common clock less own{unit}")
    _legend(ax, styles)
    return ax


def prediction(result: Result, task: Hashable, ax: Axes | None = None, *, x: Any = None, channel: Any = None) -> Axes:
    """One series with its prediction and 95% band, at ``x`` or across all the fitted times."""
    ax, number, frame = _axes(ax), result.schema.channel(channel), _points(result, channel)
    grid = _between(result, frame.x) if x is None else x
    predicted, rows = result.predict(grid, task), frame[frame.series == int(result.schema.series(task))]
    ax.fill_between(
        _plain(grid), *(_of_channel(end, number) for end in predicted.interval(0.95)), alpha=0.25, linewidth=0
    )
    ax.plot(_plain(grid), _of_channel(predicted.mean, number))
    ax.plot(_plain(rows.x[~rows.outlier]), rows.y[~rows.outlier], "k.", markersize=4)
    ax.plot(_plain(rows.x[rows.outlier]), rows.y[rows.outlier], "rx", scaley=False)
    ax.set_title(str(task), parse_math=False)
    ax.set_xlabel(_label(result, "own clock"))
    return ax


def latent(result: Result, ax: Axes | None = None) -> Axes:
    """The series on the two main axes of their shapes, with 95% ellipses and names if there are few."""
    ax, (mean, covariance) = _axes(ax), result.latent()
    extra = max(0, 2 - mean.shape[1])
    mean, covariance = np.pad(mean, [(0, 0), (0, extra)])[:, :2], np.pad(covariance, [(0, 0), (0, extra), (0, extra)])
    few = len(mean) <= BANDED
    ax.scatter(mean[:, 0], mean[:, 1], s=20 if few else 6, alpha=1 if few else 0.5, linewidths=0)
    for task, centre, spread in zip(result.tasks, mean, covariance[:, :2, :2], strict=True) if few else ():
        sizes, directions = np.linalg.eigh(spread)
        width, height = 2 * np.sqrt(5.99 * sizes.clip(0))
        ax.add_patch(Ellipse(centre, width, height, angle=np.degrees(np.arctan2(*directions[::-1, 0])), alpha=0.15))
        ax.annotate(str(task), centre, (4, 3), textcoords="offset points", fontsize="small", parse_math=False)
    ax.set(title="Who is alike", xlabel="first axis of shape", ylabel="second axis of shape")
    ax.set_aspect("equal", "datalim")
    return ax


def convergence(result: Result, ax: Axes | None = None) -> Axes:
    """The variational bound after each round of learning."""
    ax = _axes(ax)
    ax.plot(np.arange(1, len(result.history) + 1), result.history, marker=".")
    ax.set(title="Converged" if result.converged else "Not converged", xlabel="round", ylabel="bound, nats a value")
    return ax


def _axes(ax: Axes | None) -> Axes:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def _points(result: Result, channel: Any, *, every: bool = False) -> pd.DataFrame:
    series, channels = np.divmod(result.fitted.collection.rows.cpu().numpy(), len(result.schema.y_scale))
    frame = result.to_frame(level=None).assign(series=series)
    return frame if every else frame[channels == result.schema.channel(channel)]


def _styles(result: Result) -> dict[Hashable, dict[str, Any]]:
    tasks = result.tasks[:: -(-len(result.tasks) // DRAWN)]
    if len(tasks) <= NAMED:
        return {task: {"color": f"C{number}", "linewidth": 1.2} for number, task in enumerate(tasks)}
    return {task: {"color": "C0", "linewidth": 0.7, "alpha": min(0.7, 3 / len(tasks) ** 0.5)} for task in tasks}


def _legend(ax: Axes, styles: dict[Hashable, dict[str, Any]]) -> None:
    if len(styles) <= NAMED:
        handles = [plt.Line2D([], [], **style) for style in styles.values()]
        legend = ax.legend(handles, ["series"] * len(styles), fontsize="small", ncols=1 + len(styles) // 6)
        for text, task in zip(legend.get_texts(), styles, strict=True):
            text.set(text=str(task), parse_math=False)  # Afterwards, or a leading underscore would hide the entry.


def _between(result: Result, times: pd.Series) -> Any:
    low, high = result.schema.times(times).aminmax()
    return result.schema.restore_times(torch.linspace(low.item(), high.item(), GRID, dtype=torch.float64))


def _of_channel(values: Any, number: int) -> Any:
    return values[:, number] if values.ndim == 2 else values


def _plain(times: Any) -> Any:
    """Matplotlib draws dates but not durations, so those become seconds."""
    return pd.TimedeltaIndex(times).total_seconds() if pd.api.types.is_timedelta64_dtype(times) else times


def _label(result: Result, clock: str) -> str:
    return f"{clock}, seconds" if result.schema.layout.kinds == ("durations",) else clock
