"""How time and memory grow with the data, and what each public call of amtgp costs."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gpytorch
import pandas as pd
import torch

import amtgp
from amtgp.botorch import AlignedGP
from amtgp.sklearn import Aligner
from benchmarks.common import isolated, publish, timed
from benchmarks.series import family, hide_segments, scores

SIZES = [(10, 100), (100, 100), (1000, 100), (10_000, 100), (10, 1000), (10, 10_000), (10, 100_000)]
SCORED = 200_000  # Hidden points, at most.
BATCH = 1024  # Points in a step of a loop of one's own.
EXACT = 1000  # Points in an exact GP.
IMPORT = "import time, torch; start = time.perf_counter(); import amtgp; print(time.perf_counter() - start)"


def grow(series: int, points: int, device: str) -> dict[str, float]:
    train, test = hide_segments(family("waves", series, points, seed=series + points), 0)
    test = test[test.task < max(1, SCORED * series // len(test))]
    result, seconds = timed(amtgp.fit, "x", "y", task="task", data=train, device=device, progress=False)
    found, predicting = timed(scores, result.predict(test.x, test.task), test.y)
    return {"fit, s": seconds, "prediction, µs a point": 1e6 * predicting / len(test), **found}


def calls(series: int, points: int, folder: Path) -> dict[str, Callable[[], Any]]:
    frame, new = family("two peaks", series, points, seed=1), family("two peaks", 100, 100, seed=2)
    x, matrix = frame.x[:points].to_numpy(), frame.y.to_numpy().reshape(series, points)
    result, new = amtgp.fit(x, matrix, progress=False), new.assign(task=new.task + series)
    result.save(folder / "fit")
    inputs, y = torch.tensor(frame[["x", "task"]].to_numpy()), torch.tensor(frame.y.to_numpy())
    surrogate, aligner = AlignedGP(inputs, y[:, None], progress=False), Aligner().fit(matrix)
    model, likelihood = amtgp.AlignedMTGP(series, (0, 1)).double(), gpytorch.likelihoods.GaussianLikelihood().double()
    elbo, rows = gpytorch.mlls.VariationalELBO(likelihood, model, len(y)), torch.randperm(len(y))
    kernel = amtgp.AlignedMultitaskKernel(series, amtgp.FlowWarp(series, (0, 1))).double()

    def fresh() -> amtgp.Result:
        """A result that has no answers at hand."""
        return amtgp.load(folder / "fit")

    def exact_step() -> None:
        prior = gpytorch.distributions.MultivariateNormal(0 * y[:EXACT], kernel(inputs[rows[:EXACT]]))
        likelihood(prior).log_prob(y[rows[:EXACT]]).backward()

    return {
        "fit": lambda: amtgp.fit(x, matrix, progress=False),
        "register, and read all": lambda: amtgp.register(x, matrix).registered(x),
        "save": lambda: result.save(folder / "copy"),
        "load": fresh,
        "predict one series: mean": lambda: fresh().predict(x, 0).mean,
        "predict all: mean": lambda: fresh().predict(x).mean,
        "predict all: interval": lambda: fresh().predict(x).interval(),
        "100 draws of one series": lambda: fresh().draws(100)(x, 0),
        "warp all: mean": lambda: fresh().warp(x).mean,
        "warp all: interval": lambda: fresh().warp(x).interval(),
        "registered: mean": lambda: fresh().registered(x).mean,
        "template": lambda: fresh().template(x).interval(),
        "summary": lambda: repr(fresh()),
        "to_frame": lambda: fresh().to_frame(),
        "extend by 1 series of 100 points": lambda: result.extend("x", "y", task="task", data=new[:100]),
        "extend by 100 such series": lambda: result.extend("x", "y", task="task", data=new),
        "AlignedMTGP: bound and gradient": lambda: elbo(model(inputs[rows[:BATCH]]), y[rows[:BATCH]]).mean().backward(),
        "exact GP: evidence and gradient": exact_step,
        "AlignedGP: posterior and gradient, 10 x 1": lambda: (
            surrogate.posterior(inputs[:10, None].clone().requires_grad_()).mean.sum().backward()
        ),
        "Aligner: transform 10 rows": lambda: aligner.transform(matrix[:10]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="for the table of growth")
    parser.add_argument("--size", type=int, nargs=2, action="append", metavar=("SERIES", "POINTS"))
    options = parser.parse_args()
    rows = {}
    for size in options.size or SIZES:
        found, peak = isolated(grow, *size, options.device)
        rows[tuple(size)] = {"peak GiB": peak, **found}
    publish("growth", pd.DataFrame(rows).T.rename_axis(["series", "points"]))
    if options.size:
        return
    with tempfile.TemporaryDirectory() as folder:
        table = pd.DataFrame(
            {
                f"{series} series of {points}, ms": {
                    name: 1000 * statistics.median(timed(call)[1] for _ in range(3))
                    for name, call in calls(series, points, Path(folder)).items()
                }
                for series, points in [(10, 100), (300, 300)]
            }
        )
    table.loc["import, after torch"] = 1000 * float(subprocess.check_output([sys.executable, "-c", IMPORT]))
    publish("calls", table.rename_axis("call"))


if __name__ == "__main__":
    main()
