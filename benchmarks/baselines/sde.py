"""The monotonic GP flow of Ustyuzhaninov, Kazlauskaite, Ek and Campbell (2020), which solves an SDE."""

import math

import torch
from torch import Tensor

from benchmarks.baselines.parts import Drifts, cholesky, whiten

JITTER = 1e-11  # It moves each point on its own, so more of it would fold draws that the SDE does not fold.


class SDEFlow(Drifts):
    """du = μ(u) dτ + Σ(u)^½ dW, where μ and Σ are the GP's mean and covariance given a draw of its inducing values.

    All the points of a draw move under the same noise, which keeps them in order in the limit of small steps. So each
    Euler–Maruyama step factorises their covariance. The field does not vary with τ, as in the ODE flows.
    """

    def forward(self, x: Tensor, samples: int) -> Tensor:
        """``samples x count x points``: where the flows carry ``x`` by τ = 1."""
        factor, values = self.factor(), self.whitened(samples)
        u = x.expand(*values.shape[:2], -1)
        for _ in range(self.steps):
            features = whiten(factor, self.correlation(self.inducing, u)).mT
            root = cholesky(self.correlation(u, u) - features @ features.mT, JITTER)
            move = features @ values / self.steps + root @ torch.randn_like(u).unsqueeze(-1) / math.sqrt(self.steps)
            u = u + self.log_scale.exp() * move.squeeze(-1)
        return u
