"""`npu_fused_infer_attention_score` takes lengths only from the host, so it gets the whole cache and a mask."""

import torch_npu
from torch import Tensor

from accel.backends.npu import limits
from accel.plugin import Kernel


def _write(cache: Tensor, new: Tensor, position: Tensor) -> None:
    """Not by `index_copy_`, which transposes the whole cache there and back on an A2 or an A3."""
    capacity, head_dim = cache.shape[2:]
    # The operator takes a position for each row, so all heads go into one row.
    torch_npu.scatter_update_(cache.view(1, -1, capacity, head_dim), position, new.reshape(1, -1, 1, head_dim), -2)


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
    _write(key_cache, k, position)
    _write(value_cache, v, position)
    results: tuple[Tensor, Tensor] = torch_npu.npu_fused_infer_attention_score(
        q.contiguous().unsqueeze(2),
        key_cache.to(q.dtype),
        value_cache.to(q.dtype),
        atten_mask=key_padding_mask.contiguous()[:, None, None],  # some releases of CANN refuse two dimensions
        num_heads=q.shape[1],
        num_key_value_heads=k.shape[1],
        scale=float(scale),
        input_layout="BNSD",
    )
    return results[0].squeeze(2)


KERNEL = Kernel("decode_attention", fused_infer_attention, refuses=limits.decode_attention)
