"""The fused kernel: cell averaging, thresholding and morphology in a single pass over a tile."""
