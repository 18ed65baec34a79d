"""PyTorch's own variable-length FlashAttention, which needs no other package.

Its operator is called directly. `varlen_attn` may lead to cuDNN, which would build a plan for each new batch.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from accel.plugin import ForNow, Kernel, NoGain, find_op, is_plain

# From about this many patches an image, cuDNN's faster kernel makes up for a call for each image.
_LONG = 1024


def flash_attention_varlen(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, lengths: Sequence[int], scale: float, causal: bool
) -> Tensor:
    if not torch.backends.cuda.flash_sdp_enabled():  # as under `sdpa_kernel(MATH)`
        return find_op("varlen_attention").reference(q, k, v, cu_seqlens, lengths, scale, causal)  # type: ignore[no-any-return]
    return _flash(q, k, v, (cu_seqlens, cu_seqlens), (max(lengths), max(lengths)), scale, causal)


def flash_attention_prefix(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    q_lengths: Sequence[int],
    k_lengths: Sequence[int],
    scale: float,
) -> Tensor:
    """Its causal mask ends at the last key, unlike SDPA's."""
    totals = cu_seqlens_q, cu_seqlens_k
    if not torch.backends.cuda.flash_sdp_enabled():
        return find_op("prefix_attention").reference(q, k, v, *totals, q_lengths, k_lengths, scale)  # type: ignore[no-any-return]
    # Told of single queries, it takes a path made for decoding, which regroups the heads. A bound may be too high.
    return _flash(q, k, v, totals, (max(2, *q_lengths), max(k_lengths)), scale, True)


def _flash(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Sequence[Tensor], longest: Sequence[int], scale: float, causal: bool
) -> Tensor:
    """`cu_seqlens` and `longest` are of the queries and of the keys."""
    q, k, v = (t if _is_aligned(t) else t.clone(memory_format=torch.contiguous_format) for t in (q, k, v))
    cu_seqlens = [totals.to(torch.int32).contiguous() for totals in cu_seqlens]
    results: Sequence[Tensor] = torch.ops.aten._flash_attention_forward.default(
        q, k, v, *cu_seqlens, *longest, 0.0, causal, False, scale=scale
    )
    return results[0]


def _is_aligned(x: Tensor) -> bool:
    return x.stride(2) == 1 and all(x.stride()) and not any(n % 8 for n in (*x.stride()[:2], x.storage_offset()))


def _refuses(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, lengths: Sequence[int], scale: float, causal: bool
) -> str | None:
    if not torch.backends.cuda.flash_sdp_enabled():  # the first-use check would compare the reference with itself
        return ForNow("FlashAttention is switched off")
    if q.dtype == torch.float32:
        return "FlashAttention takes bf16 and fp16"
    if q.shape[2] % 8 or q.shape[2] > 128 or min(lengths) == 0:
        return "it takes heads of up to 128, in multiples of 8, and no empty sequence"
    if q.is_cuda and torch.cuda.get_device_capability(q.device) < (8, 0):
        return "FlashAttention needs Ampere or later"
    # Stock attends to each image in turn, so doing the same pays for no plan that it would not. Packed text it
    # takes as one masked row, and there a plan for each sample's length would be new.
    if not causal and sum(n * n for n in lengths) > _LONG**2 * len(lengths) and _sdpa_runs_cudnn(q, k, v):
        return NoGain("SDPA has cuDNN here, which is the faster on images this large")
    return None


def _refuses_prefix(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, q_lengths: Sequence[int], *_: object
) -> str | None:
    return _refuses(q, k, v, cu_seqlens_q, q_lengths, 1.0, causal=True)


def _sdpa_runs_cudnn(*heads_last: Tensor) -> bool:
    if not is_plain(heads_last[0]):  # while compiling
        return False
    q, k, v = (t.transpose(0, 1).unsqueeze(0) for t in heads_last)
    return torch._fused_sdp_choice(q, k, v, enable_gqa=q.shape[1] != k.shape[1]) == SDPBackend.CUDNN_ATTENTION.value


KERNELS = [
    Kernel("varlen_attention", flash_attention_varlen, refuses=_refuses, composite=True),
    Kernel("prefix_attention", flash_attention_prefix, refuses=_refuses_prefix, composite=True),
]
