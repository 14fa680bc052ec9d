"""The cost of transfer: beside ``MultiTaskGP``, at large sizes, and of every public call.

Usage: python -m benchmarks.transfer_cost [peer] [memory] [calls] [--device cuda]
"""

import argparse
import subprocess
import sys
from collections.abc import Callable
from statistics import median
from typing import Any

import pandas as pd
import torch
from botorch.models import MultiTaskGP
from torch import Tensor

import fpdgp
from benchmarks.common import isolated, output, publish, timed
from benchmarks.transfer_methods import FixedGP, Task, observe
from benchmarks.transfer_optimisation import fitted
from benchmarks.transfer_robustness import problem
from fpdgp.botorch import TransferGP
from fpdgp.sklearn import TransferRegressor

DIMENSIONS, TARGET_POINTS, REPEATS = 3, 25, 3
POSED = problem(DIMENSIONS)


def data(function: Callable[[Tensor], Tensor], size: int, seed: int, device: str) -> Task:
    """Noisy values in three dimensions."""
    x, y, noise, _ = observe(function, size, 0.01, torch.Generator().manual_seed(seed), DIMENSIONS)
    return Task(x.to(device), y.to(device), noise, POSED.lengthscale)


def multitask(source: Task, target: Task) -> Callable[[Tensor], Tensor]:
    """BoTorch's model, fitted to the raw data of both tasks, as a function from inputs to the target's mean."""
    x = torch.cat([torch.nn.functional.pad(t.x / 20 + 0.5, (0, 1), value=n) for n, t in enumerate((source, target))])
    model = fitted(MultiTaskGP(x, torch.cat([source.y, target.y])[:, None], task_feature=-1, output_tasks=[1]))
    return lambda x: model.posterior(x / 20 + 0.5).mean[:, 0]


def peer(device: str) -> pd.DataFrame:
    """Seconds and errors as the source grows: medians over three draws of the target."""
    queries, rows = POSED.queries.to(device), []

    def error(mean: Tensor) -> float:
        return (mean.cpu() - POSED.target(POSED.queries)).square().mean().sqrt().item()

    for size in (125, 500, 2000):
        known = data(POSED.related, size, 0, device)
        source, seconds = timed(fpdgp.fit, known.x, known.y)
        row = {"source points": size, "source's own fit, s": seconds}
        source.predict(queries).mean  # noqa: B018  As a source in use, it has factorised its covariance.
        for seed in range(1, REPEATS + 1):
            target = data(POSED.target, TARGET_POINTS, seed, device)
            result, row["target's fit, s"] = timed(fpdgp.fit, target.x, target.y, source=source)
            row["of which asking, s"] = timed(source.belief, target.x, target.x)[1]
            row["RMSE"] = error(result.predict(queries).mean)
            if size <= 500:
                model, row["MultiTaskGP, s"] = timed(multitask, known, target)
                row["MultiTaskGP RMSE"] = error(model(queries))
            rows.append(dict(row))
    table = pd.DataFrame(rows).groupby("source points").median()
    return table.assign(**{"times faster": table["MultiTaskGP, s"] / table["target's fit, s"]})


def large(interface: str, points: int, queries: int, device: str) -> float:
    """Seconds to fit a target to a source of 200 points, and to read the mean and variance at the queries."""
    known, target = data(POSED.related, 200, 0, device), data(POSED.target, points, 1, device)
    source, x = fpdgp.fit(known.x, known.y), data(POSED.target, queries, 2, device).x

    def work() -> None:
        with torch.no_grad():
            if interface == "fit":
                answer = fpdgp.fit(target.x, target.y, source=source).predict(x)
            else:
                answer = fpdgp.FPDTransfer(FixedGP(target).to(device), source)(x)
            (answer.mean + answer.variance).sum().item()

    return timed(work)[1]


def memory(device: str) -> pd.DataFrame:
    """Each large job in a process of its own."""
    jobs = [(interface, *size) for interface in ("fit", "layer") for size in ((TARGET_POINTS, 100_000), (2000, 1000))]
    rows = [(*job, *isolated(large, *job, device)) for job in jobs]
    return pd.DataFrame(rows, columns=["interface", "points", "queries", "seconds", "peak GiB"]).set_index("interface")


def call_times(points: int, queries: int, device: str) -> dict[str, float]:
    """The median seconds of each public call."""
    known, target = data(POSED.related, 200, 0, device), data(POSED.target, points, 1, device)
    (x, y, *_), (at, values, *_) = target, data(POSED.target, queries, 2, device)
    source, path, few = fpdgp.fit(known.x, known.y), output("transfer_cost.safetensors"), at[:500]
    result, model = fpdgp.fit(x, y, source=source), FixedGP(target).to(device).requires_grad_()
    layer, paper = fpdgp.FPDTransfer(model, source), fpdgp.FPDTransfer(model, source, inputs=few, method="original")
    surrogate, regressor = fitted(TransferGP(x, y[:, None], source)), TransferRegressor(source)
    calls: dict[str, Callable[[], Any]] = {
        "fit, no source": lambda: fpdgp.fit(x, y),
        "fit": lambda: fpdgp.fit(x, y, source=source),
        "predict: mean and variance": lambda: result.predict(at).mean,
        "predict: interval": lambda: result.predict(at).interval(),
        "predict: log_prob": lambda: result.predict(at).log_prob(values),
        "predict: 100 draws*": lambda: result.predict(few).sample(100),
        "report": result.report,
        "save": lambda: result.save(path),
        "load": lambda: fpdgp.load(path),
        "tabulate and save*": lambda: fpdgp.tabulate(result, few).save(path),
        "layer, original*": torch.no_grad()(lambda: paper(at).variance),
        "layer, robust": torch.no_grad()(lambda: layer(at).variance),
        "layer: log_evidence and its gradient": lambda: layer.log_evidence().backward(),
        "TransferGP: posterior and its gradient, 10 x 1": lambda: (
            surrogate.posterior(at[:10, None].clone().requires_grad_()).variance.sum().backward()
        ),
        "TransferRegressor: fit and predict": lambda: regressor.fit(x.cpu(), y.cpu()).predict(at.cpu()),
    }
    return {name: median(timed(call)[1] for _ in range(REPEATS)) for name, call in calls.items()}


def calls(device: str) -> pd.DataFrame:
    """Every public call, small and large. Those with a star use at most 500 of the queries as their inputs."""
    sizes = ((TARGET_POINTS, 100), (1000, 10_000))
    table = pd.DataFrame({f"{n:,} points, {m:,} queries, s": call_times(n, m, device) for n, m in sizes})
    code = "import time, torch; start = time.perf_counter(); import fpdgp; print(time.perf_counter() - start)"
    table.loc["import, after torch", table.columns[0]] = float(subprocess.check_output([sys.executable, "-c", code]))
    return table.rename_axis("call")


def main() -> None:
    parts = {part.__name__: part for part in (peer, memory, calls)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=parts)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    for name in options.parts or parts:
        publish(f"transfer_cost_{name}", parts[name](options.device), "botorch")


if __name__ == "__main__":
    main()
