"""Benchmarks that need the suite's layers or stand-ins. Run each with `python -m`; pytest collects none."""
