"""For processors without bf16 instructions, where the matmuls inside PyTorch's attention are far faster in fp32."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from accel.plugin import Kernel, NoGain, find_op


def attention_in_fp32(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    return _in_fp32("attention", q, k, v, mask, scale, causal)


def varlen_attention_in_fp32(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, lengths: Sequence[int], scale: float, causal: bool
) -> Tensor:
    return _in_fp32("varlen_attention", q, k, v, cu_seqlens, lengths, scale, causal)


def prefix_attention_in_fp32(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    return _in_fp32("prefix_attention", q, k, v, *rest)


def _in_fp32(op: str, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        result: Tensor = find_op(op).reference(q.float(), k.float(), v.float(), *rest)
    return result.to(q.dtype)


def _refuses(q: Tensor, *others: object) -> str | None:
    return None if q.dtype == torch.bfloat16 else NoGain("PyTorch's attention is slow only in bf16")


KERNELS = [
    Kernel("attention", attention_in_fp32, refuses=_refuses, composite=True),
    Kernel("varlen_attention", varlen_attention_in_fp32, refuses=_refuses, composite=True),
    Kernel("prefix_attention", prefix_attention_in_fp32, refuses=_refuses, composite=True),
]
