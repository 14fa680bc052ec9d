"""The aligners and their scores.

An aligner takes rows sorted by task and x, and gives each row's time on a common clock of its own choosing. The scores
carry times from one series to another through that clock, so they are the same however it is shrunk or bent.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch

import amtgp

PEAK, FOOT = 0.8, 0.5  # As shares of a series' range.


def ours(frame: pd.DataFrame, device: str) -> np.ndarray:
    """It is not told the groups."""
    result = amtgp.fit("x", "y", task="task", data=frame, device=device, progress=False)
    return result.warp(frame.x.to_numpy(), frame.task.to_numpy()).mean


def each_group(align: Callable[..., list[np.ndarray]]) -> Callable[..., np.ndarray]:
    """An aligner that is told the groups, from one that gives a clock for each in a list of series."""

    @functools.wraps(align)
    def aligner(frame: pd.DataFrame, device: str, **options: Any) -> np.ndarray:
        clocks = [
            pd.Series(clock, one.index)
            for series in _by_group(frame)
            for one, clock in zip(series, align(series, device, **options), strict=True)
        ]
        return pd.concat(clocks).loc[frame.index].to_numpy()

    return aligner


@each_group
def our_points(series: list[pd.DataFrame], device: str) -> list[np.ndarray]:
    """Like the peers, it gives only the best warps."""
    group = pd.concat(series)
    times = amtgp.register("x", "y", task="task", data=group, device=device).warp(group.x, group.task)
    return np.split(times, np.cumsum([len(one) for one in series[:-1]]))


@each_group
def elastic(series: list[pd.DataFrame], device: str, smoothing: int = 0, **options: object) -> list[np.ndarray]:
    """fdasrsf needs one grid, so each series is stretched over [0, 1] and resampled at the median length."""
    from fdasrsf import fdawarp, smooth_data

    grid = np.linspace(0, 1, int(np.median([len(one) for one in series])))
    shares = [np.interp(one.x, one.x.iloc[[0, -1]], [0, 1]) for one in series]
    if len(series) == 1:
        return shares
    curves = [np.interp(grid, share, one.y) for share, one in zip(shares, series, strict=True)]
    model, cores = fdawarp(smooth_data(np.stack(curves, 1), smoothing), grid), torch.get_num_threads()
    model.srsf_align(parallel=cores > 1, cores=cores, verbose=False, **options)
    return [np.interp(share, gamma, grid) for share, gamma in zip(shares, model.gam.T, strict=True)]


@each_group
def dba(series: list[pd.DataFrame], device: str, max_iter: int = 30) -> list[np.ndarray]:
    """The DTW path from each series to tslearn's barycentre."""
    from joblib import Parallel, delayed
    from tslearn.barycenters import dtw_barycenter_averaging
    from tslearn.metrics import dtw_path

    curves, cores = [one.y.to_numpy(copy=True) for one in series], torch.get_num_threads()
    size = int(np.median([len(curve) for curve in curves]))
    centre = dtw_barycenter_averaging(curves, size, max_iter=max_iter, n_jobs=cores)
    paths = Parallel(cores, prefer="threads")(delayed(dtw_path)(curve, centre) for curve in curves)
    return [path_clock(np.array(path)) for path, _ in paths]


def path_clock(path: np.ndarray) -> np.ndarray:
    """An increasing clock from a DTW path, whose rows pair a point with a cell of the barycentre.

    Points that share a cell are spread evenly over it, and a point with several cells takes their middle.
    """
    point, cell = path.T
    rank = np.arange(len(cell)) - np.searchsorted(cell, cell)
    return np.bincount(point, cell + (rank + 0.5) / np.bincount(cell)[cell]) / np.bincount(point)


def peak_time(x: np.ndarray, y: np.ndarray) -> float:
    """The top, by a parabola, of the first peak that is nearly the highest. So two like peaks do not swap places."""
    height = (y - y.min()) / np.ptp(y)
    first = np.argmax(height >= PEAK)
    top = first + np.argmax(y[first : first + np.argmax(np.append(height[first:], 0) < FOOT)])
    if top in (0, len(y) - 1):
        return x[top]
    curvature, slope, _ = np.polyfit(x[top - 1 : top + 2] - x[top], y[top - 1 : top + 2], 2)
    return x[top] - slope / (2 * curvature)


def peak_misses(frame: pd.DataFrame, clock: np.ndarray) -> np.ndarray:
    """For each pair of series in a group, how far the first one's main peak lands from the second's, in units of x."""
    misses = []
    for series in _by_group(frame.assign(clock=clock)):
        peaks = [peak_time(one.x.to_numpy(), one.y.to_numpy()) for one in series]
        common = [np.interp(peak, one.x, one.clock) for peak, one in zip(peaks, series, strict=True)]
        misses += [np.interp(np.delete(common, j), one.clock, one.x) - peaks[j] for j, one in enumerate(series)]
    return np.abs(np.concatenate(misses))


def matching_error(frame: pd.DataFrame, clock: np.ndarray) -> float:
    """The RMS error of the time in one series that matches a time in another, where the true clocks overlap."""
    errors = []
    for series in _by_group(frame.assign(clock=clock)):
        group = pd.concat(series)
        for one in series:
            others = group[(group.task != one.task.iloc[0]) & group.t.between(one.t.min(), one.t.max(), "neither")]
            errors.append(np.interp(others.clock, one.clock, one.x) - np.interp(others.t, one.t, one.x))
    return _rms(np.concatenate(errors))


def accuracy(frame: pd.DataFrame, clock: np.ndarray) -> dict[str, float]:
    """The spread of the main peak, 1 without warps, over all pairs and for the median pair; and the matching error."""
    found, raw = peak_misses(frame, clock), peak_misses(frame, frame.x.to_numpy())
    row = {"peak spread": _rms(found) / _rms(raw), "peak spread, median": float(np.median(found) / np.median(raw))}
    return row | ({"matching error": matching_error(frame, clock)} if "t" in frame else {})


def _by_group(frame: pd.DataFrame) -> list[list[pd.DataFrame]]:
    groups = [group for _, group in frame.groupby("group")] if "group" in frame else [frame]
    return [[one for _, one in group.groupby("task")] for group in groups]


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2)))
