"""The aligned multi-task kernel, and the splines and covariances that ``fit`` uses."""
