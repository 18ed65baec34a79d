"""RMSNorm in its several spellings. This can go once transformers itself runs one kernel there on every device."""

import sys
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from accel import ops
from accel._models._families import Family
from accel._registry._op import FLOATS
from accel._splicing._bare import Bypassed, has_bare_weights
from accel._splicing._skipped import Entries
from accel._splicing._source import recognise
from accel._splicing._splice import Splice, splice
from accel.ops._gated_norm import gated_rms_norm
from accel.ops._zero_centred import zero_centred_rms_norm
from accel.patches.fingerprints import FINGERPRINTS
from accel.patches.transformers.callees import stock_silus
from accel.patches.transformers.splicers import On, Undo, nothing_to_undo

_QWEN2 = "transformers.models.qwen2.modeling_qwen2"
_UNFIT = "the input is not fp32, bf16 or fp16, or the weight is not a vector of its width"


def _home(norm: str, module: ModuleType) -> ModuleType:
    """In transformers 4.57, Qwen2-VL and Qwen2.5-VL import Qwen2's class."""
    return sys.modules[_QWEN2] if getattr(getattr(module, norm, None), "__module__", "") == _QWEN2 else module


def is_zero_centred(norm: str, module: ModuleType) -> bool:
    """Such a norm scales by 1 + weight, and rounds only at the end."""
    return hasattr(getattr(module, norm, None), "_norm")


def stock_norm(family: Family, module: ModuleType) -> Bypassed:
    norm = family.name("norm", module)
    if is_zero_centred(norm, module):
        recognise(module, f"{norm}.forward", FINGERPRINTS["zero-centred RMSNorm.forward"])
        recognise(module, f"{norm}._norm", FINGERPRINTS["zero-centred RMSNorm._norm"])
    else:
        recognise(_home(norm, module), f"{norm}.forward", FINGERPRINTS["RMSNorm.forward"])
    return Bypassed(getattr(module, norm))


def is_plain_norm(norm: Any, stock: Bypassed, width: int) -> bool:
    return has_bare_weights(norm, stock) and norm.weight.shape == (width,) and not norm.__dict__.get("group_size")


def _norm_fits(x: Tensor, weight: Tensor) -> bool:
    # Stock rounds float64 to fp32 and broadcasts any weight; the op does neither.
    return x.dtype in FLOATS and weight.dim() == 1 and weight.shape[0] == x.shape[-1]


def _fuse(norm: str, module: ModuleType) -> Undo:
    """Stock takes eight operators and fp32 copies. One class serves the layer, q and k norms."""
    if _home(norm, module) is not module:
        return nothing_to_undo  # Qwen2's own row patches it
    if is_zero_centred(norm, module):
        return _fuse_zero_centred(norm, module)
    return splice(
        module,
        f"{norm}.forward",
        fingerprint=FINGERPRINTS["RMSNorm.forward"],
        guard="norm_fits(hidden_states, self.weight)",
        fused="return rms_norm(hidden_states, self.weight, self.variance_epsilon)",
        otherwise=_UNFIT,
        helpers={"norm_fits": _norm_fits, "rms_norm": ops.rms_norm},
    )


def _fuse_zero_centred(norm: str, module: ModuleType) -> Splice:
    recognise(module, f"{norm}._norm", FINGERPRINTS["zero-centred RMSNorm._norm"])
    return splice(
        module,
        f"{norm}.forward",
        fingerprint=FINGERPRINTS["zero-centred RMSNorm.forward"],
        guard="norm_fits(x, self.weight)",
        fused="return by_group(self, x)",
        otherwise=_UNFIT,
        helpers={"norm_fits": _norm_fits, "by_group": _by_group},
    )


def _by_group(norm: Any, x: Tensor) -> Tensor:
    """Qwen4 has several residual streams side by side, and normalises each apart."""
    if (size := norm.__dict__.get("group_size")) is None:
        return zero_centred_rms_norm(x, norm.weight, norm.eps)
    groups = zip(x.split(size, -1), norm.weight.split(size), strict=True)
    return torch.cat([zero_centred_rms_norm(part, weight, norm.eps) for part, weight in groups], -1)


def _fuse_gated(norm: str, module: ModuleType) -> Splice:
    """Stock takes twelve operators, and saves several fp32 copies."""
    activations = sys.modules["transformers.activations"].ACT2FN
    silu = stock_silus()[0].kind
    return splice(
        module,
        f"{norm}.forward",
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
        guard="norm_fits(X, self.weight) and GATE.shape == X.shape",
        fused="return gated(self, X, GATE)",
        otherwise=_UNFIT,
        helpers={"norm_fits": _norm_fits, "gated": partial(_gated, activations)},
    )


def _gated(activations: Any, norm: Any, x: Tensor, gate: Tensor) -> Any:
    if (activation := norm.__dict__.get("activation", "silu")) == "silu":
        return gated_rms_norm(x, gate, norm.weight, norm.variance_epsilon)
    return (ops.rms_norm(x, norm.weight, norm.variance_epsilon) * activations[activation](gate.float())).to(x.dtype)


SPLICERS = [On("norm", _fuse), On("final_norm", _fuse), On("gated_norm", _fuse_gated)]
