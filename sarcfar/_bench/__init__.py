"""Timing MCFAR on every backend of this machine, beside other libraries. `benchmarks/` builds on it."""
