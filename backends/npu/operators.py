"""What every use of torch_npu's operators needs."""

import torch
from torch import Tensor


def promoted(*tensors: Tensor) -> list[Tensor]:
    """The operators return their first input's dtype and round the others to it, where stock promotes."""
    dtype = tensors[0].dtype
    for tensor in tensors[1:]:
        dtype = torch.promote_types(dtype, tensor.dtype)
    return [t if t.dtype == dtype else t.to(dtype) for t in tensors]


def made_contiguous(grad_outputs: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    """A pre-hook for the node of an operator, since the vendor's backward takes contiguous gradients."""
    return tuple(None if t is None else t.contiguous() for t in grad_outputs)
