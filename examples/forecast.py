"""Forecast the rest of three solar cycles from their first five years.

The yearly sunspot numbers come with statsmodels, from the US National Geophysical Data Center (public domain).
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy.signal import find_peaks
from statsmodels.datasets import sunspots

import amtgp
from amtgp import plots

years = sunspots.load_pandas().data
minima = years.YEAR.iloc[find_peaks(-years.SUNACTIVITY, distance=8)[0]].to_numpy(int)
years = years[minima[0] <= years.YEAR]
years = years.assign(cycle=minima[np.searchsorted(minima, years.YEAR, "right") - 1], root=np.sqrt(years.SUNACTIVITY))
years = years.assign(age=years.YEAR - years.cycle)

recent = years.cycle >= minima[-3]
result = amtgp.fit("age", "root", task="cycle", data=years[~recent])
extended = result.extend("age", "root", task="cycle", data=years[recent & (years.age < 5)])

figure, axes = plt.subplots(1, 3, figsize=(13, 3.6), sharey=True, layout="constrained")
for ax, (cycle, future) in zip(axes, years[recent & (years.age >= 5)].groupby("cycle"), strict=True):
    lower, upper = extended.predict(future.age, cycle).interval(0.95)
    print(f"Cycle from {cycle}: {future.root.between(lower, upper).sum()} of {len(future)} later years in the 95% band")
    plots.prediction(extended, cycle, ax).plot(future.age, future.root, "C3.")
    ax.set(xlabel="years since the minimum")
axes[0].set(ylabel="root of the sunspot number; unseen in red")
figure.savefig("forecast.png", dpi=90)
