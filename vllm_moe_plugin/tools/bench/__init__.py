"""Check and time random blocks on this device. `bench`, `survey` and `check` are presets of one harness."""
