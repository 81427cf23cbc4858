"""Evidence about the kernels: sample layers, comparison, timing, offline compiles and tuning."""
