"""Times as the caller holds them (numbers, dates or durations), to float64 tensors and back."""

__lazy_modules__ = ["pandas"]

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fpdgp.arrays import as_tensor, exporter
from fpdgp.inputs import NUMBERS, Layout, read_inputs
from fpdgp.prediction import Mixture, Prediction


def read_times(values: Any, name: str, *, infinite: bool = False) -> tuple[Tensor, Layout]:
    """Times of any shape, in seconds for dates and durations, and their kind.

    With ``infinite``, infinities are let through for the caller to report.
    """
    if isinstance(values, pd.DataFrame):
        values = values.to_numpy()
    if isinstance(getattr(values, "dtype", None), pd.PeriodDtype):
        values = pd.PeriodIndex(values).to_timestamp()
    shape = np.shape(values)
    flat = values if len(shape) == 1 else values.reshape(-1) if isinstance(values, Tensor) else np.ravel(values)
    if infinite and (isinstance(flat, Tensor) or np.asarray(flat).dtype.kind == "f"):
        return as_tensor(flat, name).reshape(shape).cpu(), Layout((NUMBERS,), (None,), flat=True)
    times, layout = read_inputs(flat, name)
    return times.reshape(shape).cpu(), Layout(layout.kinds, layout.zones, flat=True)


def restore_times(layout: Layout, values: Tensor, like: Any) -> Any:
    """The inverse of ``read_times``: dates for dates, and tensors if ``like`` is one."""
    if layout.kinds == (NUMBERS,):
        return exporter(like)(values)
    flat = layout.restore(values.reshape(-1, 1))
    return flat if values.dim() == 1 else np.asarray(flat).reshape(values.shape) if values.dim() else flat[0]


class TimesOnly(Prediction):
    """A prediction of times. It has no ``log_prob``, and for dates and durations its variance is in seconds squared."""

    def __init__(
        self,
        mixture: Callable[[slice], Mixture],
        draw: Callable[[int, torch.Generator], Tensor],
        shape: tuple[int, ...],
        export: Callable[[Tensor], Any],
        export_variance: Callable[[Tensor], Any],
    ) -> None:
        super().__init__(mixture, draw, shape, export)
        self._export_variance = export_variance

    @property
    def variance(self) -> Any:
        """The variance."""
        return self._export_variance(self._moments[1].clone())

    def log_prob(self, y: Any) -> NoReturn:
        """Not offered: the distribution of a warp is known through draws."""
        raise TypeError("the prediction of a warp has no density; use mean, variance, interval or sample")
