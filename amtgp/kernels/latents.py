"""Where each series lies in the latent space of tasks."""

import gpytorch
import torch
from torch import Tensor

from amtgp.warps.process import FIRST_SPREAD, standard_normals, whitened_kl


class LatentPositions(gpytorch.Module):
    """A Gaussian position for each series. Its prior is a standard normal, moved and scaled by two buffers.

    A position may follow its series' warp: in whitened terms it is ``mean + coupling @ ε + root @ η``, with ε the
    standard normals behind the warp's inducing values. The coupling starts at zero, as in the published model.

    Args:
        num_tasks: the number of series.
        latent_dim: the dimension of a position.
        num_coupled: the size of ε.

    Attributes:
        variational_mean: ``tasks x latent_dim``. It starts near zero, the same every time, with no two alike.
    """

    prior_mean: Tensor
    prior_root: Tensor

    def __init__(self, num_tasks: int, latent_dim: int, num_coupled: int) -> None:
        super().__init__()
        identity = torch.eye(latent_dim)
        start = standard_normals((num_tasks, latent_dim), identity, torch.Generator().manual_seed(0))
        self.variational_mean = torch.nn.Parameter(FIRST_SPREAD * start)
        self.variational_root = torch.nn.Parameter(FIRST_SPREAD * identity.repeat(num_tasks, 1, 1))
        self.coupling = torch.nn.Parameter(torch.zeros(num_tasks, latent_dim, num_coupled))
        self.register_buffer("prior_mean", torch.zeros(latent_dim))
        self.register_buffer("prior_root", identity)

    def forward(self, normals: Tensor, warp_normals: Tensor, index: Tensor | slice = slice(None)) -> Tensor:
        """The positions of the series ``index``, from ``... x tasks x`` standard normals, η and ε."""
        factor = torch.cat([self.variational_root[index].tril(), self.coupling[index]], -1)
        both = torch.cat([normals, warp_normals[..., : self.coupling.shape[-1]]], -1)
        whitened = self.variational_mean[index] + torch.einsum("tij,...tj->...ti", factor, both)
        return self.prior_mean + whitened @ self.prior_root.T

    def kl_divergence(self) -> Tensor:
        """From the prior, given the warps, summed over series."""
        return whitened_kl(self.variational_mean, self.variational_root.tril()) + 0.5 * self.coupling.square().sum()
