"""Us beside the peers, on the same data and threads: time, peak memory and accuracy.

Usage: python -m benchmarks.peers [CSV ...] [--device cuda] [--only PEER ...] [--budget SECONDS] [--pool]

A CSV file may also have the columns
- group: series of one shape. The peers and register align each group on its own, and only pairs within a group are
  scored.
- split: "test" marks the rows that predictors must predict. Without it, a segment of each series is hidden.
- t or warp_true: the true common clock.

Each row is measured in a process of its own, after a run on a few short series. Its peak memory includes the imports,
and leaves out any worker processes. The aligning peers have no GPU path and stay on the CPU. A predictor that
spends its budget is scored as it stands, and its ratio of times is a lower bound, marked "over".
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import pandas as pd
import torch

from amtgp.datasets import two_shapes
from benchmarks import peer_aligners as aligners
from benchmarks import peer_predictors as predictors
from benchmarks.common import isolated, output, publish, timed
from benchmarks.peer_predictors import Stop
from benchmarks.series import arguments, family, hide_segments, named_sets

SAME_ACCURACY = 1.1  # The textbook model has our accuracy when its SMSE is within this factor of ours.
SMALL = family("two peaks", series=4, points=20)


class Peer(NamedTuple):
    """``limit`` is the most rows that it gets unless ``--only`` names it."""

    job: str
    package: str
    work: Callable[..., Any]
    limit: int


# Each library has its defaults, and the settings that did best in trials: quick ones that lose little, or for noise.
PEERS = {
    "fdasrsf": Peer("align", "fdasrsf", aligners.elastic, 20_000),
    "fdasrsf-quick": Peer("align", "fdasrsf", partial(aligners.elastic, grid_dim=3, MaxItr=1), 100_000),
    "fdasrsf-smooth": Peer("align", "fdasrsf", partial(aligners.elastic, smoothing=5, grid_dim=5, MaxItr=3), 20_000),
    "dba": Peer("align", "tslearn", aligners.dba, 1_000_000),
    "dba-quick": Peer("align", "tslearn", partial(aligners.dba, max_iter=3), 1_000_000),
    "multitask": Peer("predict", "botorch", predictors.multitask, 1_000),
    "multitask-quick": Peer("predict", "botorch", partial(predictors.multitask, rank=2, maxiter=25), 1_000),
    "textbook": Peer("predict", "torch", predictors.textbook, 1_000),
}


def align(work: Callable[..., Any], frame: pd.DataFrame, device: str) -> dict[str, float]:
    work(SMALL, device)
    clock, seconds = timed(work, frame, device)
    return {"seconds": seconds, **aligners.accuracy(frame, clock)}


def predict(work: Callable[..., Any], frame: pd.DataFrame, device: str, stop: Stop) -> dict[str, float]:
    hidden = frame.split == "test" if "split" in frame else None
    train, test = hide_segments(frame, 0) if hidden is None else (frame[~hidden], frame[hidden])
    work(*hide_segments(SMALL, 0), device, Stop(1))
    torch.manual_seed(0)
    return work(train, test, device, stop)


# For each job, how it is measured, and our ways to do it. Times are compared with the first.
JOBS = {
    "align": (align, {"amtgp.register": aligners.our_points, "amtgp.fit": aligners.ours}),
    "predict": (predict, {"amtgp.fit": predictors.ours}),
}


def sets(paths: list[Path]) -> Iterator[tuple[str, pd.DataFrame]]:
    if paths:
        yield from ((name, frame.rename(columns={"warp_true": "t"})) for name, frame in named_sets(paths))
        return
    frame = two_shapes(points=50).rename(columns={"shape": "group"})
    yield "two shapes", frame.assign(split=frame.hidden.map({True: "test", False: "train"}))
    yield "beats", family("beats", series=12, points=200)


def compare(job: str, frame: pd.DataFrame, peers: dict[str, Peer], options: argparse.Namespace) -> pd.DataFrame:
    """A row for each of our ways, and for each of the ``peers``."""
    (measure, ours), rows = JOBS[job], {}
    for name, work in (ours | {name: peer.work for name, peer in peers.items()}).items():
        goal = SAME_ACCURACY * rows.get("amtgp.fit", {}).get("SMSE", 0)
        stop = [Stop(options.budget, goal)] if job == "predict" else []
        row, peak = isolated(measure, work, frame, options.device, *stop)
        seconds = row.pop("seconds")
        ratio = seconds / next(iter(rows.values()))["seconds"] if rows else 1.0
        bound = "over " if row.pop("unfinished", False) else ""
        rows[name] = {"seconds": seconds, "time over ours": f"{bound}{ratio:.3g}", "peak GiB": peak, **row}
        print(f"  {job}, {name}: {seconds:.3g} s", flush=True)
    return pd.DataFrame.from_dict(rows, orient="index")


def figure(tables: dict[tuple[str, str], pd.DataFrame]) -> plt.Figure:
    """A row of bars for each job and set."""
    page, grid = plt.subplots(len(tables), 3, figsize=(12, 2.3 * len(tables)), squeeze=False, layout="constrained")
    for axes, ((job, name), table) in zip(grid, tables.items(), strict=True):
        error = next(column for column in ("SMSE", "matching error", "peak spread") if column in table)
        unfinished = table["time over ours"].str.startswith("over")
        labels = [f"{method} (unfinished)" if cut else method for method, cut in unfinished.items()]
        for ax, column in zip(axes, ("seconds", "peak GiB", error), strict=True):
            bars = ax.barh(labels, table[column], color=["0.7" if key in PEERS else "C0" for key in table.index])
            ax.bar_label(bars, fmt="%.3g", padding=2)
            ax.set(title=f"{name}, {job}: {column}", xlim=(0, 1.2 * table[column].max()))
            ax.tick_params(labelleft=column == "seconds")
            ax.invert_yaxis()
    page.suptitle("Shorter is better")
    return page


def main() -> None:
    parser = arguments(__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", nargs="+", choices=PEERS, help="these peers, whatever the size of the data")
    parser.add_argument("--budget", type=float, default=60, help="seconds of training for each predicting peer")
    parser.add_argument("--pool", action="store_true", help="ignore the column group: the series have one shape")
    options = parser.parse_args()
    wanted = {name: PEERS[name] for name in options.only or PEERS}
    installed = {name: peer for name, peer in wanted.items() if find_spec(peer.package)}
    packages = {peer.package for peer in installed.values()}
    if missing := {peer.package for peer in wanted.values()} - packages:
        print(f"Not installed, so left out: {', '.join(sorted(missing))}")
    tables = {}
    for name, frame in sets(options.csv):
        frame = frame.drop(columns="group", errors="ignore") if options.pool else frame
        able = {key: peer for key, peer in installed.items() if options.only or len(frame) <= peer.limit}
        print(f"{name}: {frame.task.nunique():,} series, {len(frame):,} rows")
        if slow := [key for key in installed if key not in able]:
            print(f"  too slow at this size, unless named by --only: {', '.join(slow)}")
        for job in JOBS:
            if peers := {key: peer for key, peer in able.items() if peer.job == job}:
                tables[job, name] = compare(job, frame, peers, options)
    if not tables:
        parser.exit(1, "No peer could run.\n")
    card = torch.cuda.get_device_name(options.device) if options.device.startswith("cuda") else options.device
    idle = isolated(int)[1]
    for job in JOBS:
        if parts := {name: table for (kind, name), table in tables.items() if kind == job}:
            table = pd.concat(parts, names=["set", f"method, on {card}"])
            table.insert(3, "GiB over an idle process", table["peak GiB"] - idle)
            publish(f"peers_{job}", table, *sorted(packages - {"torch"}))
    figure(tables).savefig(output("peers.png"), dpi=100)


if __name__ == "__main__":
    main()
