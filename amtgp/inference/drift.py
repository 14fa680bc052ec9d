"""Warps in ``fit``: flows of a drift that is a spline through its inducing values."""

from functools import cache, cached_property

import torch
from torch import Tensor

from amtgp.kernels.spline import Spline, Taps
from amtgp.warps.flow import trajectory
from amtgp.warps.table import WarpTable, locate
from fpdgp.gaussian import log_volume, root

REACH = 1.6  # Of the knots and the outermost inducing points; the data lie within 1.
KNOTS = 97
INNER = (1.1, 32)  # The reach and the number of the evenly spaced inducing points.
OUTER = (1.3, REACH)
STEPS = 2  # Of RK4. Fixed, so that a warp does not depend on the others in its batch.
CORRECTIONS = 2  # Of a drift that should carry given times to given targets.


def inducing_points(like: Tensor) -> Tensor:
    """Where the drift's values are inferred."""
    return _grids(like.dtype, like.device)[0].nodes


@cache
@torch.inference_mode(False)  # They are kept, and may meet gradients later.
def _grids(dtype: torch.dtype, device: torch.device) -> tuple[Spline, Tensor, Tensor]:
    """The drift's spline, the knots at which warps are tabulated, and the spline's basis there."""
    (reach, count), outer = INNER, torch.tensor(OUTER, dtype=dtype, device=device)
    inner = torch.linspace(-reach, reach, count, dtype=dtype, device=device)
    spline = Spline(torch.cat([-outer.flip(0), inner, outer]))
    knots = torch.linspace(-REACH, REACH, KNOTS, dtype=dtype, device=device)
    return spline, knots, spline.basis(knots)


class Drift:
    """The prior of the inducing values u, and the warps that they give. Without a covariance nothing is warped."""

    def __init__(self, covariance: Tensor | None, like: Tensor) -> None:
        self.spline, self.knots, self.basis = _grids(like.dtype, like.device)
        self.root = like.new_zeros(len(self.spline), 0) if covariance is None else root(covariance)
        self.identity = torch.eye(self.size, dtype=like.dtype, device=like.device)

    @property
    def size(self) -> int:
        """The number of free values."""
        return self.root.shape[1]

    def whiten(self, u: Tensor) -> Tensor:
        """v, with u = root @ v. Its prior is a standard normal."""
        return u @ self._inverse_root.T

    def prior_gradient(self, moments: Tensor, count: int) -> Tensor:
        """That of ``count`` KL divergences in the prior's covariance, given the sum of their E[vvᵀ]."""
        return 0.5 * self._inverse_root.T @ (count * self.identity - moments) @ self._inverse_root

    def condition(self, times: Tensor, precision: float) -> tuple[Tensor, Tensor]:
        """If the drift is known to vanish at ``times``: the fall in the covariance of v, and the information gained."""
        features = self.spline.basis(times) @ self.root * precision**0.5
        factor = root(features @ features.T + torch.ones_like(times).diag())
        return features.T @ torch.cholesky_solve(features, factor), log_volume(factor)

    def path(self, u: Tensor) -> Tensor:
        """Where each knot is after each step, for ``... x inducing`` values: ``... x (STEPS + 1) x knots``."""
        drift = (u @ self.basis.T).unsqueeze(-2)
        return trajectory(self.knots, drift, steps=STEPS).values.movedim(0, -2) if self.size else self.knots + drift

    def end(self, path: Tensor) -> WarpTable:
        """The warps at the end of a path."""
        return WarpTable.increasing(self.knots, path[..., -1, :])

    def warps(self, u: Tensor) -> WarpTable:
        """Those of ``... x inducing`` values."""
        return self.end(self.path(u))

    def sensitivity(self, path: Tensor) -> Tensor:
        """The derivative of each knot's image in v: ``... x knots x size``.

        A push on the drift at u(τ) moves the image by g′ / u′(τ); Simpson's rule sums that over τ.
        """
        slopes = torch.gradient(path, dim=-1)[0].clamp_min(1e-4).mT
        simpson = slopes.new_tensor([1] + [4, 2] * (STEPS // 2 - 1) + [4, 1]) / (3 * STEPS)
        index, shares = linear_taps(self.knots, path.mT.clamp(-REACH, REACH))
        weights = shares * (slopes[..., -1:] / slopes * simpson).unsqueeze(-1)
        return Taps(index.flatten(-2), weights.flatten(-2)).read(self._features)

    def jacobian(self, sensitivity: Tensor, x: Tensor, factors: Tensor) -> Tensor:
        """``sensitivity``, which has a row a clock, read at ``clocks x ...`` times and multiplied by ``factors``."""
        index, shares = linear_taps(self.knots, x)
        offsets = len(self.knots) * torch.arange(len(x), device=x.device).view(-1, *[1] * x.dim())
        return Taps(index + offsets, shares * factors.unsqueeze(-1)).read(sensitivity.flatten(0, 1))

    def through(self, x: Tensor, t: Tensor, precision: Tensor) -> Tensor:
        """The likeliest u whose warp takes ``x`` to ``t`` with these precisions; each is ``clocks x pairs``."""
        features = self.spline.basis((x + t) / 2) @ self.root
        weighted = features.mT * precision.unsqueeze(-2)
        gain = self.root @ torch.cholesky_solve(weighted, root(self.identity + weighted @ features))
        # The drift at the midpoint is the displacement, but for a third-order error that the corrections remove.
        u = (gain @ (t - x).unsqueeze(-1)).squeeze(-1)
        for _ in range(CORRECTIONS):
            error = self.warps(u)(x) - x - (features @ self.whiten(u).unsqueeze(-1)).squeeze(-1)
            u = (gain @ (t - x - error).unsqueeze(-1)).squeeze(-1)
        return u

    @cached_property
    def _features(self) -> Tensor:
        return self.basis @ self.root

    @cached_property
    def _inverse_root(self) -> Tensor:
        if not self.size:
            return self.root.T
        return torch.linalg.solve_triangular(self.root, self.identity, upper=False)


def linear_taps(grid: Tensor, x: Tensor) -> Taps:
    """Linear interpolation on an even grid."""
    cell, fraction = locate(grid, x)
    return Taps(torch.stack([cell, cell + 1], -1), torch.stack([1 - fraction, fraction], -1))
