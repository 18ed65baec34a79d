"""Choose the kernel for a call, and keep the reasons for passing others over."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from accel._log import note_fallback, warn_once
from accel._op import FLOATS, Args, Op
from accel._options import Off, resolve
from accel._registry import registry
from accel._trust import NOT_CHECKED_YET, Candidate

# By op, device and backend. Verdicts outlive changes of options, so a failed kernel stays off.
candidates: dict[tuple[str, torch.device, str], list[Candidate]] = {}
# What the dispatcher remembers of earlier choices. Emptied whenever one of them may no longer hold.
routes: dict[tuple[Any, ...], tuple[Callable[..., Any], Candidate | None]] = {}
_off: Off | None = None


@dataclass(frozen=True)
class Choice:
    """A kernel; or else another op to build the result from; or else the reference."""

    candidate: Candidate | None = None
    built_from: str | None = None
    backward: bool = False
    lasting: bool = True


def switched_off() -> Off:
    global _off
    if _off is None:
        _off = resolve()
    return _off


def switch_off(off: Off | None) -> bool:
    """Set what is off (None: whatever the environment says), and say whether that is a change."""
    global _off
    changed, _off = off != _off, off
    routes.clear()
    return changed


def validate(op: Op, args: Args) -> None:
    for (name, kind), arg in zip(op.parameters.items(), args, strict=True):
        if not isinstance(arg, Tensor if kind == "Tensor" else Real | torch.SymFloat):
            raise TypeError(f"{op.name}: {name} must be a {kind}, not {type(arg).__name__}")
    op.validate(*args)


def choose(op: Op, args: Args) -> Choice:
    """The arguments are valid plain tensors, or the compiler's stand-ins for them."""
    device = args[0].device
    wants = [torch.is_grad_enabled() and a.requires_grad for a in args if isinstance(a, Tensor)]
    if reason := switched_off().ops.get(op.name) or _unfit_for_any_kernel(op, args, wants):
        note_fallback(op.name, device, reason)
        return Choice()

    backward, lasting = any(wants), True
    for candidate in candidates_for(op, device):
        was_on = not candidate.failure
        reason = candidate.objection(args, backward)
        if reason is None:
            return Choice(candidate, None, backward, lasting)
        note_fallback(op.name, device, f"{candidate.backend}: {reason}")
        lasting &= reason != NOT_CHECKED_YET
        if was_on and candidate.failure:
            routes.clear()
    return Choice(None, op.built_from, backward, lasting)


def _unfit_for_any_kernel(op: Op, args: Args, wants: list[bool]) -> str | None:
    tensors = args[: len(wants)]
    if any(t.device != args[0].device for t in tensors):
        return "the tensors are on different devices"
    if unusual := [t.dtype for t in tensors if t.dtype not in FLOATS]:
        return f"kernels take fp32, bf16 and fp16, not {unusual[0]}"
    if any(t.numel() <= 1 for t in tensors):
        return "a tensor is empty or has one element"
    for name, wanted in list(zip(op.parameters, wants, strict=False))[op.differentiable :]:
        if wanted:
            return f"{name} needs a gradient"
    return None


def candidates_for(op: Op, device: torch.device) -> list[Candidate]:
    found: list[Candidate] = []
    for backend in registry().backends:
        if backend.device_type != device.type:
            continue
        if reason := switched_off().backends.get(backend.name):
            note_fallback(op.name, device, f"{backend.name}: {reason}")
        elif isinstance(kernels := registry().load(backend), str):
            note_fallback(op.name, device, f"{backend.name}: {kernels}")
            warn_once(f"the {backend.name} backend is unavailable: {kernels}")
        else:
            fresh = [Candidate(op, backend.name, kernel, device) for kernel in kernels.get(op.name, ())]
            found += candidates.setdefault((op.name, device, backend.name), fresh)
    if not found and not op.composition:
        note_fallback(op.name, device, "no backend has a kernel for it")
    return found
