"""Fits on random shapes, sizes, units, noise levels and sources: none may crash or give NaN.

Usage: python -m benchmarks.transfer_soak [--fits 250] [--first 0]
"""

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestRegressor

import fpdgp
from benchmarks.common import output, publish, timed

type Function = Callable[[np.ndarray], np.ndarray]

QUERIES = 300
WORSE = 1.1  # An error so many times that without the source counts as worse.
SHAPES = {"smooth": np.sin, "kinked": lambda t: np.abs(np.sin(t)), "stepped": lambda t: np.sign(np.sin(t))}
RELATIONS = ("same", "rescaled", "negated", "curved", "partial", "unrelated", "constant")
KINDS = ("function", "result", "forest", "ensemble", "table")


def random_function(rng: np.random.Generator, dimensions: int) -> Function:
    """A sum of a few ridges of one shape, with about zero mean and unit variance on the unit cube."""
    shape, count = SHAPES[rng.choice(list(SHAPES))], rng.integers(2, 7)
    rates = rng.normal(size=(dimensions, count)) * np.exp(rng.uniform(np.log(2), np.log(15))) / dimensions
    phases, weights = rng.uniform(0, 2 * np.pi, count), rng.normal(size=count)

    def raw(x: np.ndarray) -> np.ndarray:
        return shape(x @ rates + phases) @ weights + 0.1 * x[:, 0]

    values = raw(rng.random((500, dimensions)))
    return lambda x: (raw(x) - values.mean()) / values.std()


def relative(relation: str, target: Function, other: Function) -> Function:
    """A function that stands in ``relation`` to the target."""
    return {
        "same": target,
        "rescaled": lambda x: 3 * target(x) + 5,
        "negated": lambda x: -target(x) + 0.1 * other(x),
        "curved": lambda x: np.exp(target(x) / 2),
        "partial": lambda x: target(x) + other(x),
        "unrelated": other,
        "constant": lambda x: np.ones(len(x)),
    }[relation]


def make_source(kind: str, function: Function, x: np.ndarray, y: np.ndarray, noise: float) -> Any:
    """A source of ``kind``, which has seen only the data unless it is the function itself."""
    if kind == "function":
        return function
    if kind == "result":
        return fpdgp.fit(x, y)
    if kind == "table":
        return fpdgp.tabulate((y, noise**2), x)
    # Trees compare in float32 and ignore tiny gaps, so they are given standard units.
    centre, spread = x.mean(0), x.std(0)
    forest = RandomForestRegressor(10, random_state=0).fit((x - centre) / spread, y / noise)
    members = forest.estimators_ if kind == "ensemble" else [forest]
    return lambda x: noise * np.array([member.predict((x - centre) / spread) for member in members])


def trial(seed: int) -> dict[str, Any]:
    """One random problem, fitted with its source and without."""
    rng = np.random.default_rng(seed)
    dimensions, points = int(rng.choice([1, 1, 2, 3, 5, 10])), int(np.exp(rng.uniform(np.log(3), np.log(250))))
    relation, kind = str(rng.choice(RELATIONS)), str(rng.choice(KINDS))
    (noise, source_noise), (width, unit) = 10 ** rng.uniform(-3, 0, 2), 10 ** rng.uniform(-6, 6, 2)
    target = random_function(rng, dimensions)
    related = relative(relation, target, random_function(rng, dimensions))

    def observe(function: Function, size: int, spread: float) -> tuple[np.ndarray, np.ndarray]:
        x = rng.random((size, dimensions))
        return width * x, unit * (function(x) + spread * rng.normal(size=size))

    known = observe(related, int(np.exp(rng.uniform(np.log(5), np.log(200)))), source_noise)
    source = make_source(kind, lambda x: unit * related(x / width), *known, unit * source_noise)
    data, (x, y) = observe(target, points, noise), observe(target, QUERIES, noise)
    result, seconds = timed(fpdgp.fit, *data, source=source)
    row = {"seed": seed, "relation": relation, "kind": kind, "inputs": dimensions, "points": points, "seconds": seconds}
    for name, fitted in (("with", result), ("without", fpdgp.fit(*data))):
        prediction = fitted.predict(x)
        (lower, upper), error = prediction.interval(), np.sqrt(np.mean((prediction.mean - y) ** 2)) / unit
        scores = {"error": error, "nlpd": -prediction.log_prob(y).mean() - np.log(unit)}
        scores["coverage"] = np.mean((lower <= y) & (y <= upper))
        if not np.isfinite([*scores.values(), *lower, *upper, *fitted.report().to_numpy().flat]).all():
            raise FloatingPointError(f"seed {seed} gives a value that is not finite, {name} the source")
        row |= {f"{score}_{name}": value for score, value in scores.items()}
    return row


def summary(rows: pd.DataFrame) -> pd.Series:
    """How the fits with a source compare with those without."""
    ratio = rows.error_with / rows.error_without
    return pd.Series(
        {
            "fits": len(rows),
            f"error over {WORSE} times": (ratio > WORSE).sum(),
            f"error under 1/{WORSE} times": (ratio < 1 / WORSE).sum(),
            "ratio, geometric mean": np.exp(np.log(ratio).mean()),
            "ratio, worst": ratio.max(),
            "coverage with": rows.coverage_with.mean(),
            "coverage without": rows.coverage_without.mean(),
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fits", type=int, default=250)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    rows = pd.DataFrame([trial(options.first + number) for number in range(options.fits)])
    rows.to_csv(output("transfer_soak.csv"), index=False)
    groups = {name: summary(group) for name, group in rows.groupby("relation")} | {"all": summary(rows)}
    publish("transfer_soak", pd.DataFrame(groups).T.rename_axis("source"), "scikit-learn")


if __name__ == "__main__":
    main()
