"""Transfer by fully probabilistic design."""
