"""What the plugin adds to loading: owned weights, mends, offloading, and the comparison with the file."""
