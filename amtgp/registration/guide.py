"""The mean shape at one scale, and how it pulls each series' clock.

Values and slopes pull by least squares, each as far as the series agree in it at that place. Turning points pull to
the mean's own, as far as the noise lets them be found: a peak's flanks move with its size, but its top does not.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from amtgp.registration.views import Lens, View

GAINS = (0.3, 3.0)  # How much the mean may be scaled to match a series.
FLOOR = 0.3  # The share of the mean variance between series that is added to the variance at each place.
FREEDOM = 4.0  # Of the Student's t that errors follow.
CHANCE = 3.0  # The mean's features count only beyond so many times the power that the series' scatter would give it.
INDEPENDENT = 1.75  # Errors so many scales apart count as independent.
LEAST_VARIANCE = 1e-10
TURN_SCATTER = 0.1  # The share of the slopes' scatter that counts as noise at a turning point.
TURN_ERROR = (0.05, 0.1)  # It is known to no better than this share of the scale, and this of its distance.
LONGEST = 2.0  # Of a pull, in scales.


class Pulls(NamedTuple):
    """For each series and window, a common time, how far it should move, and the precision of that."""

    times: Tensor
    moves: Tensor
    precision: Tensor


class Guide(NamedTuple):
    """What some series have in common through a lens. Tensors end in ``1 x channels x grid``.

    Attributes:
        lens: that lens.
        mean: of the three curves of ``View``.
        variance: of the value and the slope about the mean's.
        trust: in the mean's value and slope, from 0 to 1.
        jitter: the variance of a slope at a turning point; infinite if they are not to pull.
    """

    lens: Lens
    mean: Tensor
    variance: Tensor
    trust: Tensor
    jitter: Tensor

    @classmethod
    def of(cls, lens: Lens, view: View, noise: Tensor) -> tuple["Guide", Pulls]:
        """That of a view, and its pulls on those series. ``noise`` is each channel's variance times its spacing."""
        mean, count = view.mean(view.curves), view.weights.sum(0)
        gain, errors = _errors(lens, view, mean)
        scatter = view.mean(torch.cat([errors, view.curves[2:] - gain * mean[2:]]).square())
        overall = (count * scatter).sum(-1, keepdim=True) / count.sum(-1, keepdim=True).clamp_min(1e-9)
        variance = lens.blur(count * scatter[:2]) / lens.blur(count).clamp_min(1e-9) + FLOOR * overall[:2]
        chance, power = lens.blur(torch.stack([scatter[1:] / count.clamp_min(1), mean[1:].square()]), 2)
        trust = (1 - CHANCE * chance / (power + LEAST_VARIANCE)).clamp_min(0) * (1 - 1 / count.clamp_min(1))
        jitter = noise[:, None] / (4 * math.sqrt(math.pi) * lens.scale**3) + TURN_SCATTER * overall[1]
        guide = cls(lens, mean, variance + LEAST_VARIANCE, trust, jitter)
        return guide, guide._pulls(view, gain, errors)

    def pulls(self, view: View) -> Pulls:
        """On the series of a view."""
        return self._pulls(view, *_errors(self.lens, view, self.mean))

    def _pulls(self, view: View, gain: Tensor, errors: Tensor) -> Pulls:
        lens = self.lens
        rates, share = gain * self.mean[1:], lens.step / (INDEPENDENT * lens.scale)
        weighted = (
            rates * (share * self.trust) * view.weights / self.variance.addcmul(errors, errors, value=1 / FREEDOM)
        )
        moves, precision = self._turns(view, gain)
        force, precision = (weighted * errors).sum(0) + precision * moves, (weighted * rates).sum(0) + precision
        precision = precision.sum(1) + 1e-9
        total, longest = lens.windows(precision), LONGEST * lens.scale
        moves = (lens.windows(force.sum(1)) / total).clamp(-longest, longest)
        return Pulls(lens.windows(precision * lens.grid(total)) / total, moves, total)

    def _turns(self, view: View, gain: Tensor) -> tuple[Tensor, Tensor]:
        """In each cell where the mean turns, a step of Newton's to the series' own turn, and its precision."""
        lens, (slope, own) = self.lens, (curves[1] for curves in (self.mean, view.curves))
        fall, own_fall = (-slopes.diff(append=slopes[..., -1:]) for slopes in (slope, own))
        turns = slope * (slope - fall) < 0
        bends = (gain * fall * own_fall).clamp_min(0) / lens.step**2 + LEAST_VARIANCE
        moves = (own_fall * (slope / fall).where(turns, 0) - own) * gain * fall / (lens.step * bends)
        variance = self.jitter / bends + (TURN_ERROR[0] * lens.scale) ** 2 + (TURN_ERROR[1] * moves).square()
        longest = LONGEST * lens.scale
        return moves.clamp(-longest, longest), turns * self.trust[1] * view.weights / variance


def _errors(lens: Lens, view: View, mean: Tensor) -> tuple[Tensor, Tensor]:
    """Each series' size against the mean; and its value and slope less the mean's at that size, baselines apart."""
    slopes = view.weights * mean[1]
    shared, own = ((slopes * other).sum(-1, keepdim=True) + 1e-9 for other in (view.curves[1], mean[1]))
    gain = (shared / own).clamp(*GAINS)
    errors = view.curves[:2] - gain * mean[:2]
    return gain, errors - lens.baseline(errors, view.weights)
