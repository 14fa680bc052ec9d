"""Learn the shared parts from one batch of series, by variational EM with a Gauss-Newton step for the warps."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from amtgp.data.collection import Batch
from amtgp.inference import newton, outliers, placing, search, start, statistics, template
from amtgp.inference.newton import Problem
from amtgp.inference.rprop import Rprop
from amtgp.inference.shared import Settings, Shared, by_channel
from amtgp.inference.statistics import Draws
from amtgp.inference.whitening import Blocks, Whitener, covariance_gradient
from amtgp.kernels import covariances
from amtgp.kernels.covariances import NOISE, Hyper
from amtgp.kernels.spline import Spline
from fpdgp.gaussian import root

SEARCH = (4, 10, 18)
REGRID = (6, 14)
PROFILE_FROM = 6
RESIDUAL_FROM = 10
GROW = 12
AVERAGE_FROM = 24
ROUNDS = 40
DITHER = 0.01
PROFILE_WALK = 0.25
SHAPES = 6
FACTORS = 6
LATENT_FLOOR = 0.01
SEARCH_STEPS = 4
LINEAR = False


class Learner:
    def __init__(self, batch: Batch, settings: Settings, landmarks: Tensor, seed: int) -> None:
        x, channels = batch.x, batch.x.shape[2]
        self.settings, self.batch, self.generator = settings, batch, torch.Generator().manual_seed(seed)
        self.blocks = Blocks.of(batch).compressed()
        self.real = batch.used.flatten(2).any(-1)
        self.history: list[float] = []
        self.lengthscale, noise = start.lengthscale_and_noise(batch)
        self.drift = Rprop(covariances.DRIFT, x, 0.3)
        self.template = Rprop(covariances.TEMPLATE, x, 0.3)
        self.residual = Rprop(covariances.RESIDUAL, x, 0.5, (channels,))
        self.template.start(length=math.log(self.lengthscale))
        self.residual.start(smooth_length=math.log(self.lengthscale), rough_length=math.log(self.lengthscale))
        self.residual.value[:, :NOISE] = math.log(1e-3) if settings.residual else -60
        self.residual.value[:, NOISE] = math.log(noise + 0.03)
        if not settings.residual:
            self.residual.low[:NOISE] = -60
        nodes = settings.drift(self.drift.value).spline.nodes
        affine = start.affine_drifts(batch) if settings.warp != "none" and not batch.anchors.numel() else x.new_zeros(len(x), 2)
        if settings.stiffness == "shift":
            affine = torch.stack([affine[:, 0] + affine[:, 1] * batch.extent().mean(1), 0 * affine[:, 1]], 1)
        self.u = affine[:, :1] + affine[:, 1:] * nodes
        self.drift.value[:2] = (affine.square().mean(0) + 0.03**2).log() / 2
        drift = settings.drift(self.drift.value)
        if batch.anchors.numel():
            self.u = drift.through(batch.anchors.nan_to_num(), landmarks.expand_as(batch.anchors), newton.ANCHOR_PRECISION * ~batch.anchors.isnan())
        times = drift.flows(self.u).table(x.flatten(1)).view_as(x)
        self.landmarks = landmarks
        self._regrid(template.even_nodes(self._span(times, 0), self.lengthscale))
        self.most = min(FACTORS, max(2, int(self.real.sum()) // 2), max(3, 1100 // len(self.spline)))
        latent = start.latent_positions(batch, times, self.most)
        spread = 1e-3 * torch.eye(latent.shape[-1]).to(x).expand(1, *latent.shape, -1)
        self.draws = Draws(times[None], torch.ones_like(times)[None], latent[None], spread)
        self.scale, self.reach = x.new_ones(x.shape[:-1]), x.new_ones(len(x))
        self.typical, self.dither = x.new_zeros(channels), x.new_zeros(channels)
        self.local_kl = x.new_zeros(())
        self.average = None

    def _span(self, times: Tensor, rank: int) -> Tensor:
        ends = self.batch._replace(x=times).extent()[self.real.any(1)]
        rank = min(rank, (len(ends) - 1) // 2)
        low, high = ends[:, 0].sort().values[rank], ends[:, 1].sort(descending=True).values[rank]
        pad = ((0.1 - (high - low)) / 2).clamp_min(0)
        return torch.stack([low - pad, high + pad])

    def _regrid(self, nodes: Tensor) -> None:
        profile = Rprop({str(n): Hyper(0.0, 3.0, -4.0, 4.0) for n in range(len(nodes))}, nodes, 0.15, (self.batch.x.shape[2],))
        if hasattr(self, "spline"):
            profile.value = self.profile.value @ self.spline.basis(nodes).T
        self.spline, self.profile, self.average = Spline(nodes), profile, None

    def _normals(self, *shape: int) -> Tensor:
        normals = torch.randn(shape, generator=self.generator, dtype=self.u.dtype).to(self.u)
        return torch.stack([normals, -normals])

    def step(self) -> None:
        it, batch, draws, settings = len(self.history), self.batch, self.draws, self.settings
        if it in REGRID:
            curves = self.shared.shapes @ self.shared.mean
            self._regrid(template.adapted_nodes(self.spline, curves, self._span(draws.times.mean(0), 0), self.lengthscale))
        extra = self.most - draws.latent.shape[-1]
        if it == GROW and extra:
            new = 0.05 * self._normals(*draws.latent.shape[1:-1], extra)[:1].expand(len(draws.latent), -1, -1, -1)
            draws = draws._replace(latent=torch.cat([draws.latent, new], -1), latent_covariance=torch.nn.functional.pad(draws.latent_covariance, (0, extra, 0, extra)))
        with torch.enable_grad():
            residual_parameters = self.residual.value.clone().requires_grad_()
            covariance = self.blocks.covariance(residual_parameters)
            template_parameters = self.template.value.clone().requires_grad_()
            prior = covariances.template_covariance(template_parameters, self.spline.nodes)
        roots = self.blocks.inverse_roots(covariance.detach())
        problem = Problem(batch, Whitener.from_roots(self.blocks, roots), self.scale)
        taps = by_channel(self.spline.taps(draws.times), len(self.spline))
        weights = (-taps.read(self.profile.value.reshape(-1, 1))[..., 0]).exp() * self.scale.rsqrt().unsqueeze(-1)
        draws = draws._replace(weights=weights)
        stats = statistics.gather(self.spline, problem, draws)
        if it > AVERAGE_FROM and self.average is not None:
            stats = stats.blend(self.average, 0.5, 0.5)
        self.average = self.stats = stats
        fitted, factor, bound = template.solve(stats, prior.detach())
        self.history.append(float(bound - self.local_kl))

        # residual draws
        channels, factors, nodes = fitted.mean.shape
        wobble = torch.linalg.solve_triangular(factor.mT, self._normals(channels, factors * nodes).unsqueeze(-1), upper=True).view(2, channels, factors, nodes)
        latent = draws.latent + (root(draws.latent_covariance + 1e-12 * torch.eye(factors).to(weights)) @ self._normals(*draws.latent.shape[1:]).unsqueeze(-1)).squeeze(-1)
        curves = torch.einsum("dgsr,dcrm->dgscm", latent, fitted.mean + wobble)
        own = self.spline.taps(draws.times.expand(2, *batch.x.shape))
        values = (curves.gather(-1, own.index.flatten(-2)).view_as(own.weights) * own.weights).sum(-1)
        if LINEAR:
            own = self.spline.taps(draws.times.mean(0))
            curve = torch.einsum("gsr,crm->gscm", draws.latent.mean(0), fitted.mean)
            values = values - values.mean(0) + (curve.gather(-1, own.index.flatten(-2)).view_as(own.weights) * own.weights).sum(-1)
        residuals = (batch.y - values) * weights
        used = batch.used
        self.dither = DITHER * (residuals.square().mean(0) * used).sum((0, 1, 3)) / used.sum((0, 1, 3)).clamp_min(1) * settings.residual
        added = self.dither.sqrt()[:, None] * self._normals(*batch.x.shape)
        gradient = covariance_gradient(self.blocks, roots, residuals + added)
        (gradient,) = torch.autograd.grad(covariance, residual_parameters, gradient)
        free = torch.ones(7, dtype=torch.bool, device=gradient.device) & (settings.residual and it >= RESIDUAL_FROM)
        free[NOISE] = True
        self.residual.update(gradient, free)
        if it >= PROFILE_FROM and settings.residual and settings.noise != "known":
            with torch.enable_grad():
                change = torch.zeros_like(self.profile.value).requires_grad_()
                logs = taps.read(change.reshape(-1, 1))[..., 0]
                whitened = problem.whitener((residuals * (-logs).exp() + added).unsqueeze(-1))
                loss = 0.25 * whitened.square().sum() + (logs * used).sum() / len(logs)
                loss = loss + 0.5 * ((self.profile.value + change).diff() / PROFILE_WALK).square().sum()
            self.profile.update(torch.autograd.grad(loss, change)[0])
            level = (taps.read(self.profile.value.reshape(-1, 1))[0, ..., 0] * used).sum((0, 1, 3)) / used.sum((0, 1, 3)).clamp_min(1)
            self.profile.value -= level[:, None]
            self.residual.value[:, : NOISE + 1] += 2 * level[:, None]
            level_shift = level
        else:
            level_shift = torch.zeros_like(self.dither)

        # template prior
        precision = torch.cholesky_inverse(root(prior.detach()))
        second = torch.einsum("crm,crn->mn", fitted.mean, fitted.mean) + fitted.covariance.diagonal(dim1=1, dim2=3).sum((0, -1))
        gradient = 0.5 * (channels * factors * precision - precision @ second @ precision)
        self.template.update(torch.autograd.grad(prior, template_parameters, gradient)[0])

        # rotation
        eye = torch.eye(factors).to(weights)
        power = (fitted.mean @ precision @ fitted.mean.mT).sum(0) + eye
        dof = channels * nodes * eye - fitted.trace(precision).sum(0) + eye
        half = _power(dof, -0.5)
        rotation = _power(half @ power @ half, 0.5, 0.25, 4) if it <= AVERAGE_FROM - 1 else eye
        inverse = torch.linalg.inv(rotation)
        doubt = inverse @ fitted.trace(stats.gram) @ inverse.T / stats.weight.clamp_min(1e-9)[:, None, None]
        if it <= AVERAGE_FROM - 1:
            fitted = fitted.rotated(inverse)
        latent = (draws.latent @ rotation)[:, self.real]
        mean = latent.mean((0, 1))
        centred = (latent - mean).flatten(0, 1)
        count = latent.shape[1]
        spread = centred.T @ centred / len(centred) + rotation @ draws.latent_covariance[:, self.real].mean((0, 1)) @ rotation
        spread = (count * spread + LATENT_FLOOR * eye) / count
        shared = Shared(
            settings, self.drift.value, template_parameters.detach(), residual_parameters.detach(), self.spline.nodes, fitted.mean, fitted.covariance,
            self.profile.value + level_shift[:, None], mean, spread, doubt, self.typical, self.dither, _shapes(latent.mean(0), fitted.mean),
            self._span(draws.times.mean(0), 1), weights.new_tensor(self.lengthscale), self.landmarks,
        )
        drift = shared.drift
        if it in SEARCH and drift.size:
            self.u = placing.find_modes(shared, problem, self.u, SEARCH_STEPS).modes[:, 0]
        trial = newton.evaluate(shared, problem, self.u[None])
        laplace = newton.linearise(shared, problem, trial)
        v = drift.whiten(self.u) + laplace.step
        self.u, energy, self.reach = newton.advance(shared, problem, trial, laplace, self.reach)
        squares = newton.log_mean_square(shared, problem, trial)
        counts = used.sum(-1).clamp_max(32)
        self.typical = (squares * counts).sum((0, 1)) / counts.sum((0, 1)).clamp_min(1)
        self.shared = shared = replace(shared, typical=self.typical)
        if it in SEARCH:
            wild = outliers.reconsider(shared, problem, trial)
            if (wild != batch.wild).any():
                self.batch = batch._replace(wild=wild)
                self.blocks = self.blocks._replace(noise=Blocks.of(self.batch).noise)
        departures = laplace.departures(self._normals(*v.shape)) * (settings.warp == "flow")
        trial = newton.draw(shared, problem, self.u, energy, departures)
        self.scale = newton.pooled_scale(shared, batch, squares)
        self.draws = Draws.of(trial)
        spreads = torch.cholesky_inverse(laplace.factor)
        centred = self.draws.latent - mean
        latent_kl = 0.5 * (((self.draws.latent_covariance + centred.unsqueeze(-1) * centred.unsqueeze(-2)) * shared.latent_precision).sum((-2, -1)) - factors + spread.logdet()) + trial.latent_root.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        self.local_kl = latent_kl.mean(0).sum() + 0.5 * (drift.whiten(self.u).square().sum() + spreads.diagonal(dim1=-2, dim2=-1).sum() - v.numel()) - laplace.log_volume().sum()
        if drift.size:
            excess = len(v) * torch.eye(drift.size).to(v) - v.T @ v - spreads.sum(0)
            gradient = 0.5 * drift._inverse_root.T @ excess @ drift._inverse_root
            with torch.enable_grad():
                parameters = self.drift.value.clone().requires_grad_()
                matrix = settings.drift_covariance(parameters)
            self.drift.update(torch.autograd.grad(matrix, parameters, gradient)[0])
            if not batch.anchors.numel():
                common = self.u[self.real.any(1)].mean(0)
                self.u = self.u - common
                self.draws = self.draws._replace(times=drift.flows(-common).table(self.draws.times))


def _power(matrix: Tensor, exponent: float, low: float = 1e-12, high: float = math.inf) -> Tensor:
    sizes, axes = torch.linalg.eigh(matrix)
    return (axes * sizes.clamp(low, high).pow(exponent)) @ axes.T


def _shapes(latent: Tensor, mean: Tensor) -> Tensor:
    curves = (latent @ mean).transpose(0, 1).flatten(1)
    distances = torch.cdist(curves, curves).square()
    chosen = [distances.sum(0).argmin()]
    nearest = distances[chosen[0]]
    for _ in range(min(SHAPES, len(latent)) - 1):
        totals = torch.minimum(distances, nearest).sum(1)
        if nearest.sum() - totals.min() < 0.01 * curves.square().sum():
            break
        chosen.append(totals.argmin())
        nearest = torch.minimum(nearest, distances[chosen[-1]])
    return latent[torch.stack(chosen)]
