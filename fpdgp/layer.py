"""Transfer as a module around the user's own GPyTorch model."""

from functools import partial
from typing import Any, Literal

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.models import ApproximateGP, ExactGP
from linear_operator import to_linear_operator
from torch import Tensor

from fpdgp import rules, targets
from fpdgp.arrays import as_tensor
from fpdgp.fitting import check_size
from fpdgp.inputs import complete, read_inputs
from fpdgp.portable import check_inputs
from fpdgp.posterior import Posterior
from fpdgp.sources import as_sources

DENSE = 1024  # The covariance of more query points is computed only when it is read.


class FPDTransfer(gpytorch.Module):
    """The posterior of ``model``'s function given its data and a source.

    Each call reads the model's current hyperparameters and data, and is differentiable in them and in its inputs.
    Neither the model nor the source is changed. The source is frozen, and is no part of the ``state_dict``.

    Args:
        model: an exact or variational GP with one output and a Gaussian likelihood.
        source: anything that ``fpdgp.fit`` takes.
        inputs: the transfer inputs. ``"original"`` conditions on the source's mean there; a portable source brings its
            own. ``"robust"`` needs them only for a source that is just values.
        method: ``"robust"`` averages over how the source relates to the target, no relation included.
            ``"original"`` is Algorithm 1 of Papež and Quinn, which trusts the source's mean as it would trust data.
        likelihood: of a variational model.
        data: ``(x, y)`` of a variational model, which ``"robust"`` needs in order to weigh the source.
    """

    inputs: Tensor | None
    train_x: Tensor | None
    train_y: Tensor | None

    def __init__(
        self,
        model: ExactGP | ApproximateGP,
        source: Any,
        *,
        inputs: Any = None,
        method: Literal["robust", "original"] = "robust",
        likelihood: gpytorch.likelihoods.Likelihood | None = None,
        data: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        super().__init__()
        _check_options(model, method, data)
        self.model, self.method = model, method
        # Registered only if the model does not hold it already, or its priors would count twice.
        self.own_likelihood = None if likelihood is getattr(model, "likelihood", None) else likelihood
        targets.noise_variances(self.likelihood)
        x, y = data or (None, None)
        self.register_buffer("train_x", None if x is None else complete(read_inputs(x, "x")[0], "x"))
        self.register_buffer("train_y", None if y is None else as_tensor(y, "y"))
        held = self._held()
        if inputs is None and held is None:
            inputs = getattr(source, "inputs", None)
            if inputs is None:
                raise ValueError("a model without data needs inputs=, the points at which to transfer")
        layout = read_inputs(inputs if held is None else held[0].to(self._like), "x")[1]
        known = None if inputs is None else check_inputs(layout.read(inputs, "inputs"))
        self.sources, self.dimensions = as_sources(source, layout, known), len(layout.kinds)
        if known is None and method == "original":
            own = [named.inputs for named in self.sources.values()]
            if len(own) != 1 or own[0] is None:
                raise ValueError("method='original' needs inputs=, the points at which to transfer")
            known = own[0].clone()
        self.register_buffer("inputs", None if known is None else known.to(self._like.device))

    @property
    def likelihood(self) -> Any:
        """The target's likelihood."""
        return getattr(self.model, "likelihood", None) if self.own_likelihood is None else self.own_likelihood

    def forward(self, x: Tensor) -> MultivariateNormal:
        """The mean and covariance of the function at ``x``: a vector, or ``... x points x dimensions``."""
        x = x.unsqueeze(-1) if x.dim() == 1 else x
        if x.shape[-1] != self.dimensions:
            raise ValueError(f"expected {self.dimensions} input column(s), with a row a point; got {tuple(x.shape)}")
        if not x.isfinite().all():
            raise ValueError("x holds NaN or an infinity")
        x, like, (posterior, _) = x.double(), self._like, self._design()
        if x.dim() == 2 and len(x) > DENSE:
            mean, variance, _ = posterior.moments(x, x[:0])
            return MultivariateNormal(mean.to(like), _Covariance(posterior, x, variance.to(like))(x))
        mean, covariance = posterior.joint(x)
        return MultivariateNormal(mean.to(like), to_linear_operator(covariance.to(like)))

    def log_evidence(self) -> Tensor:
        """The log density of the target's data under robust transfer: an objective for the model's hyperparameters."""
        if self.method != "robust":
            raise ValueError("only method='robust' has an evidence. Train the model on its own data, then transfer")
        return self._design()[1].to(self._like)

    @property
    def _like(self) -> Tensor:
        return next(self.model.parameters(), self.likelihood.noise)

    def _held(self) -> tuple[Tensor, Tensor] | None:
        if isinstance(self.model, ExactGP):
            return targets.training_data(self.model)
        return None if self.train_x is None or self.train_y is None else (self.train_x, self.train_y)

    def _design(self) -> tuple[Posterior, Tensor]:
        empty = self._like.new_zeros(0, self.dimensions, dtype=torch.float64)
        x, y = (values.to(empty) for values in self._held() or (empty, empty[:, 0]))
        if y.shape != (len(x),) or x.dim() != 2:
            raise ValueError(f"the model must have one output and no batch; its y has shape {tuple(y.shape)}")
        check_size(len(y), 1, len(self.sources))
        if not (x.isfinite().all() and y.isfinite().all()):
            raise ValueError("the model's data hold NaN or an infinity. Drop those rows")
        noise, law = targets.noise_variances(self.likelihood), self.model.forward
        inputs = empty if self.inputs is None else self.inputs.to(empty)
        if self.method == "original" and isinstance(self.model, ApproximateGP):
            law, x, y, noise = partial(targets.variational_law, self.model), empty, y[:0], noise.mean()[None]
        rule = rules.robust if self.method == "robust" else rules.original
        return rule(lambda points: law(points.to(self._like)), x, y, noise, self.sources, inputs)


class _Covariance(gpytorch.kernels.Kernel):
    """A posterior's covariance as a kernel, so that GPyTorch evaluates only the part that is read."""

    def __init__(self, posterior: Posterior, x: Tensor, variance: Tensor) -> None:
        super().__init__()
        self.posterior, self.x, self.variance = posterior, x, variance

    @property
    def dtype(self) -> torch.dtype:
        return self.variance.dtype

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, last_dim_is_batch: bool = False) -> Tensor:
        if diag and torch.equal(x1, x2):
            return self.variance if torch.equal(x1, self.x) else self.posterior.moments(x1, x1[:0])[1].to(self.dtype)
        covariance = self.posterior.moments(x1, x2)[2].to(self.dtype)
        return covariance.diagonal() if diag else covariance


def _check_options(model: Any, method: str, data: Any) -> None:
    if method not in ("robust", "original"):
        raise ValueError(f"method must be 'robust' or 'original'; got {method!r}")
    if not isinstance(model, ExactGP | ApproximateGP):
        raise TypeError(f"model must be a GPyTorch ExactGP or ApproximateGP; got {type(model).__name__}")
    if hasattr(model, "input_transform") or hasattr(model, "outcome_transform"):
        raise TypeError("the model has BoTorch transforms, which the layer cannot see. Use fpdgp.botorch.TransferGP")
    if isinstance(model, ExactGP) and data is not None:
        raise ValueError("an exact model holds its own data; leave data= out")
    if isinstance(model, ApproximateGP) and method == "robust" and data is None:
        raise ValueError("robust transfer weighs the source by the target's data; pass data=(x, y)")
