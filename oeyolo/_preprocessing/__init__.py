"""From pixels to network input.

`levels` defines the grey levels and `prepare` the network input, for training and for prediction on any
device. `cpu_kernel` and `exportable` compute the same for one image, in Numba and in operations that ONNX
has. The tests compare both with the definition.
"""
