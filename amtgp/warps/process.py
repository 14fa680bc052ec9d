"""Random monotone warps: flows whose drift is a sparse variational GP, sampled pathwise."""

import math

import gpytorch
import torch
from gpytorch.kernels import Kernel, MaternKernel, ScaleKernel
from torch import Tensor

from amtgp.warps.flow import SOLVERS, flow
from amtgp.warps.table import WarpTable
from fpdgp.gaussian import root

MARGIN = 0.3  # The knots reach this share of the bounds' width beyond each bound.
JITTER = {torch.float32: 1e-5, torch.float64: 1e-8}  # Relative to the mean variance.
FIRST_SPREAD = 0.1  # Of the whitened inducing values before training.
SLICE_LENGTH = 0.5  # The lengthscale in τ of a drift that varies with it.


class FlowWarp(gpytorch.Module):
    """Independent warps g(x) = u(1), where du = w(u) dτ, u(0) = x and w ~ GP(0, kernel).

    Each draw of w is tabulated once on evenly spaced knots and the flow is solved from the knots, so its cost does
    not depend on the number of points. Every draw is increasing, beyond the bounds too, where it is linear.

    Args:
        num_warps: how many.
        bounds: the least and the greatest x of interest.
        kernel: any kernel on one input, for the drift. By default a Matérn-5/2 that suits the bounds.
        inducing_points: their number, or their places.
        num_knots: the resolution of the tables.
        num_slices: with more than 1, the drift varies with τ, linearly between so many correlated slices.
        solver: a method of torchdiffeq, such as ``"rk4"``, ``"euler"`` or ``"dopri5"``.
        steps: of the solver. By default, enough for the steepest drift.
        point_estimate: learn the likeliest drift instead of a distribution.
        jitter: added to the drift's variances, relative to their mean. The default depends on the dtype.

    Attributes:
        variational_mean: ``warps x (slices · inducing)``, of the whitened inducing values.
        variational_root: a Cholesky factor of their covariance, in its lower triangle.
    """

    knots: Tensor
    inducing_points: Tensor

    def __init__(
        self,
        num_warps: int,
        bounds: tuple[float, float],
        *,
        kernel: Kernel | None = None,
        inducing_points: int | Tensor = 12,
        num_knots: int = 97,
        num_slices: int = 1,
        solver: str = "rk4",
        steps: int | None = None,
        point_estimate: bool = False,
        jitter: float | None = None,
    ) -> None:
        super().__init__()
        low, high = check_bounds(bounds)
        if solver not in SOLVERS:
            raise ValueError(f"solver must be one of {SOLVERS}; got {solver!r}")
        if min(num_warps, num_slices, num_knots - 1, 1 if steps is None else steps) < 1:
            raise ValueError("num_warps, num_slices and steps must be at least 1, and num_knots at least 2")
        width = high - low
        if kernel is None:
            kernel = ScaleKernel(
                MaternKernel(2.5, lengthscale_constraint=positive()), outputscale_constraint=positive()
            )
            kernel.initialize(**{"outputscale": (0.05 * width) ** 2, "base_kernel.lengthscale": 0.2 * width})
        if not isinstance(inducing_points, Tensor):
            inducing_points = torch.linspace(low, high, inducing_points)
        self.kernel, self.solver, self.steps = kernel, solver, steps
        self.num_slices, self.point_estimate, self.jitter = num_slices, point_estimate, jitter
        self.register_buffer("inducing_points", inducing_points.detach().flatten().clone())
        knots = torch.linspace(low - MARGIN * width, high + MARGIN * width, num_knots, dtype=inducing_points.dtype)
        self.register_buffer("knots", knots.to(inducing_points))
        size = num_slices * len(self.inducing_points)
        self.variational_mean = torch.nn.Parameter(inducing_points.new_zeros(num_warps, size))
        spread = FIRST_SPREAD * torch.eye(size).to(inducing_points).repeat(num_warps, 1, 1)
        self.variational_root = torch.nn.Parameter(spread, requires_grad=not point_estimate)

    @property
    def num_warps(self) -> int:
        """How many warps there are."""
        return len(self.variational_mean)

    @property
    def num_normals(self) -> int:
        """The standard normals in one draw of one warp: first those of the inducing values, then of the prior."""
        return self.num_slices * (len(self.inducing_points) + len(self.knots))

    def drift(self, normals: Tensor, index: Tensor | slice = slice(None)) -> Tensor:
        """Pathwise draws on the knots, ``... x warps x slices x knots``, from ``... x warps x num_normals``.

        A draw is a prior draw plus the update from the inducing values. In terms of the Cholesky factor over
        inducing points and knots together, the update replaces the prior's first normals by the variational ones.
        """
        mean, count = self.variational_mean[index], len(self.inducing_points)
        own, prior = (normals * (not self.point_estimate)).tensor_split([mean.shape[-1]], -1)
        values = mean + torch.einsum("wij,...wj->...wi", self.variational_root[index].tril(), own)
        whitened = torch.cat([part.unflatten(-1, (self.num_slices, -1)) for part in (values, prior)], -1)
        factor = kernel_root(self.kernel, torch.cat([self.inducing_points, self.knots])[:, None], self.jitter)
        taus = torch.linspace(0, 1, self.num_slices).to(mean)
        slices = root((-0.5 * ((taus[:, None] - taus) / SLICE_LENGTH).square()).exp())
        return slices @ whitened @ factor[count:].T

    def table(self, normals: Tensor, index: Tensor | slice = slice(None)) -> WarpTable:
        """The warps ``index`` for given standard normals. Zeros give the flow of the mean drift."""
        return flow(self.knots, self.drift(normals, index), solver=self.solver, steps=self.steps)

    def sample(self, num_samples: int, generator: torch.Generator | None = None) -> WarpTable:
        """Differentiable draws, ``samples x warps``. Call the table on x, or its ``inverse`` on the common clock."""
        return self.table(standard_normals((num_samples, self.num_warps, self.num_normals), self.knots, generator))

    def forward(self, x: Tensor, num_samples: int = 1) -> Tensor:
        """``samples x warps x points``: fresh draws at ``x``, which is ``points`` or ``warps x points``."""
        return self.sample(num_samples)(x)

    def kl_divergence(self) -> Tensor:
        """From the prior, summed over warps. For a point estimate, the negative log prior up to a constant."""
        if self.point_estimate:
            return 0.5 * self.variational_mean.square().sum()
        return whitened_kl(self.variational_mean, self.variational_root.tril())


def whitened_kl(mean: Tensor, factor: Tensor) -> Tensor:
    """The sum of the KL divergences of N(mean, factor factorᵀ) from a standard normal; ``factor`` is triangular."""
    log_determinant = factor.diagonal(dim1=-2, dim2=-1).square().log().sum()
    return 0.5 * (mean.square().sum() + factor.square().sum() - mean.numel() - log_determinant)


def kernel_root(kernel: Kernel, points: Tensor, jitter: float | None) -> Tensor:
    """The Cholesky factor of a kernel at ``points``, with jitter relative to its variance, worked out in float64."""
    matrix = kernel(points).to_dense().double()
    added = (JITTER[points.dtype] if jitter is None else jitter) * matrix.diagonal().mean()
    return root(matrix + added.expand(len(matrix)).diag()).to(points.dtype)


def standard_normals(shape: tuple[int, ...], like: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """From the global generator of the device; or from a CPU ``generator``, alike for every device and dtype."""
    if generator is None:
        return torch.randn(shape, dtype=like.dtype, device=like.device)
    return torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu").to(like)


def positive() -> gpytorch.constraints.Positive:
    """A constraint through the exponential, under which a step of the optimiser means the same in any units."""
    return gpytorch.constraints.Positive(transform=torch.exp, inv_transform=torch.log)


def check_bounds(bounds: tuple[float, float]) -> tuple[float, float]:
    """``bounds`` as two floats, or an error."""
    low, high = map(float, bounds)
    if not -math.inf < low < high < math.inf:
        raise ValueError(f"bounds must be finite and increasing; got {(low, high)}")
    return low, high
