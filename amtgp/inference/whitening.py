"""The inverse root of the residual's covariance, at a constant cost a point (block Vecchia).

Each block of points is conditioned on some earlier points: the nearest ones, then ever sparser ones.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from amtgp.data.collection import BLOCK, Batch
from amtgp.kernels.covariances import NOISE, residual_covariance
from fpdgp.gaussian import root

LAGS = (128, 90, 64, 45, 32, 23, 16, 12, 9, 7, 6, 5, 4, 3, 2, 1)
WILD_NOISE = 1e6  # An outlier keeps its place, with so much noise that it says nothing.
CACHED = 2**17  # Lags whose covariance is worked out at once, so that its many steps stay in the cache.
RESOLUTION = 1e-11  # Lags closer than this are the same.


class Blocks(NamedTuple):
    """The windows of a batch, each a block with the points that it is conditioned on.

    Attributes:
        places: ``blocks x window``, the points; the block's own come last.
        seen: ``clocks x members x channels x blocks x window``, true for a real point.
        noise: the same shape: what each point adds to the learnt noise.
        lags: the distances within each window; or, with ``which``, only the distinct ones.
        which: the channel and the entry of ``lags`` for each pair in a window, as one number.
    """

    places: Tensor
    seen: Tensor
    noise: Tensor
    lags: Tensor
    which: Tensor | None = None

    @classmethod
    def of(cls, batch: Batch) -> "Blocks":
        """The windows of a batch."""
        return cls.at(*_windows(batch))

    @classmethod
    def at(cls, places: Tensor, x: Tensor, seen: Tensor, noise: Tensor) -> "Blocks":
        """From the times in each window."""
        return cls(places, seen, noise, (x.unsqueeze(-1) - x.unsqueeze(-2)).abs_())

    def compressed(self) -> "Blocks":
        """The same windows, for many evaluations: points on a grid have few distinct lags."""
        lags, which = (self.lags / RESOLUTION).round().long().unique(return_inverse=True)
        channels = torch.arange(which.shape[2], device=which.device).view(-1, 1, 1, 1)
        return self._replace(lags=lags.to(self.lags) * RESOLUTION, which=which + len(lags) * channels)

    def covariance(self, parameters: Tensor) -> Tensor:
        """That of each window, padding included, from ``channels x 7`` parameters."""
        if self.which is None:
            parts = self.lags.split(max(1, CACHED // self.lags[0].numel())) if self.lags.is_cpu else [self.lags]
            matrix = torch.cat([residual_covariance(parameters[:, None, None, None], part) for part in parts])
        else:
            table = residual_covariance(parameters[:, None], self.lags).flatten()
            matrix = table.gather(0, self.which.flatten()).view(self.which.shape)
        matrix.diagonal(dim1=-2, dim2=-1).add_(self.noise + parameters[:, NOISE, None, None].exp())
        return matrix

    def inverse_roots(self, covariance: Tensor) -> Tensor:
        """L⁻¹ for each window, with zeros for the padding."""
        return inverse_root(covariance, self.seen)


class Whitener(NamedTuple):
    """W, with WᵀW the precision of each series' residual and noise.

    Attributes:
        places: as in ``Blocks``.
        rows: ``clocks x members x channels x blocks x BLOCK x window``, the rows of W.
        trace: ``clocks x members x channels``, that of WᵀW.
    """

    places: Tensor
    rows: Tensor
    trace: Tensor

    @classmethod
    def from_roots(cls, blocks: Blocks, inverse_roots: Tensor) -> "Whitener":
        """From the result of ``Blocks.inverse_roots``."""
        rows = inverse_roots[..., -BLOCK:, :].contiguous()
        return cls(blocks.places, rows, rows.square().sum((-3, -2, -1)))

    @classmethod
    def of(cls, batch: Batch, parameters: Tensor) -> "Whitener":
        """That of a batch. Points on a grid have few distinct windows, and each is factorised once."""
        places, *fields = _windows(batch)
        x, seen, noise = (field.transpose(2, 3).flatten(0, 2) for field in fields)
        chosen, which = _distinct([((x - x[..., -1:]) / RESOLUTION).round().long(), seen, noise.view(torch.long)])
        blocks = Blocks.at(places, *(field[chosen, None, :, None] for field in (x, seen, noise)))
        own = cls.from_roots(blocks, blocks.inverse_roots(blocks.covariance(parameters)))
        which = which.view(*batch.x.shape[:2], 1, -1) * x.shape[1] + torch.arange(x.shape[1], device=x.device)[:, None]
        return cls(places, own.rows.flatten(0, 3)[which], own.trace.take(which).sum(-1))

    def __call__(self, values: Tensor) -> Tensor:
        """W times ``draws x clocks x members x channels x points x columns``."""
        flat = values.movedim(0, -2)
        windows = flat.flatten(-2).index_select(-2, self.places.flatten()).unflatten(-2, self.places.shape)
        return (self.rows @ windows).view(flat.shape).movedim(-2, 0)

    def take(self, clocks: Tensor) -> "Whitener":
        """Some of the clocks."""
        return Whitener(self.places, self.rows.index_select(0, clocks), self.trace[clocks])

    def log_normaliser(self) -> Tensor:
        """The log density of a zero residual: ``clocks x members x channels``."""
        diagonal = self.rows[..., -BLOCK:].diagonal(dim1=-2, dim2=-1)
        return (diagonal.log() - 0.5 * math.log(2 * math.pi)).where(diagonal > 0, 0).sum((-2, -1))

    def leave_one_out(self, residual: Tensor) -> tuple[Tensor, Tensor]:
        """How far each residual is from what the others predict for it, and the variance of that."""
        whitened = self(residual[None, ..., None])[0].view(*self.rows.shape[:-1], 1)
        solved, precision = (
            torch.zeros_like(residual).index_add_(-1, self.places.flatten(), (self.rows * factor).sum(-2).flatten(-2))
            for factor in (whitened, self.rows)
        )
        variance = precision.where(precision > 0, 1).reciprocal()
        return solved * variance, variance


def _windows(batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The arguments of ``Blocks.at``."""
    length, device = batch.x.shape[-1], batch.x.device
    offsets = torch.tensor([-lag for lag in LAGS if lag <= length - BLOCK] + list(range(BLOCK)), device=device)
    index = torch.arange(0, length, BLOCK, device=device)[:, None] + offsets
    index, real = index.clamp_min(0), index >= 0
    return index, batch.x[..., index], batch.seen[..., index] & real, extra_noise(batch)[..., index]


def _distinct(fields: list[Tensor]) -> tuple[Tensor, Tensor]:
    """One row of each kind, and the kind of each row, by a 64-bit hash of its whole numbers."""
    rows = torch.cat([field.flatten(1) for field in fields], 1)
    factors = torch.randint(2**62, rows.shape[1:], generator=torch.Generator().manual_seed(0), device="cpu")
    kinds, which = ((rows ^ (rows >> 32)) * (2 * factors.to(rows) + 1)).sum(1).unique(return_inverse=True)
    numbers = torch.arange(len(rows), device=rows.device)
    return torch.zeros_like(kinds).scatter_reduce_(0, which, numbers, "amax"), which


def extra_noise(batch: Batch) -> Tensor:
    """What each point adds to the learnt noise variance."""
    return batch.noise + WILD_NOISE * batch.wild


def inverse_root(covariance: Tensor, seen: Tensor) -> Tensor:
    """The inverse Cholesky factor over the points that are ``seen``, with zeros for the others."""
    identity = torch.eye(covariance.shape[-1], dtype=covariance.dtype, device=covariance.device)
    factor = root(covariance.where(seen.unsqueeze(-1) & seen.unsqueeze(-2), identity))
    return torch.linalg.solve_triangular(factor, identity, upper=False).mul_(seen.unsqueeze(-1))


def covariance_gradient(blocks: Blocks, inverse_roots: Tensor, residuals: Tensor) -> Tensor:
    """The gradient in ``Blocks.covariance`` of the negative log density, averaged over draws of the residuals."""
    whitened = inverse_roots @ residuals[..., blocks.places].movedim(0, -1)
    own = inverse_roots[..., -BLOCK:, :]
    # A block's density is that of its window over that of the points before it.
    added = own.mT @ whitened[..., -BLOCK:, :]
    before = inverse_roots[..., :-BLOCK, :].mT @ whitened[..., :-BLOCK, :]
    return 0.5 * (own.mT @ own - added @ (added + 2 * before).mT / len(residuals))
