"""The comparison in the slides of Mikheeva et al. (2022): two shapes, five warps of each, three ways to hide points.

Usage: python -m benchmarks.slides [--sets 10]
"""

import argparse
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from tqdm import tqdm

from amtgp.datasets import two_shapes
from benchmarks.baselines.gplva import GPLVA
from benchmarks.common import output, publish, timed
from benchmarks.peer_predictors import fit_predict
from benchmarks.series import scores
from fpdgp.prediction import Prediction

SCENARIOS = {"random": "random points", "common": "a common segment", "own": "a segment each"}
SCORES = ["SMSE", "NLPD", "coverage"]
METHODS: dict[str, Callable[[pd.DataFrame, pd.DataFrame], Prediction]] = {
    "MTGP (none)": partial(fit_predict, warp="none", residual=False),
    "GP-LVA": lambda train, test: GPLVA(train).fit().predict(test),
    "MAP-AMTGP (map)": partial(fit_predict, warp="map", residual=False),
    "AMTGP (flow)": partial(fit_predict, residual=False),
    "default (flow, residual)": fit_predict,
}


def trial(case: tuple[Any, int]) -> list[dict[str, Any]]:
    """A row for each method, on the generated set of one scenario and seed."""
    missing, seed = case
    frame, rows = two_shapes(seed, missing=missing), []
    train, test = frame[~frame.hidden], frame[frame.hidden]
    for name, method in METHODS.items():
        prediction, seconds = timed(method, train, test)
        rows.append({"hidden": SCENARIOS[missing], "method": name, **scores(prediction, test.y), "seconds": seconds})
    return rows


def summary(trials: pd.DataFrame) -> pd.DataFrame:
    """Means over the sets, with their standard deviations."""
    groups = trials.groupby(["hidden", "method"], sort=False)
    columns = {score: groups[score].agg(lambda values: f"{values.mean():.3g} ± {values.std():.2g}") for score in SCORES}
    return pd.DataFrame(columns | {"seconds on one thread": groups.seconds.median()})


def figure(trials: pd.DataFrame) -> plt.Figure:
    """A dot a set, and a bar at the mean."""
    page, grid = plt.subplots(len(SCENARIOS), len(SCORES), figsize=(12, 7), sharey=True, layout="constrained")
    for axes, (scenario, rows) in zip(grid, trials.groupby("hidden", sort=False), strict=True):
        for ax, score in zip(axes, SCORES, strict=True):
            for place, (_, values) in enumerate(rows.groupby("method", sort=False)[score]):
                ax.plot(values, place + np.linspace(-0.2, 0.2, len(values)), ".")
                ax.plot(values.mean(), place, "k|", markersize=16)
            ax.set_title(f"{score}, hiding {scenario}")
        axes[0].set_xlim(0)
        axes[2].axvline(0.95, color="0.6", linestyle=":")
    grid[0, 0].set_yticks(range(len(METHODS)), METHODS)
    grid[0, 0].invert_yaxis()
    return page


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=10)
    sets = parser.parse_args().sets
    cases = [(missing, seed) for missing in SCENARIOS for seed in range(sets)]
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(torch.get_num_threads(), context, torch.set_num_threads, (1,)) as pool:
        done = tqdm(pool.map(trial, cases), total=len(cases), disable=None)
        trials = pd.DataFrame([row for rows in done for row in rows])
    publish("slides", summary(trials))
    figure(trials).savefig(output("slides.png"), dpi=100)


if __name__ == "__main__":
    main()
