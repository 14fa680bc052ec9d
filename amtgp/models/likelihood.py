"""Gaussian noise with a variance for each series."""

from typing import Any

import torch
from gpytorch.constraints import GreaterThan, Interval
from gpytorch.likelihoods import _GaussianLikelihoodBase
from gpytorch.likelihoods.noise_models import HomoskedasticNoise
from gpytorch.priors import Prior
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from amtgp.kernels.aligned import whole_numbers

LEAST_NOISE = 1e-6


class SeriesLikelihood(_GaussianLikelihoodBase):
    """Gaussian noise that is learnt for each series and channel.

    It needs the model's inputs, by keyword: ``elbo(model(x), y, inputs=x)`` and ``likelihood(model(x), inputs=x)``.
    An ``ExactGP`` passes them in order: ``mll(model(x), y, x)``.

    Args:
        num_tasks: the number of series.
        num_channels: the outputs of a series.
        noise_prior: on the variances.
        noise_constraint: by default, above 1e-6.
    """

    def __init__(
        self,
        num_tasks: int,
        num_channels: int = 1,
        *,
        noise_prior: Prior | None = None,
        noise_constraint: Interval | None = None,
    ) -> None:
        shape = torch.Size([num_tasks, num_channels])
        super().__init__(HomoskedasticNoise(noise_prior, noise_constraint or GreaterThan(LEAST_NOISE), shape))

    @property
    def noise(self) -> Tensor:
        """The variances, ``tasks x channels``."""
        return self.noise_covar.noise[..., 0]

    @noise.setter
    def noise(self, value: Tensor | float) -> None:
        noise = self.noise
        value = torch.as_tensor(value, dtype=noise.dtype, device=noise.device)
        self.noise_covar.noise = (value[:, None] if value.dim() == 1 else value).expand_as(noise).unsqueeze(-1)

    def _shaped_noise_covar(self, base_shape: torch.Size, *params: Any, inputs: Tensor | None = None) -> Any:
        if inputs is None:
            if not params:
                raise ValueError("SeriesLikelihood needs the model's inputs to tell the series apart: pass inputs=x")
            inputs = params[0] if isinstance(params[0], Tensor) else params[0][0]
        tasks, channels = self.noise.shape
        channel = whole_numbers(inputs[..., -2], channels, "channel") if channels > 1 else 0
        return DiagLinearOperator(self.noise[whole_numbers(inputs[..., -1], tasks, "task"), channel].expand(base_shape))
