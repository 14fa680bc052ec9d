"""GPyTorch models for a training loop of your own."""
