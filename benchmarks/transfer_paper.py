"""Figures 2 and 3 of Papež and Quinn (2019), with robust transfer and the sequential hierarchical GP added.

Usage: python -m benchmarks.transfer_paper [--repeats 100]
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
import torch

from benchmarks.common import output, publish, timed
from benchmarks.transfer_methods import (
    GRID,
    FixedGP,
    Moments,
    Task,
    alone,
    fpd,
    lmc,
    observe,
    paper_source,
    paper_target,
    score,
    shgp,
)

NOISE, SOURCE_SIZE, TARGET_SIZE = "source noise variance", "source points", "target points"
PAPER = {NOISE: 0.01, SOURCE_SIZE: 32, TARGET_SIZE: 32}
SWEEPS = {
    NOISE: [10.0**power for power in range(-4, 5)],
    SOURCE_SIZE: [2**power for power in range(1, 10)],
    TARGET_SIZE: [2**power for power in range(1, 10)],
}
CORRELATIONS = (-1, -0.5, 0, 0.5, 0.9)
COLOURS = {"SNT": "C7", "NT": "k", "LMC": "C2", "FPD": "C3", "SHGP": "C1", "robust": "C0"}


def draw(seed: int, setting: dict[str, Any]) -> tuple[Task, Task]:
    """The source's data and the target's."""
    generator = torch.Generator().manual_seed(seed)
    target = observe(paper_target, setting[TARGET_SIZE], 1.0, generator)
    return observe(paper_source, setting[SOURCE_SIZE], setting[NOISE], generator), target


def methods(source: Task, target: Task) -> dict[str, Callable[[], Moments]]:
    """Each method, ready to run."""
    model = FixedGP(source)
    return {
        "SNT": partial(alone, source, GRID),
        "NT": partial(alone, target, GRID),
        "LMC": partial(lmc, source, target, GRID),
        "FPD": partial(fpd, model, target, GRID, "original"),
        "SHGP": partial(shgp, source, target, GRID),
        "robust": partial(fpd, model, target, GRID, "robust"),
    }


def sweep(name: str, repeats: int) -> Iterator[dict[str, Any]]:
    """A row for each value of one setting, repeat and method. As in the paper, SNT is scored on its own function."""
    for value in SWEEPS[name]:
        for seed in range(repeats):
            source, target = draw(seed, PAPER | {name: value})
            runs = methods(source, target)
            if name == NOISE:
                runs |= {f"LMC, ρ = {rho}": partial(lmc, source, target, GRID, rho) for rho in CORRELATIONS}
            for method, run in runs.items():
                moments, seconds = timed(run)
                truth = (paper_source if method == "SNT" else paper_target)(GRID)
                yield {"value": value, "method": method, "seconds": seconds} | score(moments, truth)


def figure_2() -> plt.Figure:
    """Each method's prediction with two standard deviations, and below it the covariance."""
    source, target = draw(0, PAPER)
    figure, axes = plt.subplots(2, len(COLOURS), figsize=(15, 5), sharey="row", layout="constrained")
    for (method, run), (top, bottom) in zip(methods(source, target).items(), axes.T, strict=True):
        (mean, covariance), x = run(), GRID[:, 0]
        task, truth = (source, paper_source) if method == "SNT" else (target, paper_target)
        spread = 2 * covariance.diagonal().sqrt()
        top.fill_between(x, mean - spread, mean + spread, color="C0", alpha=0.2)
        top.plot(x, truth(GRID), "k", x, mean, "C0", task.x, task.y, "k.", linewidth=1)
        top.set_title(method)
        image = bottom.imshow(covariance, vmin=0, vmax=2, extent=(-10, 10, 10, -10))
    figure.colorbar(image, ax=axes[1], label="covariance")
    return figure


def figure_3(sweeps: dict[str, pd.DataFrame]) -> plt.Figure:
    """The median and the quartiles of the error norm in the paper's four experiments."""
    figure, axes = plt.subplots(2, 2, figsize=(11, 8), layout="constrained")
    correlated = [*(f"LMC, ρ = {rho}" for rho in CORRELATIONS), "LMC", "FPD", "robust"]
    panels = [(NOISE, COLOURS), (SOURCE_SIZE, COLOURS), (TARGET_SIZE, list(COLOURS)[1:]), (NOISE, correlated)]
    for ax, (name, shown) in zip(axes.flat, panels, strict=True):
        for number, method in enumerate(shown):
            groups = sweeps[name][sweeps[name].method == method].groupby("value")
            x = groups.seconds.median() if name == TARGET_SIZE else SWEEPS[name]
            colour = COLOURS.get(method, plt.get_cmap("Purples")(0.4 + 0.12 * number))
            ax.plot(x, groups.error.median(), ".-", color=colour, label=method)
            ax.fill_between(x, groups.error.quantile(0.25), groups.error.quantile(0.75), color=colour, alpha=0.12)
        label = "seconds, for 2 to 512 target points" if name == TARGET_SIZE else name
        ax.set(xscale="log", yscale="log", xlabel=label, ylabel="error norm")
        ax.legend(ncols=2, fontsize="small")
    return figure


def summary(rows: pd.DataFrame, name: str) -> pd.DataFrame:
    """Median error norms and mean coverages."""
    groups = rows[rows.method.isin(COLOURS)].groupby(["value", "method"])
    error, coverage = groups.error.median().unstack()[list(COLOURS)], groups.coverage.mean().unstack()
    return error.join(coverage[["FPD", "SHGP", "robust"]].add_prefix("coverage, ")).rename_axis(name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=100)
    repeats = parser.parse_args().repeats
    figure_2().savefig(output("transfer_figure_2.png"), dpi=80)
    sweeps = {name: pd.DataFrame(sweep(name, repeats)) for name in SWEEPS}
    figure_3(sweeps).savefig(output("transfer_figure_3.png"), dpi=80)
    for name, rows in sweeps.items():
        publish(f"transfer_paper_{name.replace(' ', '_')}", summary(rows, name))


if __name__ == "__main__":
    main()
