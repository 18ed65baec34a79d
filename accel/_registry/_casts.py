"""Casts of weights for autocast, which a call may keep while it knows that the weights do not change."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import Parameter

from accel._context import current


@dataclass(frozen=True)
class KeptCasts:
    """Entered around such a call."""

    find: Callable[[Tensor, torch.dtype], Tensor | None]
    """Gives the copy of an fp32 weight in that dtype, if one is kept."""


def kept_cast(weight: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    casts = current(KeptCasts)
    if casts is None or type(weight) is not Parameter or weight.dtype != torch.float32 or torch.is_grad_enabled():
        return None
    return None if dtype == torch.float32 else casts.find(weight, dtype)


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, for a caller that only reads the result."""
    if tensor.dtype == dtype:
        return tensor
    kept = kept_cast(tensor, dtype)
    return tensor.to(dtype) if kept is None else kept
