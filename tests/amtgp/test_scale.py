"""Fits that do not fit in one batch: sampling, interrupts, checkpoints and processes."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import amtgp
from amtgp.data import collection
from amtgp.inference import fitted, learning, training
from amtgp.inference.workers import side_by_side
from benchmarks.series import family

FRAME, X = family("two peaks", series=30, points=32), np.linspace(0, 1, 11)


def fit(**options):
    """With budgets so small that 16 series are learnt from and the rest are placed in several batches."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "SAMPLE_POINTS", 1000)
        patch.setattr(collection, "BATCH_POINTS", 600)
        return amtgp.fit("x", "y", task="task", data=FRAME, **options)


def interrupt(monkeypatch, owner, name, call):
    original, calls = getattr(owner, name), iter(range(1, 10**6))

    def method(*args):
        if next(calls) == call:
            raise KeyboardInterrupt
        return original(*args)

    monkeypatch.setattr(owner, name, method)


@pytest.fixture(scope="module")
def whole():
    return fit()


def test_series_outside_the_sample_are_aligned_too(whole):
    true = FRAME.t.to_numpy().reshape(30, 32)
    peaks = [np.interp(0.3, clock, FRAME.x[:32]) for clock in true]
    assert whole.warp(peaks, np.arange(30)).mean.std() < 0.1 * np.std(peaks)


def test_workers_keep_the_order_and_leave_the_threads_as_they_were():
    threads, batches = torch.get_num_threads(), torch.arange(12.0).requires_grad_().split(1)
    torch.set_num_threads(3)
    doubled = torch.cat(list(side_by_side(lambda batch: 2 * batch, batches, batches[0])))
    with ThreadPoolExecutor() as pool:
        found = torch.get_num_threads(), pool.submit(torch.get_num_threads).result()
    torch.set_num_threads(threads)
    assert (doubled.tolist(), doubled.requires_grad, found) == (list(range(0, 24, 2)), False, (3, 3))


def test_a_prediction_in_chunks_on_threads_is_the_same(whole, monkeypatch):
    expected, threads = whole.predict(FRAME.x[::-1], FRAME.task[::-1]).log_prob(FRAME.y[::-1]), torch.get_num_threads()
    monkeypatch.setattr("fpdgp.prediction.CHUNK", 100)
    torch.set_num_threads(2)
    with torch.inference_mode():
        found = whole.predict(FRAME.x[::-1], FRAME.task[::-1]).log_prob(FRAME.y[::-1])
    torch.set_num_threads(threads)
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_an_interrupted_fit_is_usable_and_resumes_to_the_same_result(whole, monkeypatch, tmp_path):
    interrupt(monkeypatch, fitted.Fitted, "record", 5)
    with pytest.warns(UserWarning, match="interrupted"):
        early = fit(checkpoint=tmp_path / "state")
    assert not early.converged
    assert np.abs(early.predict(X).mean - whole.predict(X).mean).mean() < 0.01
    interrupt(monkeypatch, learning.Learner, "step", 1)  # A resumed fit must not learn again.
    np.testing.assert_allclose(fit(checkpoint=tmp_path / "state").predict(X).mean, whole.predict(X).mean, atol=1e-7)
    with pytest.raises(ValueError, match="other data or settings"):
        fit(checkpoint=tmp_path / "state", seed=1)


def test_an_interrupt_while_learning_keeps_the_rounds_done(whole, monkeypatch):
    interrupt(monkeypatch, learning.Learner, "step", 12)
    with pytest.warns(UserWarning, match="interrupted"):
        early = fit()
    assert "did not converge" in repr(early)
    assert np.abs(early.predict(X).mean - whole.predict(X).mean).mean() < 0.03


def test_two_processes_agree_with_one(whole, tmp_path):
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    ]
    environment = os.environ | {
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    }
    subprocess.run(
        [sys.executable, *launcher, "--local-addr=127.0.0.1", __file__, tmp_path],
        env=environment,
        check=True,
        timeout=240,
    )
    for rank in range(2):
        np.testing.assert_allclose(
            amtgp.load(tmp_path / str(rank)).predict(X).interval(), whole.predict(X).interval(), atol=1e-3
        )


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    fit(distributed=True).save(Path(sys.argv[1]) / str(torch.distributed.get_rank()))
    torch.distributed.destroy_process_group()
