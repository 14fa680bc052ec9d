"""The ways in which the sources may bear on the target, and the search among them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fpdgp.link import Link

GAIN_VARIANCE = 1.0  # Of a free gain between standardised values, and of the offset.
FOREIGN = 5.0  # A source this many of the target's standard deviations away from the data is in other units.


class Hypothesis(NamedTuple):
    """The sources that matter, by number. With ``same``, the one source is in the target's units: gain 1, offset 0."""

    sources: tuple[int, ...] = ()
    same: bool = False

    def log_prior(self, count: int) -> float:
        """Among ``count`` sources. No transfer has a half; each number of sources, and ``same``, share the rest."""
        if not self.sources:
            return -math.log(2) if count else 0.0
        return -math.log(2 * (count + 1) * math.comb(count, len(self.sources)))

    def place(self, values: Tensor, count: int) -> Tensor:
        """A column for each source that matters, among columns of zeros for the rest of the ``count``."""
        return values @ torch.eye(count).to(values)[list(self.sources)]

    def link(self, identities: Tensor, discrepancy: Tensor, errors: Tensor) -> Link:
        """The link of each component.

        Args:
            identities: ``sources x 2``, the offset and gain that leave each source as it is.
            discrepancy: ``components x 1``, the variance of δ. With ``same``, offset and gain stray as far as δ does.
            errors: ``components x len(self.sources)``, the squared factors on the sources' errors.
        """
        count = len(identities)
        placed = self.place(errors, count)
        active = errors.new_tensor([True] + [source in self.sources for source in range(count)])
        if not self.same:
            variances = (GAIN_VARIANCE * active).expand(len(errors), -1)
            return Link(torch.zeros_like(variances), variances, placed)
        offset, gain = identities[self.sources[0]]
        means = active * torch.cat([offset[None], gain.expand(count)])
        return Link(means.expand(len(errors), -1), discrepancy * active, placed * gain.square())


def explore(log_evidence: Callable[[Hypothesis], float], identities: Tensor, means: Tensor, y: Tensor) -> None:
    """Call ``log_evidence`` once on each hypothesis worth weighing. The number of calls is linear in the sources.

    These are no transfer, each source alone, and the sets that grow from the best source while the evidence does.
    """
    count = len(identities)
    for source, (offset, gain) in enumerate(identities):
        if (y - offset - gain * means[source]).square().sum() <= FOREIGN**2 * len(y):
            log_evidence(Hypothesis((source,), same=True))
    log_evidence(Hypothesis())
    alone = [log_evidence(Hypothesis((source,))) for source in range(count)]
    ranked = sorted(range(count), key=lambda source: -alone[source])
    chosen, best = tuple(ranked[:1]), max(alone, default=0.0)
    for source in ranked[1:]:
        larger = tuple(sorted((*chosen, source)))
        if (value := log_evidence(Hypothesis(larger))) > best:
            chosen, best = larger, value
