"""The source protocol, and the reading of whatever a model answers."""

from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from fpdgp.arrays import as_tensor

ROUNDING = 1e-5  # A variance this far below zero, relative to the largest, is rounding and not an error.


class Belief(NamedTuple):
    """What a source holds about its function at some points.

    Attributes:
        mean: one value a point.
        variance: one value a point; zeros for a source that states no uncertainty.
        covariance: ``points x others``, or None for a source that knows only variances.
    """

    mean: Tensor
    variance: Tensor
    covariance: Tensor | None = None


@runtime_checkable
class Source(Protocol):
    """Anything with this one method is a source."""

    def belief(self, x: Tensor, others: Tensor) -> Belief:
        """The moments at ``x``, with their covariance with the function at ``others`` if that is known.

        Both are float64, ``points x dimensions``, in the caller's units; ``others`` may have no rows.
        Gradients in ``x`` are used where they exist.
        """
        ...


def read_answer(answer: Any, size: int) -> tuple[Tensor, Tensor]:
    """The mean of a prediction at ``size`` points, and its variances (a vector) or its covariance (a matrix).

    ``answer`` is a distribution, a BoTorch posterior, a prediction, a tuple of a mean and a variance or covariance,
    a matrix with an ensemble's member in each row, or just the values. Gradients are kept.
    """
    if isinstance(answer, tuple):
        if len(answer) != 2:
            raise ValueError(f"expected (mean, variance) or (mean, covariance); got a tuple of {len(answer)}")
        mean, spread = answer
    elif hasattr(answer, "variance"):
        joint = getattr(answer, "distribution", answer)  # A BoTorch posterior wraps one.
        mean, spread = answer.mean, getattr(joint, "covariance_matrix", answer.variance)
    else:
        mean, spread = _numbers(answer, "the answer"), 0.0
        members = mean[..., 0] if mean.dim() == 3 and mean.shape[2] == 1 else mean
        if members.dim() == 2 and len(members) > 1 and members.shape[1] == size:
            mean, spread = members.mean(0), members.T.cov().reshape(size, size)
    mean, spread = _numbers(mean, "the mean"), _numbers(spread, "the variance")
    if not _is_vector(mean, size):
        raise ValueError(f"expected one value for each of {size} points; got shape {tuple(mean.shape)}")
    if spread.shape != (size, size):
        if spread.dim() and not _is_vector(spread, size):
            raise ValueError(
                f"expected {size} variances or a {size} x {size} covariance; got shape {tuple(spread.shape)}"
            )
        spread = spread.reshape(-1).expand(size)
    return mean.reshape(size), spread.to(mean.device)


def checked(belief: Belief, points: int, others: int) -> Belief:
    """``belief`` with rounding below zero removed from its variances, or an error that says what is wrong with it."""
    shapes = ((points,), (points,), (points, others))
    for field, values, shape in zip(Belief._fields, belief, shapes, strict=True):
        if values is None:
            continue
        if values.shape != shape:
            raise ValueError(f"its {field} has shape {tuple(values.shape)}; expected {shape}")
        if not values.isfinite().all():
            raise ValueError(f"its {field} holds {'NaN' if values.isnan().any() else 'an infinity'}")
    mean, variance, covariance = belief
    if points and variance.min() < -ROUNDING * (variance.max().clamp_min(0) + ROUNDING * mean.square().max()):
        raise ValueError(f"it gives a negative variance, {variance.min().item():.3g}")
    return Belief(mean, variance.clamp_min(0), covariance)


def _numbers(values: Any, name: str) -> Tensor:
    return values.double() if isinstance(values, Tensor) else as_tensor(values, name)


def _is_vector(values: Tensor, size: int) -> bool:
    return values.shape in ((size,), (size, 1), (1, size)) or values.numel() == size == 1


def nowhere(x: Tensor) -> Tensor:
    """No points, of the dimension of ``x``: the ``others`` of a query that needs no covariance."""
    return torch.empty_like(x[:0])
