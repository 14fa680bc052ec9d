"""Twenty measurements borrow from a random forest that was trained on many cheaper ones."""

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestRegressor
from sklearn.model_selection import cross_val_score

from fpdgp.sklearn import TransferRegressor

rng = np.random.default_rng(0)


def conditions(size: int) -> pd.DataFrame:
    return pd.DataFrame({"temperature": rng.uniform(20, 80, size), "pressure": rng.uniform(1, 5, size)})


def rate(frame: pd.DataFrame) -> pd.Series:
    return np.sin(frame.temperature / 5) * np.cos(frame.pressure)


cheap, costly = conditions(2000), conditions(20)
forest = RandomForestRegressor(30, random_state=0).fit(cheap, rate(cheap) + rng.normal(0, 0.1, len(cheap)))
y = 50 - 8 * rate(costly) + costly.pressure / 2 + rng.normal(0, 0.3, len(costly))

for name, source in {"alone": None, "with the forest": forest}.items():
    scores = cross_val_score(TransferRegressor(source), costly, y, cv=5, scoring="neg_root_mean_squared_error")
    print(f"Cross-validated RMSE {name}: {-scores.mean():.2f}")
print(TransferRegressor(forest).fit(costly, y).result_)
