"""Find the peak of a new batch in a few measurements, given six earlier batches that ran on other clocks."""

import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.optim import optimize_acqf

from amtgp.botorch import AlignedGP

torch.manual_seed(0)
DELAYS = torch.tensor([-0.15, -0.1, -0.03, 0.0, 0.08, 0.15, 0.11], dtype=torch.float64)


def measure(x: torch.Tensor) -> torch.Tensor:
    """Its columns are the time and the batch."""
    t = x[:, :1] - DELAYS[x[:, 1:].long()]
    return (-(((t - 0.55) / 0.08) ** 2)).exp() + 0.3 * (9 * t).cos() + 0.02 * torch.randn_like(t)


x = torch.cartesian_prod(torch.arange(6.0), torch.linspace(0, 1, 50)).flip(1).double()
model = AlignedGP(x, measure(x))

new, best = torch.tensor([[0.2, 6.0]], dtype=torch.float64), -torch.inf
bounds = torch.tensor([[0.0, 6.0], [1.0, 6.0]], dtype=torch.float64)
for _ in range(4):
    y = measure(new)
    model, best = model.condition_on_observations(new, y), max(best, y.item())
    print(f"Measured {y.item():.2f} at {new[0, 0]:.2f}")
    improvement = LogExpectedImprovement(model, best)
    new, _ = optimize_acqf(improvement, bounds, q=1, num_restarts=2, raw_samples=32, fixed_features={1: 6.0})
print(f"The peak, of about 1.1, is near {0.56 + DELAYS[6]:.2f}")
