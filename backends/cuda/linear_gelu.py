"""cuBLASLt's matmul with the bias and GELU in its epilogue. On CUDA, PyTorch's GELU there is the tanh approximation."""

import torch
from torch import Tensor

from accel.plugin import Kernel, NoGain


def addmm_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    out = torch._addmm_activation(bias, x.reshape(-1, x.shape[-1]), weight.T, use_gelu=True)
    return out.view(*x.shape[:-1], len(weight))


def _refuses(x: Tensor, weight: Tensor, bias: Tensor) -> str | None:
    return NoGain("GELU costs little compared with an fp32 matmul") if x.dtype == torch.float32 else None


KERNEL = Kernel("linear_gelu", addmm_gelu, refuses=_refuses, composite=True)
