"""One call from data and sources to a result."""

__lazy_modules__ = ["pandas"]

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fpdgp.arrays import as_tensor
from fpdgp.inputs import Layout, read_inputs
from fpdgp.learning import learn
from fpdgp.panel import FEW, FLAT, Panel, standardisation
from fpdgp.portable import check_inputs
from fpdgp.posterior import Data
from fpdgp.result import Result
from fpdgp.sources import NamedSource, as_sources

MAX_POINTS = 10_000
MAX_DIMENSIONS = 256
MAX_ENTRIES = 2 * 10**8  # Of the sources' covariances at the data together: 1.6 GB.
LARGEST = 1e100  # Squares and products of larger values overflow.
BORROWED = 64  # Of each source's own points, which show the scales when the target has few.


def fit(x: Any, y: Any, *, source: Any = None, inputs: Any = None, seed: int = 0) -> Result:
    """Fit a GP to ``y`` that borrows from ``source`` as far as the data support it.

    Args:
        x: a vector, or a matrix or DataFrame with a row a point. Columns hold numbers, dates or durations.
        y: one value a point. Rows with a missing value in ``x`` or ``y`` are left out.
        source: a fitted result or portable source; a GPyTorch, BoTorch or scikit-learn model; a function; any
            ``Source``; or values at ``inputs``: a distribution, ``(mean, variance)``, ``(mean, covariance)``, or an
            ensemble with a member in each row. A list or a dict holds several sources. None gives a plain GP.
        inputs: where the sources that are only values were evaluated. Models are asked wherever they are needed.
        seed: of the points at which the hyperparameters are averaged.

    Raises:
        SourceError: if a source fails or gives an unusable answer.
    """
    with torch.inference_mode(False), torch.no_grad():
        points, values, layout = read_data(x, y)
        known = None if inputs is None else check_inputs(layout.read(inputs, "inputs").to(points))
        sources = as_sources(source, layout, known)
        if not len(values) and not sources:
            raise ValueError("there is nothing to learn from: no row of x and y is complete, and there is no source")
        check_size(len(points), points.shape[1], len(sources))
        extra = _borrowed_points(points, known, sources)
        panel, sites, joint = Panel.standard(sources, points, extra)
        centre, scale = _target_units(values, panel)
        data = Data(sites, joint, (values - centre) / scale)
        spreads = standardisation(torch.cat([points, extra]))[1]
        candidates = learn(data, spreads, panel.identities(centre, scale), seed)
        return Result(layout, sources, panel, data, centre, scale, candidates)


def read_data(x: Any, y: Any) -> tuple[Tensor, Tensor, Layout]:
    """The complete rows, in an order that does not depend on the caller's, and how the caller holds inputs."""
    (points, layout), values = read_inputs(x, "x"), as_tensor(y, "y")
    if values.shape not in ((len(points),), (len(points), 1)) and not values.numel() == len(points) == 1:
        raise ValueError(
            f"y must hold one value for each of the {len(points)} rows of x; got shape {tuple(values.shape)}"
        )
    labelled = isinstance(x, pd.Series | pd.DataFrame) and isinstance(y, pd.Series | pd.DataFrame)
    if labelled and not x.index.equals(y.index) and x.index.isin(y.index).all():
        raise ValueError("x and y have the same index in different orders. Align them, or pass arrays")
    rows = torch.cat([points, values.to(points).reshape(-1, 1)], 1)
    rows = rows[~rows.isnan().any(1)]
    if (rows.abs() > LARGEST).any():
        raise ValueError(f"x or y holds an infinity, or a value beyond {LARGEST:g}. Remove it, or mark it as NaN")
    check_size(len(rows), points.shape[1])
    rows = rows[torch.from_numpy(np.lexsort(rows.cpu().numpy().T[::-1]))]
    return rows[:, :-1].contiguous(), rows[:, -1].contiguous(), layout


def check_size(points: int, dimensions: int, sources: int = 0) -> None:
    """Refuse a target that is too large for dense algebra."""
    if points > MAX_POINTS:
        raise ValueError(f"got {points:,} points, and the limit is {MAX_POINTS:,}. Thin them, or use a sparse GP")
    if dimensions > MAX_DIMENSIONS:
        raise ValueError(f"x has {dimensions:,} columns, and the limit is {MAX_DIMENSIONS}. A row is a point")
    if sources * points**2 > MAX_ENTRIES:
        raise ValueError(f"sources x points² is limited to {MAX_ENTRIES:,}; use fewer sources or points")


def _borrowed_points(x: Tensor, known: Tensor | None, sources: Mapping[str, NamedSource]) -> Tensor:
    offered = [known, *(source.inputs for source in sources.values())] if len(x) < FEW else []
    return torch.cat([x[:0], *(own[:: 1 + len(own) // BORROWED].to(x) for own in offered if own is not None)])


def _target_units(y: Tensor, panel: Panel) -> tuple[Tensor, Tensor]:
    """The centre and scale of y. Without two different values, the sources supply what is missing."""
    if not len(y):
        return panel.centres.mean(), panel.scales.mean() + (panel.centres - panel.centres.mean()).abs().max()
    centre, scale = standardisation(y)
    if len(y) < FEW and panel.sources and y.max() - y.min() <= FLAT * centre.abs():
        scale = panel.scales.hypot(panel.centres - centre).min()
    return centre, scale
