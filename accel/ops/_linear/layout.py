"""The counts of rows at which the kernels of a projection take different paths."""

from torch import Tensor

FEW_ROWS = 8  # up to here, a matmul is bound by reading the weight
_BUCKETS = (1, FEW_ROWS, 16, 32)


def row_bucket(x: Tensor) -> int | None:
    """Rounds the number of rows in `x` up to 1, 8, 16 or 32, or returns None if there are more.

    Each of these buckets has its own first-use check.

    Args:
        x: The input of `linear_qkv` or `linear_swiglu`, of shape `[..., width]`.
    """
    rows = x.numel() // x.shape[-1]
    return None if rows > _BUCKETS[-1] else next(bucket for bucket in _BUCKETS if rows <= bucket)
