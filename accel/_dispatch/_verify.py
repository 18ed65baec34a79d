"""The first-use check: a kernel serves only inputs of a kind on which it has matched the reference."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from accel._context import entered
from accel._dispatch._accuracy import compare, maker
from accel._dispatch._autograd import differentiable
from accel._dispatch._conditions import PLAIN_TYPES, Check, is_capturing
from accel._dispatch._plan import bound
from accel._registry._kernel import ForNow, Kernel
from accel._registry._op import Args, Op
from accel._support._log import Unavailable, describe, warn_once
from accel._support._signals import raise_if_interruption

T = TypeVar("T")
_WIDEST_PROBE = 32768
NOT_CHECKED_YET = ForNow("it could not be checked yet, because a graph was being captured or memory ran out")


@dataclass(frozen=True)
class _Variant:
    """What a kernel is usually compiled for, and so what is checked separately."""

    dtypes: tuple[torch.dtype | None, ...]
    gaps: tuple[int, ...]
    width: int
    traits: Args
    backward: bool


@dataclass(eq=False)
class Candidate:
    """A kernel on one device, and what is known of it there."""

    op: Op
    backend: str
    kernel: Kernel
    device: torch.device
    passed: set[_Variant] = field(default_factory=set)
    failure: str | None = None
    calls: int = 0

    @cached_property
    def label(self) -> str:
        return f"accel::{self.kernel.name}"

    def bind(self, args: Args, *, backward: bool) -> Callable[..., Any]:
        """What to call with any arguments of this layout."""
        if backward and not self.kernel.composite:
            return differentiable(self.op, self.kernel, args)
        return bound(self.kernel.forward, args)

    def run(self, *args: Any, backward: bool) -> Any:
        """For checks, which go around the dispatcher."""
        return self.bind(args, backward=backward)(*args)

    def objection(self, args: Args, backward: bool) -> str | None:
        """Why this kernel cannot serve the call. Runs the check if that is still due."""
        if self.failure:
            return self.failure
        try:
            if backward and not (self.kernel.backward or self.kernel.composite):
                return self.refusal(args) or "it has no backward"  # which is no loss if it would gain nothing
            return self.refusal(args) or self._check_once(args, backward)
        except torch.OutOfMemoryError:
            return NOT_CHECKED_YET
        except Exception as error:
            raise_if_interruption(error)
            self.failure = self.failure or describe(error)
            message = f"the {self.backend} kernel for {self.op.name} is switched off on {self.device}: {self.failure}"
            warn_once(message, every_rank=not isinstance(error, Unavailable))
            return self.failure

    def refusal(self, args: Args) -> str | None:
        return self.kernel.refuses(*args) if self.kernel.refuses else None

    def _check_once(self, args: Args, backward: bool) -> str | None:
        variant = _Variant(
            dtypes=tuple(None if a is None else a.dtype for a in args if isinstance(a, Tensor | None)),
            gaps=tuple(_gap(a) for a in args if isinstance(a, Tensor | None)),
            width=min(int(args[0].shape[-1]), _WIDEST_PROBE),
            traits=self.op.traits(*args),
            backward=backward,
        )
        if variant in self.passed:
            return None
        if is_capturing(self.device):
            return NOT_CHECKED_YET
        return checked_apart(partial(self._check, variant), self.device)

    def _check(self, variant: _Variant) -> str | None:
        probe = self.op.probe(maker("cpu", torch.float32), variant.width, *variant.traits)
        kinds = zip(probe, variant.dtypes, variant.gaps, strict=False)
        tensors = [dtype and _with_gap(t.to(dtype).to(self.device), gap) for t, dtype, gap in kinds]
        args = (*tensors, *probe[len(tensors) :])
        if reason := self.refusal(args):
            return f"it cannot be checked, because it refuses the small input of the first-use check: {reason}"
        compare(self.op, partial(self.run, backward=variant.backward), args, backward=variant.backward)
        self.passed.add(variant)
        return None


def checked_apart(check: Callable[[], T], device: torch.device) -> T:
    """Runs a check on a thread of its own, and waits for it.

    Grad mode, autocast, checkpointing's hooks, fake mode and the compiler all belong to a thread, so a new one neither
    feels nor disturbs them.
    """
    outcome: Future[T] = Future()

    def work() -> None:
        try:
            if set_device := getattr(getattr(torch, device.type, None), "set_device", None):
                set_device(device)  # or this thread would open a context on device 0
            # Autograd's worker for this device may be the very thread that is waiting for us.
            with entered(Check()), torch.autograd.set_multithreading_enabled(False):
                outcome.set_result(check())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=work, name="accel first-use check")
    thread.start()
    outcome.exception()  # waits. An interrupted `join` takes the thread for ended, and exit would not wait for it
    thread.join()
    return outcome.result()


def _gap(tensor: Tensor | None) -> int:
    """The innermost axis, counted from the end, along which memory is skipped, as in a slice of qkv. Else 0."""
    if tensor is None or type(tensor) not in PLAIN_TYPES or tensor.is_contiguous():
        return 0
    dense = 1
    for axis in sorted(range(-tensor.dim(), 0), key=tensor.stride):
        if tensor.shape[axis] > 1 and tensor.stride(axis) > dense:
            return axis
        dense *= tensor.shape[axis] if tensor.stride(axis) else 1
    return 0


def _with_gap(tensor: Tensor, axis: int) -> Tensor:
    if not axis:
        return tensor
    after, other = max(0, tensor.dim() + axis) + 1, torch.ones_like(tensor)
    return torch.stack([other, tensor, other], after).select(after, 1)
