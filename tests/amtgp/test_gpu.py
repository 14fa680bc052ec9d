"""The GPU against the CPU. These skip where there is none."""

import gpytorch
import numpy as np
import pytest
import torch

import amtgp
from amtgp.inference import training
from benchmarks.series import SHAPES, family

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

X = np.linspace(0, 1, 11)
NEW = family("two peaks", series=2, points=30, seed=5).assign(task=lambda frame: frame.task + 100)
OPTIONS = {
    "defaults": {},
    "published": {"warp": "map", "residual": False, "noise": "shared"},
    "no warps": {"warp": "none", "noise": 1e-3},
    "pinned": {"pin_ends": True, "reference": 1, "stiffness": "smooth"},
    "channels": {"y": ["y", "t"], "warp_group": {task: task // 2 for task in range(8)}},
}
QUESTIONS = {
    "predict": lambda result: result.predict(X).interval(),
    "density": lambda result: result.predict(X, 0).log_prob(0 * X),
    "sample": lambda result: result.predict(X).sample(2),
    "match": lambda result: result.match(X, 0, to=1).interval(),
    "speed": lambda result: result.speed(X).sample(2),
    "registered": lambda result: result.registered(X).mean,
    "template": lambda result: result.template(X).interval(),
    "series": lambda result: result.series(),
    "frame": lambda result: result.to_frame().astype(float),
    "similarity": lambda result: result.similarity(),
    "variance": lambda result: result.variance_split(),
    "extend": lambda result: result.extend("x", "y", task="task", data=NEW).predict(X, 101).interval(),
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_a_fit_agrees(frame, options):
    cpu, gpu = (amtgp.fit("x", task="task", data=frame, device=at, **{"y": "y"} | options) for at in ("cpu", "cuda"))
    assert gpu.fitted.modes.is_cuda
    np.testing.assert_allclose(gpu.predict(X).interval(), cpu.predict(X).interval(), atol=5e-3)


def test_a_fit_in_batches_agrees_and_resumes(monkeypatch, tmp_path):
    monkeypatch.setattr(training, "SAMPLE_POINTS", 1000)
    data = {"task": "task", "data": family("two peaks", series=30, points=32)}
    expected = amtgp.fit("x", "y", **data).predict(X).interval()
    for _ in range(2):
        found = amtgp.fit("x", "y", **data, device="cuda", checkpoint=tmp_path / "state")
        np.testing.assert_allclose(found.predict(X).interval(), expected, atol=5e-3)


@pytest.mark.parametrize("ask", QUESTIONS.values(), ids=QUESTIONS)
def test_a_loaded_result_answers_alike(result, ask, tmp_path):
    result.save(tmp_path / "fit")
    np.testing.assert_allclose(ask(amtgp.load(tmp_path / "fit", device="cuda")), ask(result), atol=1e-5)


def test_tensors_stay_on_their_device(frame, result):
    x, y, task = (torch.tensor(frame[name].to_numpy(), device="cuda") for name in ("x", "y", "task"))
    mean = amtgp.fit(x, y, task=task).predict(x, task).mean
    assert mean.is_cuda
    np.testing.assert_allclose(mean.cpu(), result.predict(frame.x, frame.task).mean, atol=5e-3)


def test_a_registration_agrees():
    data = {"task": "task", "data": family("two peaks", series=120, points=60)}
    cpu, gpu = (amtgp.register("x", "y", **data, device=at) for at in ("cpu", "cuda"))
    assert gpu.clocks.lines.is_cuda
    np.testing.assert_allclose(gpu.warp(X), cpu.warp(X), atol=1e-5)
    np.testing.assert_allclose(gpu.registered(X), cpu.registered(X), atol=1e-4)


def test_transfer_through_a_warp_agrees():
    x = torch.linspace(0, 1, 18, dtype=torch.float64)
    y = torch.from_numpy(SHAPES["waves"](x.numpy() + 0.06))
    cpu, gpu = (
        amtgp.transfer(x.to(at), y.to(at), source=SHAPES["waves"](X), inputs=X).predict(X).mean
        for at in ("cpu", "cuda")
    )
    np.testing.assert_allclose(gpu, cpu, atol=5e-3)


def test_a_loop_of_ones_own_learns(frame):
    inputs, y = (torch.tensor(frame[names].to_numpy(), device="cuda").float() for names in (["x", "task"], "y"))
    model, likelihood = amtgp.AlignedMTGP(8, (0, 1)).cuda(), gpytorch.likelihoods.GaussianLikelihood().cuda()
    elbo = gpytorch.mlls.VariationalELBO(likelihood, model, len(y))
    optimiser = torch.optim.Adam(elbo.parameters(), lr=0.05)
    for _ in range(150):
        optimiser.zero_grad()
        (-elbo(model(inputs), y).mean()).backward()
        optimiser.step()
    assert (model.eval()(inputs).mean.mean(0) - y).square().mean() < 0.25 * y.var()
