"""Attention over a batch. PyTorch's own is best on most devices, so patches call this only where a kernel serves."""

from functools import partial

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from accel._dispatch._route import dispatch, has_kernel, register_op
from accel._dispatch._select import is_offered
from accel._registry._op import Op, autocast
from accel.ops._attention import samples
from accel.ops._attention.sdpa_kernels import by_math, repeated, sdpa
from accel.ops._attention.second_derivative import twice_differentiable


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    """SDPA of [batch, heads, tokens, width], where several heads of q may share one of k and v.

    `mask` is bool, of four dimensions, and true where a key is visible. `causal` goes without a mask, and with as many
    keys as queries.
    """
    result: Tensor = dispatch(ATTENTION, *autocast(q, k, v), mask, scale, causal)
    return result


def is_served(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, causal: bool) -> bool:
    """Whether a kernel takes the call, with q, k and v as autocast leaves them. The compiler finds that out later."""
    if not is_offered("attention", q.device):
        return False
    if is_dynamo_compiling():
        return _shapes_fit(q, k, v, mask, causal) and _dtypes_fit(q, k, v, mask)
    try:
        return has_kernel("attention", (q, k, v, mask, scale, causal))
    except (TypeError, ValueError):  # SDPA takes more than the op does
        return False


def _reference(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    if mask is not None and q.shape[2] > 1:
        # As transformers does, since few of PyTorch's fast kernels take a mask together with grouped heads.
        k, v = repeated(q, k, v)
    attend, math = (partial(each, mask=mask, scale=scale, causal=causal) for each in (sdpa, by_math))
    return twice_differentiable("attention", attend, math, q, k, v)


def _shapes_fit(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> bool:
    if q.dim() != 4 or k.dim() != 4 or k.shape != v.shape:
        return False
    batch, heads, queries, width = q.shape
    _, kv_heads, keys, _ = k.shape
    if k.shape[0] != batch or k.shape[3] != width or kv_heads == 0 or heads % kv_heads:
        return False
    if mask is None:
        return not causal or queries == keys
    if causal or mask.dim() != 4:
        return False
    for size, full in zip(mask.shape, (batch, heads, queries, keys), strict=True):
        if size != 1 and size != full:
            return False
    return True


def _dtypes_fit(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    return q.dtype == k.dtype == v.dtype and (mask is None or mask.dtype == torch.bool)


def _validate(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, causal: bool) -> None:
    if not _shapes_fit(q, k, v, mask, causal):
        shapes = f"q is {list(q.shape)}, k is {list(k.shape)}, v is {list(v.shape)}"
        shapes += f", mask is {mask if mask is None else list(mask.shape)}"
        raise ValueError(f"attention: the shapes do not fit together with {causal=}: {shapes}")
    if not _dtypes_fit(q, k, v, mask):
        raise TypeError("attention: q, k and v must have the same dtype, and the mask must be bool")


ATTENTION = register_op(
    Op(
        name="attention",
        reference=_reference,
        validate=_validate,
        differentiable=("q", "k", "v"),
        indices=("mask",),
        uses_sdpa=True,
        optional=True,
        traits=samples.traits,
        probe=samples.probe,
        samples=samples.usual,
        bad_inputs=samples.bad,
        workloads=samples.workloads,
    )
)
