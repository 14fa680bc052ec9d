"""Transfer through a warp: borrow from a source that runs on another clock."""
