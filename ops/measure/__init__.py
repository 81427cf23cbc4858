"""What the guard and the tools share: sample layers, comparison, timing, offline compiles and tuning."""
