"""Register twenty curves with two peaks, and tell who is late from who is tall."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import amtgp
from amtgp import plots

rng = np.random.default_rng(0)
percent = pd.Index(np.linspace(0, 100, 80), name="percent of stride")


def stride() -> np.ndarray:
    first, second, gain = rng.normal(25, 5), rng.normal(70, 5), rng.normal(1, 0.1)
    angle = 20 * np.exp(-(((percent - first) / 8) ** 2)) + 60 * np.exp(-(((percent - second) / 10) ** 2))
    return gain * angle.to_numpy() + rng.normal(0, 1, len(percent))


curves = pd.DataFrame({f"walker {number}": stride() for number in range(20)}, percent)
result = amtgp.fit(curves, pin_ends=True)
print(result)
print(result.series()[["delay", "amplitude"]].head().round(2))
plain, aligned = curves.mean(axis=1).max(), result.template(percent).mean.max()
print(f"Peak of the plain mean: {plain:.1f}; of the template: {aligned:.1f}")

event = result.match(curves["walker 0"].idxmax(), "walker 0", to="walker 1")
print("Walker 0's peak falls, for walker 1, between {:.1f} and {:.1f} percent".format(*event.interval(0.95)))

figure, axes = plt.subplots(1, 3, figsize=(13, 3.6), layout="constrained")
plots.alignment(result, axes[:2])
plots.warps(result, axes[2])
figure.savefig("register.png", dpi=90)
