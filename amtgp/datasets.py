"""The synthetic benchmark of Mikheeva et al. (2022), from their description."""

__lazy_modules__ = ["pandas"]

from typing import Literal

import numpy as np
import pandas as pd

NOISE = 0.05
WARP_VARIANCE = 0.1
HIDDEN = 0.2


def two_shapes(
    seed: int = 0,
    *,
    missing: Literal["random", "common", "own"] = "own",
    series: int = 10,
    points: int = 100,
) -> "pd.DataFrame":
    """Noisy series on [0, 10]: half are sin t and half (sin((t - 2) / 2) + sin 2t) / 2, each on its own clock.

    A clock is t = x + a GP with a squared exponential kernel, variance 0.1 and lengthscale 1, redrawn if it folds.

    Args:
        seed: of the warps, the noise and the hidden points.
        missing: a fifth of each series is marked as hidden: at random, as one segment common to all the series, or as
            a segment of each series' own.
        series: how many.
        points: in each series.

    Returns:
        A row a point, with the columns ``task``, ``x``, ``y``, ``t`` (the true clock), ``shape`` and ``hidden``.
    """
    if missing not in ("random", "common", "own"):
        raise ValueError(f"missing must be 'random', 'common' or 'own'; got {missing!r}")
    generator, x = np.random.default_rng(seed), np.linspace(0, 10, points)
    # White noise under a Gaussian filter has a squared exponential kernel.
    features = np.exp(-((x[:, None] - np.arange(-4, 14.1, 0.25)) ** 2))
    features *= np.sqrt(WARP_VARIANCE / (features**2).sum(1, keepdims=True))
    t, folded = np.empty((series, points)), np.ones(series, bool)
    while folded.any():
        t[folded] = x + generator.normal(size=(folded.sum(), features.shape[1])) @ features.T
        folded = (np.diff(t) <= 0).any(1)
    task = np.arange(series)[:, None]
    shape = 2 * task // series
    y = np.where(shape, (np.sin((t - 2) / 2) + np.sin(2 * t)) / 2, np.sin(t)) + NOISE * generator.normal(size=t.shape)
    size, ranks = int(HIDDEN * points), np.broadcast_to(np.arange(points), t.shape)
    first = generator.integers(points - size + 1, size=(1 if missing == "common" else series, 1))
    ranks = generator.permuted(ranks, axis=1) if missing == "random" else ranks
    columns = {
        "task": task,
        "x": x,
        "y": y,
        "t": t,
        "shape": shape,
        "hidden": (first <= ranks) & (ranks < first + size),
    }
    return pd.DataFrame({name: np.broadcast_to(values, t.shape).flatten() for name, values in columns.items()})
