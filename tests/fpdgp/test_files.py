import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from numpy.testing import assert_allclose
from torch.testing import assert_close

import fpdgp
from fpdgp import portable, storage


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.safetensors"


def test_a_new_process_without_the_data_predicts_the_same(wave, expert, path):
    result = fpdgp.fit(wave.x, wave.y, source=expert)
    result.save(path)
    code = "import sys, fpdgp; p = fpdgp.load(sys.argv[1]).predict([1.5, 8.0]); print(*p.mean, *p.variance)"
    printed = subprocess.run([sys.executable, "-c", code, path], check=True, capture_output=True).stdout
    prediction = result.predict([1.5, 8.0])
    assert_allclose(list(map(float, printed.split())), [*prediction.mean, *prediction.variance], rtol=1e-8)


def test_a_source_that_is_code_is_stored_as_its_prediction(wave, helped, path):
    helped.save(path)
    expected = helped.predict(wave.grid).mean
    assert_allclose(fpdgp.load(path).predict(wave.grid).mean, expected, atol=1e-3)
    assert_allclose(fpdgp.load(path, source=wave.f).predict(wave.grid).mean, expected, rtol=1e-10)
    with pytest.raises(ValueError, match="other sources"):
        fpdgp.load(path, source=np.cos)


def test_storing_a_source_too_coarsely_warns(helped, path):
    with pytest.warns(UserWarning, match="moves the loaded result"):
        helped.save(path, inputs=[0.0, 10.0])


@pytest.mark.parametrize("covariance", [True, False])
def test_a_portable_file_helps_as_its_source_does(wave, alone, expert, path, covariance):
    inputs = np.linspace(0.05, 9.95, 70)
    fpdgp.tabulate(expert, inputs, covariance=covariance).save(path)
    loaded, x = fpdgp.load(path), torch.tensor(inputs)[:, None]
    assert_close(loaded.belief(x, x)[:2], expert.belief(x, x)[:2], rtol=0, atol=1e-6)
    assert wave.error(fpdgp.fit(wave.x, wave.y, source=loaded)) < 0.2 * wave.error(alone)
    far = loaded.belief(x[:1] + 30, x[:0])
    assert far.variance > 0.5 * loaded.mean.var()


def test_a_portable_file_holds_no_training_value(wave, alone, path):
    fpdgp.tabulate(alone, wave.grid).save(path)
    stored = torch.cat([tensor.flatten() for tensor in safetensors.torch.load_file(path).values()])
    assert not np.isin([*wave.x, *wave.y, *alone.data.y], stored).any()


@pytest.mark.parametrize("damage", ["missing", "shape", "nan"])
@pytest.mark.parametrize("kind", ["result", "portable"])
def test_a_file_whose_parts_do_not_fit_is_refused(alone, path, kind, damage):
    (alone if kind == "result" else fpdgp.tabulate(np.sin, [1.0, 2.0, 3.0])).save(path)
    tensors, meta = storage.read(path, portable.KIND, portable.VERSION)
    for name in [name for name in tensors if name.endswith(("rates", "noise", "spread", "y"))]:
        changed = {"missing": {}, "shape": {name: torch.ones(7, 5).double()}, "nan": {name: tensors[name] * np.nan}}
        rest = {key: tensor for key, tensor in tensors.items() if key != name}
        storage.write(path, portable.KIND, portable.VERSION, rest | changed[damage], meta)
        with pytest.raises(ValueError, match="is damaged"):
            fpdgp.load(path)
