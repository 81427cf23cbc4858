"""`vllm-moe audit`: compile the kernels for cards that are not there, and read their machine code."""
