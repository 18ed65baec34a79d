from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from accel.backends.cpu.launch import Launcher, Macros
from accel.ops.layouts import allocator
from accel.plugin import Kernel, planned


@dataclass(frozen=True)
class DecodePlan:
    launcher: Launcher
    new_out: Callable[[], Tensor]


def _plan(q: Tensor, k: Tensor, v: Tensor, key_cache: Tensor, key_padding_mask: Tensor, scale: float) -> DecodePlan:
    macros: Macros = {"Q": q.dtype, "KEY": k.dtype, "VALUE": v.dtype}
    rows, kv_heads, capacity, head_dim = key_cache.shape
    launcher = Launcher(
        "decode_attention",
        "forward",
        macros,
        scale=scale,
        rows=rows,
        kv_heads=kv_heads,
        group=q.shape[1] // kv_heads,
        capacity=capacity,
        head_dim=head_dim,
        q_stride=q.stride(0),
        k_stride=k.stride(0),
        v_stride=v.stride(0),
        mask_stride=key_padding_mask.stride(0),
    )
    return DecodePlan(launcher, allocator(q, q.dtype))


def _has_dense_rows(x: Tensor) -> bool:
    return x[0].is_contiguous()


@planned(_plan, q=_has_dense_rows, k=_has_dense_rows, v=_has_dense_rows, key_padding_mask=_has_dense_rows)
def decode_attention_forward(
    plan: DecodePlan,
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
    out = plan.new_out()
    plan.launcher.launch(
        q=q,
        k=k,
        v=v,
        key_cache=key_cache,
        value_cache=value_cache,
        mask=key_padding_mask,
        starts=starts,
        position=position,
        out=out,
    )
    return out


KERNEL = Kernel("decode_attention", decode_attention_forward)
