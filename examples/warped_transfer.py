"""Eighteen measurements borrow from a simulator that has the right shape on the wrong clock."""

import matplotlib.pyplot as plt
import numpy as np

import amtgp


def simulator(t: np.ndarray) -> np.ndarray:
    return np.sin(9 * t) + 0.5 * np.sin(17 * t + 1)


def truth(x: np.ndarray) -> np.ndarray:
    return 5 + 2 * simulator(x + 0.08 + 0.04 * np.sin(4 * x))


rng = np.random.default_rng(0)
x, grid = rng.uniform(0, 1, 18), np.linspace(0, 1, 200)
y = truth(x) + rng.normal(0, 0.06, len(x))
result = amtgp.transfer(x, y, source=simulator)
print(result)
print(f"Time 0.5 is the simulator's {result.warp([0.5]).mean[0]:.3f}; the truth is 0.616")

figure, axes = plt.subplots(1, 2, figsize=(10, 3.4), sharey=True, layout="constrained")
for ax, (title, fit) in zip(axes, {"On the same clock": result.plain, "Through a warp": result}.items(), strict=True):
    prediction = fit.predict(grid)
    ax.fill_between(grid, *prediction.interval(0.95), alpha=0.25, linewidth=0)
    ax.plot(grid, prediction.mean, grid, truth(grid), "k:", x, y, "k.")
    ax.set_title(title)
figure.savefig("warped_transfer.png", dpi=90)
