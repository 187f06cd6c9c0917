"""The general kernels: any CFAR rule, dtype and dynamic range, for masks or thresholds."""
