import functools
import math
import platform
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from accel.backends.cpu.launch import Launcher, Macros
from accel.ops.layouts import NewTokens, allocator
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


def _plan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_cache: Tensor,
    key_padding_mask: Tensor,
    position: Tensor,
    scale: float,
    prefix_keys: Tensor | None = None,
    prefix_padding_mask: Tensor | None = None,
) -> DecodePlan:
    # The weights are rounded if a full forward's are. This backend's own attention keeps those of bf16 in fp32.
    in_fp32 = q.dtype == torch.float32 or (q.dtype == torch.bfloat16 and is_offered("attention", q.device))
    macros: Macros = {"Q": q.dtype, "KEY": k.dtype, "VALUE": v.dtype}
    macros |= {"ROUND": not in_fp32, "ROUGH": not in_fp32 and _sdpa_has_rough_weights()}
    rows, kv_heads, capacity, head_dim = key_cache.shape
    groups, _, longest, _ = (0, 0, 0, 0) if prefix_keys is None else prefix_keys.shape
    launcher = Launcher(
        "decode_attention",
        "forward",
        macros,
        scale=scale,
        rows=rows,
        tokens=NewTokens.count(q),
        kv_heads=kv_heads,
        heads_per_key=q.shape[-2] // kv_heads,
        capacity=capacity,
        head_dim=head_dim,
        groups=groups,
        longest=longest,
        q_stride=NewTokens.stride(q),
        k_stride=NewTokens.stride(k),
        v_stride=NewTokens.stride(v),
        mask_stride=key_padding_mask.stride(0),
        prefix_mask_stride=0 if prefix_padding_mask is None else prefix_padding_mask.stride(0),
        position_stride=int(len(position) > 1),
    )
    return DecodePlan(launcher, allocator(q, q.dtype))


def _has_dense_rows(x: Tensor) -> bool:
    return x[0].is_contiguous()


_planned = planned(
    _plan,
    q=NewTokens.are_dense,
    k=NewTokens.are_dense,
    v=NewTokens.are_dense,
    key_padding_mask=_has_dense_rows,
    prefix_padding_mask=_has_dense_rows,
)


@_planned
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


@_planned
def shared_decode_attention_forward(
    plan: DecodePlan,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    key_padding_mask: Tensor,
    starts: Tensor,
    position: Tensor,
    prefix_keys: Tensor,
    prefix_values: Tensor,
    prefix_padding_mask: Tensor,
    prefix_lengths: Tensor,
    group_bounds: Tensor,
    largest_group: int,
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
        prefix_keys=prefix_keys,
        prefix_values=prefix_values,
        prefix_mask=prefix_padding_mask,
        prefix_lengths=prefix_lengths,
        group_bounds=group_bounds,
        out=out,
    )
    return out


KERNEL = Kernel("decode_attention", decode_attention_forward)
SHARED_KERNEL = Kernel("shared_decode_attention", shared_decode_attention_forward)
