"""Starting warps for series against a fitted template: the best shifts and stretches, each then bent to fit."""

import torch
from torch import Tensor

from amtgp.data.collection import Batch
from amtgp.inference import matching
from amtgp.inference.drift import Drift, linear_taps
from amtgp.inference.newton import ANCHOR_PRECISION
from amtgp.inference.shared import Shared
from amtgp.inference.trends import Trends

MATCHES = 4  # For a clock, at most; and as many again without its trend.
PROPOSALS = 2 * MATCHES
MARGIN = 6.0  # A placement that costs this much more than the best is not proposed.
APART = 0.12  # Proposals differ by at least this at one end.
LEEWAY = 0.05  # Added to the prior spread of each end, and of a landmark.
TAIL = 4.0  # The degrees of freedom of that prior.
JOINTS = 12  # At which a placement is bent.
FIRST_STEP = 0.02  # Between the offsets tried at a joint; each round divides it by REFINEMENT.
REFINEMENT = 4
OFFSETS = (9, 5)  # Steps tried each way, in the first round and in later ones.
BEND = 0.25  # The change of slope between joints that costs half a nat.


def proposals(shared: Shared, batch: Batch) -> tuple[Tensor, Tensor]:
    """Promising inducing values, ``proposals x inducing``, and the clock of each."""
    grid = matching.fine_grid(batch.x)
    curves = shared.spline.taps(grid).read((shared.shapes @ shared.mean).transpose(0, 1).flatten(0, 1).T.contiguous())
    curves = curves.T.reshape(len(shared.shapes), -1, len(grid))
    known = ((shared.span[0] <= grid) & (grid <= shared.span[1])).expand_as(curves)
    u, owners = _matches(shared, batch, curves, known)
    trends = Trends.of(batch.x, batch.y, batch.used)
    if len(steep := trends.steep(1).nonzero()[:, 0]):
        flat = batch._replace(y=trends.standard(1)).take(steep)
        more, which = _matches(shared, flat, Trends.of(grid, curves, known).standard(1), known)
        return torch.cat([u, more]), torch.cat([owners, steep[which]])
    return u, owners


def _matches(shared: Shared, batch: Batch, curves: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
    extent = batch.extent()
    ends, suits = matching.placements(extent)
    clocks = torch.arange(len(extent), device=extent.device)
    if not len(ends):
        return extent.new_zeros(0, len(shared.drift.spline)), clocks[:0]
    relative, shapes = matching.mismatch(batch, matching.References(curves, known.to(curves)), ends).min(2)
    costs = (matching.cost(relative).sum(1) + _prior_cost(shared, batch, ends)).where(suits, torch.inf)
    limit, picks = costs.amin(1) + MARGIN, []
    for _ in range(MATCHES):
        least, best = costs.min(1)
        picks.append(torch.stack([clocks, best])[:, least < limit])
        first, last = ((end - end[best, None]).abs() > APART for end in ends.T)
        costs = costs.where(first | last, torch.inf)
    owners, chosen = torch.cat(picks, 1)
    pairs = _bend(batch.take(owners), ends[chosen], curves, shapes[owners, :, chosen], float(shared.lengthscale))
    return anchored(shared.drift, batch.anchors[owners], shared.landmarks, *pairs), owners


def anchored(drift: Drift, anchors: Tensor, landmarks: Tensor, x: Tensor, t: Tensor, precision: Tensor) -> Tensor:
    """``Drift.through`` these pairs, and from the anchors to the landmarks."""
    known = anchors.nan_to_num(), landmarks.expand_as(anchors), ANCHOR_PRECISION * (~anchors.isnan()).to(x)
    return drift.through(*(torch.cat(both, 1) for both in zip((x, t, precision), known, strict=True)))


def _prior_cost(shared: Shared, batch: Batch, ends: Tensor) -> Tensor:
    """A heavy-tailed stand-in for the warps' prior, on where the two ends go."""
    extent = batch.extent()
    features = shared.drift.spline.basis(extent) @ shared.drift.root
    covariance = features @ features.mT + LEEWAY**2 * torch.eye(2).to(ends)
    moves = ends.T - extent.unsqueeze(-1)
    costs = (TAIL / 2 + 1) * (((torch.linalg.inv(covariance) @ moves) * moves).sum(1) / TAIL).log1p()
    shares = (batch.anchors - extent[:, :1]) / extent.diff()
    misses = torch.lerp(ends[:, :1], ends[:, 1:], shares[:, None]) - shared.landmarks
    return costs + (misses / LEEWAY).square().log1p().nansum(-1)


def _bend(batch: Batch, ends: Tensor, curves: Tensor, shapes: Tensor, lengthscale: float) -> tuple[Tensor, ...]:
    """Move the joints of each placement to match its references, coarse to fine, by dynamic programming.

    Returns the joints on the series' clock and on the common one, and the precision of each.
    """
    extent, shares = batch.extent(), torch.linspace(0, 1, JOINTS, dtype=ends.dtype, device=ends.device)
    x, t = (torch.lerp(pair[:, :1], pair[:, 1:], shares) for pair in (extent, ends))
    hats = linear_taps(shares, (batch.x.flatten(1) - extent[:, :1]) / extent.diff()).dense(JOINTS)
    used = batch.used.to(x)
    counts = used.sum(-1, keepdim=True).clamp_min(1)
    pooling = hats.mT * (used / counts).flatten(1).unsqueeze(1)
    channels = torch.arange(curves.shape[1], device=x.device)
    starts = ((shapes.unsqueeze(-1) * len(channels) + channels) * matching.FINE)[..., None, None]
    per_cell = 2 * matching.REACH / (matching.FINE - 1)
    step, most = FIRST_STEP, OFFSETS[0]
    while True:
        offsets = step * torch.arange(-most, most + 1).to(x)
        reach = round(step / per_cell / 2)
        blurred = torch.nn.functional.avg_pool1d(curves, 2 * reach + 1, 1, reach, count_include_pad=False)
        cells = ((hats @ t.unsqueeze(-1)).view(*used.shape, 1) + (offsets + matching.REACH)) / per_cell + 0.499
        values = blurred.take(cells.clamp_(0, matching.FINE - 1).long().add_(starts))
        level = ((batch.y - values[..., most]) * used).sum(-1, keepdim=True) / counts
        errors = pooling @ (values - (batch.y - matching.LEVEL * level).unsqueeze(-1)).square_().flatten(1, 3)
        floor = errors.amin(-1).sum(-1) + matching.PERFECT * used.shape[1] * used.shape[2]
        widths = BEND * extent.diff() / (JOINTS - 1)
        t = t + offsets[_cheapest_path(matching.WORTH * errors / floor[:, None, None], offsets / widths)]
        if step <= lengthscale / 2 or step < 2 * per_cell:
            break
        step, most = step / REFINEMENT, OFFSETS[1]
    # A joint is known as far as the reference is steep there.
    steepness = (pooling @ (values[..., most + 1] - values[..., most - 1]).square().flatten(1).unsqueeze(-1))[..., 0]
    return x, t, (steepness / steepness.mean(-1, keepdim=True).clamp_min(1e-12) + 1e-3) / step**2


def _cheapest_path(costs: Tensor, places: Tensor) -> Tensor:
    """Viterbi's algorithm on ``paths x joints x states``. A move costs half the square of the change of place."""
    moves = 0.5 * (places.unsqueeze(-1) - places.unsqueeze(-2)).square()
    # Where there are no data, paths tie. They go to the smaller offset, and then by a tilt and not by rounding.
    tilt = torch.arange(1, costs.shape[1] + 1, dtype=costs.dtype, device=costs.device).sqrt()
    costs = costs.addcmul(tilt[:, None], places.unsqueeze(1), value=1e-7)
    total, origins = costs[:, 0] + 1e-3 * places.square(), []
    for joint in costs.unbind(1)[1:]:
        least, origin = (total.unsqueeze(-2) + moves).min(-1)
        total = least + joint
        origins.append(origin)
    path = [total.argmin(-1, keepdim=True)]
    for origin in reversed(origins):
        path.append(origin.gather(-1, path[-1]))
    return torch.cat(path[::-1], -1)
