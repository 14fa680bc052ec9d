import datetime
import decimal
import pickle
import shutil
import subprocess
import sys
import uuid
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import amtgp
import fpdgp
from fpdgp import storage

FILES = Path(__file__).parent / "files"
STEPS = np.arange(12.0)
LEVELS = np.array([[0], [8], [20]]) + np.abs((STEPS + np.array([[0], [1], [2]])) % 8 - 4) / 2


def test_a_new_process_gets_the_same_predictions(result, grid, tmp_path):
    result.save(tmp_path / "fit")
    script = (
        "import amtgp, numpy as np; np.save('out', amtgp.load('fit').predict(np.linspace(0.05, 0.95, 19)).interval())"
    )
    subprocess.run(
        [sys.executable, "-c", f"import sys; sys.path[:0] = {sys.path!r}; {script}"], cwd=tmp_path, check=True
    )
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), result.predict(grid).interval(), atol=1e-9)


def test_saving_and_loading_changes_nothing(result, grid, tmp_path):
    labels = [
        ("a", 1),
        2.5,
        "3",
        pd.Timestamp("2024-01-01", tz="Asia/Tokyo"),
        datetime.date(2024, 1, 2),
        uuid.UUID(int=7),
    ]
    labels += [pd.Period("2024Q1"), (decimal.Decimal("0.1"), b"\xff", datetime.timedelta(1.5), 2**70)]
    named = replace(result, schema=replace(result.schema, tasks=labels))
    named.save(tmp_path / "fit")
    for loaded in (amtgp.load(tmp_path / "fit"), pickle.loads(pickle.dumps(named))):
        assert loaded.tasks == labels
        assert repr(loaded) == repr(named)
        pd.testing.assert_frame_equal(loaded.series(), named.series())
        np.testing.assert_array_equal(loaded.predict(grid, ("a", 1)).sample(2), result.predict(grid, 0).sample(2))
        again, expected = (each.extend(grid, np.sin(grid), task="new") for each in (loaded, result))
        np.testing.assert_allclose(again.predict(grid, "new").mean, expected.predict(grid, "new").mean, atol=1e-9)


def test_format_1_opens_and_answers_as_it_did():
    """The file holds sin(6x + phase) and its cosine for three dated series, of which the last two share a warp."""
    result, then = amtgp.load(FILES / "result-1.amtgp"), pd.read_csv(FILES / "result-1.csv", parse_dates=["x", "t"])
    np.testing.assert_allclose(result.predict(then.x, then.task).mean, then[["sin", "cos"]], atol=1e-4)
    assert abs(result.warp(then.x, then.task).mean - pd.DatetimeIndex(then.t)).max() < pd.Timedelta(seconds=1)
    assert (result.schema.channels, result.schema.groups) == (["sin", "cos"], [0, 1])


def test_format_2_opens_and_answers_as_it_did():
    """The file is a fit of ``LEVELS``."""
    np.testing.assert_allclose(
        amtgp.load(FILES / "result-2.amtgp").predict(5.5).mean, [0.724, 9.2637, 21.7839], atol=1e-3
    )


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_checkpoint_of_each_format_resumes_without_learning_again(version, monkeypatch, tmp_path):
    path = shutil.copy(FILES / f"checkpoint-{version}.amtgp", tmp_path)
    monkeypatch.delattr("amtgp.inference.training.learn")
    for _ in range(2):
        np.testing.assert_allclose(amtgp.fit(STEPS, LEVELS, checkpoint=path).predict(STEPS).mean, LEVELS, atol=0.3)


def test_a_checkpoint_goes_on_in_other_units_but_not_with_other_values(monkeypatch, tmp_path):
    path, new = tmp_path / "state", LEVELS[:1] + 50
    expected = amtgp.fit(STEPS, LEVELS, checkpoint=path).extend(STEPS, new).predict(STEPS + 0.5)
    monkeypatch.delattr("amtgp.inference.training.learn")
    found = amtgp.fit(3 * STEPS - 7, 1e-3 * LEVELS + 5, checkpoint=path).extend(3 * STEPS - 7, 1e-3 * new + 5)
    np.testing.assert_allclose(found.predict(3 * STEPS - 5.5).interval(), 1e-3 * np.array(expected.interval()) + 5)
    for x, y in [(STEPS, LEVELS + 1e-3 * (STEPS == 4)), (STEPS**1.01, LEVELS), (STEPS, -LEVELS), (STEPS, LEVELS[:2])]:
        with pytest.raises(ValueError, match="other data or settings"):
            amtgp.fit(x, y, checkpoint=path)


def test_damaged_foreign_and_newer_files_are_refused(result, tmp_path):
    path = tmp_path / "fit"
    result.save(path)
    whole, (tensors, meta) = path.read_bytes(), storage.read(path, "amtgp result", 2)
    for content in (b"", whole[: len(whole) // 2], whole[:-1] + bytes([whole[-1] ^ 1]), pickle.dumps({"a": 1})):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="damaged"):
            amtgp.load(path)
    for version, held, message in [(3, tensors, "newer"), (2, {"history": tensors["history"]}, "damaged")]:
        storage.write(path, "amtgp result", version, held, meta)
        with pytest.raises(ValueError, match=message):
            amtgp.load(path)
    fpdgp.tabulate(np.sin, np.arange(5.0)).save(path)
    with pytest.raises(ValueError, match="not a file of kind 'amtgp result'"):
        amtgp.load(path)


def test_a_failed_save_leaves_the_old_file(result, tmp_path):
    result.save(tmp_path / "fit")
    with pytest.raises(TypeError, match="cannot be saved"):
        replace(result, schema=replace(result.schema, tasks=[object() for _ in range(8)])).save(tmp_path / "fit")
    assert amtgp.load(tmp_path / "fit").tasks == result.tasks
    assert [path.name for path in tmp_path.iterdir()] == ["fit"]
