"""The array library: CFAR, morphology and sums, their statistics, and their backends."""
