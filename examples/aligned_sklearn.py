"""Two classes differ in the height of a small peak. Shifts hide that from a classifier, until the rows are aligned."""

import numpy as np
from sklearn.model_selection import train_test_split
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import make_pipeline

from amtgp.sklearn import Aligner

rng = np.random.default_rng(0)
classes = np.arange(40) % 2
t = np.linspace(0, 1, 60) - rng.uniform(-0.15, 0.15, (40, 1))
rows = np.exp(-(((t - 0.4) / 0.06) ** 2)) + (0.4 + 0.15 * classes[:, None]) * np.exp(-(((t - 0.6) / 0.06) ** 2))
train, test, known, unknown = train_test_split(
    rows + rng.normal(0, 0.02, rows.shape), classes, test_size=20, random_state=0
)

for name, model in {"As observed": NearestCentroid(), "Aligned": make_pipeline(Aligner(), NearestCentroid())}.items():
    print(f"{name}: {model.fit(train, known).score(test, unknown):.0%} right")
