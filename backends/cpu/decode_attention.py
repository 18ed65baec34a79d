import functools
import math
import platform
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from accel.backends.cpu.launch import Launcher, Macros
from accel.ops.layouts import allocator
from accel.plugin import Kernel, is_offered, planned


@dataclass(frozen=True)
class DecodePlan:
    launcher: Launcher
    new_out: Callable[[], Tensor]


@functools.cache
def _sdpa_has_rough_weights() -> bool:
    """That depends on PyTorch's release and on the instruction set. The sum of the weights shows it."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    with _disable_current_modes():
        q, k = (torch.ones(1, 1, count, 1, dtype=torch.bfloat16, device="cpu") for count in (1, 64))
        # Equal scores have weights of 1, which the cubic misses by 5e-5.
        log_of_sum = float(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, k, scale=0.0)[1])
    return abs(log_of_sum - math.log(64)) > 1e-5


def _plan(q: Tensor, k: Tensor, v: Tensor, key_cache: Tensor, key_padding_mask: Tensor, scale: float) -> DecodePlan:
    # The weights are rounded if a full forward's are. This backend's own attention keeps those of bf16 in fp32.
    in_fp32 = q.dtype == torch.float32 or (q.dtype == torch.bfloat16 and is_offered("attention", q.device))
    macros: Macros = {"Q": q.dtype, "KEY": k.dtype, "VALUE": v.dtype}
    macros |= {"ROUND": not in_fp32, "ROUGH": not in_fp32 and _sdpa_has_rough_weights()}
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


def _refuses(q: Tensor, *rest: Tensor) -> str | None:
    if q.dim() == 4 or len(rest[-2]) > 1:
        return "it takes one token at one position"
    return None


KERNEL = Kernel("decode_attention", decode_attention_forward, refuses=_refuses)
