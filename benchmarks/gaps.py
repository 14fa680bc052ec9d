"""Fill a hidden fifth of every series: the defaults against a GP each, or against themselves less one part."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import pandas as pd

import amtgp
import fpdgp
from amtgp.inference import calibration, clusters, factors, learning, matching, placing, race
from benchmarks.common import publish, timed
from benchmarks.series import arguments, geometric_mean, hide_segments, named_sets, scores

NEVER = 10**6
type Patch = tuple[Any, str, Any]  # A module, one of its constants, and the value that turns an ingredient off.
ABLATIONS: dict[str, tuple[dict[str, Any], list[Patch]]] = {
    "the warps": ({"warp": "none"}, []),
    "the warps' uncertainty": ({"warp": "map"}, []),
    "the fast bends": ({"stiffness": "smooth"}, []),
    "the search for shifts": ({}, [(matching, "MOST_SHIFT", 0)]),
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


@contextmanager
def patched(patches: list[Patch]) -> Iterator[None]:
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        yield


def aligned(frame: pd.DataFrame, split: int, **options: Any) -> dict[str, float]:
    train, test = hide_segments(frame, split)
    result, seconds = timed(amtgp.fit, "x", "y", task="task", data=train, progress=False, **options)
    return scores(result.predict(test.x, test.task), test.y) | {"seconds": seconds}


def separate(frame: pd.DataFrame, split: int) -> dict[str, float]:
    train, test = hide_segments(frame, split)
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


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument("--ablate", action="store_true", help="also take out one ingredient at a time")
    options = parser.parse_args()
    sets = dict(named_sets(options.csv))

    def averaged(method: Any, **settings: Any) -> pd.DataFrame:
        rows = {
            name: pd.DataFrame([method(frame, split, **settings) for split in range(options.splits)]).mean()
            for name, frame in sets.items()
        }
        return pd.DataFrame(rows).T.rename_axis("set")

    whole = averaged(aligned)
    if not options.ablate:
        table = whole.join(averaged(separate))
        publish("gaps", table.assign(ratio=table.SMSE / table["SMSE, a GP each"]))
        return
    rows = {}
    for name, (settings, patches) in ABLATIONS.items():
        with patched(patches):
            less = averaged(aligned, **settings)
        rows[name] = {
            "SMSE ratio, geometric mean": geometric_mean(less.SMSE / whole.SMSE),
            "worst set": (less.SMSE / whole.SMSE).max(),
            "NLPD rise, mean": (less.NLPD - whole.NLPD).mean(),
            "lowest coverage": less.coverage.min(),
        }
    rows["nothing"] = dict(zip(rows[name], [1.0, 1.0, 0.0, whole.coverage.min()], strict=True))
    publish("ablation", pd.DataFrame(rows).T.rename_axis("without"))


if __name__ == "__main__":
    main()
