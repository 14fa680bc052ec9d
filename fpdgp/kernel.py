"""The discrepancy GP that ``fit`` uses, and the prior of its hyperparameters."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fpdgp.gaussian import batch_size
from fpdgp.hypotheses import Hypothesis
from fpdgp.link import Link
from fpdgp.panel import Sites
from fpdgp.posterior import Prior

NOISE_FLOOR = 1e-9  # A variance in standard units, so that repeated and noise-free points factorise.
UNDERFLOW = -100.0  # Exponents are cut here, because arithmetic on subnormal numbers is slow.
RUNGS = 8  # Lengthscales tried as starting points.


class LogNormal(NamedTuple):
    """A prior, by its median and the standard deviation of its logarithm."""

    median: float
    spread: float

    def value(self, z: Tensor) -> Tensor:
        """The value that lies ``z`` standard deviations from the median."""
        return self.median * (self.spread * z).exp()

    def score(self, value: float) -> float:
        """The inverse of ``value``."""
        return math.log(value / self.median) / self.spread


class Parts(NamedTuple):
    """The priors of δ's two parts.

    Attributes:
        size: of δ's standard deviation.
        odds: of the rough part's variance over the smooth part's.
        rate: of how many times shorter the rough part's lengthscales are.
    """

    size: LogNormal
    odds: LogNormal
    rate: LogNormal


# All in standard deviations of the inputs, the target and the sources.
LENGTHSCALE = LogNormal(0.7, 1.2)  # The geometric mean over the inputs, divided by the root of their number.
RELEVANCE = LogNormal(1.0, 0.7)  # Each input's lengthscale over that mean.
NOISE = LogNormal(0.12, 1.7)
ALONE = Parts(LogNormal(1.1, 0.7), LogNormal(0.2, 3.5), LogNormal(1.7, 0.8))  # δ is the whole target.
# δ is what the sources leave: less, and rougher, since it also holds the errors that they do not state.
LEFT_OVER = Parts(LogNormal(0.3, 1.3), LogNormal(2.0, 2.5), LogNormal(10.0, 1.2))
ERROR = LogNormal(0.8, 0.7)  # The factor on a source's own error.
BEND = LogNormal(0.1, 2.0)  # The inverse lengthscale along a source's mean.


class Kernel(NamedTuple):
    """A squared exponential plus a Matérn-3/2, over the inputs and the sources' means. One row a component.

    Through the means, δ can follow a curved relation between a source and the target.

    Attributes:
        rates: ``components x dimensions``, squared inverse lengthscales in the caller's units.
        bends: ``components x sources``, the same along each source's standardised mean.
        smooth: ``components x 1``, the variance of the squared exponential.
        rough: that of the Matérn part.
        sharpness: what the Matérn part multiplies the distance by.
    """

    rates: Tensor
    bends: Tensor
    smooth: Tensor
    rough: Tensor
    sharpness: Tensor

    def marginals(self, sites: Sites) -> tuple[Tensor, Tensor]:
        """The mean and the variance, the same at every point."""
        return self.smooth.new_zeros(1), self.smooth + self.rough

    def covariance(self, left: Sites, right: Sites) -> Tensor:
        """``components x left x right``. The sources' means may have a leading dimension for the components."""
        rows = batch_size(len(right.x) * max(self.rates.shape))
        pairs = zip(left.x.split(rows), left.view.means.split(rows, -1), strict=True)
        blocks = [self._block(x, means, right) for x, means in pairs]
        return blocks[0] if len(blocks) == 1 else torch.cat(blocks, -2)

    def _block(self, x: Tensor, means: Tensor, right: Sites) -> Tensor:
        squares = torch.tensordot(self.rates, (x.T[:, :, None] - right.x.T[:, None]).square(), 1)
        for bend, a, b in zip(self.bends.T, means.unbind(-2), right.view.means.unbind(-2), strict=True):
            squares = squares.addcmul(bend[:, None, None], (a.unsqueeze(-1) - b.unsqueeze(-2)).square())
        # The root has no slope at zero, though the kernel does.
        decay = (squares.clamp_min(1e-30).sqrt() * -self.sharpness[..., None]).clamp_min(UNDERFLOW)
        smooth = (-0.5 * squares).clamp_min(UNDERFLOW).exp() * self.smooth[..., None]
        return smooth.addcmul((1 - decay) * decay.exp(), self.rough[..., None])


class Space(NamedTuple):
    """The hyperparameters under one hypothesis, as coordinates whose prior is a standard normal.

    Attributes:
        hypothesis: the sources that matter.
        spreads: the scale of each input.
        identities: ``sources x 2``, the offset and gain that leave each source as it is.
    """

    hypothesis: Hypothesis
    spreads: Tensor
    identities: Tensor

    @property
    def size(self) -> int:
        """The number of coordinates."""
        return sum(self._widths)

    def prior(self, z: Tensor) -> Prior:
        """One component for each row of ``z``."""
        lengths, noise, size, odds, rate, errors, bends = z.split(self._widths, -1)
        root, common = math.sqrt(len(self.spreads)), lengths.mean(-1, keepdim=True)
        lengths = self.spreads * root * LENGTHSCALE.value(root * common) * RELEVANCE.value(lengths - common)
        parts = LEFT_OVER if self.hypothesis.sources else ALONE
        variance, odds = parts.size.value(size).square(), parts.odds.value(odds)
        bends = BEND.value(bends).square() * (not self.hypothesis.same)
        kernel = Kernel(
            rates=lengths.pow(-2),
            bends=self.hypothesis.place(bends, len(self.identities)),
            smooth=variance / (1 + odds),
            rough=variance * odds / (1 + odds),
            sharpness=math.sqrt(3) * parts.rate.value(rate),
        )
        link = self.hypothesis.link(self.identities, variance, ERROR.value(errors).square())
        return Prior(link, kernel, NOISE.value(noise).square() + NOISE_FLOOR)

    def ladder(self, points: int) -> Tensor:
        """Starting points, with lengthscales from long down to the spacing of the data, each at two noise levels."""
        dimensions = len(self.spreads)
        rungs = torch.linspace(1, LENGTHSCALE.score(2 * points ** (-1 / dimensions)), RUNGS, dtype=self.spreads.dtype)
        z = self.spreads.new_zeros(RUNGS, 2, self.size)
        z[..., :dimensions] = rungs.to(z)[:, None, None] / math.sqrt(dimensions)
        z[..., dimensions] = z.new_tensor([-1.0, 0.7])
        return z.flatten(0, 1)

    @property
    def _widths(self) -> list[int]:
        return [len(self.spreads), 1, 1, 1, 1, len(self.hypothesis.sources), len(self.hypothesis.sources)]


def pack_prior(prior: Prior) -> dict[str, Tensor]:
    """The tensors of components whose discrepancy is a ``Kernel``, by the names they have in files."""
    assert isinstance(prior.discrepancy, Kernel)
    return prior.link._asdict() | prior.discrepancy._asdict() | {"noise": prior.noise}


def unpack_prior(tensors: dict[str, Tensor]) -> Prior:
    """The inverse of ``pack_prior``."""
    link, kernel = ([tensors[field] for field in fields] for fields in (Link._fields, Kernel._fields))
    return Prior(Link(*link), Kernel(*kernel), tensors["noise"])


def prior_shapes(components: int, dimensions: int, sources: int) -> dict[str, tuple[int, ...]]:
    """The shape of each tensor of ``pack_prior``."""
    widths = {"means": 1 + sources, "variances": 1 + sources, "errors": sources, "rates": dimensions, "bends": sources}
    return {name: (components, widths.get(name, 1)) for name in (*Link._fields, *Kernel._fields, "noise")}
