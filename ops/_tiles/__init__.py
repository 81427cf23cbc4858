"""Tile sizes for the expert kernels: a pure function of shape and device, then what `tune` has found."""
