"""How fast a GPU's attention kernels are, in multiples of FlashAttention 2. These are estimates: none was measured.

A patch asks before it swaps a model's kernel for that of an op, which has less to compute and may be slower at it.
"""

import contextlib
import re
from collections.abc import Sequence

import torch
from torch import Tensor

from accel._dispatch._select import candidates_for
from accel._registry._op import OPS, Args
from accel.ops._attention.sdpa_kernels import kernel_of_sdpa

# cuDNN, FlashAttention 3 and 4, and matmuls, by major compute capability. Elsewhere none is far ahead of version 2.
_FASTEST = {9: 1.9, 10: 3.5}
_WITHOUT_FLASH = 0.5


def fastest(device: torch.device) -> float:
    return _FASTEST.get(torch.cuda.get_device_capability(device)[0], 1.0) if torch.version.cuda else 1.0


def speed_of(kernel: str, device: torch.device) -> float:
    """By the name that transformers, SDPA or a backend gives it."""
    if re.search(r"cudnn|flash[-_]att[a-z]*_?[34]", kernel.lower()):
        return fastest(device)
    return _WITHOUT_FLASH if re.search("efficient|math|eager", kernel.lower()) else 1.0


def speed_of_sdpa(q: Tensor, *, masked: bool) -> float:
    """Of causal attention among the tokens of q, which is [rows, heads, tokens, width]."""
    rows, _, tokens, _ = q.shape
    mask = q.new_empty(tokens, dtype=torch.bool).expand(rows, 1, tokens, tokens) if masked else None
    kernel = kernel_of_sdpa(q, q, q, mask, not masked)
    return speed_of(kernel.name if kernel else "math", q.device)


def time_of_op(q: Tensor, q_lengths: list[int], k_lengths: list[int]) -> float:
    """Of causal attention within each sequence, in pairs of a query and a key at FlashAttention 2's speed.

    `q` has the heads, width, dtype and device of the queries. No kernel runs.
    """
    q, k = (q[0, :, 0].expand(sum(lengths), -1, -1) for lengths in (q_lengths, k_lengths))
    totals = q.new_empty(len(q_lengths) + 1, dtype=torch.int32)  # a refusal depends on no tensor's values
    if q_lengths == k_lengths:
        speed = _speed_of_op("varlen_attention", (q, k, k, totals, q_lengths, 1.0, True))
    else:
        speed = _speed_of_op("prefix_attention", (q, k, k, totals, totals, q_lengths, k_lengths, 1.0))
    return causal_pairs(q_lengths, k_lengths) / speed


def causal_pairs(q_lengths: Sequence[int], k_lengths: Sequence[int]) -> float:
    return sum(queries * (keys - queries / 2) for queries, keys in zip(q_lengths, k_lengths, strict=True))


def _speed_of_op(name: str, args: Args) -> float:
    for candidate in candidates_for(OPS[name], args[0].device):
        with contextlib.suppress(Exception):  # the call itself reports it, and switches the kernel off
            if not (candidate.failure or candidate.refusal(args)):
                return speed_of(candidate.kernel.name, candidate.device)
    return _WITHOUT_FLASH
