"""Benchmarks of the GPU paths, and the tools that run them."""
