"""Resilient backpropagation within bounds. ``torch.optim`` is avoided because it takes a second to load."""

from collections.abc import Mapping

import torch
from torch import Tensor

from amtgp.kernels.covariances import Hyper

GROWTH, SHRINKAGE = 1.2, 0.5


class Rprop:
    """Parameters under Gaussian priors, each moved by the sign of its gradient with a step that adapts."""

    def __init__(self, table: Mapping[str, Hyper], like: Tensor, step: float, shape: tuple[int, ...] = ()) -> None:
        self.names = list(table)
        self.centre, self.spread, self.low, self.high = like.new_tensor(list(table.values())).T
        self.value = self.centre.expand(*shape, -1).clone()
        self.largest = 2 * step * self.spread.clamp_max(2) / 2
        self.steps, self.signs = self.largest / 2, torch.zeros_like(self.value)

    def start(self, **values: float) -> None:
        """Set some parameters, and centre their priors there."""
        for name, value in values.items():
            self.value[..., self.names.index(name)] = self.centre[self.names.index(name)] = value
        self.value = self.value.clamp(self.low, self.high)

    def update(self, gradient: Tensor, free: Tensor | bool = True) -> None:
        """Descend a loss with this gradient plus the prior's, in the ``free`` parameters."""
        signs = (gradient + (self.value - self.centre) / self.spread.square()).nan_to_num().sign() * free
        agreement = signs * self.signs
        steps = self.steps * torch.where(agreement > 0, GROWTH, torch.where(agreement < 0, SHRINKAGE, 1.0))
        self.steps, self.signs = steps.clamp(self.largest / 50, self.largest), signs * (agreement >= 0)
        self.value = (self.value - self.steps * signs).clamp(self.low, self.high)
