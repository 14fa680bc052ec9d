"""Expectations over the warps and the latent positions: the series-level bound, less its KL terms."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from amtgp.inference.draws import Draws
from amtgp.inference.newton import Problem
from amtgp.inference.template import Statistics
from amtgp.kernels.spline import Spline, Taps

STRETCH = 16  # Blocks of points whose products are formed together.


def gather(spline: Spline, problem: Problem, draws: Draws) -> Statistics:
    """The statistics of a batch, averaged over the draws."""
    batch, nodes = problem.batch, len(spline)
    count, channels, factors = len(draws.times), batch.x.shape[2], draws.latent.shape[-1]
    grams = torch.cat([_grams(spline, problem, *pair) for pair in zip(draws.times, draws.weights, strict=True)], 1)
    precision = draws.second_moments().flatten(0, 2).flatten(1).T @ grams.flatten(2)
    precision = precision.view(channels, factors, factors, nodes + 1, nodes + 1)[..., :-1, :-1].transpose(2, 3)
    shift = draws.latent.flatten(0, 2).T @ grams[..., :-1, -1]
    misfit = (draws.weights.log() * batch.seen).sum() - grams[..., -1, -1].sum() / 2
    return Statistics(
        precision.flatten(1, 2).flatten(2) / count,
        shift.flatten(1) / count,
        problem.whitener.log_normaliser().sum() + misfit / count,
        grams.sum(1)[:, :-1, :-1] / count,
        (batch.used.sum(-1) / problem.scale).sum((0, 1)),
    )


def _grams(spline: Spline, problem: Problem, times: Tensor, weights: Tensor) -> Tensor:
    """``channels x series x (nodes + 1) x (nodes + 1)``: the products of the whitened spline basis and y.

    A stretch of points touches only nearby nodes, so the cost of a point does not grow with their number.
    """
    windows, rows, _ = problem.whitener
    stretches = -(-len(windows) // STRETCH)
    if extra := -len(windows) % stretches:
        windows, rows = torch.cat([windows, windows[-1:].expand(extra, -1)]), pad(rows, (0, 0, 0, 0, 0, extra))
    index, shares = spline.taps(times)
    index, shares = (part[..., windows.flatten(), :] for part in (index, shares * weights.unsqueeze(-1)))
    index = index.unflatten(-2, (stretches, -1))
    first = index[..., 0].amin(-1)[..., None, None]
    index = index - first
    width, size = int(index.max()) + 2, len(spline) + 1
    columns = Taps(index.flatten(-3, -2), shares).dense(width)
    columns[..., -1] = (problem.batch.y * weights)[..., windows.flatten()]
    columns = (rows @ columns.unflatten(-2, windows.shape)).view(*index.shape[:-2], -1, width)
    places = (first + torch.arange(width, device=first.device)).clamp_max(size - 1)
    places[..., -1] = size - 1
    grams = rows.new_zeros(*times.shape[:-1], size**2)
    grams.scatter_add_(-1, (places.mT * size + places).flatten(-3), (columns.mT @ columns).flatten(-3))
    return grams.flatten(0, 1).transpose(0, 1).unflatten(-1, (size, size))
