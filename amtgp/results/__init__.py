"""Results out: predictions, registration, plots and files, in the units and labels of the caller."""
