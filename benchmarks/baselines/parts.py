"""What the baselines share. They use plain PyTorch, so that they bear no library's overhead."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from fpdgp.prediction import Mixture, Prediction

JITTER = 1e-6  # On a correlation matrix.


def rbf(gaps: Tensor) -> Tensor:
    """The squared exponential correlation at gaps in lengthscales."""
    return (-0.5 * gaps.square()).exp()


def matern(gaps: Tensor) -> Tensor:
    """The Matérn-5/2 correlation at gaps in lengthscales."""
    r = math.sqrt(5) * gaps.abs()
    return (1 + r + r.square() / 3) * (-r).exp()


def gaps(a: Tensor, b: Tensor) -> Tensor:
    """``... x n x m`` from ``... x n`` and ``... x m``."""
    return a.unsqueeze(-1) - b.unsqueeze(-2)


def cholesky(matrix: Tensor, jitter: float = JITTER) -> Tensor:
    return torch.linalg.cholesky(matrix + jitter * torch.eye(matrix.shape[-1]).to(matrix))


def whiten(factor: Tensor, columns: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(factor, columns, upper=False)


def logarithm(value: float, *shape: int) -> nn.Parameter:
    """A positive parameter, held as its logarithm."""
    return nn.Parameter(torch.full(shape, math.log(value), dtype=torch.float64))


class Drifts(nn.Module):
    """Independent sparse variational GPs with one Matérn-5/2 kernel, for flows that are solved in ``steps`` steps."""

    def __init__(self, count: int, inducing: Tensor, scale: float, length: float, steps: int) -> None:
        super().__init__()
        self.steps = steps
        self.register_buffer("inducing", inducing.double())
        self.log_scale, self.log_length = logarithm(scale), logarithm(length)
        self.mean = nn.Parameter(torch.zeros(count, len(inducing), 1, dtype=torch.float64))
        self.root = nn.Parameter(0.1 * torch.eye(len(inducing), dtype=torch.float64).repeat(count, 1, 1))

    def correlation(self, a: Tensor, b: Tensor) -> Tensor:
        return matern(gaps(a, b) / self.log_length.exp())

    def factor(self) -> Tensor:
        return cholesky(self.correlation(self.inducing, self.inducing))

    def whitened(self, samples: int) -> Tensor:
        """``samples x count x inducing x 1``: draws from q."""
        return self.mean + self.root.tril() @ torch.randn_like(self.mean.expand(samples, -1, -1, -1))

    def kl_divergence(self) -> Tensor:
        root = self.root.tril()
        log_determinant = root.diagonal(dim1=-2, dim2=-1).square().log().sum()
        return 0.5 * (self.mean.square().sum() + root.square().sum() - self.mean.numel() - log_determinant)


class Padded(NamedTuple):
    """Series as ``series x points``, with x in [-1, 1] and standard y. ``seen`` is false on the padding."""

    x: Tensor
    y: Tensor
    seen: Tensor


def interpolated(data: Padded, grid: Tensor) -> Tensor:
    """``series x grid``: each series interpolated linearly, gaps included."""
    rows = zip(*(part.cpu().numpy() for part in data), strict=True)
    return torch.tensor(np.stack([np.interp(grid.numpy(), x[seen], y[seen]) for x, y, seen in rows]))


def principal_positions(data: Padded, dimensions: int) -> Tensor:
    """``series x dimensions``: the usual start of a GP-LVM, scaled so that the first dimension has variance 1."""
    curves = interpolated(data, torch.linspace(-1, 1, data.x.shape[1]))
    directions, sizes, _ = torch.linalg.svd(curves - curves.mean(0), full_matrices=False)
    return math.sqrt(len(curves)) * (directions * sizes / sizes[0])[:, :dimensions]


class Units:
    """Carries rows with the columns task, x and y to the standard units of the training rows, and predictions back."""

    def __init__(self, train: pd.DataFrame, device: str = "cpu") -> None:
        self.tasks, self.device = pd.Index(train.task.unique()), device
        self.low, self.width = train.x.min(), train.x.max() - train.x.min()
        self.centre, self.scale = train.y.mean(), train.y.std()

    def places(self, rows: pd.DataFrame) -> tuple[Tensor, Tensor]:
        """The series of each row, and its rank there."""
        series, rank = self.tasks.get_indexer(rows.task), rows.groupby("task").cumcount().to_numpy()
        return torch.tensor(series, device=self.device), torch.tensor(rank, device=self.device)

    def pad(self, rows: pd.DataFrame) -> Padded:
        columns = [2 * (rows.x - self.low) / self.width - 1, (rows.y - self.centre) / self.scale, np.ones(len(rows))]
        series, rank = self.places(rows)
        table = torch.zeros(3, len(self.tasks), int(rank.max()) + 1, dtype=torch.float64, device=self.device)
        table[:, series, rank] = torch.tensor(np.stack(columns), device=self.device)
        return Padded(table[0], table[1], table[2] > 0)

    def prediction(self, rows: pd.DataFrame, means: Tensor, variances: Tensor) -> Prediction:
        """From equally likely Gaussians, ``components x series x points`` as in ``pad(rows)``."""
        series, rank = self.places(rows)
        return marginals(self.centre + self.scale * means[:, series, rank], self.scale**2 * variances[:, series, rank])


def marginals(means: Tensor, variances: Tensor) -> Prediction:
    """Equally likely Gaussians, ``components x points``, as a prediction that can be scored but not sampled."""
    means, variances = means.detach().cpu(), variances.detach().cpu()
    weights = means.new_full((len(means), 1), 1 / len(means))

    def draw(count: int, generator: torch.Generator) -> Tensor:
        raise NotImplementedError("a baseline predicts point by point")

    return Prediction(
        lambda part: Mixture(weights, means[:, part], variances[:, part]), draw, (means.shape[1],), Tensor.numpy
    )
