"""What every use of torch_npu's operators needs."""

import torch
from torch import Tensor

from accel.plugin import refuse_second_derivative


def promoted(*tensors: Tensor) -> list[Tensor]:
    """The operators return their first input's dtype and round the others to it, where stock promotes."""
    dtype = tensors[0].dtype
    for tensor in tensors[1:]:
        dtype = torch.promote_types(dtype, tensor.dtype)
    return [t if t.dtype == dtype else t.to(dtype) for t in tensors]


def guard_backward(result: Tensor) -> Tensor:
    if result.grad_fn:
        result.grad_fn.register_prehook(_before_backward)
    return result


def _before_backward(grad_outputs: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    refuse_second_derivative("a fused operator of torch_npu", "Use accel.patch_all(skip='npu') or ACCEL_SKIP=npu")
    return tuple(None if t is None else t.contiguous() for t in grad_outputs)
