"""Align three series of counts in a GPyTorch loop of your own, with a Poisson likelihood and minibatches."""

import gpytorch
import matplotlib.pyplot as plt
import torch
from torch.utils.data import DataLoader, TensorDataset

import amtgp


class PoissonLikelihood(gpytorch.likelihoods._OneDimensionalLikelihood):
    def forward(self, function_samples: torch.Tensor) -> torch.distributions.Poisson:
        return torch.distributions.Poisson((3 + function_samples).exp())  # The 3 centres f on zero.


torch.manual_seed(0)
times, shifts = torch.linspace(0, 1, 60), torch.tensor([-0.06, 0.0, 0.06])
x = torch.cartesian_prod(torch.arange(3.0), times).flip(1)  # The columns are time, task.
y = torch.poisson((3 + (9 * (times + shifts[:, None])).sin()).exp()).flatten()

model = amtgp.AlignedMTGP(num_tasks=3, bounds=(0, 1), inducing_times=12, inducing_sites=2)
elbo = gpytorch.mlls.VariationalELBO(PoissonLikelihood(), model, num_data=len(y))
optimiser = torch.optim.Adam(model.parameters(), lr=0.03)
for _ in range(100):
    for inputs, counts in DataLoader(TensorDataset(x, y), batch_size=90, shuffle=True):
        optimiser.zero_grad()
        (-elbo(model(inputs), counts).mean()).backward()  # One value for each draw of the warps.
        optimiser.step()

with torch.no_grad():
    aligned = model.eval().warp(x, num_samples=64).mean(0).view(3, -1)
print(f"The last series is ahead of the first by {(aligned[2] - aligned[0]).mean():.3f}; the truth is 0.120")

figure, (before, after) = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
before.plot(times, y.view(3, -1).T, ".")
after.plot(aligned.T, y.view(3, -1).T, ".")
before.set(title="As observed", ylabel="count")
after.set(title="Aligned")
figure.savefig("own_loop.png", dpi=90)
