"""Is the ODE flow cheaper than the SDE flow? Both do monotone regression, under the same prior and training loop.

The textbook ODE is the published one. Beside ``MonotonicGP``, it shows how much of the gain is the ODE's own.

Usage: python -m benchmarks.flows
"""

import argparse
import math
from collections.abc import Callable
from functools import partial
from statistics import median

import matplotlib.pyplot as plt
import pandas as pd
import torch
from torch import Tensor, nn

import amtgp
from benchmarks.baselines.parts import Drifts, logarithm
from benchmarks.baselines.sde import SDEFlow
from benchmarks.baselines.textbook import ODEFlow
from benchmarks.common import output, publish, timed

POINTS, NOISE = 100, 0.3
SAMPLES, ITERATIONS, RATE = 8, 250, 0.05
CHECK, CHECK_DRAWS, FINAL_DRAWS = 10, 32, 512
SAME_ACCURACY = 1.1  # The goal is this many times the largest of the methods' final errors, so that all can reach it.
FOLD = 1e-4  # A smaller fall, in units of y, may come from the SDE's jitter.
CURVES: dict[str, Callable[[Tensor], Tensor]] = {
    "wavy": lambda x: 0.32 * (10 * x + (10 * x).sin()),
    "logistic": lambda x: 3 * (20 * x - 10).sigmoid(),
    "step": lambda x: 3.0 * (x > 0.8),
}


class Ours(nn.Module):
    """``MonotonicGP`` with its defaults, called as the baselines are."""

    def __init__(self) -> None:
        super().__init__()
        self.model = amtgp.MonotonicGP((0, 1), (0, 1)).double()
        self.kl_divergence = self.model.variational_strategy.kl_divergence

    def forward(self, x: Tensor, samples: int) -> Tensor:
        return self.model.sample(x, samples)


def baseline(kind: type[Drifts], steps: int) -> Drifts:
    """With the kernel and the inducing points that ``MonotonicGP`` has by default."""
    return kind(1, torch.linspace(0, 1, 12), 0.05, 0.2, steps)


METHODS: dict[str, Callable[[], nn.Module]] = {
    "MonotonicGP": Ours,
    "textbook ODE, 9 steps": partial(baseline, ODEFlow, 9),
    "SDE, 9 steps": partial(baseline, SDEFlow, 9),
    "SDE, 20 steps": partial(baseline, SDEFlow, 20),
}


class Regression:
    """A flow, scaled to the range of a noisy curve on [0, 1], and its optimiser."""

    def __init__(self, method: str, curve: str, points: int) -> None:
        torch.manual_seed(0)
        self.x = torch.linspace(0, 1, points, dtype=torch.float64)
        self.truth = CURVES[curve](self.x)
        self.y = self.truth + NOISE * torch.randn_like(self.x)
        self.low, self.high = self.y[: points // 10].mean(), self.y[-(points // 10) :].mean()
        self.flow, self.log_noise = METHODS[method](), logarithm(self.y.std().item() / 2)
        self.optimiser = torch.optim.Adam([*self.flow.parameters(), self.log_noise], RATE)
        self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimiser, ITERATIONS)

    def draws(self, count: int) -> Tensor:
        return self.low + (self.high - self.low) * self.flow(self.x, count).view(count, -1)

    def step(self) -> None:
        self.optimiser.zero_grad()
        likelihood = torch.distributions.Normal(self.draws(SAMPLES), self.log_noise.exp()).log_prob(self.y)
        (self.flow.kl_divergence() - likelihood.mean(0).sum()).backward()
        self.optimiser.step()
        self.schedule.step()

    @torch.no_grad()
    def scores(self, count: int) -> dict[str, float]:
        """Of the draws against the true curve."""
        draws = torch.cat([self.draws(CHECK_DRAWS) for _ in range(count // CHECK_DRAWS)])
        lower, upper = draws.quantile(draws.new_tensor([0.025, 0.975]), 0)
        return {
            "RMSE": (draws.mean(0) - self.truth).square().mean().sqrt().item(),
            "coverage": ((lower <= self.truth) & (self.truth <= upper)).double().mean().item(),
            "share that fold": (draws.diff().amin(1) < -FOLD).double().mean().item(),
        }


def step_times() -> pd.DataFrame:
    """Milliseconds a training step, as the points grow. The first step warms up."""

    def cost(method: str, points: int) -> float:
        regression = Regression(method, "wavy", points)
        return 1000 * median([timed(regression.step)[1] for _ in range(6)][1:])

    columns = {f"ms at {n} points": {method: cost(method, n) for method in METHODS} for n in (30, 100, 300)}
    return pd.DataFrame(columns).rename_axis("method")


def train(method: str, curve: str) -> tuple[pd.Series, dict[str, float]]:
    """The error by the seconds of training, and the final scores."""
    regression, seconds, errors = Regression(method, curve, POINTS), 0.0, {}
    for iteration in range(1, ITERATIONS + 1):
        seconds += timed(regression.step)[1]
        if iteration % CHECK == 0:
            errors[seconds] = regression.scores(CHECK_DRAWS)["RMSE"]
    return pd.Series(errors), {"seconds": seconds, **regression.scores(FINAL_DRAWS)}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    page, axes = plt.subplots(1, len(CURVES), figsize=(12, 3.8), layout="constrained")
    rows = []
    for ax, curve in zip(axes, CURVES, strict=True):
        runs = {method: train(method, curve) for method in METHODS}
        goal = SAME_ACCURACY * max(final["RMSE"] for _, final in runs.values())
        for method, (errors, final) in runs.items():
            reached = min(errors.index[errors <= goal], default=math.nan)
            rows.append({"curve": curve, "method": method, "seconds to equal accuracy": reached, **final})
            ax.plot(errors, label=method)
        ax.axhline(goal, color="0.6", linestyle=":", label="equal accuracy")
        ax.set(title=curve, xscale="log", xlabel="seconds of training", ylabel="RMSE", ylim=(0, None))
    axes[0].legend()
    publish("flows", pd.DataFrame(rows).set_index(["curve", "method"]))
    page.savefig(output("flows.png"), dpi=100)
    publish("flows_step", step_times())  # Last, as the baselines' steps are slower until the allocator has warmed up.


if __name__ == "__main__":
    main()
