"""Fill a hidden fifth of every series: the defaults against a GP each, or against themselves less one part."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd

import amtgp
import fpdgp
from amtgp.data import levels
from amtgp.inference import calibration, clusters, factors, learning, matching, placing, race, trends
from benchmarks.common import publish, timed
from benchmarks.series import arguments, baselines, hide_segments, like_peaks, named_sets, narrow_peaks, scores

NEVER = 10**6
type Patch = tuple[Any, str, Any]  # A module, one of its constants, and the value that turns an ingredient off.
type Cases = dict[str, Callable[[int], tuple[pd.DataFrame, pd.DataFrame]]]  # Training and test rows for each split.
ABLATIONS: dict[str, tuple[dict[str, Any], list[Patch]]] = {
    "the warps": ({"warp": "none"}, []),
    "the warps' uncertainty": ({"warp": "map"}, []),
    "the fast bends": ({"stiffness": "smooth"}, []),
    "the search for shifts": ({}, [(matching, "MOST_SHIFT", 0)]),
    "narrowed levels": ({}, [(levels, "FLAT", NEVER)]),
    "matching without trends": ({}, [(trends, "STEEP", NEVER)]),
    "the race of starts": ({}, [(race, "SLIGHT", NEVER), (race, "DOMINANT", NEVER)]),
    "several modes a warp": ({}, [(placing, "DISTINCT", NEVER)]),
    "the residual": ({"residual": False}, []),
    "its profile": ({}, [(learning, "PROFILE_FROM", NEVER)]),
    "its scale for each series": ({"noise": "shared"}, []),
    "the minor factors": ({}, [(factors, "MOST", 1)]),
    "clusters": ({}, [(clusters, "MOST", 1)]),
    "the adaptive nodes": ({}, [(learning, "REGRID", ())]),
    "the widening": ({}, [(calibration, "FACTORS", (0.0, 0.0, 1))]),
}


def two_shapes(seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    frame = amtgp.datasets.two_shapes(seed)
    return frame[~frame.hidden], frame[frame.hidden]


HARD: Cases = {"narrow peaks": narrow_peaks, "like peaks": like_peaks, "two shapes": two_shapes, "baselines": baselines}


@contextmanager
def patched(patches: list[Patch]) -> Iterator[None]:
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        yield


def aligned(train: pd.DataFrame, test: pd.DataFrame, **options: Any) -> dict[str, float]:
    result, seconds = timed(amtgp.fit, "x", "y", task="task", data=train, progress=False, **options)
    return scores(result.predict(test.x, test.task), test.y) | {"seconds": seconds}


def separate(train: pd.DataFrame, test: pd.DataFrame) -> dict[str, float]:
    errors, densities = [], []
    for task, own in train.groupby("task"):
        hidden = test[test.task == task]
        prediction = fpdgp.fit(own.x, own.y).predict(hidden.x)
        errors.extend((prediction.mean - hidden.y) ** 2)
        densities.extend(prediction.log_prob(hidden.y))
    return {
        "SMSE, a GP each": sum(errors) / len(test) / test.y.var(ddof=0),
        "NLPD, a GP each": -sum(densities) / len(test),
    }


def measure(cases: Cases, splits: int, method: Callable[..., dict[str, float]], **options: Any) -> pd.DataFrame:
    rows = {(name, split): method(*case(split), **options) for name, case in cases.items() for split in range(splits)}
    return pd.DataFrame(rows).T.rename_axis(["set", "split"])


def ablation(cases: Cases, splits: int) -> pd.DataFrame:
    """What is lost without each ingredient: on the cases, with standard errors over their fits, and on hard ones."""
    whole, rows = measure(cases | HARD, splits, aligned), {}
    for name, (options, patches) in {**ABLATIONS, "nothing": ({}, [])}.items():
        with patched(patches):
            less = measure(cases | HARD, splits, aligned, **options) if options or patches else whole
        logs, rises, own = np.log(less.SMSE / whole.SMSE), less.NLPD - whole.NLPD, list(cases)
        ratio = np.exp(logs[own].mean())
        rows[name] = {
            "SMSE ratio": f"{ratio:.2f} ± {ratio * logs[own].sem():.2f}",
            "NLPD rise": f"{rises[own].mean():.3f} ± {rises[own].sem():.3f}",
            "lowest coverage": less.coverage[own].groupby("set").mean().min(),
            **{case: f"{np.exp(logs[case].mean()):.2f}, {rises[case].mean():+.2f}" for case in HARD},
        }
    return pd.DataFrame(rows).T.rename_axis("without")


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument("--ablate", action="store_true", help="take out one ingredient at a time")
    options = parser.parse_args()
    cases: Cases = {name: partial(hide_segments, frame) for name, frame in named_sets(options.csv)}
    if options.ablate:
        publish("ablation", ablation(cases, options.splits))
        return
    table = measure(cases, options.splits, aligned).join(measure(cases, options.splits, separate))
    table = table.groupby("set", sort=False).mean()
    publish("gaps", table.assign(ratio=table.SMSE / table["SMSE, a GP each"]))


if __name__ == "__main__":
    main()
