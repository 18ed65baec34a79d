"""`npu_fused_infer_attention_score` takes lengths only from the host, so it gets the whole cache and a mask."""

import torch_npu
from torch import Tensor

from accel.backends.npu import limits
from accel.ops.layouts import NewTokens
from accel.plugin import Kernel


def _write(cache: Tensor, new: Tensor, position: Tensor) -> None:
    """Not by `index_copy_`, which transposes the whole cache there and back on an A2 or an A3."""
    if position.shape[0] == 1:  # the operator takes a position for each row, so all heads go into one row
        cache, new = cache.view(1, -1, *cache.shape[2:]), new.reshape(1, -1, *new.shape[2:])
    torch_npu.scatter_update_(cache, position, new, -2)


def _heads_first(x: Tensor) -> Tensor:
    return x.unsqueeze(2) if x.dim() == 3 else x.transpose(1, 2)


def fused_infer_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    key_padding_mask: Tensor,
    starts: Tensor,
    position: Tensor,
    scale: float,
) -> Tensor:
    _write(key_cache, _heads_first(k), position)
    _write(value_cache, _heads_first(v), position)
    hidden = NewTokens.hidden_keys(q, key_padding_mask, position)
    results: tuple[Tensor, Tensor] = torch_npu.npu_fused_infer_attention_score(
        _heads_first(q).contiguous(),
        key_cache.to(q.dtype),
        value_cache.to(q.dtype),
        atten_mask=hidden.contiguous()[:, None],  # some releases of CANN refuse two dimensions
        num_heads=q.shape[-2],
        num_key_value_heads=k.shape[-2],
        scale=float(scale),
        input_layout="BNSD" if hidden.shape[1] == 1 else "BNSD_BSND",  # the result is then laid out as q was
    )
    return results[0].view(q.shape)


KERNEL = Kernel("decode_attention", fused_infer_attention, refuses=limits.decode_attention)
