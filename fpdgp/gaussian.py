"""Dense Gaussian conditioning. Leading dimensions are batches and broadcast; no global setting is read."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

WORKSPACE = 2**16  # Matrix entries handled at once: small enough to stay in the processor's cache.
JITTERS = (1e-12, 1e-10, 1e-8, 1e-6, 1e-4)  # Relative to the largest variance.


class Conditioned(NamedTuple):
    """A Gaussian conditioned on data: the Cholesky factor L of their covariance, and L⁻¹(y - mean)."""

    factor: Tensor
    whitened: Tensor

    def project(self, cross: Tensor) -> Tensor:
        """V = L⁻¹ cross, from the ``data x points`` prior covariance. The data lower the covariance by VᵀV."""
        return torch.linalg.solve_triangular(self.factor, cross, upper=False)

    def shift(self, projection: Tensor) -> Tensor:
        """What the data add to the prior mean, from the result of ``project``."""
        return (self.whitened.unsqueeze(-2) @ projection).squeeze(-2)

    def log_evidence(self) -> Tensor:
        """The log density of the data."""
        return -0.5 * (self.whitened.square() + math.log(2 * math.pi)).sum(-1) - log_volume(self.factor)

    def solved(self) -> Tensor:
        """covariance⁻¹ (y - mean)."""
        return torch.linalg.solve_triangular(self.factor.mT, self.whitened.unsqueeze(-1), upper=True).squeeze(-1)

    def leave_one_out(self) -> Tensor:
        """The log density of each datum given the others (Rasmussen and Williams, equation 5.12)."""
        precision = torch.cholesky_inverse(self.factor).diagonal(dim1=-2, dim2=-1)
        return 0.5 * ((precision / (2 * math.pi)).log() - self.solved().square() / precision)


def condition(covariance: Tensor, residual: Tensor) -> Conditioned:
    """Condition on data with this covariance (noise included) and this departure from their prior mean."""
    return _whiten(root(covariance), residual)


def root(covariance: Tensor) -> Tensor:
    """A Cholesky factor, with the least jitter that gives one."""
    jitters = list(JITTERS)
    factor, failed = torch.linalg.cholesky_ex(covariance)
    while failed.any():
        if not jitters:
            raise ValueError("a covariance is not positive semi-definite")
        variances = covariance.diagonal(dim1=-2, dim2=-1).detach()
        scale = variances.amax(-1, keepdim=True).clamp_min(torch.finfo(covariance.dtype).tiny / JITTERS[0])
        covariance = add_diagonal(covariance, jitters.pop(0) * scale * (failed > 0).unsqueeze(-1))
        factor, failed = torch.linalg.cholesky_ex(covariance)
    return factor


def log_volume(factor: Tensor) -> Tensor:
    """The log determinant of a Cholesky factor. On a GPU, ``logdet`` would first spend a second compiling."""
    return factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)


def add_diagonal(matrix: Tensor, values: Tensor) -> Tensor:
    """``matrix + diag(values)``."""
    return matrix.diagonal_scatter(matrix.diagonal(dim1=-2, dim2=-1) + values, dim1=-2, dim2=-1)


def log_evidence(covariance: Tensor, residual: Tensor) -> Tensor:
    """log N(residual; 0, covariance), or -inf where the covariance is singular. Its gradient costs one inverse."""
    return _LogEvidence.apply(covariance, residual.expand(covariance.shape[:-1]))


def batch_size(entries: int) -> int:
    """How many matrices of so many entries to handle at once."""
    return max(1, WORKSPACE // max(1, entries))


def _whiten(factor: Tensor, residual: Tensor) -> Conditioned:
    return Conditioned(factor, torch.linalg.solve_triangular(factor, residual.unsqueeze(-1), upper=False).squeeze(-1))


class _LogEvidence(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, covariance: Tensor, residual: Tensor) -> Tensor:
        factor, failed = torch.linalg.cholesky_ex(covariance)
        conditioned = _whiten(factor, residual)
        value = conditioned.log_evidence()
        sound = (failed == 0) & value.isfinite()
        context.save_for_backward(*conditioned, sound)
        return value.where(sound, -math.inf)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, outer: Tensor) -> tuple[Tensor, Tensor]:
        factor, whitened, sound = context.saved_tensors
        if not sound.all():
            identity = torch.eye(factor.shape[-1]).to(factor)
            factor, whitened = factor.where(sound[..., None, None], identity), whitened.where(sound[..., None], 0)
        solved, outer = Conditioned(factor, whitened).solved(), (outer * sound).unsqueeze(-1)
        slope = solved.unsqueeze(-1) * solved.unsqueeze(-2) - torch.cholesky_inverse(factor).mT
        return slope.mul_(0.5 * outer.unsqueeze(-1)), -solved * outer
