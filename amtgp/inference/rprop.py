"""Resilient backpropagation within bounds. ``torch.optim`` is avoided because it takes a second to load."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from amtgp.kernels.covariances import Hyper

GROWTH, SHRINKAGE = 1.2, 0.5
RANGE = 50  # The largest step over the smallest.
FLAT = 1e-5  # A smaller gradient, in nats, counts as none: its sign may be that of a rounding error.


class Rprop:
    """Parameters under Gaussian priors, each moved by the sign of its gradient with a step that adapts.

    Args:
        table: the parameters. They start at the centres of their priors.
        like: gives the dtype and device.
        step: the first step, for a parameter with a wide prior. No later one is more than twice that.
        shape: leading dimensions, for several sets of the parameters.
    """

    def __init__(self, table: Mapping[str, Hyper], like: Tensor, step: float, shape: tuple[int, ...] = ()) -> None:
        self.names = list(table)
        self.centre, self.spread, self.low, self.high = like.new_tensor(list(table.values())).T
        self.value = self.centre.expand(*shape, -1).clone()
        self.largest = step * self.spread.clamp_max(2)
        self.steps, self.signs = self.largest / 2, torch.zeros_like(self.value)

    def centre_on(self, **values: float) -> None:
        """Set some parameters, and centre their priors there."""
        for name, value in values.items():
            self.value[..., self.names.index(name)] = self.centre[self.names.index(name)] = value

    def track(self, function: Callable[[Tensor], Tensor]) -> tuple[Tensor, Callable[..., None]]:
        """``function`` of the parameters, and what takes a step given a loss's gradient in that value.

        A ``penalty`` adds to the gradient in the parameters.
        """
        with torch.enable_grad():
            parameters = self.value.clone().requires_grad_()
            output = function(parameters)

        def descend(gradient: Tensor, free: Tensor | bool = True, penalty: Tensor | float = 0.0) -> None:
            with torch.enable_grad():  # By way of a scalar: given grad_outputs, autograd spends 0.5 s loading SymPy.
                loss = (output * gradient).sum()
            self.update(torch.autograd.grad(loss, parameters)[0] + penalty, free)

        return output.detach(), descend

    def update(self, gradient: Tensor, free: Tensor | bool = True) -> None:
        """Descend a loss with this gradient plus the prior's, in the ``free`` parameters."""
        gradient = (gradient + (self.value - self.centre) / self.spread.square()).nan_to_num()
        signs = gradient.sign() * (gradient.abs() > FLAT) * free
        agreement = signs * self.signs
        steps = (self.steps * GROWTH).where(agreement > 0, (self.steps * SHRINKAGE).where(agreement < 0, self.steps))
        self.steps, self.signs = steps.clamp(self.largest / RANGE, self.largest), signs * (agreement >= 0)
        self.value = (self.value - self.steps * signs).clamp(self.low, self.high).where(signs != 0, self.value)
