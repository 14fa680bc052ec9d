"""Forecast the last 40% of series that were left out of the fit, with and without warps."""

import numpy as np
import pandas as pd

import amtgp
from benchmarks.common import publish
from benchmarks.series import arguments, geometric_mean, named_sets, scores

SEEN = 0.6
FOLDS = 3


def forecast(frame: pd.DataFrame, fold: int, warp: str) -> dict[str, float]:
    """Every third series is new."""
    series = frame.groupby("task", sort=False)
    new, early = series.ngroup() % FOLDS == fold, series.cumcount() < SEEN * series.x.transform("size")
    result = amtgp.fit("x", "y", task="task", data=frame[~new], warp=warp, progress=False)
    future = frame[new & ~early]
    extended = result.extend("x", "y", task="task", data=frame[new & early])
    return scores(extended.predict(future.x, future.task), future.y)


def main() -> None:
    rows = {}
    for name, frame in named_sets(arguments(__doc__).parse_args().csv):
        warped, plain = (
            pd.DataFrame([forecast(frame, fold, warp) for fold in range(FOLDS)]).mean() for warp in ("flow", "none")
        )
        rows[name] = {**warped, "SMSE, no warps": plain.SMSE, "NLPD, no warps": plain.NLPD}
    table = pd.DataFrame(rows).T.rename_axis("set")
    table["ratio"] = table.SMSE / table["SMSE, no warps"]
    table.loc["geometric mean"] = [np.nan] * (table.shape[1] - 1) + [geometric_mean(table.ratio)]
    publish("forecast", table)


if __name__ == "__main__":
    main()
