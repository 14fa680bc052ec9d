import numpy as np
import pytest
import torch

import amtgp
from benchmarks.series import family, hide_segments


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def double():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture(scope="session")
def frame():
    """Eight series with known clocks, each with a gap."""
    return hide_segments(family("two peaks", series=8, points=60), 0)[0]


@pytest.fixture(scope="session")
def result(frame):
    return amtgp.fit("x", "y", task="task", data=frame)


@pytest.fixture(scope="session")
def grid():
    return np.linspace(0.05, 0.95, 19)
