"""Several sources asked together, with their answers in standard units."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from fpdgp.belief import Source
from fpdgp.link import View

FEW = 5  # Fewer points do not show the scale of the inputs or of a source.
FLAT = 1e-12  # Values that vary by less than this share of their size are constant.


class Sites(NamedTuple):
    """Inputs in the caller's units, ``points x dimensions``, and the sources' marginals there."""

    x: Tensor
    view: View

    def take(self, rows: Tensor | slice) -> "Sites":
        """Some of the points."""
        return Sites(self.x[rows], View(*(values[:, rows] for values in self.view)))


@dataclass(frozen=True)
class Panel:
    """Named sources, each with the centre and the scale that standardise it."""

    sources: Mapping[str, Source]
    centres: Tensor
    scales: Tensor

    @classmethod
    def raw(cls, sources: Mapping[str, Source], like: Tensor) -> Self:
        """The sources in their own units."""
        return cls(sources, like.new_zeros(len(sources)), like.new_ones(len(sources)))

    def ask(self, x: Tensor, others: Tensor) -> tuple[Sites, Tensor]:
        """The sources at ``x``, and their ``sources x points x others`` covariances."""
        shape = (len(self.sources), len(x))
        means, variances, loose, joint = (x.new_zeros(size) for size in (shape, shape, shape, (*shape, len(others))))
        for row, source in enumerate(self.sources.values()):
            means[row], variances[row], covariance = belief = source.belief(x, others)
            if covariance is None:
                positive = belief.variance > 0  # The root has no slope at zero.
                loose[row] = belief.variance.where(positive, 1).sqrt() * positive
            else:
                joint[row] = covariance
        return self._standardised(Sites(x, View(means, variances, loose)), joint)

    @classmethod
    def standard(cls, sources: Mapping[str, Source], x: Tensor, extra: Tensor) -> tuple[Self, Sites, Tensor]:
        """A panel whose sources have zero mean and unit spread over ``x`` and ``extra``, and its ``ask(x, x)``."""
        sites, joint = cls.raw(sources, x).ask(torch.cat([x, extra]) if len(extra) else x, x)
        means, variances, _ = sites.view
        count = max(1, len(sites.x))
        centres = means.sum(1) / count
        spreads = (((means - centres[:, None]).square() + variances).sum(1) / count).sqrt()
        panel = cls(sources, centres, usable_scale(spreads, centres))
        return panel, *panel._standardised(sites.take(slice(len(x))), joint[:, : len(x)])

    def identities(self, centre: Tensor, scale: Tensor) -> Tensor:
        """``sources x 2``: the offset and gain that leave each source as it is, for a target standardised so."""
        return torch.stack([self.centres - centre, self.scales], 1) / scale

    def _standardised(self, sites: Sites, joint: Tensor) -> tuple[Sites, Tensor]:
        means, variances, loose = sites.view
        centres, scales = self.centres[:, None], self.scales[:, None]
        view = View((means - centres) / scales, variances / scales.square(), loose / scales)
        return Sites(sites.x, view), joint / scales.square()[..., None]


def usable_scale(spread: Tensor, centre: Tensor) -> Tensor:
    """``spread``; for constant values their size; for zeros 1."""
    size = centre.abs()
    return spread.where(spread > FLAT * size, size.where(size > 0, 1.0))


def standardisation(values: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and a positive scale of each column, from any number of rows."""
    centre = values.sum(0) / max(1, len(values))
    return centre, usable_scale(((values - centre).square().sum(0) / max(1, len(values) - 1)).sqrt(), centre)
