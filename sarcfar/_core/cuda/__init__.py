"""The CUDA backend: ``.cu`` kernels, compiled with NVRTC and launched through CuPy."""
