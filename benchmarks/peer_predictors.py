"""The predictors. Each takes training rows and test rows, and predicts the test rows' y."""

import time
from typing import Any

import pandas as pd
import torch

import amtgp
from benchmarks.baselines.parts import Units, marginals
from benchmarks.baselines.textbook import TextbookAMTGP
from benchmarks.common import timed
from benchmarks.series import scores
from fpdgp.prediction import Prediction

CHECK = 10  # Iterations of the textbook model between looks at the test rows.


def ours(train: pd.DataFrame, test: pd.DataFrame, device: str = "cpu", **options: Any) -> Prediction:
    result = amtgp.fit("x", "y", task="task", data=train, device=device, progress=False, **options)
    prediction = result.predict(test.x.to_numpy(), test.task.to_numpy())
    prediction.mean  # noqa: B018  It is lazy, and this belongs in the time.
    return prediction


def multitask(train: pd.DataFrame, test: pd.DataFrame, device: str, rank: int | None = None) -> Prediction:
    """BoTorch's model and its usual fit, on x in [0, 1]. By default the covariance between tasks has full rank."""
    from botorch.fit import fit_gpytorch_mll
    from botorch.models import MultiTaskGP
    from gpytorch.mlls import ExactMarginalLogLikelihood

    units = Units(train, device)

    def inputs(rows: pd.DataFrame) -> torch.Tensor:
        x = torch.tensor(((rows.x - units.low) / units.width).to_numpy(), device=device)
        return torch.stack([x, units.places(rows)[0].double()], 1)

    y = torch.tensor(train.y.to_numpy(), device=device)[:, None]
    model = MultiTaskGP(inputs(train), y, task_feature=-1, rank=rank)
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    with torch.no_grad():
        posterior = model.posterior(inputs(test), observation_noise=True)
        return marginals(posterior.mean.T, posterior.variance.T)


def textbook(train: pd.DataFrame, test: pd.DataFrame, device: str, goal: float, budget: float) -> dict[str, float]:
    """Train until the SMSE is down to ``goal``, or for ``budget`` seconds, and give the best scores seen.

    In its favour, the test rows decide when it stops, and its predictions are not timed.
    """
    model, seconds = timed(TextbookAMTGP, train, device)
    checks, start = [], time.perf_counter() - seconds
    for iteration, _ in enumerate(model.iterate(), 1):
        seconds = time.perf_counter() - start
        if iteration % CHECK == 0 or seconds > budget:
            checks.append(scores(model.predict(test), test.y))
            if checks[-1]["SMSE"] <= goal or seconds > budget:
                break
            start = time.perf_counter() - seconds
    best = min(checks, key=lambda row: row["SMSE"])
    return {"seconds": seconds, "unfinished": best["SMSE"] > goal, **best}
