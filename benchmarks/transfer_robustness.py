"""Robust transfer from good, poor and wrong sources, GPs or not, in 1, 3 and 6 dimensions, all with the defaults.

Usage: python -m benchmarks.transfer_robustness [--repeats 20]
"""

import argparse
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pandas as pd
import torch
from sklearn.ensemble import ExtraTreesRegressor, RandomForestRegressor
from torch import Tensor

import fpdgp
from benchmarks.common import publish
from benchmarks.transfer_methods import (
    GRID,
    LENGTHSCALE,
    FixedGP,
    Function,
    Task,
    alone,
    fpd,
    observe,
    paper_source,
    paper_target,
    score,
)

POINTS = 32


class Problem(NamedTuple):
    """A target, a function like it, one unlike it, and the target's noise and kernel."""

    target: Function
    related: Function
    unrelated: Function
    queries: Tensor
    noise: float
    lengthscale: float


class Case(NamedTuple):
    """How a source is made: which function it saw, how much of it and how well, and what kind of model it is."""

    kind: str
    function: str = "related"
    size: int = 128
    noise: float = 0.01


def waves(x: Tensor) -> Tensor:
    """A wave along each input, and one interaction."""
    return (x / 3 + torch.arange(x.shape[1])).sin().sum(1) * 2 / x.shape[1] ** 0.5 + x[:, 0] * x[:, 1] / 100


def problem(dimensions: int) -> Problem:
    """The paper's example in one dimension; in more, a sum of waves and a slight distortion of it."""
    if dimensions == 1:
        return Problem(paper_target, paper_source, lambda x: 3 * (2.3 * x[:, 0]).cos(), GRID, 1.0, LENGTHSCALE)
    queries = observe(waves, 200, 0, torch.Generator().manual_seed(12345), dimensions).x
    return Problem(
        lambda x: 0.95 * waves(x) + 0.15 * (x[:, -1] / 4).cos(),
        waves,
        lambda x: 3 * (x.sum(1) / 2).cos(),
        queries,
        0.25,
        3 * dimensions**0.5,
    )


def _ensemble(task: Task, _: Function) -> Callable[[Tensor], Any]:
    trees = ExtraTreesRegressor(16, bootstrap=True, random_state=0).fit(task.x, task.y).estimators_
    return lambda x: [tree.predict(x) for tree in trees]


KINDS: dict[str, Callable[[Task, Function], Any]] = {
    "GP": lambda task, _: FixedGP(task),
    "forest": lambda task, _: RandomForestRegressor(16, random_state=0).fit(task.x, task.y),
    "ensemble": _ensemble,
    "function": lambda _, function: function,
}
CASES = [
    Case("GP"),
    Case("GP", noise=100),
    Case("GP", size=2),
    Case("GP", "unrelated"),
    Case("GP", "negated"),
    Case("forest"),
    Case("forest", noise=100),
    Case("forest", "unrelated"),
    Case("ensemble"),
    Case("ensemble", "negated"),
    Case("function"),
    Case("function", "unrelated"),
]


def trial(dimensions: int, seed: int) -> Iterator[dict[str, Any]]:
    """A row for each case and method, all on one draw of the target's data."""
    posed, generator = problem(dimensions), torch.Generator().manual_seed(seed)
    queries, truth = posed.queries, posed.target(posed.queries)
    functions = {"related": posed.related, "unrelated": posed.unrelated, "negated": lambda x: -posed.related(x)}

    def task(function: Function, size: int, noise: float) -> Task:
        return observe(function, size, noise, generator, dimensions)._replace(lengthscale=posed.lengthscale)

    def fitted(source: Any) -> dict[str, float]:
        prediction = fpdgp.fit(target.x, target.y, source=source).predict(queries, noise=False)
        lower, upper = prediction.interval()
        covered = (lower <= truth) & (truth <= upper)
        return {"error": (prediction.mean - truth).norm().item(), "coverage": covered.double().mean().item()}

    target = task(posed.target, POINTS, posed.noise)
    scores = {"none": score(alone(target, queries), truth), "fit alone": fitted(None)}
    for case in CASES:
        function = functions[case.function]
        source = KINDS[case.kind](task(function, case.size, case.noise), function)
        scores |= {method: score(fpd(source, target, queries, method), truth) for method in ("original", "robust")}
        scores["fit"] = fitted(source)
        data = "" if case.kind == "function" else f", {case.size} points, noise {case.noise:g}"
        label = {"inputs": dimensions, "source": f"{case.function} {case.kind}{data}"}
        yield from (label | {"method": method} | row for method, row in scores.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--dimensions", type=int, nargs="+", default=[1, 3, 6])
    options = parser.parse_args()
    rows = [row for size in options.dimensions for seed in range(options.repeats) for row in trial(size, seed)]
    groups = pd.DataFrame(rows).groupby(["inputs", "source", "method"], sort=False)
    error, coverage = groups.error.median().unstack(sort=False), groups.coverage.mean().unstack(sort=False)
    table = pd.DataFrame(
        {
            "original / none": error.original / error.none,
            "robust / none": error.robust / error.none,
            "robust / original": error.robust / error.original,
            "fit / fit alone": error.fit / error["fit alone"],
            **{f"coverage, {method}": coverage[method] for method in ("original", "robust", "fit")},
        }
    )
    publish("transfer_robustness", table.round(2), "scikit-learn")


if __name__ == "__main__":
    main()
