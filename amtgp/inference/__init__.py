"""The inference behind ``fit``. Everything is float64 and in standard units; see docs/architecture.md for shapes."""
