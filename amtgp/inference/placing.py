"""Place series against the shared parts: find the plausible warps of each clock, and weigh them."""

from typing import NamedTuple

import torch
from torch import Tensor

from amtgp.data.collection import Batch
from amtgp.inference import newton, outliers, search
from amtgp.inference.newton import Problem
from amtgp.inference.shared import Shared
from amtgp.inference.whitening import Whitener

MODES = 4  # Kept for a clock, at most.
STEPS = 10  # Of Gauss-Newton, at most.
SETTLED = 0.3  # A mode is found when a step gains less than this, in nats.
HOPELESS = 12.0  # A candidate this far behind the best, even if it kept gaining, is dropped.
OPTIMISM = 4.0  # "Kept gaining" is so many times its last gain.
DISTINCT = 16.0  # Modes closer than this squared distance, in standard deviations, are one.
TEMPERATURE = 1.0


class Placement(NamedTuple):
    """What is inferred for each clock.

    Attributes:
        modes: ``clocks x MODES x inducing``, the likeliest first.
        weights: ``clocks x MODES``; zero for those that are unused.
        scale: as in ``Problem``.
        wild: as in ``Batch``.
    """

    modes: Tensor
    weights: Tensor
    scale: Tensor
    wild: Tensor


def place(shared: Shared, batch: Batch, incumbent: Tensor | None = None) -> tuple[Problem, Placement]:
    """Place a batch. ``incumbent`` holds inducing values that are already known to be good."""
    problem = Problem(batch, Whitener.of(batch, shared.residual_parameters), batch.x.new_ones(batch.x.shape[:-1]))
    placement = find_modes(shared, problem, incumbent)
    problem = problem._replace(scale=placement.scale)
    wild = outliers.reconsider(shared, problem, newton.evaluate(shared, problem, placement.modes[None, :, 0]))
    changed = (wild != batch.wild).flatten(1).any(1).nonzero()[:, 0]
    if len(changed):
        problem = problem._replace(batch=batch._replace(wild=wild))
        problem.whitener.rows[changed] = Whitener.of(problem.batch.take(changed), shared.residual_parameters).rows
        again = find_modes(shared, problem.take(changed), placement.modes[changed, 0])
        placement = Placement(*(old.index_copy(0, changed, new) for old, new in zip(placement, again, strict=True)))
    return problem._replace(scale=placement.scale), placement


def find_modes(shared: Shared, problem: Problem, incumbent: Tensor | None, steps: int = STEPS) -> Placement:
    """Climb from every promising start, dropping those that fall behind."""
    batch, scale = problem.batch, problem.scale
    u, owners = _starts(shared, batch, incumbent)
    reach, active = u.new_ones(len(u)), torch.ones_like(owners, dtype=torch.bool)
    energy = u.new_zeros(len(u))
    for step in range(steps):
        rows = active.nonzero()[:, 0]
        part = problem._replace(scale=scale).take(owners[rows])
        trial = newton.evaluate(shared, part, u[None, rows])
        laplace = newton.linearise(shared, part, trial)
        u[rows], energy[rows], reach[rows] = newton.advance(shared, part, trial, laplace, reach[rows])
        gain = torch.zeros_like(energy).index_copy_(0, rows, trial.energy[0] - energy[rows])
        promise = torch.zeros_like(energy).index_copy_(0, rows, laplace.gain * reach[rows])
        active = torch.maximum(gain, promise) > SETTLED
        kept = energy - OPTIMISM * gain < _least(energy, owners, len(scale))[owners] + HOPELESS
        u, owners, energy, reach, active = (values[kept] for values in (u, owners, energy, reach, active))
        if not active.any():
            break
    part = problem.take(owners)
    trial = newton.evaluate(shared, part, u[None])
    best = _ranked(trial.energy[0], owners, len(scale))[:, 0]
    scale = newton.pooled_scale(shared, batch, newton.log_mean_square(shared, part, trial)[best])
    part = part._replace(scale=scale[owners])
    trial = newton.evaluate(shared, part, u[None])
    return Placement(*_weigh(shared, trial, newton.linearise(shared, part, trial), owners), scale, batch.wild)


def _starts(shared: Shared, batch: Batch, incumbent: Tensor | None) -> tuple[Tensor, Tensor]:
    clocks, none = torch.arange(len(batch.x), device=batch.x.device), batch.anchors[:, :0]
    starts = [(search.anchored(shared, batch.anchors, none, none, none), clocks)]
    if shared.drift.size:
        starts += [search.proposals(shared, batch)] + ([] if incumbent is None else [(incumbent, clocks)])
    u, owners = zip(*starts, strict=True)
    return torch.cat(u), torch.cat(owners)


def _weigh(shared: Shared, trial: newton.Trial, laplace: newton.Laplace, owners: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct modes of each clock, and their shares of the posterior."""
    costs = trial.energy[0] - laplace.log_volume()
    rows = _ranked(costs, owners, int(owners.max()) + 1)
    v = shared.drift.whiten(trial.u[0])[rows]
    distances = ((v.unsqueeze(1) - v.unsqueeze(2)) @ laplace.factor[rows]).square().sum(-1)
    repeated = (distances < DISTINCT).triu(1).any(1)
    weights = (-costs[rows] / TEMPERATURE).where((rows >= 0) & ~repeated, -torch.inf).softmax(1)
    weights, order = weights.sort(dim=1, descending=True, stable=True)
    weights = weights[:, : 1 if shared.settings.warp == "map" else MODES]
    weights = torch.nn.functional.pad(weights * (weights > 1e-4), (0, MODES - weights.shape[1]))
    return trial.u[0][rows.gather(1, order[:, :MODES])] * (weights > 0).unsqueeze(-1), weights / weights.sum(
        1, keepdim=True
    )


def _least(values: Tensor, owners: Tensor, clocks: int) -> Tensor:
    return values.new_full((clocks,), torch.inf).scatter_reduce_(0, owners, values, "amin")


def _ranked(costs: Tensor, owners: Tensor, clocks: int) -> Tensor:
    """For each clock its rows, cheapest first, padded with -1."""
    order = costs.argsort(stable=True)
    order = order[owners[order].argsort(stable=True)]
    counts = owners.bincount(minlength=clocks)
    places = torch.arange(search.PROPOSALS + 2, device=owners.device)
    rows = order[((counts.cumsum(0) - counts)[:, None] + places).clamp_max(len(order) - 1)]
    return rows.where(places < counts[:, None], -1)
