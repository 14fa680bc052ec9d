"""Transfer through a warp, against plain transfer and no transfer, for targets of 15 to 25 points."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

import amtgp
import fpdgp
from benchmarks.common import publish, timed
from benchmarks.series import SHAPES, arguments, clock, named_sets, scores

NOISE = 0.03
type Case = tuple[str, Any, np.ndarray, np.ndarray]  # A name, the source, and all of the target's times and values.


def generated(seed: int) -> Iterator[Case]:
    """A source of 120 noisy points, and a target in other units."""
    generator = np.random.default_rng(seed)
    names = [name for name in SHAPES if name != "beats"]
    shape, other = SHAPES[names[seed % 3]], SHAPES[names[(seed + 1) % 3]]
    xs, x = np.linspace(-0.15, 1.15, 120), np.linspace(0, 1, 200)
    source = fpdgp.fit(xs, shape(xs) + NOISE * generator.normal(size=len(xs)))
    bent = clock(generator, 1.5)(x)
    for name, values in {"another clock": shape(bent), "same clock": shape(x), "unrelated": other(bent)}.items():
        yield name, source, x, 3 + 2 * (values + NOISE * generator.normal(size=len(x)))


def real(name: str, frame: pd.DataFrame, seed: int) -> Iterator[Case]:
    """Two series at random, of one group if the file has groups."""
    generator = np.random.default_rng(seed)
    first = frame[frame.task == generator.choice(frame.task.unique())]
    others = frame[
        (frame.task != first.task.iloc[0]) & (frame.group == first.group.iloc[0] if "group" in frame else True)
    ]
    second = others[others.task == generator.choice(others.task.unique())]
    if len(second) >= 50:
        yield name, fpdgp.fit(first.x, first.y), second.x.to_numpy(), second.y.to_numpy()


def compare(case: Case, seed: int) -> dict[str, Any]:
    name, source, x, y = case
    generator = np.random.default_rng(1000 + seed)
    seen = generator.permutation(len(x)) < generator.integers(15, 26)
    warped, seconds = timed(amtgp.transfer, x[seen], y[seen], source=source)
    fits = {"no transfer": fpdgp.fit(x[seen], y[seen]), "plain": warped.plain, "through a warp": warped}
    found = {method: scores(fit.predict(x[~seen]), y[~seen]) for method, fit in fits.items()}
    errors = {method: score["SMSE"] for method, score in found.items()}
    return {"case": name, **errors, "coverage": found["through a warp"]["coverage"], "seconds": seconds}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--repeats", type=int, default=24)
    options = parser.parse_args()
    sets = list(named_sets(options.csv)) if options.csv else []
    rows = []
    for seed in range(options.repeats):
        cases = [case for name, frame in sets for case in real(name, frame, seed)] if sets else generated(seed)
        rows += [compare(case, seed) for case in cases]
    table = pd.DataFrame(rows).groupby("case", sort=False).mean()
    table.insert(3, "over the better", table["through a warp"] / table[["no transfer", "plain"]].min(axis=1))
    publish("warped_transfer_files" if sets else "warped_transfer", table)


if __name__ == "__main__":
    main()
