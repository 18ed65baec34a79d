"""Each op as one of torch_npu's operators, which bring their own backward and their own tracing.

They return their first input's dtype and round the others to it, where stock promotes: hence the casts.
"""

import torch
import torch_npu
from torch import Tensor

from accel import Kernel, _rotary_layout
from accel.backends.npu import limits


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if not 2 <= x.dim() <= 8:
        return _rms_norm(x.reshape(-1, x.shape[-1]), weight, eps).view(x.shape)
    return _guard_backward(torch_npu.npu_rms_norm(*_promoted(x, weight), float(eps))[0])


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return _guard_backward(torch_npu.npu_swiglu(torch.cat(_promoted(gate, up), -1).contiguous(), -1))


def _rotary_mul(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    # [batch, tokens, heads, width] is how attention's tensors lie in memory, so nothing is copied.
    # It is also the layout that stays fast for heads of 72.
    order = _rotary_layout.axes(x.shape, x.shape, cos.shape)
    assert order is not None
    shape = x.shape
    x, cos, sin = (t[(None,) * (4 - t.dim())].permute(*order, 3) for t in _promoted(x, cos, sin))
    if cos.shape[1] != x.shape[1]:  # the operator does not broadcast along the tokens
        cos, sin = (t.expand(-1, x.shape[1], -1, -1).contiguous() for t in (cos, sin))
    y = _guard_backward(torch_npu.npu_rotary_mul(x, cos, sin))
    return y.movedim((0, 1, 2), order).view(shape)


def _promoted(first: Tensor, *others: Tensor) -> list[Tensor]:
    dtype = torch.promote_types(first.dtype, others[0].dtype)
    return [t if t.dtype == dtype else t.to(dtype) for t in (first, *others)]


def _guard_backward(result: Tensor) -> Tensor:
    if result.grad_fn:
        result.grad_fn.register_prehook(_before_backward)
    return result


def _before_backward(upstream: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    # The backward operators have no derivative, and autograd would take them for constants.
    if torch.is_grad_enabled():
        raise RuntimeError(
            "accel: torch_npu's fused operators have no second derivative. "
            "For create_graph=True, use accel.patch_all(skip='npu') or ACCEL_SKIP=npu"
        )
    return tuple(None if t is None else t.contiguous() for t in upstream)


KERNELS = [
    Kernel("rms_norm", _rms_norm, refuses=limits.rms_norm, composite=True),
    Kernel("swiglu", _swiglu, refuses=limits.swiglu, composite=True),
    Kernel("rotary_mul", _rotary_mul, refuses=limits.rotary_mul, composite=True),
]
