"""Results to files and back. A file holds a tree: a result, and below it each of its sources."""

import warnings
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from fpdgp import storage
from fpdgp.fitting import check_size
from fpdgp.inputs import Layout
from fpdgp.kernel import pack_prior, prior_shapes, unpack_prior
from fpdgp.learning import Candidate
from fpdgp.panel import Panel
from fpdgp.portable import KIND, VERSION, PortableSource, check_inputs
from fpdgp.posterior import Data
from fpdgp.result import Result
from fpdgp.sources import NamedSource, as_sources, snapshot

type Tensors = dict[str, Tensor]

FILLERS = 768  # Points around the data at which a source that is code gets stored.
PROBES = 128  # Further points, at which the stored source is compared with the real one.
MARGIN = 0.1  # How far beyond the data they reach, as a share of the data's range.
TOLERANCE = 0.05  # A change in the predictive mean that earns a warning, in predictive standard deviations.


def load(path: storage.FilePath, *, source: Any = None) -> Any:
    """Open a saved ``Result`` or ``PortableSource``. No code is run.

    Args:
        path: the file.
        source: the result's own sources, as they were given to ``fit``, to use instead of their stored predictions.
    """
    tensors, meta = storage.read(path, KIND, VERSION)
    try:
        if not all(tensor.dtype == torch.float64 and tensor.isfinite().all() for tensor in tensors.values()):
            raise ValueError("a number is not a finite float64")
        loaded = unpack(tensors, meta)
    except (KeyError, TypeError, IndexError, RuntimeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: its parts do not fit together ({error!r})") from error
    if source is None:
        return loaded
    if not isinstance(loaded, Result):
        raise ValueError(f"{path} holds a portable source, which takes no source=")
    return _with_sources(loaded, as_sources(source, loaded.layout), path)


def save(result: Result, path: storage.FilePath, inputs: Any) -> None:
    """See ``Result.save``."""
    with torch.no_grad():
        where = None if inputs is None else result.layout.read(inputs, "inputs").to(result.inputs)
        storage.write(path, KIND, VERSION, *pack(result, where))


def pack(result: Result, inputs: Tensor | None = None) -> tuple[Tensors, dict[str, Any]]:
    """The tensors and the JSON of a result and its sources."""
    stored = {name: _storable(named, result, inputs) for name, named in result.sources.items()}
    if any(stored[name] is not named.source for name, named in result.sources.items()):
        _warn_if_changed(result, _with_sources(result, as_sources(stored, result.layout)), inputs)
    tensors = {"x": result.inputs, "y": result.data.y, "centre": result.centre, "scale": result.scale}
    tensors |= {"centres": result.panel.centres, "scales": result.panel.scales}
    meta: dict[str, Any] = {"type": "result", "layout": asdict(result.layout), "candidates": [], "sources": []}
    for number, candidate in enumerate(result.candidates):
        tensors |= nest(f"candidate{number}", pack_prior(candidate.prior) | {"weights": candidate.weights})
        meta["candidates"].append([candidate.sources, candidate.log_weight])
    for number, (name, source) in enumerate(stored.items()):
        own, described = pack(source) if isinstance(source, Result) else source.packed()
        tensors |= nest(f"source{number}", own)
        meta["sources"].append([name, described])
    return tensors, meta


def unpack(tensors: Tensors, meta: dict[str, Any]) -> Result | PortableSource:
    """The inverse of ``pack`` and of ``PortableSource.packed``."""
    if meta["type"] == "portable":
        return PortableSource.unpacked(tensors, meta)
    layout, x = Layout.from_json(meta["layout"]), tensors["x"]
    (points, dimensions), count = x.shape, len(meta["sources"])
    check_size(points, dimensions, count)
    shapes = {"x": (points, len(layout.kinds)), "y": (points,), "centre": (), "scale": ()}
    storage.check_shapes(tensors, shapes | {"centres": (count,), "scales": (count,)})
    stored = {name: unpack(unnest(f"source{n}", tensors), own) for n, (name, own) in enumerate(meta["sources"])}
    sources, candidates = as_sources(stored, layout), []
    for number, (used, log_weight) in enumerate(meta["candidates"]):
        own = unnest(f"candidate{number}", tensors)
        storage.check_shapes(own, prior_shapes(own["weights"].numel(), dimensions, count))
        candidates.append(Candidate(tuple(used), log_weight, own["weights"].flatten(), unpack_prior(own)))
    panel = Panel(sources, tensors["centres"], tensors["scales"])
    data = Data(*panel.ask(x, x), tensors["y"])
    return Result(layout, sources, panel, data, tensors["centre"], tensors["scale"], candidates)


def nest(prefix: str, tensors: Tensors) -> Tensors:
    """The tensors, named as a branch of a larger tree."""
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def unnest(prefix: str, tensors: Tensors) -> Tensors:
    """The inverse of ``nest``."""
    return {name.partition(".")[2]: tensor for name, tensor in tensors.items() if name.partition(".")[0] == prefix}


def _with_sources(result: Result, given: dict[str, NamedSource], path: storage.FilePath = "the result") -> Result:
    if len(given) != len(result.sources):
        raise ValueError(f"{path} was fitted with {len(result.sources)} source(s); got {len(given)}")
    ordered = [given[name] for name in result.sources] if given.keys() == result.sources.keys() else given.values()
    sources = dict(zip(result.sources, ordered, strict=True))
    panel, x = replace(result.panel, sources=sources), result.inputs
    data = Data(*panel.ask(x, x), result.data.y)
    if not torch.allclose(data.sites.view.means, result.data.sites.view.means, rtol=0, atol=TOLERANCE):
        raise ValueError(f"{path} was fitted with other sources: these answer differently at its inputs")
    return replace(result, sources=sources, panel=panel, data=data)


def _storable(named: NamedSource, result: Result, inputs: Tensor | None) -> Result | PortableSource:
    if isinstance(named.source, Result | PortableSource):
        return named.source
    x = result.inputs
    if inputs is None:
        if len(x) < 2:
            raise ValueError(f"say where to store {named.name!r}: the target has too few points. Pass inputs=")
        inputs = _surroundings(x)[:FILLERS]
        try:
            named.belief(inputs, x[:0])
        except ValueError:  # The margin lies outside the source's domain.
            inputs = inputs.clamp(*x.aminmax(dim=0))
    return snapshot(named, check_inputs(torch.cat([x, inputs]).unique(dim=0)), result.layout, covariance=True)


def _surroundings(x: Tensor) -> Tensor:
    low, high = x.aminmax(dim=0)
    unit = torch.quasirandom.SobolEngine(x.shape[1], scramble=True, seed=0).draw(FILLERS + PROBES, dtype=x.dtype)
    return low + (high - low) * (unit.to(x) * (1 + 2 * MARGIN) - MARGIN)


def _warn_if_changed(result: Result, stored: Result, inputs: Tensor | None) -> None:
    x = result.inputs
    spanned = x if inputs is None else torch.cat([x, inputs])
    probes = _surroundings(spanned)[FILLERS:].clamp(*spanned.aminmax(dim=0))
    (mean, variance, _), (new, _, _) = (each.belief(probes, x[:0]) for each in (result, stored))
    noise = result.posterior.weights @ result.posterior.noise
    change = ((new - mean).square() / (variance + noise)).mean().sqrt()
    if change > TOLERANCE:
        warnings.warn(
            f"a source is code, so the file holds only its prediction at some points, which moves the loaded result "
            f"by about {change:.2g} standard deviations. Use load(path, source=...), or save(path, inputs=...)",
            stacklevel=5,
        )
