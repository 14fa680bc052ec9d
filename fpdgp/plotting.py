"""The plot of a result. Matplotlib is an optional extra, so only ``Result.plot`` imports this."""

from dataclasses import replace
from typing import Any

import matplotlib.pyplot as plt
import torch
from torch import Tensor

from fpdgp.result import Result

GRID = 400
SHOWN = 0.5  # Sources with less weight are not drawn.


def plot(result: Result, ax: Any) -> Any:
    """See ``Result.plot``."""
    ax = plt.subplots(layout="constrained")[1] if ax is None else ax
    y = result.centre + result.scale * result.data.y
    drawn = _curve(result, y, ax) if result.inputs.shape[1] == 1 else _held_out(result, y, ax)
    # Labels are set afterwards and as plain text, or "_a" would vanish and "$a$" would be typeset.
    legend = ax.legend(list(drawn), ["."] * len(drawn))
    for text, label in zip(legend.get_texts(), drawn.values(), strict=True):
        text.set(text=label, parse_math=False)
    return ax


def _curve(result: Result, y: Tensor, ax: Any) -> dict[Any, str]:
    layout = replace(result.layout, flat=True, names=None, dtype=None)
    own = [named.inputs for named in result.sources.values()] if len(y) < 2 else []
    known = torch.cat([result.inputs, *(inputs.to(y) for inputs in own if inputs is not None)])
    low, high = (known.min().item(), known.max().item()) if len(known) else (0.0, 0.0)
    if low == high:
        low, high = low - 1, high + 1
    grid = torch.linspace(low, high, GRID, dtype=y.dtype, device=y.device)[:, None]
    x = layout.restore(grid)
    prediction = result.predict(x, noise=False)
    (line,) = ax.plot(x, prediction.mean)
    drawn = {line: "target", ax.fill_between(x, *prediction.interval(), color=line.get_color(), alpha=0.2): "95%"}
    sources = result.panel.ask(grid, grid[:0])[0].view.means * result.panel.scales[:, None]
    for means, (name, row) in zip(sources.cpu().numpy(), result.report().iterrows(), strict=True):
        if row.weight >= SHOWN:
            scaled = row.gain * (means - means.mean()) + prediction.mean.mean()
            drawn[ax.plot(x, scaled, "--", linewidth=1)[0]] = f"{name} (gain {row.gain:.3g})"
    drawn[ax.plot(layout.restore(result.inputs), y.cpu(), "k.")[0]] = "data"
    ax.set_xlabel(result.layout.names[0] if result.layout.names else "x", parse_math=False)
    return drawn


def _held_out(result: Result, y: Tensor, ax: Any) -> dict[Any, str]:
    conditioned = result.posterior.conditioned
    weights = (result.posterior.weights.log()[:, None] - conditioned.leave_one_out()).softmax(0)
    residuals = conditioned.solved() / torch.cholesky_inverse(conditioned.factor).diagonal(dim1=-2, dim2=-1)
    predicted = y - result.scale * (weights * residuals).sum(0)
    ax.set(xlabel="predicted from the other points", ylabel="observed")
    middle = result.centre.item()
    return {ax.plot(predicted.cpu(), y.cpu(), "k.")[0]: "data", ax.axline((middle, middle), slope=1): "exact"}
