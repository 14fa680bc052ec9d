"""Families of series for the benchmarks, the ways to hide parts of them, and the scores."""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd


def bump(t: np.ndarray, centre: float, width: float) -> np.ndarray:
    return np.exp(-0.5 * ((t - centre) / width) ** 2)


SHAPES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "waves": lambda t: np.sin(9 * t) + 0.5 * np.sin(17 * t + 1),
    "two peaks": lambda t: bump(t, 0.3, 0.05) + 0.7 * bump(t, 0.68, 0.07),
    "beats": lambda t: (
        0.12 * bump(t, 0.22, 0.03)
        - 0.2 * bump(t, 0.42, 0.012)
        + 1.3 * bump(t, 0.45, 0.012)
        + 0.25 * bump(t, 0.75, 0.05)
    ),
    "spurt": lambda t: 2 * np.exp(-6 * t) + 0.8 * bump(t, 0.62, 0.07) + 1 / (1 + np.exp(25 * (t - 0.8))),
}


def clock(generator: np.random.Generator, size: float = 1.0) -> Callable[[np.ndarray], np.ndarray]:
    """A warp that is no draw from our model: a shift, a stretch, and a few smooth steps at random places."""
    shift, stretch = size * generator.uniform(-0.07, 0.07), np.exp(size * generator.uniform(-0.1, 0.1))
    places, steps = generator.uniform(0.1, 0.9, 3), min(size, 1.5) * generator.uniform(-0.025, 0.025, 3)
    return lambda x: 0.5 + shift + stretch * (x - 0.5) + np.tanh((np.asarray(x)[..., None] - places) / 0.15) @ steps


def family(
    shape: str, series: int = 20, points: int = 100, seed: int = 0, noise: float = 0.03, size: float = 1.0
) -> pd.DataFrame:
    """Warped copies of a shape, each with its own gain and slow wander. ``t`` is the true common clock."""
    generator, x = np.random.default_rng(seed), np.linspace(0, 1, points)
    t = np.stack([clock(generator, size)(x) for _ in range(series)])
    wander = np.cos(generator.uniform(0, 8, (series, 1)) * x + generator.uniform(0, 7, (series, 1)))
    y = generator.normal(1, 0.08, (series, 1)) * SHAPES[shape](t) + noise * (wander + generator.normal(size=t.shape))
    return _long(x, y).assign(t=t.ravel())


def narrow_peaks(seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Training and test rows of long series with a few peaks, each a few samples wide. Every fifth point is hidden."""
    generator, x = np.random.default_rng(seed), np.linspace(0, 1, 2000)
    t = np.stack([clock(generator)(x) for _ in range(6)])
    y = sum(bump(t, centre, 0.0015) for centre in generator.uniform(0.15, 0.85, 3)) + 0.1 * np.sin(5 * t)
    frame = _long(x, y + 0.02 * generator.normal(size=t.shape))
    return frame[frame.index % 5 > 0], frame[frame.index % 5 == 0]


def like_peaks(seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The same for series with two like peaks. Some show only one, with a gap on each side that may hide the other."""
    generator, x = np.random.default_rng(seed), np.linspace(0, 1, 100)
    t = x - generator.uniform(-0.15, 0.15, (24, 1))
    frame = _long(x, bump(t, 0.4, 0.025) + bump(t, 0.6, 0.025) + 0.02 * generator.normal(size=t.shape))
    shown = generator.choice([0.4, 0.6], (24, 1))
    hidden = (np.abs(np.abs(t - shown) - 0.2) < 0.1).ravel() & (frame.task < 8)
    return frame[~hidden], frame[hidden]


def baselines(seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The same for peaks on baselines that lie far apart, and drift by more than the peaks' height."""
    frame = family("two peaks", series=12, points=70, seed=seed, size=2)
    levels, slopes = np.random.default_rng(seed).normal(size=(2, 12))[:, frame.task]
    return hide_segments(frame.assign(y=frame.y + 100 * levels + 3 * slopes * frame.x), seed)


def arguments(description: str | None) -> argparse.ArgumentParser:
    """A parser that takes CSV files with the columns task, x and y."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "csv", nargs="*", type=Path, help="with the columns task, x and y; by default, generated series"
    )
    return parser


def named_sets(paths: list[Path]) -> Iterator[tuple[str, pd.DataFrame]]:
    """The files, or without any one generated family of each shape."""
    for path in paths:
        yield path.name.split(".")[0], pd.read_csv(path).sort_values(["task", "x"], kind="stable", ignore_index=True)
    for shape in () if paths else SHAPES:
        yield shape, family(shape, points=200 if shape == "beats" else 100)


def hide_segments(frame: pd.DataFrame, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Training and test rows: a fifth of each series is hidden, in one piece at a random place."""
    groups = frame.groupby("task", sort=False)
    sizes, rank = groups.size().to_numpy(), groups.cumcount().to_numpy()
    first = np.random.default_rng(seed).integers(sizes - sizes // 5 + 1)[groups.ngroup()]
    hidden = (first <= rank) & (rank < first + (sizes // 5)[groups.ngroup()])
    return frame[~hidden], frame[hidden]


def scores(prediction: Any, y: Any) -> dict[str, float]:
    """The squared error over the variance of ``y``, the negative log density a point, and the 95% coverage."""
    y, (lower, upper) = np.asarray(y), prediction.interval(0.95)
    return {
        "SMSE": float(np.mean((prediction.mean - y) ** 2) / y.var()),
        "NLPD": float(-np.mean(prediction.log_prob(y))),
        "coverage": float(np.mean((lower <= y) & (y <= upper))),
    }


def geometric_mean(values: Any) -> float:
    return float(np.exp(np.mean(np.log(values))))


def _long(x: np.ndarray, y: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame({"task": np.arange(len(y)).repeat(len(x)), "x": np.tile(x, len(y)), "y": y.ravel()})
