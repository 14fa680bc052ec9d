"""Fit random families of series, and count crashes, NaNs, folds, and fits that were worse than with no warps."""

import argparse
from typing import Any

import numpy as np
import pandas as pd

import amtgp
from benchmarks.common import publish
from benchmarks.series import SHAPES, clock, geometric_mean, hide_segments, scores

KINDS = ("one shape", "two shapes", "aligned already", "unrelated", "steps")
NOTABLE = 1.25  # Errors on a few dozen hidden points mostly differ by less than this by chance.


def problem(seed: int) -> tuple[str, pd.DataFrame]:
    """2 to 30 series of about 10 to 200 points, on a grid or not, at any noise level and in any units."""
    generator, kind = np.random.default_rng(seed), KINDS[seed % len(KINDS)]

    def between(low: float, high: float) -> float:
        return float(np.exp(generator.uniform(np.log(low), np.log(high))))

    def wave() -> Any:
        frequencies, phases = generator.normal(0, between(5, 20), 8), generator.uniform(0, 7, 8)
        return lambda t: np.cos(t[:, None] * frequencies + phases).sum(1) / 2

    shapes = [generator.choice([*SHAPES.values(), wave(), wave()]) for _ in range(1 + (kind == "two shapes"))]
    if kind == "steps":
        edges, heights = generator.uniform(0.1, 0.9, 3), generator.normal(size=3)
        shapes = [lambda t: (t[:, None] > edges) @ heights]
    points, noise, size = between(12, 160), between(0.003, 0.5), between(0.3, 2.5) * (kind != "aligned already")
    regular, parts = generator.random() < 0.5, []
    for task in range(round(between(2, 30))):
        count = round(points * generator.uniform(0.85, 1.25))
        x = np.linspace(0, 1, count) if regular else np.sort(generator.random(count))
        shape = wave() if kind == "unrelated" else shapes[task % len(shapes)]
        y = generator.normal(1, 0.1) * shape(clock(generator, size)(x)) + noise * generator.standard_t(8, count)
        parts.append(pd.DataFrame({"task": task, "x": x, "y": y}))
    frame = pd.concat(parts, ignore_index=True)
    return kind, frame.assign(x=frame.x * between(1e-6, 1e6), y=(frame.y + generator.normal()) * between(1e-6, 1e6))


def trial(seed: int) -> dict[str, Any]:
    """Raises if anything is not finite, or if a draw of a warp decreases."""
    kind, frame = problem(seed)
    train, test = hide_segments(frame, seed)
    runs = [("flow", seed), ("none", seed), ("none", seed + 1)]  # The last shows what chance alone does.
    results = [amtgp.fit("x", "y", task="task", data=train, warp=warp, seed=own, progress=False) for warp, own in runs]
    warped, plain, again = (scores(result.predict(test.x, test.task), test.y) for result in results)
    draws = results[0].warp(np.linspace(-0.5, 1.5, 200) * frame.x.max()).sample(10)
    if not np.isfinite([*warped.values(), *plain.values()]).all() or not (np.diff(draws) >= 0).all():
        raise ArithmeticError(f"problem {seed} gave a NaN or a fold")
    ratios = {"ratio": warped["SMSE"] / plain["SMSE"], "chance": again["SMSE"] / plain["SMSE"]}
    change = warped["NLPD"] - plain["NLPD"]
    return {"kind": kind, **ratios, "change": change, "coverage": warped["coverage"], "series": frame.task.nunique()}


def summary(trials: pd.DataFrame) -> dict[str, float]:
    return {
        "fits": len(trials),
        f"error over {NOTABLE} times": (trials.ratio > NOTABLE).sum(),
        "the same, by a change of seed": (trials.chance > NOTABLE).sum(),
        f"error under 1/{NOTABLE} times": (trials.ratio < 1 / NOTABLE).sum(),
        "ratio, geometric mean": geometric_mean(trials.ratio),
        "ratio, worst": trials.ratio.max(),
        "NLPD change, median": trials.change.median(),
        "coverage": trials.coverage.mean(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=250)
    trials = pd.DataFrame(map(trial, range(parser.parse_args().problems))).rename_axis("problem")
    rows = {kind: summary(own) for kind, own in [*trials.groupby("kind", sort=False), ("all", trials)]}
    publish("soak", pd.DataFrame(rows).T.rename_axis("kind"))
    publish("soak_worst", trials.nlargest(12, "ratio"))


if __name__ == "__main__":
    main()
