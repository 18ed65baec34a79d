"""Matmuls where autograd and the plain operator are not enough."""

import functools

import torch
from torch import _VF, Tensor
from torch._C import TensorBase, _is_tracing, _nn
from torch.compiler import is_dynamo_compiling

from accel._dispatch._accuracy import maker, relative_error
from accel._dispatch._conditions import untraced
from accel._dispatch._select import is_offered, kernels_on_offer
from accel._registry._kernel import Kernel, NoGain
from accel._registry._op import matmul_dtype
from accel._report._record import note_refusal
from accel._report._refusal import Refusal
from accel.ops._linear import linear

_SLICE = 4096
_MOST_ROWS = 64  # beyond which PyTorch's fp32 matmul catches up
_LEAST_WEIGHT = 1 << 16  # elements; on a smaller one the call costs what the kernel saves
_LEAST_WIDTH = 64  # of x. On a narrow one, as between LoRA's two matrices, the kernel's sums across lanes take the time


def is_slow(x: Tensor) -> bool:
    """Whether PyTorch's matmul of `x` is slow, which a backend shows by offering a `linear` for bf16."""
    if not (isinstance(x, Tensor) and is_offered("linear", x.device)):  # torch.fx passes proxies
        return False
    return matmul_dtype(x) == torch.bfloat16 and _is_offered_in_bf16(x.device)


def is_few_fp32_rows(x: Tensor, weight: Tensor) -> bool:
    """Whether `x` is as in decoding, where PyTorch reads a weight well below the speed of memory."""
    if torch.is_grad_enabled() or is_dynamo_compiling() or _is_tracing() or not isinstance(x, Tensor):
        return False
    if not (is_offered("linear", x.device) and weight.numel() >= _LEAST_WEIGHT and weight.is_contiguous()):
        return False
    width, rows = weight.shape[-1], x.shape[:-1].numel()
    return matmul_dtype(x) == torch.float32 and width >= _LEAST_WIDTH and rows <= min(_MOST_ROWS, width // 4)


def _is_offered_in_bf16(device: torch.device) -> bool:
    return any(map(_gains_in_bf16, kernels_on_offer("linear", device)))


_is_offered_in_bf16._dynamo_marked_constant = True  # type: ignore[attr-defined]


@functools.cache
@untraced()
def _gains_in_bf16(kernel: Kernel) -> bool:
    weight = torch.empty(1024, 1024, dtype=torch.bfloat16, device="meta")
    reasons = [kernel.refuses and kernel.refuses(x, weight, None) for x in (weight[:1], weight)]
    return not all(isinstance(reason, NoGain) for reason in reasons)


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return linear(x, weight, bias) if is_slow(x) else _nn.linear(x, weight, bias)


def add_projection(total: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """`total += x @ weight.T`, for matrices of one dtype. Where it can, the matmul adds as it writes."""
    # An Ascend A2 or A3 runs a 16-bit addmm onto a matrix as a matmul to fp32, a cast, a sum and a cast back.
    if is_slow(x) or x.device.type == "npu":
        return total.add_(project(x, weight))
    return TensorBase.addmm_(total, x, weight.T)


class MatmulSum:
    """Fills the matrix `total` with `bias` and a sum of matmuls."""

    def __init__(self, total: Tensor, bias: Tensor | None = None) -> None:
        self.total, self._bias, self._has_begun = total, bias, False

    def add(self, a: Tensor, b: Tensor) -> None:
        total, has_begun = self.for_a_term()
        if is_slow(a) or is_few_fp32_rows(a, b.T):
            term = linear(a, b.T, None if has_begun else self._bias)
            (total.add_ if has_begun else total.copy_)(term)
        elif has_begun:
            add_projection(total, a, b.T)
        elif self._bias is None:
            _VF.mm(a, b, out=total)
        else:
            _VF.addmm(self._bias, a, b, out=total)

    def for_a_term(self) -> tuple[Tensor, bool]:
        """The total, and whether it holds anything yet. The caller adds a term to it, or else writes one."""
        has_begun, self._has_begun = self._has_begun, True
        return self.total, has_begun


def add_matmul(total: Tensor, a: Tensor, b: Tensor, beta: int) -> None:
    """`total = beta * total + a @ b`, without rounding the matmul to a narrower dtype than the total's."""
    if a.dtype != total.dtype and has_wide_addmm(a.device, a.dtype):
        _VF.addmm(total, a, b, total.dtype, beta=beta, out=total)
        return
    if not beta:
        total.zero_()  # some of an NPU's paths would multiply what was there by 0
    if a.dtype == total.dtype:
        TensorBase.addmm_(total, a, b)
        return
    widened = Refusal("dtype", "PyTorch", "has no 16-bit matmul with fp32 output here, so the backward uses fp32")
    note_refusal("lm_head", widened, a.device)
    for k in range(0, len(b), _SLICE):
        wide = b[k : k + _SLICE].to(total.dtype)
        for i in range(0, len(a), _SLICE):
            TensorBase.addmm_(total[i : i + _SLICE], a[i : i + _SLICE, k : k + _SLICE].to(wide), wide)


@functools.cache
def has_wide_addmm(device: torch.device, dtype: torch.dtype) -> bool:
    """GPUs have one in recent releases. Like any kernel, it is checked before it is trusted."""
    make = maker(device, dtype)
    a, b, total = make(32, 48).T, make(32, 64), torch.full((48, 64), torch.nan, dtype=torch.float32, device=device)
    try:
        for beta in (0, 1):
            _VF.addmm(total, a, b, total.dtype, beta=beta, out=total)
    except (RuntimeError, TypeError):
        return False
    return relative_error(total, 2 * a.cpu().double() @ b.cpu().double()) < 1e-5
