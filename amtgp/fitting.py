"""One call from series to a result."""

import numbers
import warnings
from typing import Any, Literal

import numpy as np
import torch

from amtgp.data import reading
from amtgp.data.collection import Collection
from amtgp.data.schema import collect, with_anchors
from amtgp.inference import training
from amtgp.inference.shared import Settings
from amtgp.inference.training import Training
from amtgp.inference.workers import computing
from amtgp.kernels.covariances import STIFFNESS
from amtgp.results.checkpoint import Checkpoint
from amtgp.results.clock import CommonClock, centred_clock
from amtgp.results.result import Result
from fpdgp.storage import FilePath


def fit(
    x: Any,
    y: Any = None,
    *,
    task: Any = None,
    data: Any = None,
    warp: Literal["flow", "map", "none"] = "flow",
    residual: bool = True,
    noise: Any = "series",
    warp_group: Any = None,
    stiffness: Literal["free", "smooth", "stretch", "shift"] = "free",
    reference: Any = None,
    pin_ends: bool = False,
    landmarks: Any = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    progress: bool = True,
    checkpoint: FilePath | None = None,
    distributed: bool = False,
) -> Result:
    """Align related series and learn what they share.

    The series may come in any of these forms::

        fit(x, y, task=task)                    # long: a row a value; y may have a column a channel
        fit([x1, x2], [y1, y2])                 # ragged lists, or dicts by label
        fit(grid, matrix)                       # a row a series, NaN where missing
        fit("age", "height", task="child", data=frame)
        fit(frame)                              # wide: times as the index, a column a series

    Args:
        x: times: numbers, dates or durations, in any order. Rows with a missing time or value are left out.
        y: values.
        task: the label of each row's series, or of each series in a list or matrix. By default they count from 0.
        data: a DataFrame whose columns ``x``, ``y``, ``task``, ``noise`` and ``warp_group`` name.
        warp: ``"flow"`` infers a distribution over each warp, ``"map"`` only the likeliest, ``"none"`` aligns nothing.
        residual: give each series a GP of its own, for what the shared shapes cannot explain.
        noise: ``"series"`` learns a level for each series and ``"shared"`` one for all. Or give known variances: one,
            or one for each value. Any noise beyond them is still learnt.
        warp_group: series with one label share a warp. Given as ``task`` is, or as a dict from series to group.
        stiffness: what a clock may do: ``"shift"``; also ``"stretch"``; also bend, ``"smooth"``; or bend finely,
            ``"free"``. How much it does is learnt.
        reference: the series whose clock is the common one. By default the mean warp is the identity.
        pin_ends: make the first times of all series match, and the last times too.
        landmarks: events known to match, as a dict from series to their times, with NaN for any unknown.
        seed: the same seed gives the same result. The global generators are not used.
        device: where to compute; by default where ``y`` is.
        progress: show a bar if the fit takes more than a few seconds.
        checkpoint: a file that is written as the fit goes, and from which the same call resumes.
        distributed: share the work among the processes of the default ``torch.distributed`` group. Each must make the
            same call, and each gets the whole result.

    Returns:
        The result. After a keyboard interrupt, it holds what was learnt so far, and a warning says so.
    """
    known = not isinstance(noise, str) or (data is not None and noise not in ("series", "shared"))
    known = known and noise is not None
    _check_choice("warp", warp, ("flow", "map", "none"))
    _check_choice("stiffness", stiffness, tuple(STIFFNESS))
    _check_choice("noise", "series" if known else noise or "series", ("series", "shared"))
    for name, flag in {"residual": residual, "pin_ends": pin_ends}.items():
        _check_choice(name, flag, (True, False))
    if not isinstance(seed, numbers.Integral) or not 0 <= seed < 2**63:
        raise ValueError(f"seed must be a whole number, at least 0; got {seed!r}")
    if warp == "none" and (pin_ends or landmarks is not None):
        raise ValueError("pin_ends and landmarks need warps, but warp is 'none'")
    if distributed and (checkpoint is not None or not torch.distributed.is_initialized()):
        raise ValueError("distributed=True needs torch.distributed.init_process_group first, and takes no checkpoint")
    settings = Settings(warp, bool(residual), "known" if known else noise or "series", stiffness)
    with computing(device, y) as device:
        records = reading.read(x, y, task, data, noise if known else None, warp_group)
        schema, collection = collect(records, device)
        del records  # They are as large as the collection.
        collection = with_anchors(schema, collection, bool(pin_ends), landmarks, None)
        if collection.anchors.shape[1] > STIFFNESS[stiffness] and stiffness in ("shift", "stretch"):
            raise ValueError(f"a warp of stiffness {stiffness!r} cannot meet so many landmarks and pinned ends")
        fixed = None if reference is None else int(collection.clock[schema.series(reference, "reference")])
        file = None if checkpoint is None else Checkpoint(checkpoint, settings, int(seed))
        schema, state = file.read(schema, collection) if file else (schema, None)
        state, finished = _train(state, collection, settings, int(seed), progress, file, distributed)
        fitted, collection = state.fitted, state.fitted.collection
        clocks = collection.clock[collection.counts.any(1)].unique() if finished else training.sample(collection)[0]
        clock = CommonClock(centred_clock(fitted, clocks), fixed, bool(pin_ends))
    return Result(schema, fitted, clock, np.array(state.history), state.converged and finished)


def _train(
    state: Training | None,
    collection: Collection,
    settings: Settings,
    seed: int,
    progress: bool,
    file: Checkpoint | None,
    distributed: bool,
) -> tuple[Training, bool]:
    """From ``state``, if there is one, to that at the end; and whether the fit got there without an interrupt."""

    def keep(latest: Training) -> None:
        nonlocal state
        state = latest

    def write(*, now: bool = False) -> None:
        if file and state:
            file.write(state, now=now)

    try:
        if state is None:
            training.learn(collection, settings, seed, progress, keep)
        assert state is not None
        training.place(state, progress, write, distributed=distributed)
    except KeyboardInterrupt:
        if state is None or distributed:
            raise
        write(now=True)
        warnings.warn("the fit was interrupted; its remaining series are placed when first needed", stacklevel=3)
        return state, False
    return state, True


def _check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if not isinstance(value, str | bool | np.bool_) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")
