"""The posterior of the template, which is Gaussian given the warps and the latent positions.

A channel of a series is zᵀh(t): its latent position z times a few curves h, each a spline on the common clock.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from amtgp.data.collection import Batch
from amtgp.kernels.spline import Spline
from fpdgp.gaussian import log_volume, root

NODES = (20, 400)  # The fewest and the most within the data.
NODES_A_LENGTHSCALE = 3
CHEAP = 80  # So many nodes are always allowed. Beyond that, only
NODES_A_GAP = 2.003  # so many between two points of a series (odd, to avoid ties),
POINTS_A_NODE = 8  # or one for so many points of all the series.
BRIEF = 0.06  # The points of a shorter series count as spread over this time.
FAR = (1, 2, 4, 8, 16)  # The nodes beyond each end lie so many steps out.
FAR_STEP = 0.06  # At least.
FLAT_DENSITY = 0.08  # Of nodes where the template is straight, relative to where it bends most.
FINE = 4096  # Cells on which the density of nodes is worked out.


class Statistics(NamedTuple):
    """All that the template needs from the data. They add over series.

    The expected log likelihood of values h at the nodes is ``constant + shift·h - hᵀ precision h / 2``.

    Attributes:
        precision: ``channels x (factors · nodes) x (factors · nodes)``.
        shift: ``channels x (factors · nodes)``.
        constant: a number.
        gram: ``channels x nodes x nodes``, the precision if every z were 1.
        weight: for each channel, the number of points, each divided by its series' scale.
    """

    precision: Tensor
    shift: Tensor
    constant: Tensor
    gram: Tensor
    weight: Tensor

    @classmethod
    def zeros(cls, mean: Tensor) -> "Statistics":
        """Those of no data, for a template with this mean."""
        (channels, _, nodes), size = mean.shape, mean[0].numel()
        shapes = (channels, size, size), (channels, size), (), (channels, nodes, nodes), (channels,)
        return cls(*map(mean.new_zeros, shapes))

    def blend(self, other: "Statistics", own: float, others: float) -> "Statistics":
        """A weighted sum."""
        return Statistics(*(own * mine + others * theirs for mine, theirs in zip(self, other, strict=True)))


class Template(NamedTuple):
    """A Gaussian over the curves at the nodes.

    Attributes:
        mean: ``channels x factors x nodes``.
        covariance: ``channels x factors x nodes x factors x nodes``.
    """

    mean: Tensor
    covariance: Tensor

    def rotated(self, matrix: Tensor) -> "Template":
        """The law of ``matrix @ h``."""
        covariance = torch.einsum("ar,crmsn,bs->cambn", matrix, self.covariance, matrix)
        return Template(matrix @ self.mean, covariance)

    def trace(self, matrix: Tensor) -> Tensor:
        """``channels x factors x factors``: E[δ matrix δᵀ], with δ the curves less their mean."""
        return (self.covariance * matrix[..., None, :, None, :]).sum((-3, -1))

    def doubt(self, sums: Statistics) -> Tensor:
        """The precision that this uncertainty adds to a latent position, for an average point of each channel."""
        return self.trace(sums.gram) / sums.weight.clamp_min(1e-9)[:, None, None]

    def prior_gradient(self, precision: Tensor) -> Tensor:
        """That of the KL divergence in the prior's covariance, given its ``precision``."""
        curves = self.mean.flatten(0, 1)
        moments = curves.T @ curves + self.covariance.diagonal(dim1=1, dim2=3).sum((0, -1))
        return 0.5 * (len(curves) * precision - precision @ moments @ precision)

    def root(self) -> Tensor:
        """A Cholesky factor of the covariance, over factors and nodes together."""
        return root(self.covariance.flatten(1, 2).flatten(2))


def solve(statistics: Statistics, prior: Tensor) -> tuple[Template, Tensor, Tensor]:
    """The best template under the ``prior`` covariance of each curve, a root of its precision, and the bound.

    The bound is the expected log likelihood less the template's KL divergence.
    """
    channels, nodes = len(statistics.shift), len(prior)
    factors, prior_root = statistics.shift.shape[1] // nodes, root(prior)
    factor = root(statistics.precision + torch.block_diag(*[torch.cholesky_inverse(prior_root)] * factors))
    covariance = torch.cholesky_inverse(factor).mT
    mean = torch.cholesky_solve(statistics.shift.unsqueeze(-1), factor).squeeze(-1)
    volume = log_volume(factor).sum() + channels * factors * log_volume(prior_root)
    template = Template(mean.view(-1, factors, nodes), covariance.reshape(-1, factors, nodes, factors, nodes))
    return template, factor, statistics.constant + 0.5 * (statistics.shift * mean).sum() - volume


def most_nodes(batch: Batch) -> int:
    """As many as the data can resolve. Rough series would ask for many more, at a cost that grows with their cube."""
    counts = batch.seen.sum(-1)
    gaps = float((counts.amax((1, 2)) * 2 / batch.extent().diff()[:, 0].clamp_min(BRIEF)).mean())
    return min(max(CHEAP, round(NODES_A_GAP * gaps), int(counts.sum((0, 1)).max()) // POINTS_A_NODE), NODES[1])


def even_nodes(span: Tensor, lengthscale: float, most: int) -> Tensor:
    """Nodes across ``span`` that resolve ``lengthscale``, if ``most`` can."""
    low, high = span.tolist()
    count = _count(high - low, lengthscale, most)
    return _with_far(torch.linspace(low, high, count, dtype=span.dtype, device=span.device))


def adapted_nodes(spline: Spline, curves: Tensor, span: Tensor, lengthscale: float, most: int) -> Tensor:
    """Nodes across ``span``, closest where any of ``curves`` (``... x nodes``) bends most."""
    low, high = span.tolist()
    grid = torch.linspace(low, high, FINE + 1, dtype=span.dtype, device=span.device)
    step = (high - low) / FINE
    bends = spline.slope_taps(grid).read(curves.flatten(0, -2).T.contiguous()).diff(dim=0).square().mean(1)
    reach = min(max(round(lengthscale / step), 1), FINE // 4)
    for _ in range(2):
        bends = torch.nn.functional.avg_pool1d(bends[None], 2 * reach + 1, 1, reach, count_include_pad=False)[0]
    density = (bends / bends.max().clamp_min(1e-300)).pow(0.2) + FLAT_DENSITY
    mass = torch.nn.functional.pad(density.cumsum(0), (1, 0))
    count = _count(1.3 * mass[-1].item() * step, lengthscale, most)
    marks = torch.linspace(0, 1, count, dtype=span.dtype, device=span.device) * mass[-1]
    cell = torch.bucketize(marks, mass[1:-1])
    return _with_far(grid[cell] + step * (marks - mass[cell]) / density[cell])


def _count(length: float, lengthscale: float, most: int) -> int:
    return max(min(round(NODES_A_LENGTHSCALE * length / lengthscale), most), NODES[0])


def _with_far(nodes: Tensor) -> Tensor:
    """A few more nodes beyond each end, ever further apart, through which forecasts return to the prior."""
    far = nodes.new_tensor(FAR)
    sides = [
        width * far * (FAR_STEP / width).clamp_min(1).pow(torch.linspace(0, 1, len(far)).to(far))
        for width in (nodes[1] - nodes[0], nodes[-1] - nodes[-2])
    ]
    return torch.cat([nodes[0] - sides[0].flip(0), nodes, nodes[-1] + sides[1]])
