"""The posterior of each clock's warp given the shared parts: Gauss-Newton steps and Laplace's approximation.

Given its warp, a series is linear in its latent position, which is therefore integrated out exactly.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from amtgp.data.collection import Batch
from amtgp.inference.draws import Draws
from amtgp.inference.shared import Shared
from amtgp.inference.whitening import Whitener
from amtgp.warps.table import WarpTable
from fpdgp.gaussian import log_volume, root

ANCHOR_PRECISION = 1e8  # Of a landmark's place on the common clock.
REACH_GROWTH, REACH_SHRINKAGE, LEAST_REACH = 2.0, 0.3, 1e-3
TOLERATED = 3.0  # A draw is pulled towards its mode if it costs this many times what the quadratic expects.
HEDGE = 6.0  # The evidence between clusters is divided by this, as it leaves out the error of their shapes and warps.
POOLING = (8.0, 0.25)  # A series' scale is pooled with the others as by so many points, plus this share of its own.
MOST_POOLING = (0.5, 16.0)  # But its log moves by at most the first plus the second over the number of points.
UNPOOLED = 2.5  # A series whose log scale is further out than this is of another kind, and is pooled ever less.


class Problem(NamedTuple):
    """A batch, with ``scale`` (``clocks x members x channels``) multiplying the variance of residual and noise."""

    batch: Batch
    whitener: Whitener
    scale: Tensor

    def take(self, clocks: Tensor) -> "Problem":
        """Some of the clocks; they may repeat."""
        return Problem(self.batch.take(clocks), self.whitener.take(clocks), self.scale[clocks])


class Trial(NamedTuple):
    """The series under some warps. Every field starts with ``draws x clocks``.

    Attributes:
        u: the drift's inducing values.
        path: where each knot is after each step of the flow, ``... x (steps + 1) x knots``; the last is the warp.
        times: the points on the common clock.
        weights: the inverse size of the residual at each point.
        columns: the template's curves and then y, times the weights, whitened.
        latent: the mean of each member's latent position.
        latent_root: the Cholesky factor of its precision.
        energy: the negative log density of the data and the warp, up to a constant.
    """

    u: Tensor
    path: Tensor
    times: Tensor
    weights: Tensor
    columns: Tensor
    latent: Tensor
    latent_root: Tensor
    energy: Tensor

    def take(self, clocks: Tensor) -> "Trial":
        """Some of the clocks."""
        return Trial(*(field[:, clocks] for field in self))

    def draws(self) -> Draws:
        """What the shared parts are learnt from."""
        return Draws(self.times, self.weights, self.latent, torch.cholesky_inverse(self.latent_root))

    def misfit(self) -> Tensor:
        """The whitened residual."""
        return self.columns[..., -1] - (self.columns[..., :-1] @ self.latent[..., None, :, None]).squeeze(-1)


class Laplace(NamedTuple):
    """The quadratic about a warp, in whitened inducing values; one row a clock.

    Attributes:
        factor: the Cholesky factor of the precision.
        step: to the least of the quadratic.
        gain: the fall in energy that the step promises.
        coupling: ``clocks x members x factors x size``, the change in the latent positions with the warp.
    """

    factor: Tensor
    step: Tensor
    gain: Tensor
    coupling: Tensor

    def departures(self, normals: Tensor) -> Tensor:
        """``draws x clocks x size``, from standard normals that broadcast to that shape."""
        columns = normals.expand(-1, len(self.factor), -1).permute(1, 2, 0)
        return torch.linalg.solve_triangular(self.factor.mT, columns, upper=True).permute(2, 0, 1)


def evaluate(shared: Shared, problem: Problem, u: Tensor, marks: Tensor | None = None) -> Trial:
    """The series under the warps of ``draws x clocks x inducing`` values.

    Each is put in its likeliest cluster, or in one drawn by ``marks``, which are ``draws x clocks`` and uniform.
    """
    batch = problem.batch
    path = shared.drift.path(u)
    table = shared.drift.end(path)
    times = table(batch.x.flatten(1)).view(len(u), *batch.x.shape)
    curves, profile = shared.read(shared.spline.taps(times))
    weights = (-profile).exp() * problem.scale.rsqrt().unsqueeze(-1)
    columns = torch.cat([curves, batch.y.expand_as(times).unsqueeze(-1)], -1).mul_(weights.unsqueeze(-1))
    columns = problem.whitener(columns).contiguous()
    pooled = columns.flatten(-3, -2)
    gram = pooled.mT @ pooled
    used = batch.used
    doubt = torch.tensordot(used.sum(-1) / problem.scale, shared.doubt, 1)
    precision, shifts, energies = shared.natural_prior
    factor, shifts = root(gram[..., :-1, :-1] + doubt + precision), gram[..., :-1, -1:] + shifts
    latents = torch.cholesky_solve(shifts, factor)
    heights = 0.5 * (shifts * latents).sum(-2) - energies
    if marks is None:
        cluster = heights.argmax(-1)
    else:
        cluster = ((heights / HEDGE).softmax(-1).cumsum(-1)[..., :-1] < marks[..., None, None]).sum(-1)
    latent = latents.take_along_dim(cluster[..., None, None], -1).squeeze(-1)
    members = 0.5 * gram[..., -1, -1] - heights.logsumexp(-1) + log_volume(factor)
    energy = members.sum(-1) + (profile * used).flatten(2).sum(-1) + 0.5 * shared.drift.whiten(u).square().sum(-1)
    if batch.anchors.numel():
        energy = energy + 0.5 * _anchor_misfit(shared, batch, table).square().sum(-1)
    return Trial(u, path, times, weights, columns, latent, factor, energy)


def linearise(shared: Shared, problem: Problem, trial: Trial) -> Laplace:
    """The Gauss-Newton quadratic about a trial with one draw."""
    drift, batch = shared.drift, problem.batch
    v = drift.whiten(trial.u[0])
    precision, gradient = drift.identity.expand(len(v), -1, -1), -v
    if not drift.size:
        return Laplace(precision, v, v.sum(-1), trial.latent[0].unsqueeze(-1)[..., :0])
    jacobian = partial(drift.jacobian, drift.sensitivity(trial.path)[0])
    slopes = shared.read(shared.spline.slope_taps(trial.times[0]))[0] @ trial.latent[0, ..., None, :, None]
    rows = problem.whitener(jacobian(batch.x, slopes.squeeze(-1) * trial.weights[0])[None])[0]
    cross = trial.columns[0, ..., :-1].flatten(2, 3).mT @ rows.flatten(2, 3)
    coupling = -torch.cholesky_solve(cross, trial.latent_root[0])
    rows, misfit = rows.flatten(1, 3), trial.misfit()[0].flatten(1)
    if batch.anchors.numel():
        known = ~batch.anchors.isnan()
        rows = torch.cat([rows, jacobian(batch.anchors.nan_to_num(), known.to(v) * ANCHOR_PRECISION**0.5)], 1)
        misfit = torch.cat([misfit, _anchor_misfit(shared, batch, drift.end(trial.path))[0]], 1)
    factor = root(precision.baddbmm(rows.mT, rows).baddbmm(cross.flatten(1, 2).mT, coupling.flatten(1, 2)))
    gradient = gradient + (misfit.unsqueeze(-2) @ rows).squeeze(-2)
    step = torch.cholesky_solve(gradient.unsqueeze(-1), factor).squeeze(-1)
    return Laplace(factor, step, 0.5 * (gradient * step).sum(-1), coupling)


def adapted(reach: Tensor, accepted: Tensor) -> Tensor:
    """The share of a full step to try next."""
    return (reach * REACH_GROWTH).where(accepted, reach * REACH_SHRINKAGE).clamp(LEAST_REACH, 1)


def draw(
    shared: Shared, problem: Problem, modes: Tensor, energy: Tensor, departures: Tensor, marks: Tensor | None = None
) -> Trial:
    """The series under warps drawn about their modes. Where the quadratic fails, a draw is pulled back."""
    moves = departures @ shared.drift.root.T
    trial = evaluate(shared, problem, modes + moves, marks)
    expected = 0.5 * max(shared.drift.size, 1)
    excess = (trial.energy - energy) / expected
    draws, clocks = (excess > TOLERATED).nonzero().T
    if len(clocks):
        pulled = modes.expand_as(moves)[draws, clocks] + moves[draws, clocks] * excess[draws, clocks, None].rsqrt()
        again = evaluate(
            shared, problem.take(clocks), pulled[None], None if marks is None else marks[None, draws, clocks]
        )
        for old, new in zip(trial, again, strict=True):
            old[draws, clocks] = new[0]
    return trial


def latent_departures(latent_root: Tensor, normals: Tensor) -> Tensor:
    """Of the latent positions from their means, given the root of their precision and standard normals."""
    return torch.linalg.solve_triangular(latent_root.mT, normals.unsqueeze(-1), upper=True).squeeze(-1)


def residual(shared: Shared, batch: Batch, trial: Trial) -> Tensor:
    """y less the template, for a trial with one draw."""
    return batch.y - shared.values(trial.times[0], trial.latent[0])


def log_mean_square(shared: Shared, problem: Problem, trial: Trial) -> Tensor:
    """That of the whitened residual of each series and channel at unit scale, for a trial with one draw."""
    squares = (trial.misfit()[0].square().sum(-1) + shared.dither * problem.whitener.trace) * problem.scale
    return ((squares + 0.1) / (problem.batch.used.sum(-1) + 0.1)).log()


def pooled_scale(shared: Shared, batch: Batch, log_mean_squares: Tensor) -> Tensor:
    """Each series' scale: what its own residual says, pooled with the other series."""
    if shared.settings.noise != "series":
        return torch.ones_like(log_mean_squares)
    own, count = log_mean_squares - shared.typical, batch.used.sum(-1).to(log_mean_squares)
    borrowed = POOLING[0] + POOLING[1] * count
    most = MOST_POOLING[0] + MOST_POOLING[1] / count
    return (own - (own * borrowed / (borrowed + count)).clamp(-most, most) / (1 + (own / UNPOOLED) ** 4)).exp()


def _anchor_misfit(shared: Shared, batch: Batch, table: WarpTable) -> Tensor:
    misfit = shared.landmarks - table(batch.anchors.nan_to_num())
    return misfit.where(~batch.anchors.isnan(), 0) * ANCHOR_PRECISION**0.5
