"""Whether the warps and the latent positions mean something, with nothing hidden."""

import numpy as np
import pandas as pd

import amtgp
from benchmarks.common import publish
from benchmarks.peer_aligners import matching_error, our_points
from benchmarks.series import arguments, named_sets

INNER = (0.15, 0.85)  # The part of a generated series that every other one covers.
SAME_PEAK = 0.4  # A peak further than this share of the time range from the median is another one.


def peaks(frame: pd.DataFrame, result: amtgp.Result) -> dict[str, float]:
    """The spread of the time of each series' highest point, on the common clock over that on its own.

    It is the mean distance from the median, over the series whose highest point is the same peak as in most.
    """
    top = frame.loc[frame.groupby("task").y.idxmax()]
    times = pd.DataFrame({"own": top.x, "common": result.warp(top.x, top.task).mean})
    times = times[(times.own - times.own.median()).abs() < SAME_PEAK * np.ptp(frame.x)]
    spread = (times - times.median()).abs().mean()
    return {"spread of peaks": spread.common / spread.own if spread.own else np.nan}


def neighbours(frame: pd.DataFrame, result: amtgp.Result) -> dict[str, float]:
    """The share of series whose nearest neighbour in the latent space is of their own group."""
    groups, positions = frame.groupby("task").group.first()[result.tasks].to_numpy(), result.latent().mean
    distances = np.linalg.norm(positions[:, None] - positions, axis=-1) + np.diag(np.full(len(groups), np.inf))
    return {"neighbours alike": np.mean(groups[distances.argmin(1)] == groups)}


def matches(frame: pd.DataFrame, result: amtgp.Result) -> dict[str, float]:
    """The error and the 95% coverage of the times in the next series that match those of each."""
    series, errors, covered = [own for _, own in frame.groupby("task")], [], []
    for own, other in zip(series, series[1:] + series[:1], strict=True):
        own = own[own.x.between(*INNER) & own.t.between(other.t.min(), other.t.max())]
        true = np.interp(own.t, other.t, other.x)
        matched = result.match(own.x, own.task, to=other.task.iloc[0])
        lower, upper = matched.interval(0.95)
        errors.extend(matched.mean - true)
        covered.extend((lower <= true) & (true <= upper))
    return {"matching error": np.sqrt(np.mean(np.square(errors))), "coverage": np.mean(covered)}


def main() -> None:
    rows = {}
    for name, frame in named_sets(arguments(__doc__).parse_args().csv):
        result = amtgp.fit("x", "y", task="task", data=frame, progress=False)
        rows[name] = peaks(frame, result)
        if "t" in frame:
            fitted = result.warp(frame.x, frame.task).mean
            errors = {"fit": matching_error(frame, fitted), "register": matching_error(frame, our_points(frame, "cpu"))}
            rows[name] |= {f"all pairs, {call}": error for call, error in errors.items()}
        for column, measure in {"group": neighbours, "t": matches}.items():
            rows[name] |= measure(frame, result) if column in frame else {}
    publish("clocks", pd.DataFrame(rows).T.rename_axis("set"))


if __name__ == "__main__":
    main()
