"""Alignment as a scikit-learn transformer. Needs the ``sklearn`` extra."""

from typing import Any, Literal, Self

import numpy as np
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from amtgp.fitting import fit


class Aligner(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Puts the rows of a matrix, each a series, on a common clock. Missing values are filled in.

    ``fit`` learns the shapes and the clock. ``transform`` places each row against them on its own, so nothing passes
    from one row to another, and returns its denoised values at the columns' times on the common clock.

    Args:
        times: those of the columns; by default evenly spaced.
        stiffness: as in ``amtgp.fit``.
        pin_ends: as in ``amtgp.fit``.
        seed: as in ``amtgp.fit``.

    Attributes:
        result_: the result of ``amtgp.fit`` on the training rows.
    """

    def __init__(
        self,
        times: Any = None,
        *,
        stiffness: Literal["free", "smooth", "stretch", "shift"] = "free",
        pin_ends: bool = False,
        seed: int = 0,
    ) -> None:
        self.times, self.stiffness, self.pin_ends, self.seed = times, stiffness, pin_ends, seed

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn from the rows of ``X``; ``y`` is ignored."""
        X = validate_data(self, X, ensure_all_finite="allow-nan", ensure_min_features=2)
        self.result_ = fit(
            self._times(), X, stiffness=self.stiffness, pin_ends=self.pin_ends, seed=self.seed, progress=False
        )
        return self

    def transform(self, X: Any) -> np.ndarray:
        """The aligned rows."""
        check_is_fitted(self)
        extended = self.result_.extend(
            self._times(), validate_data(self, X, ensure_all_finite="allow-nan", reset=False)
        )
        rows = np.arange(len(self.result_.tasks), len(extended.tasks))
        return extended.registered(self._times(), rows[:, None]).mean

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _times(self) -> Any:
        return np.arange(self.n_features_in_) if self.times is None else self.times
