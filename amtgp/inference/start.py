"""Where learning begins: the series' lengthscale and noise, shifts and stretches, and latent positions."""

import math

import torch
from torch import Tensor

from amtgp.data.collection import Batch, stray
from amtgp.data.suspects import suspects
from amtgp.inference import matching
from amtgp.inference.drift import Drift
from amtgp.inference.search import anchored
from amtgp.inference.trends import Trends
from amtgp.inference.whitening import Blocks, Whitener
from amtgp.kernels.covariances import NOISE, RESIDUAL

PROBED_POINTS = 1500  # From which the lengthscale is guessed.
LENGTHSCALES = (0.004, 2.0, 10)  # The least, the greatest and the number tried.
NOISE_RATIOS = (1e-4, 1e-2, 1e-1, 1.0, 8.0)  # Without the last, mere noise would pass for a very short lengthscale.
MISFIT = 0.03  # Added to the first guess of the noise, for what the start leaves unaligned.
REFERENCES = 20  # Series that each series is matched against.
NEAR = 0.0213  # A reference is known this far from its points, or as far as their spacing. Odd, to avoid ties.
SHARPNESS = (0.05, 4)  # A match weighs (mismatch + the first) to minus the second.
UNLIKE = 0.01  # A match that weighs less than this share of the best is with another shape, and is ignored.
PULL = 0.01  # Of each clock towards the identity, against a weight of 1 for its best match.
TOLERANCES = (1.0, 0.3, 0.1, 0.05, 0.05, 0.03)  # Matches that disagree by more are discounted, round by round.
GRID = 96  # On which the series are compared for their latent positions.
NOTABLE = 0.05  # The share of the energy that gets a shape its own factor from the start.
IMPUTATIONS = 5


def lengthscale_and_noise(batch: Batch) -> tuple[float, float]:
    """Those of a Matérn-5/2 GP for each series, by a search over a grid. The noise includes ``MISFIT``."""
    whole = batch
    batch = batch.take(slice(None, None, max(1, batch.x.numel() // PROBED_POINTS)))
    blocks, used = Blocks.of(batch).compressed(), batch.used
    centred = batch.y - (batch.y * used).sum(-1, keepdim=True) / used.sum(-1, keepdim=True).clamp_min(1)
    count, prior = max(1, int(used.sum())), RESIDUAL["rough_length"]

    def score(log_length: float, ratio: float) -> tuple[float, float, float, float]:
        """The log posterior with the variance at its best, then the arguments, and that variance."""
        parameters = batch.x.new_full((batch.x.shape[2], len(RESIDUAL)), log_length)
        parameters[:, : NOISE + 1] = parameters.new_tensor([-30, 0, -30, math.log(ratio)])
        whitener = Whitener.from_roots(blocks, blocks.inverse_roots(blocks.covariance(parameters)))
        variance = float(whitener(centred[None, ..., None]).square().sum()) / count + 1e-8
        evidence = float(whitener.log_normaliser().sum()) - 0.5 * count * math.log(variance)
        return evidence - 0.5 * ((log_length - prior.centre) / prior.spread) ** 2, log_length, ratio, variance

    low, high, steps = LENGTHSCALES
    step = math.log(high / low) / (steps - 1)
    best = max(score(math.log(low) + n * step, ratio) for n in range(steps) for ratio in NOISE_RATIOS)
    _, log_length, ratio, variance = max(best, *(score(best[1] + side * step / 3, best[2]) for side in (-1, 1)))
    lengthscale = math.exp(log_length)
    if suspects(whole.x[whole.used], whole.y[whole.used], whole.used.sum(-1).flatten(0, 1))[1].any():
        # Such a GP takes spikes one sample wide for noise. If they recur, the template must resolve them.
        gaps = whole.x.diff()[whole.seen[..., 1:]]
        lengthscale = min(lengthscale, float(gaps[gaps > 0].median()))
    return lengthscale, ratio * variance + MISFIT


def affine_drifts(batch: Batch, references: int = REFERENCES, *, alike: bool = False) -> Tensor:
    """``clocks x 2``, the offset and the slope of drifts that agree with the best matches between pairs of series.

    If the series are known to be ``alike``, all pairs count the same. Otherwise a poor match may be with another shape.
    """
    extent = batch.extent()
    clocks, members = batch.x.shape[:2]
    ends, suits = matching.placements(extent)
    real = batch.used.flatten(2).any(-1).flatten()
    if clocks < 2 or not len(ends):
        return torch.zeros_like(extent)
    chosen = real.nonzero()[:, 0]
    chosen = chosen[torch.linspace(0, len(chosen) - 1, min(references, len(chosen))).round().long()]
    x, y, used = (field.flatten(0, 1)[chosen] for field in (batch.x, batch.y, batch.used))
    relative = matching.mismatch(batch, resample(x, y, used, matching.fine_grid(extent)), ends)
    best = matching.likeliest(relative, extent, ends, suits)
    own, others = torch.arange(clocks, device=ends.device), chosen // members
    weights = (relative.gather(-1, best)[..., 0] + SHARPNESS[0]).pow(0 if alike else -SHARPNESS[1])
    weights = weights * real.view(clocks, members, 1) * suits.any(1)[:, None, None] * (own[:, None, None] != others)
    weights = weights / weights.amax((1, 2), keepdim=True).clamp_min(1e-9)
    weights = (weights - UNLIKE).clamp_min(0)

    # If a match takes x to t, the two drifts differ by about t - x midway between them.
    x, t = extent[:, None, None], ends[best[..., 0]]
    identity = torch.eye(clocks).to(x)
    signs = (identity[:, None, None] - identity[others])[..., None, :, None]
    design = (signs * torch.stack([torch.ones_like(t), (x + t) / 2], -1).unsqueeze(-2)).flatten(-2)
    drifts, misses = x.new_zeros(2 * clocks), torch.zeros_like(weights)
    for tolerance in TOLERANCES:
        weighted = (design * (weights / (1 + misses / tolerance**2))[..., None, None]).flatten(0, -2).T
        normal = weighted @ design.flatten(0, -2) + PULL * torch.eye(2 * clocks).to(x)
        drifts = torch.linalg.solve(normal, weighted @ (t - x).flatten())
        misses = (design @ drifts - (t - x)).square().mean(-1)
    return drifts.view(clocks, 2)


def landmark_drifts(batch: Batch, landmarks: Tensor, drift: Drift, rough: Tensor) -> Tensor:
    """Inducing values that meet the landmarks, and in the middle of each clock keep near ``rough`` ones, if any."""
    middle = batch.extent().mean(1, keepdim=True)
    precision = rough.any(1, keepdim=True).to(rough) / matching.STEP**2
    return anchored(drift, batch.anchors, landmarks, middle, drift.warps(rough)(middle), precision)


def latent_positions(batch: Batch, times: Tensor, most: int) -> Tensor:
    """``clocks x members x factors``: the leading principal components of the series at ``times``."""
    seen = times[batch.used & ~stray(batch.x)]
    grid = torch.linspace(float(seen.min()), float(seen.max()), GRID, dtype=times.dtype, device=times.device)
    values, known = (part.flatten(2).flatten(0, 1) for part in resample(times, batch.y, batch.used, grid))
    coverage = known.mean(0)
    values, guess = values * coverage.sqrt(), (known * values).mean(0) / coverage.sqrt().clamp_min(1e-9)
    for _ in range(IMPUTATIONS):
        left, sizes, right = torch.linalg.svd(torch.lerp(guess, values, known), full_matrices=False)
        rank = min(max(int((sizes.square() > NOTABLE * sizes.square().sum()).sum()), 1), most)
        guess = (left[:, :rank] * sizes[:rank]) @ right[:rank]
    scores = left[:, :rank] * sizes[:rank] / (coverage.sum() * len(values)).sqrt().clamp_min(1e-9) * len(values) ** 0.5
    signs = scores.gather(0, scores.abs().argmax(0, keepdim=True)).sign()  # Which the SVD leaves open.
    return (scores * signs).view(*times.shape[:2], rank)


def positions_with_trends(batch: Batch, times: Tensor, most: int) -> Tensor:
    """As ``latent_positions``, of the series less their straight lines; and then two more factors for those."""
    trends = Trends.of(times, batch.y, batch.used)
    shapes = latent_positions(batch._replace(y=trends.standard()), times, max(1, most - 2))
    return torch.cat([shapes, trends.coefficients.mean(2)], -1)


def resample(x: Tensor, y: Tensor, used: Tensor, grid: Tensor) -> matching.References:
    """Series (``... x points``) read linearly on a grid, and where that is near their points."""
    x, order = x.where(used, torch.inf).sort(stable=True)
    y, last = y.gather(-1, order), (used.sum(-1, keepdim=True) - 1).clamp_min(0)
    after = torch.searchsorted(x, grid.expand(*x.shape[:-1], -1).contiguous())
    before, after = torch.minimum((after - 1).clamp_min(0), last), torch.minimum(after, last)
    x = x.nan_to_num(posinf=0)
    low, high = x.gather(-1, before), x.gather(-1, after)
    values = torch.lerp(
        y.gather(-1, before), y.gather(-1, after), ((grid - low) / (high - low).clamp_min(1e-12)).clamp(0, 1)
    )
    usual = (x.gather(-1, last) - x[..., :1]) / last.clamp_min(1)
    near = torch.minimum((grid - low).abs(), (grid - high).abs()) < usual.clamp_min(NEAR) * 1.01
    known = near & (x[..., :1] - NEAR < grid) & (grid < x.gather(-1, last) + NEAR) & used.any(-1, keepdim=True)
    return matching.References(values, known.to(values))
