"""PyTorch's SDPA for the references, kept off the kernels that would make them slower or larger than stock."""

import torch
from torch import Tensor
from torch.backends import cuda as settings  # they hold for the CPU's kernels too
from torch.compiler import is_dynamo_compiling
from torch.nn.attention import SDPBackend
from torch.nn.functional import scaled_dot_product_attention

from accel._dispatch._conditions import is_plain

_CAUSAL_FROM_THE_END = 2  # the memory-efficient kernel's type of mask
_FUSED = settings.can_use_cudnn_attention, settings.can_use_flash_attention, settings.can_use_efficient_attention


def sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    """Also where no kernel that the user allows takes the call, which stock's shapes or device may have suited."""
    if not is_dynamo_compiling() and _has_no_kernel(q, k, v, mask, causal):
        bias = None if mask is None else mask.to(q.dtype).log()
        k, v = repeated(q, k, v)
        with torch.autocast(q.device.type, enabled=False):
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
    on_gpu = q.device.type == "cuda"  # `is_cuda` is true on an NPU too, after torch_npu's `transfer_to_npu`
    may_lack_groups = q.shape[1] != k.shape[1] and (on_gpu or q.is_cpu)  # an NPU's one kernel takes grouped heads
    if may_lack_groups and kernel_of_sdpa(q, k, v, mask, mask is None) in (SDPBackend.MATH, None):
        k, v = repeated(q, k, v)
    if on_gpu and kernel_of_sdpa(q, k, v, mask, mask is None) == SDPBackend.CUDNN_ATTENTION:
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
    if not (settings.math_sdp_enabled() or _is_fused_on_a_gpu(q, k, v, mask, causal)):  # the question might raise
        return None
    return SDPBackend(torch._fused_sdp_choice(q, k, v, mask, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1]))


def _has_no_kernel(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> bool:
    """Among those that `sdpa_kernel` allows."""
    if settings.math_sdp_enabled():
        return False
    if q.is_cpu:
        return not settings.flash_sdp_enabled()
    return q.device.type == "cuda" and not _is_fused_on_a_gpu(q, k, v, mask, causal)


def _is_fused_on_a_gpu(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> bool:
    params = settings.SDPAParams(q, k, v, mask, 0.0, causal, bool(q.shape[1] != k.shape[1]))
    return q.device.type == "cuda" and any(can_use(params) for can_use in _FUSED)


def _memory_efficient(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """By its operator, since `sdpa_kernel` would change the choice of every thread."""
    for_backward = torch.is_grad_enabled() and any(t.requires_grad for t in (q, k, v))
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    results = torch.ops.aten._efficient_attention_forward.default(
        q, k, v, None, None, None, None, None, 0.0, _CAUSAL_FROM_THE_END, for_backward, scale=scale
    )
    result: Tensor = results[0].transpose(1, 2)
    return result
