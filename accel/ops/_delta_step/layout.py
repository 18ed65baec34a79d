"""What the kernels of a delta net's step share."""

L2_EPS = 1e-6
