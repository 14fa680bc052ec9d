"""A fitted model as GPyTorch modules."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from gpytorch.kernels import Kernel, LinearKernel
from torch import Tensor

from amtgp.inference import drift, newton
from amtgp.inference.fitted import Fitted
from amtgp.kernels.covariances import NOISE, template_covariance
from amtgp.kernels.spline import Spline
from amtgp.models.aligned import AlignedMTGP
from amtgp.models.likelihood import SeriesLikelihood
from amtgp.warps.process import FlowWarp, positive
from fpdgp.gaussian import root

JITTER = 1e-13  # The covariances hold their own.


class SplineKernel(Kernel):
    """The kernel of a spline whose values at ``nodes`` have the covariance ``at_nodes(values)``."""

    nodes: Tensor

    def __init__(self, nodes: Tensor, at_nodes: Callable[[Tensor], Tensor], values: Tensor) -> None:
        super().__init__()
        self.register_buffer("nodes", nodes.clone())
        self.at_nodes, self.values = at_nodes, torch.nn.Parameter(values.clone())

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **_: Any) -> Tensor:
        """Inputs have one column."""
        first, second = (Spline(self.nodes).basis(x[..., 0]) for x in (x1, x2))
        first = first @ self.at_nodes(self.values).to(first)
        return (first * second).sum(-1) if diag else first @ second.mT


def as_gpytorch(fitted: Fitted) -> tuple[AlignedMTGP, SeriesLikelihood]:
    """The model and its likelihood, in evaluation mode. Each warp is the Gaussian about its likeliest mode."""
    shared, collection, settings = fitted.shared, fitted.collection, fitted.shared.settings
    channels, factors, _ = shared.mean.shape
    points, identity = shared.drift.spline.nodes, torch.eye(factors).to(shared.mean)
    with torch.inference_mode(False), torch.no_grad():
        warp = FlowWarp(
            len(fitted.modes),
            (-1, 1),
            kernel=SplineKernel(points, settings.drift_covariance, shared.drift_parameters),
            inducing_points=points,
            num_knots=drift.KNOTS,
            steps=drift.STEPS,
            point_estimate=settings.warp == "map",
            jitter=JITTER,
        )
        at_nodes = partial(template_covariance, nodes=shared.nodes)
        model = AlignedMTGP(
            len(collection.clock),
            (-1, 1),
            warp="none" if settings.warp == "none" else warp,
            warp_group=collection.clock,
            num_channels=channels,
            time_kernel=SplineKernel(shared.nodes, at_nodes, shared.template_parameters),
            task_kernel=LinearKernel(variance_constraint=positive()),
            latent_dim=factors,
            inducing_times=shared.nodes,
            inducing_sites=identity,
            jitter=JITTER,
        ).to(shared.mean)
        strategy = model.variational_strategy
        for inducing in (strategy.inducing_times, strategy.inducing_sites):
            inducing.requires_grad_(False)  # They span the kernel already.
        prior_root = torch.block_diag(*[root(at_nodes(shared.template_parameters))] * factors)
        whiten = partial(torch.linalg.solve_triangular, prior_root, upper=False)
        strategy._variational_distribution.variational_mean.copy_(whiten(shared.mean.flatten(1).T).T)
        strategy._variational_distribution.chol_variational_covar.copy_(whiten(shared.template_root))
        _copy_series(fitted, model, warp)
        likelihood = SeriesLikelihood(*collection.counts.shape, noise_constraint=positive()).to(shared.mean)
        likelihood.noise = fitted.scale * (fitted.noise + shared.residual_parameters[:, :NOISE].exp().sum(-1))
    return model.eval(), likelihood.eval()


def _copy_series(fitted: Fitted, model: AlignedMTGP, warp: FlowWarp) -> None:
    shared, collection, latents = fitted.shared, fitted.collection, model.covar_module.latents
    mean, covariance = shared.clusters.moments()
    latents.prior_mean.copy_(mean)
    latents.prior_root.copy_(root(covariance))
    whiten = partial(torch.linalg.solve_triangular, latents.prior_root, upper=False)
    for clocks in collection.split(torch.arange(len(fitted.modes), device=fitted.modes.device)):
        problem, members = fitted.problem(clocks), collection.members(clocks)
        trial = newton.evaluate(shared, problem, fitted.modes[None, clocks, 0])
        real, own = members >= 0, members[members >= 0]
        latents.variational_mean[own] = whiten((trial.latent[0][real] - mean).T).T
        latents.variational_root[own] = whiten(root(torch.cholesky_inverse(trial.latent_root[0][real])))
        if shared.drift.size:
            laplace = newton.linearise(shared, problem, trial)
            warp.variational_mean[clocks] = shared.drift.whiten(trial.u[0])
            warp.variational_root[clocks] = spread = root(torch.cholesky_inverse(laplace.factor))
            if not warp.point_estimate:
                latents.coupling[own] = whiten((laplace.coupling @ spread[:, None])[real])
