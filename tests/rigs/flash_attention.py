"""CPU kernels for the two FlashAttention operators, so that their real schemas and autograd run without a GPU.

They hold to the checks in PyTorch's flash_api.cpp.
"""

import collections
import functools

import torch

from rigs.formulas import gradients, require

_library = torch.library.Library("aten", "IMPL")
calls = collections.Counter()


def _require_usable(q, k, v, q_offsets, k_offsets, longest_q, longest_k, dropout):
    require(q.dtype == k.dtype == v.dtype and q.dtype in (torch.bfloat16, torch.float16), "half precision")
    require(q.dim() == 3 and q.shape[2] % 8 == 0 and q.shape[2] <= 256, "heads of up to 256, in multiples of 8")
    require(q.stride(2) == k.stride(2) == v.stride(2) == 1 and q.shape[1] % k.shape[1] == 0, "dense heads, in groups")
    starts = [n for t in (q, k, v) for n in (t.storage_offset(), *t.stride()[:2])]
    require(not any(n % 8 for n in starts), "rows aligned for 128-bit loads")  # assumed, and not checked, on a GPU
    require(q_offsets.shape == k_offsets.shape and not dropout, "as many sequences of keys as of queries, no dropout")
    for offsets, tokens, longest in ((q_offsets, q, longest_q), (k_offsets, k, longest_k)):
        require((offsets.dtype, offsets[0], offsets[-1]) == (torch.int32, 0, len(tokens)), "offsets from 0 to the end")
        require(longest >= offsets.diff().max(), "the longest length")


def _from_the_end(offsets):
    """Each token's sequence, and how far it is from that one's end, where the causal mask is aligned."""
    position = torch.arange(offsets[-1])
    sequence = torch.bucketize(position, offsets, right=True)
    return sequence, offsets[sequence] - position


def _attention(q_offsets, k_offsets, causal, scale, q, k, v):
    (q_sequence, q_left), (k_sequence, k_left) = _from_the_end(q_offsets), _from_the_end(k_offsets)
    visible = (q_sequence[:, None] == k_sequence) & ((q_left[:, None] <= k_left) | (not causal))
    q, k, v = (t.float().repeat_interleave(q.shape[1] // t.shape[1], 1).transpose(0, 1) for t in (q, k, v))
    scores = q @ k.mT * (scale or q.shape[2] ** -0.5)
    return (scores.masked_fill(~visible, -torch.inf).softmax(-1) @ v).transpose(0, 1)


def _forward(q, k, v, q_offsets, k_offsets, longest_q, longest_k, dropout, causal, debug, *, scale=None, **_):
    _require_usable(q, k, v, q_offsets, k_offsets, longest_q, longest_k, dropout)
    calls["forward"] += 1
    with torch.autocast("cpu", enabled=False):
        result = torch.empty_like(q).copy_(_attention(q_offsets, k_offsets, causal, scale, q, k, v))
    return result, torch.empty(q.shape[1], len(q)), torch.empty(2), torch.empty(0), torch.empty(0)


def _backward(dy, q, k, v, result, lse, *settings, scale=None, **_):
    _require_usable(q, k, v, *settings[:5])
    calls["backward"] += 1
    found = gradients(functools.partial(_attention, *settings[:2], settings[5], scale), (q, k, v), dy)
    return tuple(torch.empty_like(t).copy_(gradient) for t, gradient in zip((q, k, v), found, strict=True))


_library.impl("_flash_attention_forward", _forward, "CPU")
_library.impl("_flash_attention_backward", _backward, "CPU")
