"""Select the kernel for a call, and keep the reasons for passing others over."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel._dispatch._conditions import Key, untraced
from accel._dispatch._verify import Candidate
from accel._registry._discovery import registry
from accel._registry._kernel import ForNow, Kernel, NoGain
from accel._registry._op import FLOATS, OPS, Args, Op
from accel._registry._options import Off, resolve
from accel._report._record import note_refusal
from accel._report._refusal import Refusal
from accel._support._log import warn_once


@dataclass(frozen=True, slots=True)
class Route:
    run: Callable[..., Any]
    candidate: Candidate | None


class Offer(NamedTuple):
    op: str
    device: torch.device
    backend: str


# Verdicts outlive changes of options, so a failed kernel stays off.
candidates: dict[Offer, list[Candidate]] = {}
# What the dispatcher remembers of earlier choices. Emptied whenever one of them may no longer hold.
routes: dict[Key, Route] = {}
_offered: dict[tuple[str, torch.device], list[Kernel]] = {}
_off: Off | None = None
_KINDS: dict[str, Any] = {"Tensor": Tensor, "Tensor?": Tensor | None, "int[]": list | tuple}


@dataclass(frozen=True)
class Choice:
    """A kernel; or else other ops to build the result from; or else the reference."""

    candidate: Candidate | None = None
    composed: bool = False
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
    _forget()
    return changed


def reset_calls() -> None:
    """Routes go too, since a fallback is noted only when its route is made."""
    _forget()
    for group in list(candidates.values()):
        for candidate in group:
            candidate.calls = 0


def _forget() -> None:
    routes.clear()
    _offered.clear()


def is_offered(name: str, device: torch.device) -> bool:
    """Returns whether a device has a kernel for an op that is neither skipped nor switched off after a failure.

    Use it for an op that is worth calling only if a kernel computes it.

    Args:
        name: The name of the op.
        device: The device of the tensors that the op would receive.
    """
    found = _offered.get((name, device))  # first, since this runs many times in each layer
    return bool(kernels_on_offer(name, device) if found is None else found)


def kernels_on_offer(name: str, device: torch.device) -> list[Kernel]:
    if (found := _offered.get((name, device))) is None:
        offers = [] if name in switched_off().ops else candidates_for(OPS[name], device)
        found = _offered[name, device] = [each.kernel for each in offers if not each.failure]
    return found


# What torch.compiler.assume_constant_result does, without importing Dynamo.
is_offered._dynamo_marked_constant = True  # type: ignore[attr-defined]


def validate(op: Op, args: Args) -> None:
    for (name, kind), arg in zip(op.parameters.items(), args, strict=True):
        if not isinstance(arg, _KINDS.get(kind, Real | torch.SymFloat)):
            raise TypeError(f"{op.name}: {name} must be a {kind}, not {type(arg).__name__}")
    op.validate(*args)


def select(op: Op, args: Args) -> Choice:
    """The arguments are valid plain tensors, or the compiler's stand-ins for them."""
    device = args[0].device
    if note_refusal(op.name, switched_off().ops.get(op.name) or _unfit_for_any_kernel(op, args), device):
        return Choice()

    backward, lasting = any(map(_needs_gradient, op.leaves(args))), True
    offers = candidates_for(op, device)
    if not offers and not op.composition:
        note_refusal(
            op.name,
            Refusal("absent", "no backend", "that is switched on has a kernel for this op on this device"),
            device,
        )
    for candidate in offers:
        was_on = not candidate.failure
        reason = candidate.objection(args, backward)
        if reason is None:
            return Choice(candidate, False, backward, lasting)
        if not isinstance(reason, NoGain):
            note_refusal(op.name, _refusal_by(candidate, reason), device)
        lasting &= not isinstance(reason, ForNow)
        if was_on and candidate.failure:
            _forget()
    return Choice(None, bool(op.built_from), backward, lasting)


def _refusal_by(candidate: Candidate, reason: str) -> Refusal:
    subject = f"the {candidate.backend} kernel"
    if candidate.failure:
        return Refusal("failed", subject, f"is switched off: {reason}")
    return Refusal("unsupported", subject, f"refuses the call: {reason}")


def why_no_gain(op: Op, device: torch.device, args: Args) -> str:
    """The kernels' reasons, if each of them leaves the call to stock on purpose. Otherwise empty."""
    reasons = [each.kernel.refuses and each.kernel.refuses(*args) for each in candidates_for(op, device)]
    on_purpose = [reason for reason in reasons if isinstance(reason, NoGain)]
    return "; ".join(dict.fromkeys(on_purpose)) if len(on_purpose) == len(reasons) else ""


def _needs_gradient(arg: object) -> bool:
    return torch.is_grad_enabled() and isinstance(arg, Tensor) and arg.requires_grad


def _unfit_for_any_kernel(op: Op, args: Args) -> Refusal | None:
    named = list(zip(op.parameters, args, strict=True))
    if any(a.device != args[0].device for a in args if isinstance(a, Tensor)):
        return Refusal("unsupported", "the tensors", "are on different devices")
    values = [a for name, a in named if isinstance(a, Tensor) and name not in op.indices]
    if unusual := [t.dtype for t in values if t.dtype not in FLOATS]:
        return Refusal("dtype", "the input", f"is in {unusual[0]}, but the kernels take fp32, bf16 and fp16")
    if any(t.numel() <= 1 for t in values):
        return Refusal("no gain", "a tensor", "has at most one element")
    for name, arg in named:
        if name not in op.differentiable and _needs_gradient(arg):
            return Refusal("unsupported", name, "needs a gradient, which the kernels do not compute")
    return None


def candidates_for(op: Op, device: torch.device) -> list[Candidate]:
    found: list[Candidate] = []
    for backend in registry().backends:
        if backend.device_type != device.type:
            continue
        if note_refusal(op.name, switched_off().backends.get(backend.name), device):
            continue
        with untraced():
            kernels = registry().load(backend)
        if isinstance(kernels, str):
            refusal = Refusal("failed", f"the {backend.name} backend", f"is unavailable: {kernels}")
            note_refusal(op.name, refusal, device)
            warn_once(str(refusal))
        else:
            fresh = [Candidate(op, backend.name, kernel, device) for kernel in kernels.get(op.name, ())]
            found += candidates.setdefault(Offer(op.name, device, backend.name), fresh)
    return found
