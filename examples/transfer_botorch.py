"""Bayesian optimisation that starts from an earlier campaign on a similar process, recorded in other units."""

import torch
from botorch import fit_gpytorch_mll
from botorch.acquisition import LogExpectedImprovement
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf
from gpytorch.mlls import ExactMarginalLogLikelihood

from fpdgp.botorch import TransferGP


def process(x: torch.Tensor, shift: float = 0.0) -> torch.Tensor:
    """A yield between 0 and 1, with a narrow peak at (0.7, 0.3) and a lower, wider one elsewhere."""
    narrow = (-30 * (x - x.new_tensor([0.7, 0.3]) - shift).square().sum(-1, keepdim=True)).exp()
    wide = (-12 * (x - x.new_tensor([0.2, 0.8])).square().sum(-1, keepdim=True)).exp()
    return narrow + 0.6 * wide


torch.manual_seed(0)
bounds = torch.tensor([[0.0, 0.0], [1.0, 1.0]], dtype=torch.float64)

old_x = torch.rand(50, 2, dtype=torch.float64)
source = SingleTaskGP(old_x, 100 * process(old_x, shift=0.03))  # In per cent.
fit_gpytorch_mll(ExactMarginalLogLikelihood(source.likelihood, source))

x = torch.rand(4, 2, dtype=torch.float64)
y = process(x)
for _ in range(5):
    model = TransferGP(x, y, source)
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    new, _ = optimize_acqf(LogExpectedImprovement(model, y.max()), bounds, q=1, num_restarts=4, raw_samples=128)
    x, y = torch.cat([x, new]), torch.cat([y, process(new)])

print(f"Best yield after {len(x)} evaluations: {y.max():.3f} at {x[y.argmax()].numpy().round(2)}")
print(model.result)
