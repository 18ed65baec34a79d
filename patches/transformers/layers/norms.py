"""RMSNorm in its several spellings. This can go once transformers itself runs one kernel there on every device."""

import sys
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import _VF, Tensor

from accel import ops
from accel._internal import (
    FLOATS,
    Entries,
    runs_a_replacement,
    safe_to_save,
    why_computed,
    why_not_float,
    why_not_readable,
)
from accel.ops._gated_norm import gated_rms_norm
from accel.ops._zero_centred import zero_centred_rms_norm
from accel.patches.fingerprints import FINGERPRINTS
from accel.patches.transformers.layers.mlp import stock_silus
from accel.patches.transformers.modeling import Modeling, per_family
from accel.plugin import Bypassed, Refusal, recognise, splice

_QWEN2 = "transformers.models.qwen2.modeling_qwen2"
OTHER_DTYPE = Refusal("dtype", "a replaced norm", "has a different dtype from its input")


def _home(norm: str, module: ModuleType) -> ModuleType:
    """In transformers 4.57, Qwen2-VL and Qwen2.5-VL import Qwen2's class."""
    return sys.modules[_QWEN2] if getattr(getattr(module, norm, None), "__module__", "") == _QWEN2 else module


def stock_norm(model: Modeling) -> Bypassed:
    norm = model.name("norm")
    if model.family.zero_centred:
        recognise(model.module, f"{norm}.forward", FINGERPRINTS["zero-centred RMSNorm.forward"])
        recognise(model.module, f"{norm}._norm", FINGERPRINTS["zero-centred RMSNorm._norm"])
    else:
        recognise(_home(norm, model.module), f"{norm}.forward", FINGERPRINTS["RMSNorm.forward"])
    return Bypassed(model.kind("norm"))


def why_not_norm(stock: Bypassed, norm: Any, width: int) -> Refusal | None:
    """For a fusion that goes around the norm. It also has to ask `why_not_its_dtype`."""
    if refusal := why_not_readable(norm, stock):
        return refusal
    if norm.weight.shape != (width,) or norm.__dict__.get("group_size"):
        return Refusal(
            "unsupported", type(norm).__name__, "does not normalise over the whole last dimension of its input"
        )
    return None


def why_not_its_dtype(stock: Bypassed, norm: Any, dtype: torch.dtype) -> Refusal | None:
    """For an input in `dtype`. Stock widens the narrower of input and weight, and each replacement has its own rule."""
    return OTHER_DTYPE if norm.weight.dtype != dtype and runs_a_replacement(norm, stock) else None


def epsilon(norm: Any) -> float:
    """That of a zero-centred norm. Liger's class has only the second name."""
    eps: float = norm.eps if "eps" in norm.__dict__ else norm.variance_epsilon
    return eps


def why_not_input(kind: type, norm: Any, x: Tensor, gate: Tensor | None = None) -> Refusal | None:
    """Stock rounds float64 to fp32, and broadcasts any weight or gate. The ops do neither."""
    if type(norm) is not kind and (refusal := why_computed(type(norm), kind)):
        return refusal
    if x.dtype not in FLOATS:
        return why_not_float("the input", x)
    weight = norm.weight
    if weight.dim() != 1 or weight.shape[0] != x.shape[-1]:
        return Refusal("unsupported", "a norm's weight", "is not a vector as long as the last dimension of the input")
    if gate is not None and gate.shape != x.shape:
        return Refusal("unsupported", "a norm's gate", "has a different shape from the input")
    return None


def as_saved(x: Tensor, weight: Tensor) -> Tensor:
    """What a fused norm may save of `x`. Stock saves an fp32 copy, which in fp32 is `x`, and only for its gradient."""
    if not torch.is_grad_enabled():
        return x
    is_saved_here_alone = x.dtype != torch.float32 if x.requires_grad else weight.requires_grad
    return safe_to_save(x) if is_saved_here_alone else x


def normed(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return ops.rms_norm(as_saved(x, weight), weight, eps)


def zero_centred_normed(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return zero_centred_rms_norm(as_saved(x, weight), weight, eps)


def gated_normed(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    if torch.is_grad_enabled() and (x.requires_grad or gate.requires_grad or weight.requires_grad):
        x, gate = safe_to_save(x), safe_to_save(gate)
    return gated_rms_norm(x, gate, weight, eps)


def _fuse(model: Modeling, part: str) -> None:
    """Stock takes eight operators and fp32 copies. One class serves the layer, q and k norms."""
    if part == "gated_norm":
        _fuse_gated(model)
    elif model.family.zero_centred:
        _fuse_zero_centred(model)
    elif _home(model.name(part), model.module) is model.module:  # or else Qwen2's own row patches it
        splice(
            model.module,
            model.forward(part),
            fingerprint=FINGERPRINTS["RMSNorm.forward"],
            refuses="why_not_input(self, hidden_states)",
            fused="return rms_norm(hidden_states, self.weight, self.variance_epsilon)",
            helpers={"why_not_input": partial(why_not_input, model.kind(part)), "rms_norm": normed},
        )


def _fuse_zero_centred(model: Modeling) -> None:
    recognise(model.module, f"{model.name('norm')}._norm", FINGERPRINTS["zero-centred RMSNorm._norm"])
    splice(
        model.module,
        model.forward("norm"),
        fingerprint=FINGERPRINTS["zero-centred RMSNorm.forward"],
        refuses="why_not_input(self, x)",
        fused="return by_group(self, x)",
        helpers={"why_not_input": partial(why_not_input, model.kind("norm")), "by_group": _by_group},
    )


def _by_group(norm: Any, x: Tensor) -> Tensor:
    """Qwen4 has several residual streams side by side, and normalises each apart."""
    weight = norm.weight
    x = as_saved(x, weight)
    if (size := norm.__dict__.get("group_size")) is None:
        return zero_centred_rms_norm(x, weight, norm.eps)
    groups = zip(x.split(size, -1), weight.split(size), strict=True)
    return _VF.cat([zero_centred_rms_norm(*group, norm.eps) for group in groups], -1)


def _fuse_gated(model: Modeling) -> None:
    """Stock takes twelve operators, and saves several fp32 copies."""
    activations = sys.modules["transformers.activations"].ACT2FN
    silu = stock_silus()[0].kind
    splice(
        model.module,
        model.forward("gated_norm"),
        pattern=[
            f"""
            DTYPE = X.dtype
            X = X.to(torch.float32)
            VARIANCE = X.pow(2).mean(-1, keepdim=True)
            X = X * torch.rsqrt(VARIANCE + self.variance_epsilon)
            X = self.weight * X.to(DTYPE)
            X = X * {activation}(GATE.to(torch.float32))
            return X.to(DTYPE)
            """
            for activation in ("F.silu", "ACT2FN[self.activation]")
        ],
        also_skips=[(Entries(activations), "silu"), (silu, "forward")],
        refuses="why_not_input(self, X, GATE)",
        fused="return gated(self, X, GATE)",
        helpers={
            "why_not_input": partial(why_not_input, model.kind("gated_norm")),
            "gated": partial(_gated, activations),
        },
    )


def _gated(activations: Any, norm: Any, x: Tensor, gate: Tensor) -> Any:
    weight, eps = norm.weight, norm.variance_epsilon
    if (activation := norm.__dict__.get("activation", "silu")) == "silu":
        return gated_normed(x, gate, weight, eps)
    return (normed(x, weight, eps) * activations[activation](gate.float())).to(x.dtype)


_OPS = "rms_norm", "zero_centred_rms_norm", "gated_rms_norm"
PATCHES = [*per_family("text_norm", _fuse, parts=["norm", "final_norm", "gated_norm"], ops=_OPS, label="norms")]
