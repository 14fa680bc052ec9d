"""The one prediction type: a mixture of Gaussians at each query point, evaluated lazily in chunks."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from statistics import NormalDist
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpdgp.arrays import as_tensor

CHUNK = 4096  # Points evaluated at once: with a few hundred components, some tens of megabytes.
QUANTILE_STEPS = 60  # A cap: Newton's method usually needs under ten.
QUANTILE_TOLERANCE = 1e-10  # In probability.


class Mixture(NamedTuple):
    """Gaussian components, ``components x points``. The weights sum to 1 over components and may broadcast."""

    weights: Tensor
    means: Tensor
    variances: Tensor

    def moments(self) -> tuple[Tensor, Tensor]:
        """The mean and the variance at each point."""
        mean = (self.weights * self.means).sum(0)
        return mean, (self.weights * (self.variances + (self.means - mean).square())).sum(0)

    def log_prob(self, y: Tensor) -> Tensor:
        """The log density of ``y``, point by point."""
        variances = self.variances.clamp_min(torch.finfo(y.dtype).tiny)
        log_densities = -0.5 * ((y - self.means).square() / variances + (2 * math.pi * variances).log())
        return (self.weights.log() + log_densities).logsumexp(0)

    def cdf(self, y: Tensor) -> Tensor:
        """The probability of less than ``y``, point by point."""
        return (self.weights * torch.special.ndtr((y - self.means) / self.variances.sqrt())).sum(0)

    def quantile(self, probability: float) -> Tensor:
        """The quantile at each point, by Newton's method inside a shrinking bracket."""
        scales = self.variances.sqrt().clamp_min(torch.finfo(self.means.dtype).tiny)
        own = self.means + NormalDist().inv_cdf(probability) * scales
        low, high = own.amin(0), own.amax(0)
        guess = (self.weights * own).sum(0)
        for _ in range(QUANTILE_STEPS):
            z = (guess - self.means) / scales
            excess = (self.weights * torch.special.ndtr(z)).sum(0) - probability
            settled = (excess.abs() < QUANTILE_TOLERANCE) | (low >= high)
            if settled.all():
                break
            low, high = torch.where(excess < 0, guess, low), torch.where(excess < 0, high, guess)
            density = (self.weights * (-0.5 * z.square()).exp() / scales).sum(0) / math.sqrt(2 * math.pi)
            newton = guess - excess / density
            guess = torch.where(settled, guess, torch.where((low < newton) & (newton < high), newton, (low + high) / 2))
        return guess


class Prediction:
    """A predictive distribution with one entry a query point, in the caller's order, units and array type.

    Results make predictions; users only read them.

    Args:
        mixture: gives the components, in the caller's units, for a slice of the flattened points.
        draw: gives ``n x points`` joint draws, using only the generator (a CPU one) for randomness.
        shape: the shape of one draw.
        export: turns a tensor into what the caller holds, such as a NumPy array.
    """

    def __init__(
        self,
        mixture: Callable[[slice], Mixture],
        draw: Callable[[int, torch.Generator], Tensor],
        shape: tuple[int, ...],
        export: Callable[[Tensor], Any],
    ) -> None:
        self.shape = shape
        self._mixture, self._draw, self._export = mixture, draw, export

    @property
    def mean(self) -> Any:
        """The predictive mean."""
        return self._export(self._moments[0].clone())

    @property
    def variance(self) -> Any:
        """The predictive variance."""
        return self._export(self._moments[1].clone())

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """The central interval ``(lower, upper)`` that holds ``level`` of the mixture, point by point."""
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.95; got {level!r}")
        tail = (1 - level) / 2
        lower, upper = self._gather(lambda mixture, _: [mixture.quantile(tail), mixture.quantile(1 - tail)])
        return self._export(lower), self._export(upper)

    def log_prob(self, y: Any) -> Any:
        """The log density of the mixture at ``y``, point by point. A missing value gives NaN."""
        values = as_tensor(y, "y")
        if values.shape != self.shape:
            raise ValueError(f"y has shape {tuple(values.shape)}, but the prediction has shape {self.shape}")
        flat = values.flatten()
        return self._export(self._gather(lambda mixture, part: [mixture.log_prob(flat[part].to(mixture.means))])[0])

    def sample(self, n: int, *, seed: int = 0) -> Any:
        """``n`` joint draws, one a row. The same seed gives the same draws."""
        if n < 1:
            raise ValueError(f"n must be at least 1; got {n!r}")
        return self._export(self._draw(n, torch.Generator().manual_seed(seed)).reshape(n, *self.shape))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape})"

    @cached_property
    def _moments(self) -> Tensor:
        return self._gather(lambda mixture, _: mixture.moments())

    @cached_property
    def _whole(self) -> Mixture:
        return self._mixture(slice(0, math.prod(self.shape)))

    def _gather(self, summarise: Callable[[Mixture, slice], Sequence[Tensor]]) -> Tensor:
        """Some numbers for each point, ``numbers x shape``, from each chunk's mixture and its place."""
        size, chunk = math.prod(self.shape), self._chunk()

        def work(part: slice) -> Tensor:
            return torch.stack(list(summarise(self._whole if size <= chunk else self._mixture(part), part)))

        parts = [slice(start, min(start + chunk, size)) for start in range(0, max(size, 1), chunk)]
        found = torch.cat(list(self._map(work, parts)), 1)
        return found.reshape(len(found), *self.shape)

    def _chunk(self) -> int:
        return CHUNK

    def _map(self, work: Callable[[slice], Tensor], parts: list[slice]) -> Iterable[Tensor]:
        return map(work, parts)
