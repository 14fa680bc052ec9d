"""The flow of du = w(u, τ) dτ for a drift w that is tabulated on knots."""

import math

import torch
from torch import Tensor
from torchdiffeq import odeint
from torchdiffeq._impl.rk_common import rk4_alt_step_func

from amtgp.warps.table import WarpTable, spacing

STEP_TIMES_SLOPE = 0.5  # Euler's method folds when this passes 1, and RK4 at about 2.5.
STEPS = (2, 256)  # The fewest and the most that are chosen from the slope.
FIXED_STEP = ("euler", "midpoint", "heun2", "heun3", "rk4")
SOLVERS = (*FIXED_STEP, "adaptive_heun", "fehlberg2", "bosh3", "dopri5", "dopri8")
TOLERANCE = 1e-5  # Of the adaptive solvers, in cells between knots.


def trajectory(knots: Tensor, drift: Tensor, *, solver: str = "rk4", steps: int | None = None) -> WarpTable:
    """Where the flow has carried each knot after each step: values of shape ``(steps + 1) x ... x knots``.

    Args:
        knots: evenly spaced.
        drift: ``... x slices x knots``, at evenly spaced τ from 0 to 1; one slice if it does not vary with τ.
            It is linear between slices and between knots, and constant beyond the knots.
        solver: a method of torchdiffeq.
        steps: by default, enough for the steepest drift.
    """
    width = spacing(knots)
    cells = drift / width  # The solver works in cells, which saves operations at every stage.
    rises = cells.diff(append=cells[..., -1:])
    if steps is None:
        steepest = rises.detach().abs().max().item()
        if not math.isfinite(steepest):
            raise ValueError("the drift is not finite; its parameters have diverged, so lower the learning rate")
        steps = min(max(math.ceil(steepest / STEP_TIMES_SLOPE), STEPS[0]), STEPS[1])
    slices = list(zip(cells.unbind(-2), rises.unbind(-2), strict=True))

    def read(number: int, cell: Tensor, fraction: Tensor) -> Tensor:
        values, rise = slices[number]
        return torch.addcmul(values.gather(-1, cell), rise.gather(-1, cell), fraction)

    def velocity(tau: Tensor | float, position: Tensor, **_: object) -> Tensor:
        position = position.clamp(0, len(knots) - 1)
        where = position.long(), position.frac()
        if len(slices) == 1:
            return read(0, *where)
        place = min(max(tau, 0), 1) * (len(slices) - 1)
        before = min(int(place), len(slices) - 2)
        return torch.lerp(read(before, *where), read(before + 1, *where), place - before)

    start = torch.arange(len(knots), dtype=drift.dtype, device=drift.device).expand_as(slices[0][0])
    if solver == "rk4":  # The steps of odeint, which would read the times back from a GPU at each of them.
        path = [start]
        for step in range(steps):
            path.append(path[-1] + rk4_alt_step_func(velocity, step / steps, 1 / steps, (step + 1) / steps, path[-1]))
        positions = torch.stack(path)
    else:
        taus = torch.linspace(0, 1, steps + 1, dtype=drift.dtype, device=drift.device)
        positions = odeint(velocity, start, taus, method=solver, rtol=TOLERANCE / len(knots), atol=TOLERANCE)
    return WarpTable(knots, torch.addcmul(knots[0], positions, width))


def flow(knots: Tensor, drift: Tensor, *, solver: str = "rk4", steps: int | None = None) -> WarpTable:
    """The warp at τ = 1, increasing whatever the solver did. The arguments are those of ``trajectory``."""
    return WarpTable.increasing(knots, trajectory(knots, drift, solver=solver, steps=steps).values[-1])
