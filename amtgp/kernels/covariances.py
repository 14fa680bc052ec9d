"""The covariances of the drift, the template and the residual in ``fit``, with the priors of their parameters.

Each takes its parameters as a vector, in the order of its table. Time runs from -1 to 1, and y has unit variance.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

UNDERFLOW = -60.0  # Exponents are cut here, because arithmetic on subnormal numbers is slow.
DRIFT_JITTER = 1e-8  # Relative to the mean variance.
TEMPLATE_JITTER = 1e-6


class Hyper(NamedTuple):
    """A parameter's Gaussian prior and its bounds."""

    centre: float
    spread: float
    low: float
    high: float

    @classmethod
    def positive(cls, median: float, spread: float, low: float, high: float) -> "Hyper":
        """A parameter that is held as its logarithm."""
        return cls(math.log(median), spread, math.log(low), math.log(high))


DRIFT = {
    "shift": Hyper.positive(0.05, 2.0, 1e-4, 1.0),  # The first four are standard deviations.
    "stretch": Hyper.positive(0.05, 2.0, 1e-4, 1.0),
    "slow": Hyper.positive(0.03, 2.0, 1e-4, 0.5),
    "fast": Hyper.positive(0.02, 2.0, 1e-4, 0.3),
    "fast_length": Hyper.positive(0.2, 0.7, 0.08, 0.24),  # Any longer, and it would only repeat the slow bends.
    "pivot": Hyper(0.0, 1.0, -1.5, 1.5),  # The time that a stretch leaves in place.
    "growth": Hyper(0.0, 0.4, -1.5, 1.5),  # The bends' size varies as exp(growth · time).
}
SLOW_LENGTH = 0.5
STIFFNESS = {"shift": 1, "stretch": 2, "smooth": 3, "free": 4}  # How many of the drift's terms each keeps.

TEMPLATE = {
    "length": Hyper.positive(0.3, 2.0, 1e-3, 10.0),
    "tail": Hyper.positive(2.0, 1.5, 0.05, 100.0),
    "level": Hyper.positive(0.5, 1.0, 0.01, 10.0),
    "adaptation": Hyper(0.5, 0.5, 0.0, 2.0),
}

RESIDUAL = {
    "smooth": Hyper.positive(0.01, 4.0, 1e-8, 10.0),  # The first four are variances.
    "rough": Hyper.positive(0.01, 4.0, 1e-8, 10.0),
    "slow": Hyper.positive(0.01, 4.0, 1e-8, 100.0),
    "noise": Hyper.positive(0.01, 4.0, 1e-7, 10.0),
    "smooth_length": Hyper.positive(0.2, 1.5, 1e-4, 3.0),
    "rough_length": Hyper.positive(0.2, 1.5, 1e-4, 3.0),
    "slow_length": Hyper.positive(1.5, 1.0, 0.05, 30.0),
}
NOISE = 3  # The place of the noise in RESIDUAL; the variances of the residual come before it.
SMOOTHNESS = (math.inf, 2.5, 1.5)  # The Matérn order of each part of the residual.


def drift_covariance(parameters: Tensor, nodes: Tensor, terms: int) -> Tensor:
    """The first ``terms`` of a shift, a stretch, slow bends (squared exponential) and fast ones (Matérn-5/2)."""
    *sizes, fast_length = parameters[:5].exp()
    pivot, growth = parameters[5:]
    squares, envelope = (nodes[:, None] - nodes).square(), (growth * (nodes[:, None] + nodes)).exp()
    parts = [
        torch.ones_like(squares),
        torch.outer(nodes - pivot, nodes - pivot),
        envelope * _decay(squares / (2 * SLOW_LENGTH**2)),
        envelope * _matern(squares.sqrt() / fast_length),
    ]
    total = torch.tensordot(torch.stack(sizes[:terms]).square(), torch.stack(parts[:terms]), 1)
    return total + (DRIFT_JITTER * total.diagonal().mean()).expand(len(nodes)).diag()


def template_covariance(parameters: Tensor, nodes: Tensor) -> Tensor:
    """A constant plus a rational quadratic, whose lengthscale is shorter where the nodes are closer."""
    length, tail, level = parameters[:3].exp()
    widths = nodes.diff()
    # Wider cells count no less than the widest of ordinary size, so the few far nodes stay far.
    relative = (widths / widths.median()).clamp_max(4)
    place = torch.nn.functional.pad((widths * relative.pow(-parameters[3])).cumsum(0), (1, 0)) / length
    shape = (-tail * ((place[:, None] - place).square() / (2 * tail)).log1p()).exp()
    return level.square() + shape + torch.full_like(nodes, TEMPLATE_JITTER).diag()


def residual_covariance(parameters: Tensor, lags: Tensor) -> Tensor:
    """A squared exponential, a Matérn-5/2 and a long Matérn-3/2, without the noise.

    ``parameters`` is ``... x 7``, and its leading dimensions broadcast with ``lags``, which are not negative.
    """
    smooth, rough, slow, _, smooth_length, rough_length, slow_length = parameters.exp().unbind(-1)
    three = lags * (math.sqrt(3) / slow_length)
    total = (smooth * _decay(lags.square() * (0.5 / smooth_length.square()))).addcmul(
        rough, _matern(lags / rough_length)
    )
    return total.addcmul(slow * _decay(three), 1 + three)


def residual_spectrum(parameters: Tensor, frequencies: Tensor) -> Tensor:
    """The density S with ``residual_covariance(lag)`` = ∫ S(ω) cos(ω lag) dω over ω > 0."""
    total = torch.zeros_like(frequencies)
    variances, lengths = parameters[..., :NOISE].exp().unbind(-1), parameters[..., NOISE + 1 :].exp().unbind(-1)
    for variance, length, order in zip(variances, lengths, SMOOTHNESS, strict=True):
        squares = (frequencies * length).square()
        if order == math.inf:
            density = _decay(squares / 2) / math.sqrt(2 * math.pi)
        else:  # Student's t with 2 · order degrees of freedom.
            peak = math.gamma(order + 0.5) / (math.gamma(order) * math.sqrt(2 * order * math.pi))
            density = peak * (1 + squares / (2 * order)).pow(-order - 0.5)
        total = total + 2 * variance * length * density
    return total


def _matern(distance: Tensor) -> Tensor:
    five = math.sqrt(5) * distance
    return (1 + five).addcmul(five, five, value=1 / 3) * _decay(five)


def _decay(exponent: Tensor) -> Tensor:
    return (-exponent).clamp_min(UNDERFLOW).exp()
