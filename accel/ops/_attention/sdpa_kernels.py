"""PyTorch's SDPA for the references, kept off the kernels that would make them slower or larger than stock."""

import torch
from torch import Tensor
from torch.backends import cuda as settings  # they hold for the CPU's kernels too
from torch.compiler import is_dynamo_compiling
from torch.nn.attention import SDPBackend
from torch.nn.functional import scaled_dot_product_attention

from accel._dispatch._context import is_plain

_CAUSAL_FROM_THE_END = 2  # the memory-efficient kernel's type of mask
_FUSED = settings.can_use_cudnn_attention, settings.can_use_flash_attention, settings.can_use_efficient_attention


def sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    """Also where the user allows only kernels that a CPU lacks, since checks compute their yardstick there."""
    if q.is_cpu and not (is_dynamo_compiling() or settings.math_sdp_enabled() or settings.flash_sdp_enabled()):
        bias = None if mask is None else mask.to(q.dtype).log()
        k, v = repeated(q, k, v)
        return torch._scaled_dot_product_attention_math(q, k, v, bias, is_causal=causal, scale=scale)[0]
    if q.shape[1] == k.shape[1]:  # a branch, since Dynamo would pass the comparison on as a symbol
        return scaled_dot_product_attention(q, k, v, mask, scale=scale, is_causal=causal)
    return scaled_dot_product_attention(q, k, v, mask, scale=scale, is_causal=causal, enable_gqa=True)


def attend_causally(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """For a sequence of a packed or compact batch, whose length stock's SDPA never sees. Its last query sees all keys.

    cuDNN would build a plan for each such length, and the math kernel would keep all the scores in fp32.
    """
    queries, keys = q.shape[2], k.shape[2]
    # SDPA's own causal mask would start at the first key.
    mask = None if queries == keys else q.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    may_lack_groups = q.shape[1] != k.shape[1] and (q.is_cuda or q.is_cpu)  # an NPU's one kernel takes grouped heads
    if may_lack_groups and kernel_of_sdpa(q, k, v, mask, mask is None) in (SDPBackend.MATH, None):
        k, v = repeated(q, k, v)
    if q.is_cuda and kernel_of_sdpa(q, k, v, mask, mask is None) == SDPBackend.CUDNN_ATTENTION:
        params = settings.SDPAParams(q, *repeated(q, k, v), None, 0.0, False, False)
        if settings.can_use_efficient_attention(params):
            return _memory_efficient(q, params.key, params.value, scale)
    return sdpa(q, k, v, mask, scale, mask is None)


def repeated(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """k and v with a head for each of q's."""
    if q.shape[1] != k.shape[1]:
        k, v = (t.unsqueeze(2).expand(-1, -1, q.shape[1] // k.shape[1], -1, -1).flatten(1, 2) for t in (k, v))
    return k, v


def kernel_of_sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> SDPBackend | None:
    """The one that PyTorch would choose. None if there is none, or it cannot be asked, as while compiling."""
    if is_dynamo_compiling() or not is_plain(q):
        return None
    grouped = q.shape[1] != k.shape[1]
    if not settings.math_sdp_enabled():  # the question raises if no kernel is left
        params = settings.SDPAParams(q, k, v, mask, 0.0, causal, grouped)
        if not (q.is_cuda and any(can_use(params) for can_use in _FUSED)):
            return None
    return SDPBackend(torch._fused_sdp_choice(q, k, v, mask, is_causal=causal, enable_gqa=grouped))


def _memory_efficient(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """By its operator, since `sdpa_kernel` would change the choice of every thread."""
    for_backward = torch.is_grad_enabled() and any(t.requires_grad for t in (q, k, v))
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    results = torch.ops.aten._efficient_attention_forward.default(
        q, k, v, None, None, None, None, None, 0.0, _CAUSAL_FROM_THE_END, for_backward, scale=scale
    )
    result: Tensor = results[0].transpose(1, 2)
    return result
