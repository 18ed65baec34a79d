"""The mask of PyTorch's fused dropout, drawn without an input or an output.

PyTorch gives each thread of its grid a Philox subsequence. In fp32 the threads take four neighbouring elements each,
round after round, with one step of the counter for a round. A tensor too small for the full grid is done in one
round, so the same rule holds for it.
"""

import threading
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from accel.backends.cuda.launch import Launcher, tiles
from accel.plugin import Kernel, NoGain, find_op, generator_of_check, is_capturing, planned

_BLOCK = 256  # threads, in PyTorch's kernel
_QUADS = 512  # for a program: 128 bits of mask from each of its threads
_UNSIGNED = 2**64 - 1
_launching = threading.Lock()  # threads share a plan, whose launcher holds the seed and the counter


@triton.jit
def _is_kept(bits: tl.tensor, keep: tl.tensor) -> tl.tensor:
    uniform = bits.to(tl.float32) * 2.0**-32 + 2.0**-33  # as cuRAND makes it, in (0, 1]
    return (uniform < keep).to(tl.int32)


@triton.jit(do_not_specialize=["seed", "counter"])
def dropout_mask_kernel(
    mask_ptr: tl.tensor,
    seed: tl.uint64,
    counter: tl.uint64,
    keep: tl.tensor,
    quads: tl.int64,
    threads: tl.tensor,
    QUADS: tl.constexpr,
) -> None:
    across = tl.cdiv(threads, QUADS)
    turn = (tl.program_id(0) // across).to(tl.int64)
    thread = tl.program_id(0) % across * QUADS + tl.arange(0, QUADS)
    step, zero = counter.to(tl.uint64) + turn.to(tl.uint64), tl.zeros((QUADS,), tl.uint32)
    a, b, c, d = tl.philox(seed, zero + step.to(tl.uint32), zero + (step >> 32).to(tl.uint32), thread, zero)
    packed = _is_kept(a, keep) | _is_kept(b, keep) << 8 | _is_kept(c, keep) << 16 | _is_kept(d, keep) << 24
    quad = turn * threads + thread
    tl.store(mask_ptr.to(tl.pointer_type(tl.int32)) + quad, packed, (thread < threads) & (quad < quads))


@dataclass(frozen=True)
class Philox:
    """What PyTorch's dropout draws with on a device."""

    generator: torch.Generator
    threads: int
    """Of its largest grid."""


def philox_of(device: torch.device) -> Philox | None:
    if device.type != "cuda":
        return None
    gpu = torch.cuda.get_device_properties(device)
    blocks = gpu.multi_processor_count * (gpu.max_threads_per_multi_processor // _BLOCK)
    return Philox(torch.cuda.default_generators[device.index], blocks * _BLOCK)


@dataclass(frozen=True)
class DropoutPlan:
    launcher: Launcher
    generator: torch.Generator
    rounds: int


def _plan(x: Tensor, p: float) -> DropoutPlan:
    philox, quads = philox_of(x.device), x.numel() // 4
    assert philox is not None
    full_rounds, rest = divmod(quads, philox.threads)
    programs = full_rounds * tiles(philox.threads, _QUADS) + tiles(rest, _QUADS)
    numbers = {"seed": 0, "counter": 0, "keep": 1.0 - p, "quads": quads, "threads": philox.threads, "QUADS": _QUADS}
    return DropoutPlan(
        Launcher(dropout_mask_kernel, programs, **numbers), philox.generator, tiles(quads, philox.threads)
    )


@planned(_plan, x=lambda x: True)  # x is not read
def dropout_mask_by_philox(plan: DropoutPlan, x: Tensor, p: float, in_float32: bool) -> Tensor:
    if is_capturing(x.device):  # only PyTorch's own kernels get a new offset at each replay
        return dropout_mask_by_pytorch(x, p, in_float32)
    # One step under the generator's lock, as in PyTorch's kernels. It counts 32-bit numbers, four to a step of Philox.
    seed, offset, _ = (generator_of_check() or plan.generator).philox_state(4 * plan.rounds)
    mask = x.new_empty(x.shape, dtype=torch.bool)
    with _launching:
        plan.launcher.change(seed=int(seed) & _UNSIGNED, counter=(int(offset) & _UNSIGNED) // 4)
        plan.launcher.launch(mask=mask)
    return mask


def _refuses(x: Tensor, p: float, in_float32: bool) -> str | None:
    if (philox := philox_of(x.device)) is None:
        return NoGain("it needs the Philox random generator of a GPU")
    if not (in_float32 or x.dtype == torch.float32):
        return NoGain("for 16-bit dtypes, the order of PyTorch's random numbers depends on the release")
    if x.numel() % 4:
        return NoGain("PyTorch draws its random numbers in a different order unless the size is a multiple of 4")
    if not hasattr(philox.generator, "philox_state"):
        return "it needs torch 2.14 or later to keep other threads from drawing the same random numbers"
    return None


def dropout_mask_by_pytorch(x: Tensor, p: float, in_float32: bool) -> Tensor:
    """The mask does not depend on the values, so none are written."""
    blank = x.new_empty(x.shape, dtype=torch.float32 if in_float32 else x.dtype)
    if generator_of_check():  # `native_dropout` takes none, and the reference then runs the same kernel
        return find_op("dropout_mask").reference(x, p, in_float32)  # type: ignore[no-any-return]
    return torch.native_dropout(blank, p, True)[1]


KERNELS = [
    Kernel("dropout_mask", dropout_mask_by_philox, refuses=_refuses),
    Kernel("dropout_mask", dropout_mask_by_pytorch, composite=True),
]
