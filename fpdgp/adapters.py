"""Models of other libraries, and plain functions, as sources."""

__lazy_modules__ = ["gpytorch", "pandas"]

import copy
import inspect
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from typing import Any

import gpytorch
import pandas as pd
import torch
from torch import Tensor

from fpdgp.belief import Belief, read_answer
from fpdgp.inputs import Layout

type Ask = Callable[[Tensor], Any]  # From ``points x dimensions`` to anything that ``read_answer`` reads.

CHUNK = 256  # Points asked at once of a model that may answer with a dense covariance.
EXACT = 10_000  # GPyTorch solves exactly up to so many points, instead of its usual 800.


class Answering:
    """A source that puts questions to a model and reads the answers."""

    def __init__(self, ask: Ask) -> None:
        self.ask = ask
        self.marginal = False  # Set once the model has answered without a covariance.

    def belief(self, x: Tensor, others: Tensor) -> Belief:
        """The source protocol."""
        if self.marginal or len(x) <= max(CHUNK, len(others)):
            return self._belief(x, x[:0] if self.marginal else others)
        parts = [self.belief(part, others) for part in x.split(max(CHUNK, len(others)))]
        means, variances, covariances = zip(*parts, strict=True)
        return Belief(torch.cat(means), torch.cat(variances), None if self.marginal else torch.cat(covariances))

    def _belief(self, x: Tensor, others: Tensor) -> Belief:
        size, same = len(x), torch.equal(x, others) and not (x.requires_grad or others.requires_grad)
        points = x if same else torch.cat([x, others])
        if len(points) == 1:  # At one point, a variance looks like a covariance.
            points = points.repeat(2, 1)
        mean, spread = read_answer(self.ask(points), len(points))
        if spread.dim() == 1:
            self.marginal = True
            return Belief(mean[:size], spread[:size])
        return Belief(mean[:size], spread.diagonal()[:size], spread[:size, len(points) - len(others) :])


def asker(model: Any, layout: Layout) -> Ask | None:
    """How to ask ``model`` about inputs that the caller holds in ``layout``; None if it is no model."""
    if isinstance(model, torch.nn.Module):
        return AskModule(model)
    if hasattr(model, "predict"):
        return AskEstimator(model, layout)
    if callable(model) and not isinstance(model, torch.distributions.Distribution):
        return AskFunction(model, layout)
    return None


class AskModule:
    """A BoTorch model, a GPyTorch model or any other module, through a frozen float64 copy in evaluation mode."""

    def __init__(self, model: torch.nn.Module) -> None:
        # GPyTorch's caches may hold parts of an autograd graph, which cannot be copied.
        blanks: dict[int, Any] = {}
        for state in map(vars, model.modules()):
            if "_memoize_cache" in state:
                blanks[id(state["_memoize_cache"])] = {}
            if "_added_loss_terms" in state:
                blanks[id(state["_added_loss_terms"])] = dict.fromkeys(state["_added_loss_terms"])
        self.model: Any = copy.deepcopy(model, blanks).double().requires_grad_(False)
        self.model.eval()
        self.device = next((tensor.device for tensor in chain(model.parameters(), model.buffers())), None)

    def __call__(self, x: Tensor) -> Any:
        settings = gpytorch.settings
        with settings.max_cholesky_size(EXACT), settings.fast_pred_var(), settings.debug(False):
            answer = getattr(self.model, "posterior", self.model)(x.to(self.device))
            getattr(getattr(answer, "distribution", answer), "covariance_matrix", None)  # Lazy: evaluate it in here.
            return answer


class AskEstimator:
    """Anything with ``predict``. Asks for a standard deviation or a covariance if ``predict`` offers one."""

    def __init__(self, model: Any, layout: Layout) -> None:
        last = model.steps[-1][1] if hasattr(model, "steps") else model  # A pipeline hands options to its last step.
        offered = inspect.signature(last.predict).parameters
        self.option = next((option for option in ("return_cov", "return_std") if option in offered), None)
        self.names = [str(name) for name in getattr(model, "feature_names_in_", [])]
        self.model, self.layout = model, replace(layout, flat=False, dtype=None)

    def __call__(self, x: Tensor) -> Any:
        table = self.layout.restore(x)
        if self.names:
            table = table[self.names] if self.layout.names else pd.DataFrame(table, columns=self.names)
        elif self.layout.names and hasattr(self.model, "n_features_in_"):
            table = table.to_numpy()
        if self.option is None:
            return self.model.predict(table)
        mean, spread = self.model.predict(table, **{self.option: True})
        # The sign is kept, so that a negative standard deviation is refused.
        return mean, spread * abs(spread) if self.option == "return_std" else spread


class AskFunction:
    """A function, given inputs as the caller holds them; failing that, in the other common forms."""

    def __init__(self, function: Callable[[Any], Any], layout: Layout) -> None:
        plain = replace(layout, names=None)
        shapes = [layout.flat, not layout.flat] if len(layout.kinds) == 1 else [False]
        dtypes = [layout.dtype, None if layout.dtype else "float64"]
        others = [replace(plain, flat=flat, dtype=dtype) for flat in shapes for dtype in dtypes]
        self.function, self.layouts = function, list(dict.fromkeys([layout, *others]))

    def __call__(self, x: Tensor) -> Any:
        errors = []
        for layout in self.layouts:
            try:
                return self.function(layout.restore(x))
            except Exception as error:
                errors.append(error)
        raise errors[0]
