import os
import pickle

import pytest
import safetensors.torch
import torch

from fpdgp import storage

BASE = torch.arange(12.0).reshape(3, 4)
TENSORS = {"base": BASE, "view": BASE.T, "scalar": torch.tensor(2), "empty": torch.zeros(0, 3), "mask": BASE > 4}


@pytest.fixture
def path(tmp_path):
    storage.write(tmp_path / "file", "thing", 2, TENSORS, {"labels": ["é", 1, None]})
    return tmp_path / "file"


def test_round_trip_and_older_versions(path):
    tensors, meta = storage.read(path, "thing", 3)
    assert meta == {"labels": ["é", 1, None]}
    torch.testing.assert_close(tensors, TENSORS, rtol=0, atol=0)


def test_other_kinds_and_newer_versions_are_refused(path):
    with pytest.raises(ValueError, match="its kind is 'thing'"):
        storage.read(path, "other", 2)
    with pytest.raises(ValueError, match="version 2, newer"):
        storage.read(path, "thing", 1)


def test_every_truncation_and_changed_byte_is_refused(path):
    content = path.read_bytes()
    for place in range(0, len(content), 3):
        flipped = content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]
        for damaged in (content[:place], flipped):
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match=r"damaged|not a file of kind|newer"):
                storage.read(path, "thing", 2)


@pytest.mark.parametrize("content", [pickle.dumps({"a": 1}), b"x,y\n1,2\n", safetensors.torch.save({"a": BASE})])
def test_foreign_files_are_refused(path, content):
    path.write_bytes(content)
    with pytest.raises(ValueError, match="not a file of kind 'thing'"):
        storage.read(path, "thing", 2)


def test_oversized_files_are_neither_read_nor_written(path):
    with pytest.raises(ValueError, match="too large"):
        storage.write(path, "thing", 2, {"big": torch.zeros(1).expand(storage.MAX_BYTES)}, {})
    os.truncate(path, storage.MAX_BYTES + 1)
    with pytest.raises(ValueError, match="too large"):
        storage.read(path, "thing", 2)


def test_a_failed_write_leaves_the_old_file(path, monkeypatch):
    def full(_):
        raise OSError("no space left")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="no space"):
        storage.write(path, "thing", 2, {}, {})
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]
