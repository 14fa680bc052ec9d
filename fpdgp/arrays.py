"""Numbers as users hold them, to float64 tensors and back."""

__lazy_modules__ = ["pandas"]

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor


def as_tensor(values: Any, name: str) -> Tensor:
    """A float64 copy of ``values``, outside any autograd graph, with NaN for whatever is missing or masked."""
    if isinstance(values, Tensor):
        if values.is_complex():
            raise TypeError(f"{name} must hold real numbers; got {values.dtype}")
        return values.detach().to(torch.float64, copy=True)
    try:
        array = np.asarray(values)
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"{name} is not a regular array of numbers: {error}") from error
    if array.dtype == object:
        array = np.array(np.where(pd.isna(array), np.nan, array).tolist())
    if array.dtype.kind not in "biuf":
        text = "text. Convert it first, with pandas.to_datetime if it holds dates"
        kind = text if array.dtype.kind in "UST" else f"values of type {array.dtype}"
        raise TypeError(f"{name} must hold real numbers; got {kind}")
    numbers = np.array(array, dtype=np.float64, order="C")
    if np.ma.isMaskedArray(values):
        numbers[np.ma.getmaskarray(values)] = np.nan
    return torch.from_numpy(numbers)


def exporter(like: Any) -> Callable[[Tensor], Any]:
    """Gives results the kind of ``like``: tensors on its device for a tensor, float64 NumPy arrays for all else."""
    if not isinstance(like, Tensor):
        return lambda values: values.detach().cpu().numpy()
    device, dtype = like.device, torch.float64 if like.dtype == torch.float64 else torch.float32
    return lambda values: values.to(device, dtype)
