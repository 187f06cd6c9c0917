"""The implementations of `peaks`: `host` for NumPy, Dask and portable torch arrays, and `gpu` for CUDA."""
