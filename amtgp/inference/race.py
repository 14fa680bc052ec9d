"""Learn from several origins at once, and keep the learner with the best bound.

No one origin suits all data. Matching the series finds large shifts, but can mistake one shape for another on a
different clock; and shapes added at the start can stand in for warps.
"""

from collections.abc import Iterator

from torch import Tensor

from amtgp.data.collection import Batch
from amtgp.inference import start
from amtgp.inference.learning import Learner, Origin, Task
from amtgp.inference.shared import Settings
from amtgp.inference.whitening import Blocks

DECIDED = 9  # After so many rounds only the leader goes on.
LAG = 0.25  # Before then, a learner is dropped once it is this far behind, in nats a point.
GRACE = (2, 5)  # The rounds before that applies: to most learners, and to one that begins with one shape.
SLIGHT = 0.25  # Matches that move no series by this share of the lengthscale are as good as the identity.
DOMINANT = 0.7  # If one shape holds this share of the energy, the others may be warps of it.


def leaders(batch: Batch, settings: Settings, landmarks: Tensor, seed: int) -> Iterator[tuple[Learner, bool]]:
    """The best learner after each round, and whether that round was the last."""
    task = Task(batch, settings, landmarks, *start.lengthscale_and_noise(batch), Blocks.of(batch).compressed(), seed)
    identity = batch.x.new_zeros(len(batch.x), 2)
    matched = identity if settings.warp == "none" else start.affine_drifts(batch)
    leader = Learner(task, Origin(matched))
    field = {leader: GRACE[0]}
    energies = leader.first_latent.square().sum((0, 1))
    if matched.abs().sum(1).max() > SLIGHT * task.lengthscale:
        field[Learner(task, Origin(identity))] = GRACE[0]
    if settings.warp != "none" and len(energies) > 1 and energies[0] > DOMINANT * energies.sum():
        field[Learner(task, Origin(matched, one_shape=True))] = GRACE[1]
    while not leader.finished:
        yield leader, False
        for learner in field:
            learner.step()
        leader, rounds = max(field, key=_height), len(leader.history)
        lag = LAG if rounds < DECIDED else 0
        field = {
            rival: grace
            for rival, grace in field.items()
            if rival is leader or rounds < grace or _height(rival) > _height(leader) - lag
        }
    leader.calibrate()
    yield leader, True


def _height(learner: Learner) -> float:
    """Its bound, with what it stands to gain once its noise has caught up with its residuals."""
    return learner.history[-1] + 0.5 * float((learner.typical.expm1() - learner.typical).mean())
