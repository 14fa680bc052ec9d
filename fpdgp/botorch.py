"""Robust transfer as a BoTorch model. Needs the ``botorch`` extra."""

from abc import abstractmethod
from typing import Any

import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.models.model import Model
from botorch.posteriors import GPyTorchPosterior, Posterior
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.mlls import MarginalLogLikelihood
from gpytorch.models import GP
from linear_operator import to_linear_operator
from torch import Tensor

from fpdgp import gaussian
from fpdgp.fitting import fit, read_data
from fpdgp.result import Result
from fpdgp.sources import as_sources


class ResultModel[Held](Model, GP):
    """A BoTorch model whose state is its training data. The result is fitted from them when it is first needed."""

    train_X: Tensor
    train_Y: Tensor

    def __init__(self, train_X: Tensor, train_Y: Tensor) -> None:
        super().__init__()
        self.register_buffer("train_X", train_X.detach().clone())
        self.register_buffer("train_Y", train_Y.detach().clone())
        # GPyTorch's objectives insist on one. The noise that counts is in the result.
        self.likelihood = GaussianLikelihood().requires_grad_(False)
        self._results: dict[torch.device, Held] = {}

    @property
    def num_outputs(self) -> int:
        """One."""
        return 1

    @property
    def batch_shape(self) -> torch.Size:
        """Empty."""
        return torch.Size()

    @property
    def result(self) -> Held:
        """What the package's ``fit`` returns for the training data."""
        if self.train_X.device not in self._results:
            self._results = {self.train_X.device: self._fit()}
        return self._results[self.train_X.device]

    def custom_fit(self, mll: MarginalLogLikelihood, **_: Any) -> MarginalLogLikelihood:
        """What ``fit_gpytorch_mll`` calls. Its options for optimisers do not apply."""
        self.result  # noqa: B018
        return mll.eval()

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> Posterior:
        """Joint over the ``q`` points of each batch of ``X``, which is ``batch x q x d``."""
        if output_indices not in (None, [0]):
            raise ValueError(f"the model has one output; got output_indices={output_indices}")
        if X.shape[-1] != (columns := self.train_X.shape[1:].numel()):
            raise ValueError(f"expected {columns} input column(s); got shape {tuple(X.shape)}")
        mean, covariance = self._joint(X.double(), observation_noise is True)
        if isinstance(observation_noise, Tensor):
            covariance = gaussian.add_diagonal(covariance, observation_noise.squeeze(-1))
        posterior = GPyTorchPosterior(MultivariateNormal(mean.to(X), to_linear_operator(covariance.to(X))))
        return posterior if posterior_transform is None else posterior_transform(posterior=posterior, X=X)

    def condition_on_observations(self, X: Tensor, Y: Tensor, **kwargs: Any) -> Model:
        """A new model that also has these ``n x d`` points. Batches, and so fantasies, are not supported."""
        if kwargs or X.dim() != 2 or Y.dim() != 2:
            raise NotImplementedError(
                f"{type(self).__name__} takes new observations as n x d and n x 1, with no options"
            )
        return self._with_data(torch.cat([self.train_X, X]), torch.cat([self.train_Y, Y]))

    @abstractmethod
    def _fit(self) -> Held: ...

    @abstractmethod
    def _joint(self, X: Tensor, noise: bool) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def _with_data(self, X: Tensor, Y: Tensor) -> Model: ...

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._results = {}


class TransferGP(ResultModel[Result]):
    """``fpdgp.fit`` behind BoTorch's interface. Its posterior has the mean and covariance of the result's mixture.

    ``fit_gpytorch_mll`` fits it; so does the first call of ``posterior``. It standardises its own data.

    Args:
        train_X: ``n x d``.
        train_Y: ``n x 1``.
        source: anything that ``fpdgp.fit`` takes. Gradients of a black box come from finite differences.
        inputs: where the sources that are only values were evaluated.
        seed: as in ``fpdgp.fit``.
    """

    def __init__(self, train_X: Tensor, train_Y: Tensor, source: Any = None, *, inputs: Any = None, seed: int = 0):
        layout = read_data(train_X, train_Y)[2]
        super().__init__(train_X, train_Y)
        known = None if inputs is None else layout.read(inputs, "inputs")
        self.sources = {name: named.source for name, named in as_sources(source, layout, known).items()}
        self.seed = seed

    def _fit(self) -> Result:
        return fit(self.train_X, self.train_Y, source=self.sources, seed=self.seed)

    def _joint(self, X: Tensor, noise: bool) -> tuple[Tensor, Tensor]:
        fitted = self.result.posterior
        mean, covariance = fitted.joint(X)
        return mean, gaussian.add_diagonal(covariance, fitted.weights @ fitted.noise * noise + fitted.rounding)

    def _with_data(self, X: Tensor, Y: Tensor) -> "TransferGP":
        return TransferGP(X, Y, self.sources, seed=self.seed)
