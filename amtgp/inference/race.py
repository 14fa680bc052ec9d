"""Learn from several origins at once, and keep the best learner.

No one origin suits all data. Matching the series finds large shifts, but can mistake one shape for another on a
different clock; and shapes added at the start can stand in for warps. To lose a large shift costs most, and the early
bounds flatter the other origins, so the matched learner runs to the end unless it is clearly beaten. A drifting
baseline misleads them all, so where there is one a further learner starts from the series without their trends.
"""

from collections.abc import Iterator

from torch import Tensor

from amtgp.data.collection import Batch
from amtgp.inference import start
from amtgp.inference.learning import Learner, Origin, Task
from amtgp.inference.shared import Settings
from amtgp.inference.trends import Trends
from amtgp.inference.whitening import Blocks
from amtgp.kernels.covariances import NOISE

DECIDED = 9  # After so many rounds only the leader and the matched learner go on.
LAG = 0.25  # A learner is dropped once it is this far behind, in nats a point,
GRACE = (2, 5)  # after so many rounds: the first for the identity, the second for one that begins with one shape.
HEED = 0.15  # The weight, beside the bound, of the log density of hidden segments, which rests on few of them.
SLIGHT = 0.25  # Warps that differ by less than this share of the lengthscale are alike.
DOMINANT = 0.7  # If one shape holds this share of the energy, the others may be warps of it.
UNRELATED = 0.08  # If the residual holds this share of the variance, a learner with no warps is tried too.
CHANCE = 0.04  # It is allowed this much, in nats a point, which is what warps gain from chance likenesses.


def leaders(batch: Batch, settings: Settings, landmarks: Tensor, seed: int) -> Iterator[tuple[Learner, bool]]:
    """The best learner after each round, and whether that round was the last."""
    task = Task(batch, settings, landmarks, *start.lengthscale_and_noise(batch), Blocks.of(batch).compressed(), seed)
    identity = batch.x.new_zeros(len(batch.x), 2)
    matched = identity if settings.warp == "none" else start.affine_drifts(batch)
    leader = favourite = Learner(task, Origin(matched))
    field = {favourite: DECIDED}
    energies = leader.first_latent.square().sum((0, 1))
    if matched.abs().sum(1).max() > SLIGHT * task.lengthscale:
        field[Learner(task, Origin(identity))] = GRACE[0]
    if settings.warp != "none" and len(energies) > 1 and energies[0] > DOMINANT * energies.sum():
        field[Learner(task, Origin(matched, one_shape=True))] = GRACE[1]
    if settings.warp != "none" and (trends := Trends.of(batch.x, batch.y, batch.used)).steep():
        flat = batch._replace(y=trends.standard())
        lengthscale, noise = start.lengthscale_and_noise(flat)
        finer = task._replace(lengthscale=lengthscale, noise=noise * float(trends.variance()))
        field[Learner(finer, Origin(start.affine_drifts(flat), trends=True))] = DECIDED
    while running := [learner for learner in field if not learner.finished]:
        yield leader, False
        for learner in running:
            learner.step()
        leader, rounds = max(field, key=_height), len(running[0].history)
        field = {
            rival: grace for rival, grace in field.items() if rounds < grace or _height(rival) >= _height(leader) - LAG
        }
        if rounds >= DECIDED:
            apart = (favourite.draws.times.mean(0) - leader.draws.times.mean(0))[batch.used].square().mean().sqrt()
            finalists = (leader, favourite) if apart > SLIGHT * task.lengthscale else (leader,)
            field = {rival: grace for rival, grace in field.items() if rival in finalists}
    unshared = leader.shared.residual_parameters[:, :NOISE].exp().sum(1).min()
    if unshared > UNRELATED and settings.warp != "none" and not landmarks.numel():
        field[rigid := Learner(task, Origin(identity, rigid=True))] = DECIDED
        while not rigid.finished:
            yield leader, False
            rigid.step()
    if settings.residual or len(field) > 1:
        leader = max(field, key=lambda learner: _height(learner) + HEED * learner.calibrate() + CHANCE * learner.rigid)
    yield leader, True


def _height(learner: Learner) -> float:
    """Its bound, with what it stands to gain once its noise has caught up with its residuals."""
    return learner.history[-1] + 0.5 * float((learner.typical.expm1() - learner.typical).mean())
