"""RMSNorm in its several spellings. This can go once transformers itself runs one kernel there on every device."""

import sys
from types import ModuleType
from typing import Any

from torch import Tensor

from accel import ops
from accel._models._families import Family
from accel._registry._op import FLOATS
from accel._splicing._bare import Bypassed, has_bare_weights
from accel._splicing._source import recognise
from accel._splicing._splice import Splice, splice
from accel.patches.fingerprints import FINGERPRINTS
from accel.patches.transformers.splicers import On, Undo, nothing_to_undo

_QWEN2 = "transformers.models.qwen2.modeling_qwen2"
_UNFIT = "the input is not fp32, bf16 or fp16, or the weight is not a vector of its width"


def _home(norm: str, module: ModuleType) -> ModuleType:
    """In transformers 4.57, Qwen2-VL and Qwen2.5-VL import Qwen2's class."""
    return sys.modules[_QWEN2] if getattr(getattr(module, norm, None), "__module__", "") == _QWEN2 else module


def stock_norm(family: Family, module: ModuleType) -> Bypassed:
    norm = family.name("norm", module)
    recognise(_home(norm, module), f"{norm}.forward", FINGERPRINTS["RMSNorm.forward"])
    return Bypassed(getattr(module, norm))


def is_plain_norm(norm: Any, stock: Bypassed, width: int) -> bool:
    return has_bare_weights(norm, stock) and norm.weight.shape == (width,)


def _norm_fits(x: Tensor, weight: Tensor) -> bool:
    # Stock rounds float64 to fp32 and broadcasts any weight; the op does neither.
    return x.dtype in FLOATS and weight.dim() == 1 and weight.shape[0] == x.shape[-1]


_HELPERS = {"norm_fits": _norm_fits, "rms_norm": ops.rms_norm}


def _fuse(norm: str, module: ModuleType) -> Undo:
    """Stock takes eight operators and fp32 copies. One class serves the layer, q and k norms."""
    if _home(norm, module) is not module:
        return nothing_to_undo  # Qwen2's own row patches it
    if hasattr(getattr(module, norm, None), "_norm"):
        return _fuse_zero_centred(norm, module)
    return splice(
        module,
        f"{norm}.forward",
        fingerprint=FINGERPRINTS["RMSNorm.forward"],
        guard="norm_fits(hidden_states, self.weight)",
        fused="return rms_norm(hidden_states, self.weight, self.variance_epsilon)",
        otherwise=_UNFIT,
        helpers=_HELPERS,
    )


def _fuse_zero_centred(norm: str, module: ModuleType) -> Splice:
    """This one scales by 1 + weight, and rounds only at the end. So the op, which may round earlier, gets fp32."""
    recognise(module, f"{norm}._norm", FINGERPRINTS["zero-centred RMSNorm._norm"])
    return splice(
        module,
        f"{norm}.forward",
        pattern="""
            OUT = self._norm(X.float())
            OUT = OUT * (1.0 + self.weight.float())
        """,
        guard="norm_fits(X, self.weight)",
        fused="OUT = rms_norm(X.float(), 1.0 + self.weight.float(), self.eps)",
        otherwise=_UNFIT,
        helpers=_HELPERS,
    )


def _fuse_before_gate(norm: str, module: ModuleType) -> Splice:
    """The norm of a gated one. The gate stays stock's."""
    return splice(
        module,
        f"{norm}.forward",
        pattern="""
            X = X.to(torch.float32)
            VARIANCE = X.pow(2).mean(-1, keepdim=True)
            X = X * torch.rsqrt(VARIANCE + self.variance_epsilon)
            X = self.weight * X.to(DTYPE)
        """,
        guard="X.dtype == DTYPE and norm_fits(X, self.weight)",
        fused="X = rms_norm(X, self.weight, self.variance_epsilon)",
        otherwise=_UNFIT,
        helpers=_HELPERS,
    )


SPLICERS = [On("norm", _fuse), On("final_norm", _fuse), On("gated_norm", _fuse_before_gate)]
