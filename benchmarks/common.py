"""What every benchmark needs: timing, peak memory, the output folder, and tables that say where they were measured."""

import multiprocessing
import os
import platform
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
import torch

RESULTS = Path("results")


def output(name: str) -> Path:
    """The path of a file in the results folder."""
    RESULTS.mkdir(exist_ok=True)
    return RESULTS / name


def hardware(*packages: str) -> str:
    """The machine, the threads, and the versions of Python, PyTorch, GPyTorch and ``packages``."""
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "gpytorch", *packages))
    machine = f"{os.cpu_count()} {platform.machine()} CPU cores, {torch.get_num_threads()} thread(s)"
    return f"{machine}; Python {platform.python_version()}, {versions}"


def markdown(table: pd.DataFrame) -> str:
    """``table`` with its index as the first columns, and floats to three significant digits."""
    flat = table.reset_index()
    rows = [list(flat.columns), ["---"] * flat.shape[1], *flat.itertuples(index=False)]
    return "\n".join("| " + " | ".join(map(_cell, row)) + " |" for row in rows)


def publish(name: str, table: pd.DataFrame, *packages: str) -> None:
    """Print ``table`` above the hardware line, and write both to ``results/NAME.md``."""
    text = f"{markdown(table)}\n\n{hardware(*packages)}\n"
    output(f"{name}.md").write_text(text, encoding="utf-8")
    print(f"## {name}\n\n{text}", flush=True)


def timed[Value](work: Callable[..., Value], *args: Any, **kwargs: Any) -> tuple[Value, float]:
    """What ``work`` returns, and the seconds it took."""
    start = time.perf_counter()
    value = work(*args, **kwargs)
    return value, time.perf_counter() - start


def isolated[Value](work: Callable[..., Value], *args: Any) -> tuple[Value, float]:
    """What ``work``, a module-level function, returns in a fresh process, and that process's peak memory in GiB."""
    # Forked from a small server, because on Linux a spawned process inherits its parent's peak.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_with_peak, work, *args).result()


def _with_peak[Value](work: Callable[..., Value], *args: Any) -> tuple[Value, float]:
    return work(*args), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20  # Linux counts KiB.


def _cell(value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    return "" if pd.isna(value) else f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
