"""The aligned multi-task Gaussian process."""
