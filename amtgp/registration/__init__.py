"""One best warp for each series, against their mean shape, without a model of the values."""
