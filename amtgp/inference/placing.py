"""Place series against the shared parts: find the plausible warps of each clock, and weigh them."""

from typing import NamedTuple

import torch
from torch import Tensor

from amtgp.data.collection import Batch
from amtgp.inference import newton, outliers, search
from amtgp.inference.newton import Problem, Trial
from amtgp.inference.shared import Shared
from amtgp.inference.whitening import Whitener
from fpdgp.gaussian import log_volume

MODES = 4  # Kept for a clock, at most.
STEPS = 12  # Of Gauss-Newton, at most.
SETTLED = 1.0  # A mode is found when the next step promises less than this, in nats.
HOPELESS = 12.0  # A candidate is dropped if it would be so far behind the best
OPTIMISM = 1.5  # after gaining so many times what its next step promises.
ASTRAY = 2.0  # A start is dropped at once if it is further behind still, by so many nats a point.
DISTINCT = 16.0  # Modes closer than this squared distance, in standard deviations, are one.
RESCALED = 0.5  # A clock climbs again if the log of a series' scale has moved by more than this.
NEGLIGIBLE = 1e-4  # Modes of less weight are dropped.


class Placement(NamedTuple):
    """The modes of each clock, ``clocks x MODES x inducing``, likeliest first, and their weights; zero if unused."""

    modes: Tensor
    weights: Tensor


class Candidates(NamedTuple):
    """Warps on their way to a mode, one a row.

    Attributes:
        owners: the clock.
        u: the drift's inducing values.
        energy: as in ``Trial``.
        squares: the result of ``log_mean_square``.
        factor: as in ``Laplace``, and so are the last two.
    """

    owners: Tensor
    u: Tensor
    energy: Tensor
    squares: Tensor
    factor: Tensor
    step: Tensor
    gain: Tensor

    @classmethod
    def at(cls, shared: Shared, part: Problem, trial: Trial, owners: Tensor) -> "Candidates":
        """From a trial with a row for each of ``owners``."""
        squares = newton.log_mean_square(shared, part, trial)
        return cls(owners, trial.u[0], trial.energy[0], squares, *newton.linearise(shared, part, trial)[:3])

    def take(self, rows: Tensor) -> "Candidates":
        """Some of them."""
        return Candidates(*(field[rows] for field in self))

    def cost(self) -> Tensor:
        """The negative log mass of each, by Laplace's approximation."""
        return self.energy + log_volume(self.factor)

    def ranked(self) -> Tensor:
        """For each clock its rows, likeliest first, padded with -1."""
        order = self.cost().argsort(stable=True)
        order, counts = order[self.owners[order].argsort(stable=True)], self.owners.bincount()
        places = torch.arange(max(MODES, search.PROPOSALS + 2), device=order.device)
        rows = order[((counts.cumsum(0) - counts)[:, None] + places).clamp_max(len(order) - 1)]
        return rows.where(places < counts[:, None], -1)


def place(shared: Shared, batch: Batch, incumbent: Tensor | None = None) -> tuple[Problem, Trial, Placement]:
    """Place a batch. ``incumbent`` holds inducing values that are already known to be good.

    Also returns the batch with its scales and outliers, and its series under their likeliest warps.
    """
    problem = Problem(batch, Whitener.of(batch, shared.residual_parameters), batch.x.new_ones(batch.x.shape[:-1]))
    problem, placement = _find_modes(shared, problem, incumbent)
    trial = newton.evaluate(shared, problem, placement.modes[None, :, 0])
    wild = outliers.reconsider(shared, problem, trial)
    changed = (wild != batch.wild).flatten(1).any(1).nonzero()[:, 0]
    if len(changed):
        problem = problem._replace(batch=batch._replace(wild=wild))
        some = problem.batch.take(changed)
        part = Problem(some, Whitener.of(some, shared.residual_parameters), torch.ones_like(problem.scale[changed]))
        part, again = _find_modes(shared, part, placement.modes[changed, 0])
        olds, news = (*problem.whitener[1:], problem.scale, *placement), (*part.whitener[1:], part.scale, *again)
        for old, new in zip(olds, news, strict=True):
            old[changed] = new
        trial = newton.evaluate(shared, problem, placement.modes[None, :, 0])
    return problem, trial, placement


def likeliest(shared: Shared, problem: Problem, incumbent: Tensor, steps: int) -> Tensor:
    """The best inducing values that a short search finds."""
    found = _climb(shared, problem, *_starts(shared, problem.batch, incumbent), steps)
    return found.u[found.ranked()[:, 0]]


def _find_modes(shared: Shared, problem: Problem, incumbent: Tensor | None) -> tuple[Problem, Placement]:
    found = _climb(shared, problem, *_starts(shared, problem.batch, incumbent), STEPS)
    scale = newton.pooled_scale(shared, problem.batch, found.squares[found.ranked()[:, 0]])
    again = ((scale / problem.scale).log().abs().flatten(1).amax(1) > RESCALED)[found.owners]
    problem = problem._replace(scale=scale)
    if again.any():
        better = _climb(shared, problem, found.u[again], found.owners[again], STEPS)
        found = Candidates(*(torch.cat(both) for both in zip(found.take(~again), better, strict=True)))
    return problem, _weigh(shared, found)


def _starts(shared: Shared, batch: Batch, incumbent: Tensor | None) -> tuple[Tensor, Tensor]:
    """The prior's mode, what the search proposes, and the incumbent; and the clock of each."""
    clocks, none = torch.arange(len(batch.x), device=batch.x.device), batch.anchors[:, :0]
    starts = [(search.anchored(shared.drift, batch.anchors, shared.landmarks, none, none, none), clocks)]
    if shared.drift.size:
        starts += [search.proposals(shared, batch)] + ([] if incumbent is None else [(incumbent, clocks)])
    u, owners = zip(*starts, strict=True)
    return torch.cat(u), torch.cat(owners)


def _climb(shared: Shared, problem: Problem, u: Tensor, owners: Tensor, steps: int) -> Candidates:
    """Gauss-Newton steps from every start, dropping those that fall behind. Work goes only to those still moving."""
    part = problem.take(owners)
    trial = newton.evaluate(shared, part, u[None])
    behind = trial.energy[0] - _least(problem, owners, trial.energy[0]) - HOPELESS
    if len(kept := (behind <= ASTRAY * part.batch.used.sum((1, 2, 3))).nonzero()[:, 0]) < len(owners):
        owners, part, trial = owners[kept], part.take(kept), trial.take(kept)
    found = Candidates.at(shared, part, trial, owners)
    reach = torch.ones_like(found.energy)
    for _ in range(steps):
        promise = found.gain * reach
        kept = (found.energy - OPTIMISM * promise <= _least(problem, found.owners, found.energy) + HOPELESS).nonzero()[
            :, 0
        ]
        found, reach = found.take(kept), reach[kept]
        rows = (promise[kept] > SETTLED).nonzero()[:, 0]
        if not len(rows):
            break
        part, moves = problem.take(found.owners[rows]), reach[rows, None] * (found.step[rows] @ shared.drift.root.T)
        trial = newton.evaluate(shared, part, (found.u[rows] + moves)[None])
        fall = found.energy[rows] - trial.energy[0]
        accepted = fall > 0
        reach[rows] = newton.adapted(reach[rows], accepted)
        # Where the quadratic kept its promise, the mode is reached and that quadratic still serves.
        arrived = accepted & ((fall - found.gain[rows]).abs() < SETTLED)
        done = rows[arrived]
        found.u[done], found.energy[done], found.gain[done] = trial.u[0, arrived], trial.energy[0, arrived], 0
        if len(taken := (accepted & ~arrived).nonzero()[:, 0]):
            if len(taken) < len(rows):
                rows, part, trial = rows[taken], part.take(taken), trial.take(taken)
            for old, new in zip(found, Candidates.at(shared, part, trial, found.owners[rows]), strict=True):
                old[rows] = new
    return found


def _least(problem: Problem, owners: Tensor, energy: Tensor) -> Tensor:
    """For each candidate, the least energy on its clock."""
    return torch.full_like(problem.scale[:, 0, 0], torch.inf).scatter_reduce_(0, owners, energy, "amin")[owners]


def _weigh(shared: Shared, found: Candidates) -> Placement:
    """The distinct modes of each clock, and their shares of the posterior."""
    rows = found.ranked()
    v = shared.drift.whiten(found.u)[rows]
    distances = ((v.unsqueeze(1) - v.unsqueeze(2)) @ found.factor[rows]).square().sum(-1)
    repeated = (distances < DISTINCT).triu(1).any(1)
    weights = (-found.cost()[rows]).where((rows >= 0) & ~repeated, -torch.inf).softmax(1)
    weights, order = (part[:, :MODES] for part in weights.sort(dim=1, descending=True, stable=True))
    weights = weights * (weights > NEGLIGIBLE)
    if shared.settings.warp == "map":
        weights[:, 1:] = 0
    modes = found.u[rows.gather(1, order)] * (weights > 0).unsqueeze(-1)
    return Placement(modes, weights / weights.sum(1, keepdim=True))
