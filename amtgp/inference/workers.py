"""Batches side by side. Their operations are too small for PyTorch's own threads to share well."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

MOST = 4  # More would mostly wait for the interpreter.
EACH = 2  # Batches for each worker, at least.


def side_by_side[Job, Done](work: Callable[[Job], Done], batches: Sequence[Job], like: Tensor) -> Generator[Done]:
    """``work`` on each batch, in order and without gradients, on PyTorch's threads if ``like`` is on the CPU."""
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
