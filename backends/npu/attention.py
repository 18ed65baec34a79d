import functools
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import torch_npu
from torch import Tensor

from accel import Kernel
from accel._dispatching._context import PLAIN_TYPES, is_capturing
from accel._dispatching._op import OPS
from accel.backends.npu import limits
from accel.backends.npu.operators import guard_backward

_CAUSAL_FROM_THE_END = 3  # the operator's sparse mode


@functools.cache
def _causal_mask(device: torch.device) -> Tensor:
    """The operator wants this one, whatever the lengths, and without it ignores the sparse mode."""
    with torch.inference_mode(False):
        return torch.ones(2048, 2048, dtype=torch.bool, device="cpu").triu(1).to(device)


def _forward(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, lengths: Sequence[int], scale: float, causal: bool
) -> Tensor:
    if is_capturing(q.device):  # the vendor does not support the operator in graphs
        return OPS["varlen_attention"].reference(q, k, v, offsets, lengths, scale, causal)  # type: ignore[no-any-return]
    ends = list(accumulate(lengths))
    mask = {"atten_mask": _causal_mask(q.device), "sparse_mode": _CAUSAL_FROM_THE_END} if causal else {}
    results = torch_npu.npu_fusion_attention(
        q, k, v, q.shape[1], "TND", scale=float(scale), actual_seq_qlen=ends, actual_seq_kvlen=ends, **mask
    )
    return guard_backward(results[0])


def _refuses(q: Tensor, *rest: Any) -> str | None:
    if type(q) not in PLAIN_TYPES:
        return "the vendor does not support npu_fusion_attention in compiled graphs"
    return limits.attention(q, *rest)


KERNEL = Kernel("varlen_attention", _forward, refuses=_refuses, composite=True)
