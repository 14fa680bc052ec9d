"""Which points the model sets aside as wild."""

import torch
from torch import Tensor

from amtgp.inference.newton import Problem, Trial, residual
from amtgp.inference.shared import Shared
from amtgp.inference.whitening import WILD_NOISE

SURPRISE = 6.0  # In standard deviations of a point's prediction from the others.
SIZE = 1.0  # In standard deviations of the data: smaller departures do no harm.


def reconsider(shared: Shared, problem: Problem, trial: Trial) -> Tensor:
    """The points that are far from what the template and their neighbours predict, for a trial with one draw."""
    batch, weights = problem.batch, trial.weights[0]
    departure, variance = problem.whitener.leave_one_out(residual(shared, batch, trial) * weights)
    surprise = departure.abs() / (variance - WILD_NOISE * batch.wild).clamp_min(1e-12).sqrt()
    # An outlier makes its neighbours look wild too, so only the worst of them is taken at a time.
    rivals = surprise * batch.used
    worst = rivals >= torch.nn.functional.max_pool1d(rivals.flatten(0, -2), 7, 1, 3).view_as(rivals)
    return batch.seen & (surprise > SURPRISE) & (departure.abs() > SIZE * weights) & (worst | batch.wild)
