"""The CPU backend: Numba kernels, run tile by tile on a thread pool. `selection` chooses among them."""
