"""Robust transfer as a scikit-learn regressor. Needs the ``sklearn`` extra."""

__lazy_modules__ = ["pandas"]

from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from fpdgp.fitting import fit


class TransferRegressor(RegressorMixin, BaseEstimator):
    """``fpdgp.fit`` as an estimator.

    Args:
        source: anything that ``fpdgp.fit`` takes. It sees the same columns as this estimator does, and stays fitted
            through ``clone``.
        inputs: where the sources that are only values were evaluated.
        seed: as in ``fpdgp.fit``.

    Attributes:
        result_: the fitted result, with its ``report``, ``plot`` and ``save``.
    """

    def __init__(self, source: Any = None, *, inputs: Any = None, seed: int = 0) -> None:
        self.source = source
        self.inputs = inputs
        self.seed = seed

    def fit(self, X: Any, y: Any) -> Self:
        """Fit the target."""
        X, y = validate_data(self, X, y, y_numeric=True)
        self.result_ = fit(self._named(X), y, source=self.source, inputs=self.inputs, seed=self.seed)
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The predictive mean, and if asked the standard deviation of y, noise included."""
        check_is_fitted(self)
        prediction = self.result_.predict(self._named(validate_data(self, X, reset=False)))
        return (prediction.mean, np.sqrt(prediction.variance)) if return_std else prediction.mean

    def __sklearn_clone__(self) -> Self:
        # The stock clone would strip a source that is an estimator of what it has learnt.
        return type(self)(self.source, inputs=self.inputs, seed=self.seed)

    def _named(self, X: np.ndarray) -> Any:
        return pd.DataFrame(X, columns=self.feature_names_in_) if hasattr(self, "feature_names_in_") else X
