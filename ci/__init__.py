"""Scripts for CI and for a machine with a GPU. Not part of the package."""
