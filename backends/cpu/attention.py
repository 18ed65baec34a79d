"""For processors without bf16 instructions, where the matmuls inside PyTorch's attention are far faster in fp32."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from accel import Kernel
from accel._registry._op import OPS
from accel._support._log import NoGain


def _in_fp32(op: str, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        result: Tensor = OPS[op].reference(q.float(), k.float(), v.float(), *rest)
    return result.to(q.dtype)


def _refuses(q: Tensor, *_: object) -> str | None:
    return None if q.dtype == torch.bfloat16 else NoGain("only bf16 is slow in PyTorch's own")


KERNELS = [
    Kernel(op, partial(_in_fp32, op), refuses=_refuses, composite=True) for op in ("attention", "varlen_attention")
]
