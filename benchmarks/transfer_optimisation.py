"""Bayesian optimisation of Hartmann's function of three inputs, with and without a source.

Usage: python -m benchmarks.transfer_optimisation [--seeds 20]
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial

import pandas as pd
import torch
from botorch import fit_gpytorch_mll
from botorch.acquisition import LogExpectedImprovement
from botorch.exceptions import OptimizationWarning
from botorch.models import SingleTaskGP
from botorch.models.model import Model
from botorch.optim import optimize_acqf
from botorch.test_functions import Hartmann
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch import Tensor

from benchmarks.common import output, publish, timed
from fpdgp.botorch import TransferGP

REGRETS = (0.5, 0.2, 0.1, 0.05)  # The function ranges from 0 to 3.86.
START, BUDGET = 3, 50  # Random evaluations, and all evaluations.
SOURCE_POINTS, NOISE = 60, 0.01
BOUNDS = torch.tensor([[0.0] * 3, [1.0] * 3], dtype=torch.float64)
HARTMANN = Hartmann(dim=3, negate=True)


def peaks(x: Tensor, heights: Tensor) -> Tensor:
    """Hartmann's four peaks, with other heights. The third is the highest."""
    return (heights * (-(HARTMANN.A * (x[..., None, :] - 1e-4 * HARTMANN.P).square()).sum(-1)).exp()).sum(-1)


def source_functions() -> dict[str, Callable[[Tensor], Tensor]]:
    """Hartmann's function with each height changed by some 15% and each input shifted; then two that mislead."""
    heights = HARTMANN.ALPHA * (1 + 0.15 * torch.randn(4, dtype=torch.float64))
    shift = 0.03 * torch.randn(3, dtype=torch.float64)
    return {
        "related": lambda x: peaks(x + shift, heights),
        "mirrored": lambda x: peaks(1 - x, heights),
        "best peak missing": lambda x: peaks(x + shift, heights * heights.new_tensor([1, 1, 0, 1])),
    }


def fitted[Fitted: Model](model: Fitted) -> Fitted:
    """``model``, after BoTorch's usual fit."""
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return model


def noisy(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Observations, as a column."""
    return (function(x) + NOISE * torch.randn(len(x), dtype=x.dtype))[:, None]


def evaluations(make: Callable[[Tensor, Tensor], Model], x: Tensor) -> list[int]:
    """How many evaluations, those at ``x`` included, reach each regret; the budget if none does."""
    y = noisy(HARTMANN, x)
    while len(x) < BUDGET and HARTMANN.optimal_value - HARTMANN(x).max() > REGRETS[-1]:
        improvement = LogExpectedImprovement(fitted(make(x, y)), best_f=y.max())
        new, _ = optimize_acqf(improvement, BOUNDS, q=1, num_restarts=4, raw_samples=256, options={"maxiter": 30})
        x, y = torch.cat([x, new]), torch.cat([y, noisy(HARTMANN, new)])
    regrets = HARTMANN.optimal_value - HARTMANN(x).cummax(0).values
    return [min(BUDGET, 1 + int((regrets > regret).sum())) for regret in REGRETS]


def trial(seed: int) -> list[dict]:
    """Every arm from the same start. Each source is a ``SingleTaskGP`` in other units than the target's."""
    torch.manual_seed(seed)
    start, known = torch.rand(START + SOURCE_POINTS, 3, dtype=torch.float64).tensor_split([START])
    arms: dict[str, Callable[[Tensor, Tensor], Model]] = {"none (SingleTaskGP)": SingleTaskGP}
    for name, function in source_functions().items():
        arms[name] = partial(TransferGP, source=fitted(SingleTaskGP(known, 40 * noisy(function, known) - 100)))
    rows = []
    for name, make in arms.items():
        torch.manual_seed(seed)
        counts, seconds = timed(evaluations, make, start)
        rows.append({"seed": seed, "source": name, "seconds": seconds} | dict(zip(REGRETS, counts, strict=True)))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    warnings.simplefilter("ignore", OptimizationWarning)
    rows = pd.DataFrame([row for seed in range(parser.parse_args().seeds) for row in trial(seed)])
    rows.to_csv(output("transfer_optimisation.csv"), index=False)
    groups = rows.groupby("source", sort=False)
    means, errors, table = groups[list(REGRETS)].mean(), groups[list(REGRETS)].sem(), pd.DataFrame()
    for regret, mean in means.items():
        cells = pd.concat([mean, errors[regret], mean / mean.iloc[0]], axis=1)
        table[f"regret {regret}"] = cells.apply(lambda cell: "{:.1f} ± {:.1f} ({:.2f})".format(*cell), axis=1)
    table["seconds a step"] = groups.seconds.sum() / (groups[REGRETS[-1]].sum() - START * groups.size())
    publish("transfer_optimisation", table, "botorch")


if __name__ == "__main__":
    main()
