"""Tensors and a little JSON in one safetensors file: written atomically, checked on reading, never executed."""

import hashlib
import json
import os
import uuid
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

type FilePath = str | os.PathLike[str]

MAX_BYTES = 2**30
LABELS = ("kind", "version", "meta")


def write(path: FilePath, kind: str, version: int, tensors: dict[str, Tensor], meta: dict[str, Any]) -> None:
    """Write a file of ``kind``. If this fails, whatever was at ``path`` stays whole. ``meta`` must suit JSON."""
    path = Path(path)
    _check_size(path, sum(tensor.nbytes for tensor in tensors.values()))
    # Copies, because safetensors refuses views and tensors that share memory.
    copies = {name: t.detach().cpu().clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}
    header = {"kind": kind, "version": str(version), "meta": json.dumps(meta)}
    content = safetensors.torch.save(copies, header | {"sha256": _checksum(header, copies)})
    _check_size(path, len(content))
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {path.parent} does not exist")
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read(path: FilePath, kind: str, version: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The CPU tensors and the ``meta`` of a file of ``kind``, in format ``version`` or an older one.

    Raises:
        ValueError: if the file is damaged, too large, of another kind or of a newer version.
    """
    path = Path(path)
    _check_size(path, path.stat().st_size)
    if not path.is_file():
        raise ValueError(f"{path} is not a regular file")
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            header = file.metadata() or {}
            _check_header(path, header, kind, version)
            # Copies, so that the tensors do not depend on the mapped file.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is not a file of kind {kind!r}: {error}") from error
    if header["sha256"] != _checksum(header, tensors):
        raise ValueError(f"{path} is damaged: its content does not match its checksum")
    return tensors, json.loads(header["meta"])


def check_shapes(tensors: dict[str, Tensor], shapes: dict[str, tuple[int, ...]]) -> None:
    """Refuse tensors, read from a file, that do not have these shapes."""
    for name, shape in shapes.items():
        if tensors[name].shape != shape:
            raise ValueError(f"{name} has shape {tuple(tensors[name].shape)}; expected {shape}")


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"{path} is too large: {size:,} bytes, and the limit is {MAX_BYTES:,}")


def _check_header(path: Path, header: dict[str, str], kind: str, version: int) -> None:
    if not {*LABELS, "sha256"} <= header.keys() or not header["version"].isdecimal():
        raise ValueError(f"{path} is not a file of kind {kind!r}: it is damaged, or another program wrote it")
    if header["kind"] != kind:
        raise ValueError(f"{path} is not a file of kind {kind!r}: its kind is {header['kind']!r}")
    if int(header["version"]) > version:
        raise ValueError(
            f"{path} has format version {header['version']}, newer than the {version} that this release reads. "
            "Upgrade the package"
        )


def _checksum(header: dict[str, str], tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(json.dumps([header[label] for label in LABELS]).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, str(tensor.dtype), list(tensor.shape)]).encode())
        if tensor.numel():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
