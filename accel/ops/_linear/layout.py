"""The counts of rows at which the kernels of a projection take different paths."""

from torch import Tensor

FEW_ROWS = 8  # up to here, a matmul is bound by reading the weight
_BUCKETS = (1, FEW_ROWS, 16, 32)


def row_bucket(x: Tensor) -> int | None:
    """The least of 1, 8, 16 and 32 that holds the rows of `x`, or None. Each bucket has a first-use check of its own.

    Args:
        x: The input of `linear_qkv` or `linear_swiglu`.
    """
    rows = x.numel() // x.shape[-1]
    return None if rows > _BUCKETS[-1] else next(bucket for bucket in _BUCKETS if rows <= bucket)
