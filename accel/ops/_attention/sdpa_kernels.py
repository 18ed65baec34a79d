"""PyTorch's SDPA for the references, kept off the kernels that would make them slower or larger than stock."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import _VF, Tensor
from torch.backends import cuda as settings  # they hold for the CPU's kernels too
from torch.compiler import is_dynamo_compiling
from torch.nn.attention import SDPBackend
from torch.nn.functional import pad, scaled_dot_product_attention

from accel._dispatch._conditions import is_plain
from accel.ops._attention.second_derivative import Attend, twice_differentiable

_CAUSAL_FROM_THE_END = 2  # the memory-efficient kernel's type of mask
_FEW_QUERIES = 256  # up to here, a dense mask takes about as much memory as the keys
_FUSED = settings.can_use_cudnn_attention, settings.can_use_flash_attention, settings.can_use_efficient_attention


def sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    """Also where no kernel that the user allows takes the call, which stock's shapes or device may have suited."""
    if not is_dynamo_compiling() and _has_no_kernel(q, k, v, mask, causal):
        return by_math(q, k, v, mask, scale, causal)
    if q.shape[1] == k.shape[1]:  # a branch, since Dynamo would pass the comparison on as a symbol
        return scaled_dot_product_attention(q, k, v, mask, scale=scale, is_causal=causal)
    return scaled_dot_product_attention(q, k, v, mask, scale=scale, is_causal=causal, enable_gqa=True)


def by_math(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    """SDPA's math path, by its operator, since `sdpa_kernel` would change the choice of every thread."""
    bias = mask.to(q.dtype).log() if mask is not None and mask.dtype == torch.bool else mask
    k, v = repeated(q, k, v)
    with torch.autocast(q.device.type, enabled=False):
        return torch._scaled_dot_product_attention_math(q, k, v, bias, is_causal=causal, scale=scale)[0]


def each_by_sdpa(
    op: str, q_lengths: Sequence[int], k_lengths: Sequence[int], scale: float, causal: bool, *qkv: Tensor
) -> Tensor:
    """Attention within each of several sequences, laid end to end as [tokens, heads, width]."""
    attend = partial(_attend_causally, scale=scale) if causal else partial(sdpa, mask=None, scale=scale, causal=False)
    in_turn = partial(_in_turn, attend, q_lengths, k_lengths)
    return with_second_derivative(op, in_turn, qkv, q_lengths, k_lengths, scale, causal)


def with_second_derivative(
    op: str,
    attend: Attend,
    qkv: Sequence[Tensor],
    q_lengths: Sequence[int],
    k_lengths: Sequence[int],
    scale: float,
    causal: bool,
) -> Tensor:
    """Returns `attend(*qkv)`, and gives that attention kernel a second derivative.

    Under `create_graph=True`, the gradients come from the math path of SDPA.

    Args:
        op: The name of the op, for the status.
        attend: The kernel, which need not have a second derivative of its own.
        qkv: The queries, keys and values, each of shape `[tokens, heads, head_dim]` with the sequences concatenated.
        q_lengths: The number of queries in each sequence.
        k_lengths: The number of keys in each sequence. In causal attention, the last query sees all of them.
        scale: The factor on the attention scores.
        causal: Whether each query is kept from seeing later keys.
    """
    return twice_differentiable(op, attend, partial(_each_by_math, q_lengths, k_lengths, scale, causal), *qkv)


def _each_by_math(
    q_lengths: Sequence[int], k_lengths: Sequence[int], scale: float, causal: bool, *qkv: Tensor
) -> Tensor:
    """The math path keeps every score."""

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return by_math(q, k, v, _dense_mask(q, k) if causal else None, scale, False)

    return _in_turn(attend, q_lengths, k_lengths, *qkv)


def _in_turn(
    attend: Callable[..., Tensor], q_lengths: Sequence[int], k_lengths: Sequence[int], q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    def one(*heads_last: Tensor) -> Tensor:
        return attend(*[t.transpose(0, 1).unsqueeze(0) for t in heads_last]).squeeze(0).transpose(0, 1)

    if len(q_lengths) == 1:
        return one(q, k, v)
    return _VF.cat(list(map(one, q.split(q_lengths), k.split(k_lengths), v.split(k_lengths))))


def _attend_causally(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Its last query sees all keys, where SDPA's own causal mask would start at the first key.

    A dense mask for many queries would grow with the square of the length, so they do without.
    """
    queries, keys = q.shape[2], k.shape[2]
    if queries == keys:
        return _off_slow_kernels(q, k, v, None, scale)
    if queries <= _FEW_QUERIES:
        return _off_slow_kernels(q, k, v, _dense_mask(q, k), scale)
    if _can_use_memory_efficient(q):
        return _memory_efficient(q, *repeated(q, k, v), scale)
    if q.is_cpu and 3 * queries < 2 * keys:
        # For the queries in reverse, each row of the mask is the one above, moved by a key. So all share one vector.
        bias = pad(q.new_zeros(keys), (0, queries - 1), value=-torch.inf).as_strided((queries, keys), (1, 1))
        return _off_slow_kernels(q.flip(2), k, v, bias, scale).flip(2)
    # Blank queries for the prefix make it square. That is never more work than stock has for the whole row.
    blanks = keys - queries
    square = pad(q.transpose(1, 2), (0, 0, 0, 0, blanks, 0)).transpose(1, 2)
    return _off_slow_kernels(square, k, v, None, scale)[:, :, blanks:]


def _dense_mask(q: Tensor, k: Tensor) -> Tensor:
    queries, keys = q.shape[2], k.shape[2]
    return q.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)


def _off_slow_kernels(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Causal, or by the mask, for a sequence of a packed or compact batch, whose length stock's SDPA never sees.

    cuDNN would build a plan for each such length, and the math kernel would keep all the scores in fp32.
    """
    on_gpu = q.device.type == "cuda"  # `is_cuda` is true on an NPU too, after torch_npu's `transfer_to_npu`
    may_lack_groups = q.shape[1] != k.shape[1] and (on_gpu or q.is_cpu)  # an NPU's one kernel takes grouped heads
    if may_lack_groups and kernel_of_sdpa(q, k, v, mask, mask is None) in (SDPBackend.MATH, None):
        k, v = repeated(q, k, v)
    if _can_use_memory_efficient(q) and kernel_of_sdpa(q, k, v, mask, mask is None) == SDPBackend.CUDNN_ATTENTION:
        return _memory_efficient(q, *repeated(q, k, v), scale)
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


def _can_use_memory_efficient(q: Tensor) -> bool:
    """With keys and values like q, once their heads are repeated."""
    if q.device.type != "cuda" or is_dynamo_compiling() or not is_plain(q):
        return False
    return settings.can_use_efficient_attention(settings.SDPAParams(q, q, q, None, 0.0, False, False))


def _memory_efficient(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """By its operator, since `sdpa_kernel` would change the choice of every thread."""
    for_backward = torch.is_grad_enabled() and any(t.requires_grad for t in (q, k, v))
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    results = torch.ops.aten._efficient_attention_forward.default(
        q, k, v, None, None, None, None, None, 0.0, _CAUSAL_FROM_THE_END, for_backward, scale=scale
    )
    result: Tensor = results[0].transpose(1, 2)
    return result
