"""The aligned multi-task kernel of Mikheeva et al. (2022)."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from gpytorch.kernels import Kernel, RBFKernel
from gpytorch.priors import GammaPrior
from torch import Tensor

from amtgp.kernels.latents import LatentPositions
from amtgp.warps.process import FlowWarp, standard_normals


class AlignedMultitaskKernel(Kernel):
    """k((x, i), (x′, j)) = task_kernel(z_i, z_j) · time_kernel(g_i(x), g_j(x′)).

    The first column of the inputs is the time and the last is the task, a whole number from 0. Columns between them
    go to ``time_kernel`` unwarped, after the time.

    The kernel holds one draw of the warps g and the positions z, so that all its blocks agree. At first that is their
    mean. ``resample()`` draws afresh: call it before each training step of an ``ExactGP``. The KL divergence of g and
    z counts as a prior of the kernel, so the stock ``ExactMarginalLogLikelihood`` is then a variational bound.

    Args:
        num_tasks: the number of series.
        warp: a ``FlowWarp`` with one warp for each series, or for each group. None leaves time as it is.
        time_kernel: by default a squared exponential.
        task_kernel: on the latent positions; by default a squared exponential.
        latent_dim: the dimension of a position.
        warp_group: for each series, the number of its warp.
        kl_as_prior: turn this off in a model that adds ``kl_divergence()`` to its bound itself.
        active_dims: the columns to use, as for any kernel.
    """

    warp_group: Tensor
    normals: Tensor

    def __init__(
        self,
        num_tasks: int,
        warp: FlowWarp | None,
        *,
        time_kernel: Kernel | None = None,
        task_kernel: Kernel | None = None,
        latent_dim: int = 2,
        warp_group: Sequence[int] | Tensor | None = None,
        kl_as_prior: bool = True,
        active_dims: Sequence[int] | None = None,
    ) -> None:
        super().__init__(active_dims=active_dims)
        groups = torch.arange(num_tasks) if warp_group is None else torch.as_tensor(warp_group).clone()
        if groups.shape != (num_tasks,):
            raise ValueError(
                f"warp_group must hold a number for each of the {num_tasks} tasks; got {tuple(groups.shape)}"
            )
        self.register_buffer("warp_group", whole_numbers(groups, warp.num_warps if warp else num_tasks, "warp"))
        self.warp, self.num_tasks, self.latent_dim = warp, num_tasks, latent_dim
        coupled = 0 if warp is None or warp.point_estimate else warp.variational_mean.shape[-1]
        self.latents = LatentPositions(num_tasks, latent_dim, coupled)
        self.product = ProductOverColumns(task_kernel or RBFKernel(), time_kernel or RBFKernel(), latent_dim)
        self.register_buffer("normals", torch.zeros(1, num_tasks, self.num_normals))
        if kl_as_prior:
            # The log density of this distribution at a value is minus the value.
            prior = GammaPrior(1.0, 1.0, validate_args=False)
            self.register_prior("kl_prior", prior, type(self).kl_divergence, _leave_unset)

    @property
    def time_kernel(self) -> Kernel:
        """The kernel on the common clock."""
        return self.product.time_kernel

    @property
    def task_kernel(self) -> Kernel:
        """The kernel on the latent positions."""
        return self.product.task_kernel

    @property
    def num_normals(self) -> int:
        """The standard normals in one draw for one series: those of its position, then those of a warp."""
        return self.latent_dim + (self.warp.num_normals if self.warp else 0)

    def resample(self, generator: torch.Generator | None = None) -> None:
        """Hold a fresh draw. An ``ExactGP`` in evaluation mode keeps its caches until ``train()`` is called."""
        self.normals = standard_normals(tuple(self.normals.shape), self.normals, generator)

    def use_mean(self) -> None:
        """Hold the mean positions and the flows of the mean drifts."""
        self.normals = torch.zeros_like(self.normals)

    def embed(self, x: Tensor, normals: Tensor | int) -> Tensor:
        """``samples x ... x points x columns``: each point's latent position, warped time and other columns.

        ``normals`` is ``samples x tasks x num_normals``, or the number of fresh samples. A group's warp takes its
        normals from the row of its first series.
        """
        if x.shape[-1] < 2:
            raise ValueError(f"inputs need a column for the time and one for the task; got shape {tuple(x.shape)}")
        tasks, task = whole_numbers(x[..., -1], self.num_tasks, "task").unique(return_inverse=True)
        warps, which = self.warp_group[tasks].unique(return_inverse=True)
        if isinstance(normals, int):  # Only for the series that occur, so a minibatch costs the same for any number.
            own = standard_normals((normals, len(tasks), self.latent_dim), x)
            shared = standard_normals((normals, len(warps), self.num_normals - self.latent_dim), x)
        else:
            numbers = torch.arange(self.num_tasks, device=x.device)
            firsts = numbers.new_full((int(self.warp_group.max()) + 1,), self.num_tasks)
            firsts = firsts.scatter_reduce(0, self.warp_group, numbers, "amin")[warps]
            own, shared = normals[:, tasks, : self.latent_dim], normals[:, firsts, self.latent_dim :]
        rest = x[..., :-1].expand(len(own), *x.shape[:-1], -1)
        if self.warp:
            times = self.warp.table(shared, warps).each(which[task].flatten(), x[..., 0].flatten())
            rest = torch.cat([times.view_as(rest[..., :1]), rest[..., 1:]], -1)
        return torch.cat([self.latents(own, shared[:, which], tasks)[:, task], rest], -1)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, last_dim_is_batch: bool = False) -> Tensor:
        """The covariance under the draw that the kernel holds."""
        if last_dim_is_batch:
            raise ValueError("AlignedMultitaskKernel needs its columns together; last_dim_is_batch is not supported")
        first = self.embed(x1, self.normals)[0]
        return self.product.forward(first, first if x2 is x1 else self.embed(x2, self.normals)[0], diag=diag)

    def kl_divergence(self) -> Tensor:
        """Of the warps and the positions from their priors."""
        return self.latents.kl_divergence() + (self.warp.kl_divergence() if self.warp else 0)

    def __getitem__(self, index: Any) -> "AlignedMultitaskKernel":
        """Part of a batch. The warps and positions are common to the whole batch."""
        return self._with_parts(lambda part: part[index]) if self.batch_shape else self

    def expand_batch(self, *sizes: Any) -> "AlignedMultitaskKernel":
        """The same kernel over a larger batch."""
        return self._with_parts(lambda part: part.expand_batch(*sizes))

    def _with_parts(self, change: Callable[[Kernel], Kernel]) -> "AlignedMultitaskKernel":
        product = ProductOverColumns(change(self.task_kernel), change(self.time_kernel), self.latent_dim)
        other = object.__new__(type(self))
        other.__dict__ = self.__dict__ | {"_modules": self._modules | {"product": product}}
        return other


class ProductOverColumns(Kernel):
    """``task_kernel`` on the first ``split`` columns times ``time_kernel`` on the others."""

    def __init__(self, task_kernel: Kernel, time_kernel: Kernel, split: int) -> None:
        super().__init__()
        self.task_kernel, self.time_kernel, self.split = task_kernel, time_kernel, split

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **_: Any) -> Tensor:
        """The dense product."""
        tasks = self.task_kernel(x1[..., : self.split], x2[..., : self.split], diag=diag)
        return tasks.to_dense() * self.time_kernel(x1[..., self.split :], x2[..., self.split :], diag=diag).to_dense()


def whole_numbers(column: Tensor, count: int, name: str) -> Tensor:
    """``column`` as an index below ``count``, or an error."""
    index = column.detach().long()
    wrong = (index != column) | (index < 0) | (index >= count)
    if wrong.any():
        raise ValueError(f"a {name} must be a whole number from 0 to {count - 1}; got {column[wrong][0].item():g}")
    return index


def _leave_unset(kernel: Kernel, value: Tensor) -> None:
    """Restarts that draw hyperparameters from their priors leave the warps as they are."""
