"""Learn the shared parts from one batch of series: variational EM, with a Gauss-Newton step for the warps."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from amtgp.data.collection import Batch
from amtgp.inference import calibration, factors, newton, outliers, placing, start, statistics, template
from amtgp.inference.clusters import Clusters
from amtgp.inference.draws import Draws
from amtgp.inference.newton import Problem
from amtgp.inference.residual import ResidualLearner
from amtgp.inference.rprop import Rprop
from amtgp.inference.shared import Settings, Shared
from amtgp.inference.whitening import Blocks
from amtgp.kernels import covariances
from amtgp.kernels.spline import Spline
from fpdgp.gaussian import log_volume, root

# The rounds at which things happen. What is flexible comes late, so that it cannot stand in for a missed alignment.
SEARCH = (3, 7, 13)  # Each clock looks afresh for its warp, and outliers are reconsidered.
REGRID = (4, 10)  # The nodes move to where the template bends.
PROFILE_FROM = 8
RESIDUAL_FROM = 5
GROW = 6  # The minor factors are added.
THRIFT_FROM = 11  # A slight residual is discouraged.
AVERAGE_FROM = 16  # The template's statistics become a running average.
ROUNDS = (22, 60)  # The fewest and the most.
WINDOW = 3  # Learning stops when the bound's mean over so many rounds has risen by less than
TOLERANCE = 0.01  # this, in nats a point, since the window before.
RIGID = 1e-4  # The size of each part of a rigid drift.
SEARCH_STEPS = 6  # Of Gauss-Newton, in a search.
LEAST_SPAN = 0.1  # Of the template, for series that are each a single time.
FIXED = 0.05  # A landmark that is within this of its mean in every series is at one time.
FIRST_DRIFT = 0.03  # Added to the spread of the first shifts and stretches.


class Task(NamedTuple):
    """What every learner of one batch begins with."""

    batch: Batch
    settings: Settings
    landmarks: Tensor
    lengthscale: float
    noise: float
    blocks: Blocks
    seed: int


class Origin(NamedTuple):
    """Where a learner begins.

    Attributes:
        affine: ``clocks x 2``, the offset and slope of each drift.
        one_shape: with one factor, so that the warps get the first chance at every difference.
        rigid: with the warps held near the identity throughout.
        trends: with factors for each series' straight line, and others for what is left.
    """

    affine: Tensor
    one_shape: bool = False
    rigid: bool = False
    trends: bool = False


class Learner:
    """The state between rounds.

    Attributes:
        shared: the shared parts after the last round.
        u: the drift's inducing values for each clock.
        batch: the data, with the present outliers.
        history: the bound after each round, in nats a point.
    """

    shared: Shared

    def __init__(self, task: Task, origin: Origin) -> None:
        self.batch, self.settings, self.landmarks, self.lengthscale, noise, blocks, seed = task
        batch, x = self.batch, self.batch.x
        self.generator, self.real = torch.Generator().manual_seed(seed), batch.used.flatten(2).any(-1)
        self.history: list[float] = []
        self.drift_kernel = Rprop(covariances.DRIFT, x, 0.3)
        self.template_kernel = Rprop(covariances.TEMPLATE, x, 0.3)
        self.template_kernel.centre_on(length=math.log(self.lengthscale))
        times, self.rigid = self._first_warps(origin.affine), origin.rigid
        if origin.rigid:
            self.drift_kernel.value[: covariances.STIFFNESS["free"]] = math.log(RIGID)
        self.most_nodes = template.most_nodes(batch)
        self.spline = Spline(template.even_nodes(self._span(times, 0), self.lengthscale, self.most_nodes))
        self.residual = ResidualLearner(blocks, self.spline, self.lengthscale, noise, present=self.settings.residual)
        positions = start.positions_with_trends if origin.trends else start.latent_positions
        latent = positions(batch, times, 1 if origin.one_shape else self._most_factors())[None]
        self.first_latent = latent[0]
        self.draws = Draws(
            times[None], torch.ones_like(times)[None], latent, torch.full_like(latent, 1e-3).diag_embed()
        )
        self.scale, self.reach = x.new_ones(x.shape[:-1]), x.new_ones(len(x))
        self.typical, self.local_kl = x.new_zeros(x.shape[2]), x.new_zeros(())
        self.step()

    @property
    def finished(self) -> bool:
        """Whether there should be no more rounds."""
        return self.converged or len(self.history) >= ROUNDS[1]

    @property
    def converged(self) -> bool:
        """Whether the schedule is through and the bound has stopped rising."""
        recent, before = self.history[-WINDOW:], self.history[-2 * WINDOW : -WINDOW]
        return len(self.history) >= ROUNDS[0] and sum(recent) - sum(before) < WINDOW * TOLERANCE

    def step(self) -> None:
        """One round."""
        number = len(self.history)
        if number in REGRID:
            curves, span = self.shared.shapes @ self.shared.mean, self._span(self.draws.times.mean(0), 0)
            self.spline = Spline(template.adapted_nodes(self.spline, curves, span, self.lengthscale, self.most_nodes))
            self.residual.regrid(self.spline)
        if number == GROW and (extra := self._most_factors() - self.draws.latent.shape[-1]) > 0:
            self.draws = factors.grown(self.draws, self._normals(*self.real.shape, extra)[0])
        problem = self.residual.problem(self.batch, self.scale)
        shared, bound = self._update_shared(problem, number)
        self.shared = self._update_series(shared, problem, number)
        self.history.append(float(bound / self.batch.used.sum()))

    def calibrate(self) -> float:
        """After the last round: set the widening, and return the mean log density of segments that were hidden for it.

        The published models, which have no residual, are not widened.
        """
        check = calibration.check(self.shared, self.batch, self.u, self.scale, self.generator.initial_seed())
        if self.settings.residual:
            self.shared = replace(self.shared, widening=check.widening)
        return check.density

    def _first_warps(self, affine: Tensor) -> Tensor:
        """Set ``u`` from the landmarks if there are any, or else from these shifts and stretches."""
        batch, drift = self.batch, self.settings.drift(self.drift_kernel.value)
        if self.settings.stiffness == "shift":
            affine = torch.stack([affine[:, 0] + affine[:, 1] * batch.extent().mean(1), 0 * affine[:, 1]], 1)
        self.u = affine[:, :1] + affine[:, 1:] * drift.spline.nodes
        self.drift_kernel.value[:2] = (affine.square().mean(0) + FIRST_DRIFT**2).log() / 2
        if batch.anchors.numel():
            self.u = start.landmark_drifts(batch, self.landmarks, drift, self.u)
        return drift.warps(self.u)(batch.x.flatten(1)).view_as(batch.x)

    def _update_shared(self, problem: Problem, number: int) -> tuple[Shared, Tensor]:
        """The template and the priors given the draws, and the bound. The kernels step, for the next round."""
        draws = self.draws._replace(weights=self.residual.weights(problem, self.draws.times))
        sums = statistics.gather(self.spline, problem, draws)
        self.sums: template.Statistics = sums.blend(self.sums, 0.5, 0.5) if number > AVERAGE_FROM else sums
        template_parameters, residual_parameters = self.template_kernel.value, self.residual.kernel.value
        prior, descend = self.template_kernel.track(partial(covariances.template_covariance, nodes=self.spline.nodes))
        fitted, precision_root, bound = template.solve(self.sums, prior)
        precision = torch.cholesky_inverse(root(prior))
        descend(fitted.prior_gradient(precision))
        profile, residuals = self.residual.profile.value, self._residuals(draws, fitted, precision_root)
        learn_profile = number >= PROFILE_FROM and self.settings.noise != "known"
        normals = self._normals(*self.batch.x.shape)
        self.residual.update(
            problem,
            residuals,
            normals,
            kernel=number >= RESIDUAL_FROM,
            thrift=number >= THRIFT_FROM,
            profile=learn_profile,
        )
        if number < AVERAGE_FROM:
            rescaling = factors.rescaling(fitted, precision)
            fitted, draws = fitted.rotated(torch.linalg.inv(rescaling)), draws.rotated(rescaling)
        shared = Shared(
            self.settings,
            self.drift_kernel.value,
            template_parameters,
            residual_parameters,
            self.spline.nodes,
            *fitted,
            profile,
            *Clusters.of(draws, self.real, fitted.mean),
            doubt=fitted.doubt(self.sums),
            typical=self.typical,
            dither=self.residual.dither,
            shapes=factors.exemplars(draws.latent.mean(0)[self.real], fitted.mean),
            span=self._span(draws.times.mean(0), 1),
            lengthscale=prior.new_tensor(self.lengthscale),
            landmarks=self.landmarks,
            widening=prior.new_ones(()),
        )
        return shared, bound - self.local_kl

    def _residuals(self, draws: Draws, fitted: template.Template, precision_root: Tensor) -> Tensor:
        """Two opposite draws of y less the template, over warps, positions and the template itself."""
        wobble = newton.latent_departures(precision_root, self._normals(*precision_root.shape[:2]))
        moves = root(draws.latent_covariance) @ self._normals(*draws.latent.shape[1:]).unsqueeze(-1)
        curves = torch.einsum(
            "dgsr,dcrm->dgscm", draws.latent + moves[..., 0], fitted.mean + wobble.view(2, *fitted.mean.shape)
        )
        index, weights = self.spline.taps(draws.times.expand(2, *self.batch.x.shape))
        values = (curves.gather(-1, index.flatten(-2)).view_as(weights) * weights).sum(-1)
        return (self.batch.y - values) * draws.weights

    def _update_series(self, shared: Shared, problem: Problem, number: int) -> Shared:
        """A step for every warp, and fresh draws. The drift's kernel steps too."""
        batch, drift = self.batch, shared.drift
        if number in SEARCH and drift.size and not self.rigid:
            self.u = placing.likeliest(shared, problem, self.u, SEARCH_STEPS)
        trial = newton.evaluate(shared, problem, self.u[None])
        laplace = newton.linearise(shared, problem, trial)
        target = drift.whiten(self.u) + laplace.step
        tried = newton.evaluate(shared, problem, trial.u + self.reach[:, None] * (laplace.step @ drift.root.T))
        accepted, energy = tried.energy[0] <= trial.energy[0], torch.fmin(tried.energy, trial.energy)
        self.u, self.reach = tried.u[0].where(accepted[:, None], self.u), newton.adapted(self.reach, accepted)
        if number in SEARCH:
            self.batch = batch._replace(wild=outliers.reconsider(shared, problem, trial))
        squares, counts = newton.log_mean_square(shared, problem, trial), batch.used.sum(-1).to(self.u).sqrt()
        self.typical = (squares * counts).sum((0, 1)) / counts.sum((0, 1)).clamp_min(1)
        shared = replace(shared, typical=self.typical)
        self.scale = newton.pooled_scale(shared, batch, squares)

        departures = laplace.departures(self._normals(*target.shape)) * (self.settings.warp == "flow")
        self.draws = newton.draw(shared, problem, self.u, energy, departures).draws()
        spread = torch.cholesky_inverse(laplace.factor).sum(0)
        warp_kl = 0.5 * (drift.whiten(self.u).square().sum() + spread.trace() - target.numel())
        self.local_kl = warp_kl + log_volume(laplace.factor).sum() + shared.clusters.kl_divergence(self.draws)
        if drift.size and not self.rigid:
            _, descend = self.drift_kernel.track(self.settings.drift_covariance)
            # A landmark at one time in all series, such as a pinned end, is a condition and not evidence that warps
            # are small, so its own likelihood is taken out.
            fixed = ((batch.anchors - self.landmarks).abs().nan_to_num(1) < FIXED).all(0)
            explained, surprise = drift.condition(self.landmarks[fixed], newton.ANCHOR_PRECISION)
            self.local_kl -= len(target) * surprise
            descend(drift.prior_gradient(target.T @ target + spread + len(target) * explained, len(target)))
        if drift.size and not batch.anchors.numel():
            # A drift that all series share only relabels the common clock, which the template then follows.
            common = self.u[self.real.any(1)].mean(0)
            self.u, self.draws = (
                self.u - common,
                self.draws._replace(times=drift.warps(-common)(self.draws.times)),
            )
        return shared

    def _most_factors(self) -> int:
        return factors.most(int(self.real.sum()), len(self.spline))

    def _span(self, times: Tensor, rank: int) -> Tensor:
        """The ends of the series on the common clock, leaving out the ``rank`` furthest on each side."""
        ends = self.batch._replace(x=times).extent()[self.real.any(1)]
        rank = min(rank, (len(ends) - 1) // 2)
        low, high = ends[:, 0].sort().values[rank], ends[:, 1].sort(descending=True).values[rank]
        margin = ((LEAST_SPAN - (high - low)) / 2).clamp_min(0)
        return torch.stack([low - margin, high + margin])

    def _normals(self, *shape: int) -> Tensor:
        """Standard normals and their opposites."""
        normals = torch.randn(shape, generator=self.generator, dtype=torch.float64, device="cpu").to(self.batch.x)
        return torch.stack([normals, -normals])
