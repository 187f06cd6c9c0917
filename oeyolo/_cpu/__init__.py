"""oeyolo-n and oeyolo-s on a CPU, in Numba.

On so small a network, torch spends as long on weight layout and per-shape setup as on the convolutions. These
kernels need no setup and half the multiplications, and their result does not depend on the thread count. They
compute in float32, and the tests compare them with torch.
"""
