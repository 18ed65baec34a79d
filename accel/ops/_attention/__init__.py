"""Attention over a batch. PyTorch's own is best on most devices, so patches call this only where a kernel serves."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import scaled_dot_product_attention

from accel._dispatch._route import dispatcher, has_kernel
from accel._dispatch._select import is_offered
from accel._registry._op import Args, Make, Op, Widths, autocast

_SHORT = 128  # tokens; PyTorch has another kernel for longer sequences


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    """SDPA of [batch, heads, tokens, width], where several heads of q may share one of k and v.

    `mask` is bool, of four dimensions, and true where a key is visible. `causal` goes without a mask, and with as many
    keys as queries.
    """
    result: Tensor = _dispatch((*autocast(q, k, v), mask, scale, causal))
    return result


def is_served(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, causal: bool) -> bool:
    """Whether a kernel takes the call, with q, k and v as autocast leaves them. The compiler finds that out later."""
    if not (is_offered("attention", q.device) and _shapes_fit(q, k, v, mask, causal) and _dtypes_fit(q, k, v, mask)):
        return False
    return is_dynamo_compiling() or has_kernel("attention", (q, k, v, mask, scale, causal))


def _reference(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    if mask is not None and q.shape[1] != k.shape[1] and q.shape[2] > 1:
        # As transformers does, since few of PyTorch's fast kernels take a mask together with grouped heads.
        k, v = (t.unsqueeze(2).expand(-1, -1, q.shape[1] // k.shape[1], -1, -1).flatten(1, 2) for t in (k, v))
    grouped = bool(q.shape[1] != k.shape[1])
    return scaled_dot_product_attention(q, k, v, mask, scale=scale, is_causal=causal, enable_gqa=grouped)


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
        raise ValueError(f"attention: {shapes}, mask is {mask if mask is None else list(mask.shape)}, {causal=}")
    if not _dtypes_fit(q, k, v, mask):
        raise TypeError("attention: q, k and v must have one dtype, and the mask must be bool")


def _projected(make: Make, batch: int, heads: int, kv_heads: int, tokens: int, width: int) -> Args:
    """q, k and v as a layer makes them: transposed views of [batch, tokens, heads, width]."""
    return tuple(make(batch, tokens, n, width).transpose(1, 2) for n in (heads, kv_heads, kv_heads))


def _cached(make: Make, batch: int, heads: int, kv_heads: int, tokens: int, width: int) -> Args:
    """One new query, and k and v as a cache holds them."""
    return make(batch, 1, heads, width).transpose(1, 2), *(make(batch, kv_heads, tokens, width) for _ in range(2))


def _left_padding(q: Tensor, k: Tensor) -> Tensor:
    """A causal mask that also hides the first i keys of row i, but from their own queries."""
    keys = torch.arange(k.shape[2], device="cpu")
    queries, padding = keys[-q.shape[2] :, None], torch.arange(len(q), device="cpu").view(-1, 1, 1, 1)
    return ((keys == queries) | ((keys < queries) & (keys >= padding))).to(q.device)


def _inputs(q: Tensor, k: Tensor, v: Tensor, *, masked: bool = False, causal: bool = False) -> Args:
    # Not quite the usual scale, to show a kernel that ignores it.
    return q, k, v, _left_padding(q, k) if masked else None, 0.8 * q.shape[3] ** -0.5, causal


def _traits(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Args:
    grouped, long, cached = q.shape[1] != k.shape[1], k.shape[2] > _SHORT, q.shape[2] != k.shape[2]
    return bool(grouped), bool(long), bool(cached), mask is not None, causal


def _probe(make: Make, width: int, grouped: bool, long: bool, cached: bool, masked: bool, causal: bool) -> Args:
    layout = _cached if cached else _projected
    return _inputs(*layout(make, 2, 4 if grouped else 2, 2, 24 + long * _SHORT, width), masked=masked, causal=causal)


def _samples(make: Make) -> dict[str, Args]:
    q, k, v = _projected(make, 1, 4, 2, 150, 64)
    return {
        "causal text": _inputs(*_projected(make, 2, 4, 2, 19, 128), causal=True),
        "prefill into a cache": _inputs(q, k.contiguous(), v.contiguous(), causal=True),
        "an image, from a packed qkv": _inputs(*make(1, 24, 3, 2, 72).permute(2, 0, 3, 1, 4).unbind()),
        "padded text": _inputs(*_projected(make, 3, 4, 2, 19, 128), masked=True),
        "one token": _inputs(*_cached(make, 2, 8, 2, 30, 128)),
        "one token after padding": _inputs(*_cached(make, 3, 8, 2, 30, 128), masked=True),
    }


def _bad_inputs(make: Make) -> dict[str, Args]:
    q, k, v, mask, scale, _ = _inputs(*_projected(make, 2, 4, 2, 6, 64), masked=True)
    return {
        "heads that do not group": (q[:, :3], k, v, None, scale, False),
        "a short mask": (q, k, v, mask[..., :5], scale, False),
        "causal with a mask": (q, k, v, mask, scale, True),
        "causal with more keys than queries": (q[:, :, :3], k, v, None, scale, True),
    }


def _workloads(w: Widths) -> dict[str, Callable[[Make, int], Args]]:
    def text(make: Make, tokens: int) -> Args:
        return _inputs(*_projected(make, 1, w.heads, w.kv_heads, tokens, w.head), causal=True)

    return {f"{w.heads}+{w.kv_heads} heads of {w.head}, causal": text}


_dispatch = dispatcher(
    Op(
        name="attention",
        parameters={"q": "Tensor", "k": "Tensor", "v": "Tensor", "mask": "Tensor?", "scale": "float", "causal": "bool"},
        indices=("mask",),
        reference=_reference,
        validate=_validate,
        differentiable=3,
        optional=True,
        traits=_traits,
        probe=_probe,
        samples=_samples,
        bad_inputs=_bad_inputs,
        workloads=_workloads,
    )
)
