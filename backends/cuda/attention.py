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
    q, k, v = (t if _is_aligned(t) else t.clone(memory_format=torch.contiguous_format) for t in (q, k, v))
    cu_seqlens, longest = cu_seqlens.to(torch.int32).contiguous(), max(lengths)
    results: Sequence[Tensor] = torch.ops.aten._flash_attention_forward.default(
        q, k, v, cu_seqlens, cu_seqlens, longest, longest, 0.0, causal, False, scale=scale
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


def _sdpa_runs_cudnn(*heads_last: Tensor) -> bool:
    if not is_plain(heads_last[0]):  # while compiling
        return False
    q, k, v = (t.transpose(0, 1).unsqueeze(0) for t in heads_last)
    return torch._fused_sdp_choice(q, k, v, enable_gqa=q.shape[1] != k.shape[1]) == SDPBackend.CUDNN_ATTENTION.value


KERNEL = Kernel("varlen_attention", flash_attention_varlen, refuses=_refuses, composite=True)
