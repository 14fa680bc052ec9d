"""The source protocol, and the reading of whatever a model answers."""

from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.distributions import Distribution

from fpdgp.arrays import as_tensor
from fpdgp.gaussian import add_diagonal

DRAWS = 1024  # From a distribution that has no formula for what is needed.
MEMBERS = 100  # The correlations in a smaller ensemble are largely chance, so only its variances are read.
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
    elif isinstance(answer, Distribution) or hasattr(answer, "variance"):
        joint = getattr(answer, "distribution", answer)  # A BoTorch posterior wraps one.
        try:
            mean = answer.mean
            spread = joint.covariance_matrix if hasattr(joint, "covariance_matrix") else answer.variance
        except NotImplementedError:
            values = draws(answer)
            mean, spread = values.mean(0), values.var(0)
    elif (members := ensemble(answer, size)) is not None:
        mean = members.mean(0)
        spread = members.var(0) if len(members) < MEMBERS else members.T.cov().reshape(size, size)
    else:
        mean, spread = answer, 0.0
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


def ensemble(answer: Any, size: int) -> Tensor | None:
    """``members x size`` if ``answer`` is an array with the predictions of several members in its rows."""
    if not isinstance(answer, list) and not hasattr(answer, "__array__"):
        return None
    members = _numbers(answer, "the answer")
    several = members.shape[1:] in ((size,), (size, 1)) and len(members) > 1
    return members.reshape(-1, size) if several else None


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


def check_definite(covariance: Tensor, mean: Tensor) -> None:
    """Refuse a square covariance that is not symmetric and positive semi-definite, to within rounding."""
    covariance = covariance.detach()
    slack = ROUNDING * covariance.trace() + ROUNDING**2 * mean.detach().square().max() + torch.finfo(mean.dtype).tiny
    failed = torch.linalg.cholesky_ex(add_diagonal(covariance, slack)).info
    if failed or (covariance - covariance.T).abs().max() > slack:
        raise ValueError("its covariance is not symmetric and positive semi-definite")


def draws(distribution: Distribution) -> Tensor:
    """The same draws every time, leaving the global generators as they were."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return distribution.sample(torch.Size([DRAWS]))


def _numbers(values: Any, name: str) -> Tensor:
    return values.double() if isinstance(values, Tensor) else as_tensor(values, name)


def _is_vector(values: Tensor, size: int) -> bool:
    return values.shape in ((size,), (size, 1), (1, size)) or values.numel() == size == 1
