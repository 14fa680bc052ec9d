"""The whole fit: learn the shared parts on a sample, place every series, and let all of them inform the template."""

import math
import threading
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from tqdm.auto import tqdm

from amtgp.data.collection import CLOCK_POINTS, Batch, Collection
from amtgp.inference import placing, race, statistics
from amtgp.inference.fitted import Fitted
from amtgp.inference.shared import Settings
from amtgp.inference.template import Statistics
from amtgp.inference.workers import side_by_side

SAMPLE_POINTS = 9_000  # The padded points from which the shared parts are learnt,
SAMPLE_CLOCKS = 16  # on at least so many clocks; longer series are thinned.
BAR = {"delay": 5.0, "mininterval": 1.0, "leave": False}  # Progress is shown only for a long fit.


class _Bar(tqdm):
    _lock = threading.RLock()  # The default lock starts a helper process.


@dataclass
class Training:
    """A fit in progress. It holds a usable model from the end of the first round.

    Attributes:
        fitted: the model so far.
        incumbents: each clock's drift at the end of learning; NaN if it was not in the sample.
        history: the bound after each round.
        converged: whether learning ended because it had.
        learnt: whether learning ended at all.
        sums: the template's statistics over the clocks placed so far, if the sample left any data out.
    """

    fitted: Fitted
    incumbents: Tensor
    history: list[float]
    converged: bool = False
    learnt: bool = False
    sums: Statistics | None = None


def learn(
    collection: Collection, settings: Settings, seed: int, progress: bool, keep: Callable[[Training], None]
) -> None:
    """Learn the shared parts, handing the state to ``keep`` after each round."""
    clocks, most = sample(collection)
    batch = collection.batch(clocks, most)
    rounds = race.leaders(batch, settings, _landmarks(collection.anchors), seed)
    for learner, done in _Bar(rounds, desc="Learning", unit=" rounds", disable=not progress, **BAR):
        if done:
            collection.wild[batch.source[batch.seen]] = learner.batch.wild[batch.seen]
        incumbents = learner.u.new_full((len(collection.anchors), learner.u.shape[1]), torch.nan).index_copy_(
            0, clocks, learner.u
        )
        keep(
            Training(
                Fitted.unplaced(learner.shared, collection), incumbents, list(learner.history), learner.converged, done
            )
        )


def place(state: Training, progress: bool, checkpoint: Callable[[], None], *, distributed: bool) -> None:
    """Place the clocks that are left, calling ``checkpoint`` after each batch, and then update the template."""
    fitted, collection = state.fitted, state.fitted.collection
    clocks, most = sample(collection)
    partial = len(clocks) < int((_points(collection) > 0).sum()) or most < int(collection.lengths.max())
    order, sampled = collection.canonical(), ~state.incumbents[:, 0].isnan()
    batches = [*collection.split(order[sampled[order]]), *collection.split(order[~sampled[order]])]
    if distributed:
        batches = batches[torch.distributed.get_rank() :: torch.distributed.get_world_size()]
    batches = [batch for batch in batches if not fitted.weights[batch, 0].all()]

    def work(clocks: Tensor) -> tuple[Batch, Tensor, placing.Placement, Statistics | None]:
        incumbent = state.incumbents[clocks] if sampled[clocks[0]] else None
        problem, trial, placement = placing.place(fitted.shared, collection.batch(clocks), incumbent)
        sums = statistics.gather(fitted.shared.spline, problem, trial.draws()) if partial else None
        return problem.batch, problem.scale, placement, sums

    with closing(side_by_side(work, batches, order)) as results:
        bar = _Bar(batches, desc="Placing series", unit="batch", disable=not progress, **BAR)
        for clocks, (batch, scale, placement, sums) in zip(bar, results, strict=True):
            fitted.record(clocks, batch, scale, placement)
            if sums is not None:
                state.sums = sums if state.sums is None else sums.blend(state.sums, 1, 1)
            checkpoint()
    if distributed:
        _share(state, partial)
    if state.sums is not None:
        state.fitted = replace(fitted, shared=fitted.shared.refitted(state.sums))


def sample(collection: Collection) -> tuple[Tensor, int]:
    """The clocks on which to learn, spread evenly over the canonical order, and the most points to keep in a series."""
    order = collection.canonical()
    order = order[_points(collection)[order] > 0]
    rows = int(collection.sizes.max()) * collection.counts.shape[1]
    usual = float(collection.lengths[order].double().quantile(0.9)) * rows + CLOCK_POINTS
    count = min(len(order), max(SAMPLE_CLOCKS, math.floor(SAMPLE_POINTS / usual)))
    chosen = order[(2 * torch.arange(count, device=order.device) + 1) * len(order) // (2 * count)]
    return chosen, max(1, int(1.3 * SAMPLE_POINTS) // (count * rows))


def _points(collection: Collection) -> Tensor:
    return torch.zeros_like(collection.sizes).index_add_(0, collection.clock, collection.counts.sum(1))


def _landmarks(anchors: Tensor) -> Tensor:
    """Their mean times. Where some series lack one, each series' own delay is allowed for."""
    landmarks = anchors.nanmean(0)
    for _ in range(10 if anchors.isnan().any() else 0):
        delays = (anchors - landmarks).nanmean(1, keepdim=True)
        landmarks = (anchors - delays + delays.nanmean()).nanmean(0)
    return landmarks.nan_to_num()


def _share(state: Training, partial: bool) -> None:
    """Give every process the placements and the statistics of all. Each clock was placed by exactly one."""
    fitted, collection = state.fitted, state.fitted.collection
    own = (fitted.weights[:, 0] > 0)[collection.clock]
    fitted.scale.mul_(own[:, None])
    wild = (collection.wild & own[collection.rows // collection.counts.shape[1]]).to(torch.uint8)
    if partial and state.sums is None:
        state.sums = Statistics.zeros(fitted.shared.mean)
    for tensor in (fitted.modes, fitted.weights, fitted.scale, wild, *(state.sums or ())):
        torch.distributed.all_reduce(tensor)
    collection.wild.copy_(wild)
