"""The aligned multi-task GP as a GPyTorch model."""

from collections.abc import Sequence
from typing import Literal

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel, RBFKernel, ScaleKernel
from gpytorch.variational import CholeskyVariationalDistribution, NaturalVariationalDistribution
from torch import Tensor

from amtgp.kernels.aligned import AlignedMultitaskKernel
from amtgp.models.strategy import ProductStrategy
from amtgp.warps.process import FlowWarp, check_bounds, positive, standard_normals

MARGIN = 0.1  # The inducing times start this share of the bounds' width beyond each bound.


class AlignedMTGP(gpytorch.models.ApproximateGP):
    """y_j(x) = f(z_j, g_j(x)) + noise, with f a GP, z_j a latent position and g_j a monotone warp.

    Inputs have the columns ``time, task``, or ``time, channel, task`` if there are several channels; tasks and
    channels are whole numbers from 0. Series may be ragged and rows may come in any order.

    ``model(x)`` is a batch of ``num_samples`` Gaussians, one for each draw of the warps and positions. GPyTorch's
    objectives therefore give one value a draw: average them, or wrap the objective in ``DeepApproximateMLL``. Draws
    are fresh in training mode and fixed in evaluation mode. The prior mean is zero, so standardise y.

    Args:
        num_tasks: the number of series.
        bounds: the least and the greatest time.
        warp: ``"flow"`` for a distribution over warps, ``"map"`` for a point estimate, ``"none"``, or a ``FlowWarp``.
        warp_group: for each series the number of its warp, from 0, if some share one.
        num_channels: the outputs of a series. They share its warp, its position and the kernel.
        time_kernel: by default a scaled squared exponential that suits the bounds.
        task_kernel: on the latent positions; by default a squared exponential.
        latent_dim: the dimension of a position.
        inducing_times: their number, or their places.
        inducing_sites: their number, or their places in the latent space.
        natural: use natural parameters, which need ``gpytorch.optim.NGD``. Otherwise any optimiser will do.
        num_samples: the draws in ``model(x)``.
        jitter: added to the kernels at the inducing points, relative to their variance.
    """

    def __init__(
        self,
        num_tasks: int,
        bounds: tuple[float, float],
        *,
        warp: Literal["flow", "map", "none"] | FlowWarp = "flow",
        warp_group: Sequence[int] | Tensor | None = None,
        num_channels: int = 1,
        time_kernel: Kernel | None = None,
        task_kernel: Kernel | None = None,
        latent_dim: int = 2,
        inducing_times: int | Tensor = 24,
        inducing_sites: int | Tensor = 5,
        natural: bool = False,
        num_samples: int = 4,
        jitter: float | None = None,
    ) -> None:
        low, high = check_bounds(bounds)
        width = high - low
        if min(num_tasks, num_channels, latent_dim, num_samples) < 1:
            raise ValueError("num_tasks, num_channels, latent_dim and num_samples must each be at least 1")
        if warp in ("flow", "map"):
            count = num_tasks if warp_group is None else int(max(warp_group)) + 1
            warp = FlowWarp(count, bounds, point_estimate=warp == "map")
        elif warp != "none" and not isinstance(warp, FlowWarp):
            raise ValueError(f"warp must be 'flow', 'map', 'none' or a FlowWarp; got {warp!r}")
        if time_kernel is None:
            time_kernel = ScaleKernel(RBFKernel(lengthscale_constraint=positive()))
            time_kernel.initialize(**{"outputscale": 1.0, "base_kernel.lengthscale": 0.1 * width})
        kernel = AlignedMultitaskKernel(
            num_tasks,
            warp if isinstance(warp, FlowWarp) else None,
            time_kernel=time_kernel,
            task_kernel=task_kernel or RBFKernel().initialize(lengthscale=1.0),
            latent_dim=latent_dim,
            warp_group=warp_group,
            kl_as_prior=False,
        )
        if not isinstance(inducing_times, Tensor):
            inducing_times = torch.linspace(low - MARGIN * width, high + MARGIN * width, inducing_times)
        sites = inducing_sites if isinstance(inducing_sites, Tensor) else _spread_sites(inducing_sites, latent_dim)
        kind = NaturalVariationalDistribution if natural else CholeskyVariationalDistribution
        distribution = kind(len(sites) * len(inducing_times), batch_shape=torch.Size([num_channels]))
        super().__init__(ProductStrategy(kernel, sites, inducing_times, distribution, jitter))
        self.covar_module, self.num_samples = kernel, num_samples

    def __call__(self, inputs: Tensor, prior: bool = False, *, num_samples: int | None = None) -> MultivariateNormal:
        """f at ``inputs`` under each of ``num_samples`` draws; with ``prior``, f before the data under those draws."""
        count = num_samples or self.num_samples
        return self.variational_strategy(inputs, count if self.training else self.fixed_normals(count), prior)

    def forward(self, x: Tensor) -> MultivariateNormal:
        """The prior of f."""
        return self(x, prior=True)

    def warp(self, inputs: Tensor, num_samples: int | None = None) -> Tensor:
        """``samples x points``: where ``inputs`` lie on the common clock, under the draws of evaluation mode."""
        normals = self.fixed_normals(num_samples or self.num_samples)
        return self.covar_module.embed(inputs[..., [0, -1]], normals)[..., -1]

    def fixed_normals(self, count: int) -> Tensor:
        """The standard normals behind the draws of evaluation mode."""
        held = self.covar_module.normals
        return standard_normals((count, *held.shape[1:]), held, torch.Generator().manual_seed(0))


def _spread_sites(count: int, dimension: int) -> Tensor:
    """Evenly spread under a standard normal. The first of Sobol's points is a corner, and is skipped."""
    return torch.special.ndtri(torch.quasirandom.SobolEngine(dimension).draw(count + 1)[1:])
