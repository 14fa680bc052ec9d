"""The predictors. Each takes training rows and test rows, and gives its seconds and its scores on the test rows."""

import time
from typing import Any, NamedTuple

import pandas as pd
import torch

import amtgp
from benchmarks.baselines.parts import Units, marginals
from benchmarks.baselines.textbook import TextbookAMTGP
from benchmarks.common import timed
from benchmarks.series import scores
from fpdgp.prediction import Prediction

CHECK = 10  # Iterations of the textbook model between looks at the test rows.


class Stop(NamedTuple):
    """The seconds that a peer may train for, and the SMSE at which the textbook model has done enough."""

    budget: float
    goal: float = 0.0


def fit_predict(train: pd.DataFrame, test: pd.DataFrame, **options: Any) -> Prediction:
    result = amtgp.fit("x", "y", task="task", data=train, progress=False, **options)
    prediction = result.predict(test.x.to_numpy(), test.task.to_numpy())
    prediction.mean  # noqa: B018  It is lazy, and this belongs in the time.
    return prediction


def ours(train: pd.DataFrame, test: pd.DataFrame, device: str, stop: Stop) -> dict[str, float]:
    """It stops by itself."""
    prediction, seconds = timed(fit_predict, train, test, device=device)
    return {"seconds": seconds, **scores(prediction, test.y)}


def multitask(
    train: pd.DataFrame, test: pd.DataFrame, device: str, stop: Stop, rank: int | None = None, **options: Any
) -> dict[str, float]:
    """BoTorch's model and its usual fit, on x in [0, 1]. The options go to L-BFGS."""
    from botorch.fit import fit_gpytorch_mll
    from botorch.models import MultiTaskGP
    from gpytorch.mlls import ExactMarginalLogLikelihood

    units, start = Units(train, device), time.perf_counter()

    def inputs(rows: pd.DataFrame) -> torch.Tensor:
        x = torch.tensor(((rows.x - units.low) / units.width).to_numpy(), device=device)
        return torch.stack([x, units.places(rows)[0].double()], 1)

    y = torch.tensor(train.y.to_numpy(), device=device)[:, None]
    model = MultiTaskGP(inputs(train), y, task_feature=-1, rank=rank)
    limits = {"timeout_sec": stop.budget, "options": options}
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model), optimizer_kwargs=limits)
    unfinished = time.perf_counter() - start > stop.budget
    with torch.no_grad():
        posterior = model.posterior(inputs(test), observation_noise=True)
        prediction = marginals(posterior.mean.T, posterior.variance.T)
    return {"seconds": time.perf_counter() - start, "unfinished": unfinished, **scores(prediction, test.y)}


def textbook(train: pd.DataFrame, test: pd.DataFrame, device: str, stop: Stop) -> dict[str, float]:
    """Train until the SMSE is down to the goal or the budget is spent, and give the best scores seen.

    In its favour, the test rows decide when it stops, and its predictions are not timed.
    """
    model, seconds = timed(TextbookAMTGP, train, device)
    checks, start = [], time.perf_counter() - seconds
    for iteration, _ in enumerate(model.iterate(), 1):
        seconds = time.perf_counter() - start
        if iteration % CHECK == 0 or seconds > stop.budget:
            checks.append(scores(model.predict(test), test.y))
            if checks[-1]["SMSE"] <= stop.goal or seconds > stop.budget:
                break
            start = time.perf_counter() - seconds
    best = min(checks, key=lambda row: row["SMSE"])
    return {"seconds": seconds, "unfinished": best["SMSE"] > stop.goal, **best}
