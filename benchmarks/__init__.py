"""Benchmarks of qir beside its peers. Run one with `python -m benchmarks.NAME`."""
