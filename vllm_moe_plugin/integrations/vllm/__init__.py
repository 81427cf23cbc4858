"""A vLLM layer's way from loaded weights to `forward`: describe, plan, guard, then only run."""
