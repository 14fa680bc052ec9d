"""Whatever a user hands over as a source, behind the one protocol, with its answers checked."""

import numbers
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fpdgp.adapters import Answering, asker
from fpdgp.belief import Belief, Source, check_definite, checked, read_answer
from fpdgp.inputs import Layout, complete, read_inputs
from fpdgp.portable import PortableSource, check_inputs

MAX_SOURCES = 64
STEP = 1e-4  # Of finite differences, as a share of the range of the points.


class SourceError(ValueError):
    """A source failed or gave an unusable answer. The message names the source and the cause."""


class NamedSource:
    """A source whose answers are checked, and which has a gradient in its inputs even if it is a black box.

    Attributes:
        name: the source's name in reports and errors.
        source: the source itself.
        columns: the caller's input column for each of the source's.
    """

    def __init__(self, name: str, source: Source, layout: Layout) -> None:
        self.name, self.source = name, source
        own = getattr(source, "layout", None)
        self.columns = own.columns_in(layout) if isinstance(own, Layout) else list(range(len(layout.kinds)))
        self._complete = len(self.columns) == len(layout.kinds)

    @property
    def inputs(self) -> Tensor | None:
        """Where a portable source or a fitted result has its points, in the caller's columns."""
        inputs = getattr(self.source, "inputs", None)
        if not (self._complete and isinstance(inputs, Tensor) and inputs.shape[1:] == (len(self.columns),)):
            return None
        return inputs[:, sorted(range(len(self.columns)), key=self.columns.__getitem__)]

    def belief(self, x: Tensor, others: Tensor) -> Belief:
        """The source protocol."""
        if not len(x):
            return Belief(x.new_zeros(0), x.new_zeros(0), x.new_zeros(0, len(others)))
        tracked = torch.is_grad_enabled() and (x.requires_grad or others.requires_grad)
        with torch.set_grad_enabled(tracked):
            belief = self._ask(x, others)
        if tracked and not any(part.requires_grad for part in _stated(belief)):
            return self._with_slopes(belief, x, others)
        return belief

    def _ask(self, x: Tensor, others: Tensor) -> Belief:
        with blame(self.name, f" at inputs of shape {tuple(x.shape)}"):
            mean, variance, covariance = Belief(*self.source.belief(x[:, self.columns], others[:, self.columns]))
            belief = Belief(mean.to(x), variance.to(x), None if covariance is None else covariance.to(x))
            belief = checked(belief, len(x), len(others))
            if belief.covariance is not None and x is others:
                check_definite(belief.covariance, belief.mean)
            return belief

    def _with_slopes(self, belief: Belief, x: Tensor, others: Tensor) -> Belief:
        """Attach finite differences, stepping inwards so that a function is not asked outside its domain."""
        points = torch.cat([x, others]).detach()
        low, high = points.aminmax(dim=0)
        ranges = (high - low).where(high > low, high.abs().clamp_min(1))
        steps = STEP * ranges * torch.where(points > (low + high) / 2, -1, 1)
        size = len(x)
        parts = _stated(belief)
        results = list(parts)
        moving = [(x, slice(size))] + ([(others, slice(size, None))] if belief.covariance is not None else [])
        for side, (tracked, rows) in enumerate(moving):
            for column in range(x.shape[1] if tracked.requires_grad else 0):
                shift = torch.zeros_like(points)
                shift[rows, column] = steps[rows, column]
                with torch.no_grad():
                    near, far = (_stated(self._ask(*(points + k * shift).tensor_split([size]))) for k in (1, 2))
                change = (tracked - tracked.detach())[:, column] / steps[rows, column]
                for place, factor in (
                    [(2, change)] if side else enumerate([change, change, change[:, None]][: len(parts)])
                ):
                    results[place] = results[place] + factor * (4 * near[place] - far[place] - 3 * parts[place]) / 2
        return Belief(*results)


def _stated(belief: Belief) -> list[Tensor]:
    return [part for part in belief if part is not None]


@contextmanager
def blame(name: str, where: str = "") -> Iterator[None]:
    """Turn any failure into a ``SourceError`` that names the source."""
    try:
        yield
    except Exception as error:
        cause = error if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
        raise SourceError(f"cannot use {name!r}{where}: {cause}") from error


def as_sources(source: Any, layout: Layout, inputs: Tensor | None = None) -> dict[str, NamedSource]:
    """Adapt None, one source, a list of sources or a dict of named ones.

    Args:
        source: anything that ``fpdgp.fit`` takes as a source.
        layout: how the caller holds inputs, from ``read_inputs``. Functions are given theirs in that form.
        inputs: ``points x dimensions``, where the sources that are only values were evaluated.
    """
    named = by_name(source)
    if len(named) > MAX_SOURCES:
        raise ValueError(f"got {len(named):,} sources, and the limit is {MAX_SOURCES}. An ensemble goes in one array")
    return {name: as_source(name, each, layout, inputs) for name, each in named.items()}


def as_source(name: str, source: Any, layout: Layout, inputs: Tensor | None = None) -> NamedSource:
    """Adapt one source; see ``as_sources``."""
    with blame(name):
        if isinstance(source, str | os.PathLike):
            raise ValueError("it is text or a path. Open a file with fpdgp.load first")
        if isinstance(source, Source):
            return NamedSource(name, source, layout)
        if ask := asker(source, layout):
            return NamedSource(name, Answering(ask), layout)
        if inputs is None:
            raise ValueError(f"a {type(source).__name__} is no model. If it holds values, give inputs= to say where")
        return NamedSource(
            name, PortableSource(inputs, layout, *read_answer(source, len(check_inputs(inputs)))), layout
        )


def by_name(source: Any) -> dict[str, Any]:
    """The sources in ``source``, each under its name."""
    if source is None:
        return {}
    if isinstance(source, Mapping):
        return {str(name): each for name, each in source.items()}
    if isinstance(source, list) and not (source and isinstance(source[0], numbers.Real)):
        return {f"source {number}": each for number, each in enumerate(source)}
    return {"source": source}


def tabulate(source: Any, inputs: Any, *, covariance: bool = True) -> PortableSource:
    """One source's prediction at ``inputs``, as a source that holds nothing else and can be saved.

    Args:
        source: a model or function, or values at ``inputs``: anything that ``fit`` takes as one source.
        inputs: a vector, or a matrix with a row a point.
        covariance: keep the covariance if the source has one. Otherwise keep only variances, for a smaller file.
    """
    x, layout = read_inputs(inputs, "inputs")
    x = check_inputs(complete(x, "inputs"))
    named = as_source("source", source, layout, x)
    return snapshot(named, x, layout, covariance=covariance)


def snapshot(named: NamedSource, x: Tensor, layout: Layout, *, covariance: bool) -> PortableSource:
    """``tabulate`` for a source that is already adapted."""
    source = named.source
    if isinstance(source, PortableSource) and source.inputs is x:
        mean, spread = source.mean, source.spread
    else:
        mean, variance, joint = named.belief(x, x if covariance else x[:0])
        spread = joint if covariance and joint is not None else variance
    return PortableSource(x, layout, mean, spread if covariance or spread.dim() == 1 else spread.diagonal())
