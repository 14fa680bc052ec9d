"""Data in: from what users hold to ragged series in standard units."""
