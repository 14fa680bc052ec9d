"""Where the work is done: on which device, and on which threads."""

import contextlib
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

MOST = 4  # More would mostly wait for the interpreter.
EACH = 2  # Batches for each worker, at least.


@contextlib.contextmanager
def computing(device: str | torch.device | None, y: object) -> Generator[torch.device]:
    """Gives ``device``, or else that of ``y``, and sets aside the caller's modes of PyTorch."""
    # The data are read on the CPU. Entering a device slows every operation, so it is done only when needed.
    host = contextlib.nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    with torch.inference_mode(False), torch.no_grad(), host:
        yield torch.device(device or (y.device if isinstance(y, Tensor) else "cpu"))


def side_by_side[Job, Done](work: Callable[[Job], Done], batches: Sequence[Job], like: Tensor) -> Generator[Done]:
    """``work`` on each batch, in order and without gradients, on PyTorch's threads if ``like`` is on the CPU.

    The operations of one batch are too small for those threads to share well.
    """
    threads = torch.get_num_threads()
    workers = min(MOST, threads, len(batches) // EACH)
    if workers < 2 or not like.is_cpu:
        yield from map(torch.no_grad()(work), batches)
        return
    pool = ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(threads // workers,))
    torch.set_num_threads(1)  # Or the caller's own threads would compete with the workers.
    try:
        yield from pool.map(torch.no_grad()(work), batches)
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)
