"""The splices in their norms, MLP and rotary.

Theirs is a fused kernel too, so it runs on a device for which accel has none. Each library has its own rule for mixed
dtypes, so those are left to it as well.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from accel._internal import why_not_plain_float
from accel.ops._rotary import rotary_qk
from accel.patches.replacements.parts import Theirs
from accel.patches.transformers.layers import norms
from accel.patches.transformers.layers.mlp import gated_mlp
from accel.patches.transformers.layers.rotary import why_not_alike
from accel.plugin import Refusal, is_offered

_NO_KERNEL = Refusal(
    "no gain", "a replaced norm", "runs its own kernel, because accel has no norm kernel for this device"
)


def why_not_stored(kind: Any, *names: str) -> Refusal | None:
    """Their functions serve any class. A guard may not read a weight that the class computes on access."""
    if kind.__getattr__ is not nn.Module.__getattr__ or any(hasattr(kind, name) for name in names):
        return Refusal("unsupported", kind.__name__, "computes its weights each time they are read")
    return None


def why_no_kernel(op: str, norm: Any) -> Refusal | None:
    weight = norm._parameters.get("weight", norm.__dict__.get("weight"))  # FSDP sets a view as a plain attribute
    if weight is None:
        return Refusal("unsupported", type(norm).__name__, "has no stored weight")
    return None if is_offered(op, weight.device) else _NO_KERNEL


why_no_rms_norm = partial(why_no_kernel, "rms_norm")
# Built from `rms_norm`, the op would make fp32 copies.
why_no_zero_centred_norm = partial(why_no_kernel, "zero_centred_rms_norm")


def why_not_norm(norm: Any, x: Tensor, gate: Tensor | None = None) -> Refusal | None:
    if refusal := why_not_stored(type(norm), "weight") or why_no_rms_norm(norm) or why_not_plain_float("the input", x):
        return refusal
    return why_not_plain_float("a norm's weight", norm.weight) or norms.why_not_input(type(norm), norm, x, gate)


def why_not_plain_norm(norm: Any, x: Tensor) -> Refusal | None:
    return why_not_norm(norm, x) or (None if x.dtype == norm.weight.dtype else norms.OTHER_DTYPE)


def fuse_norm(theirs: Theirs) -> None:
    x = theirs.parameters[1]
    theirs.splice(
        refuses=f"why_not_norm(self, {x})",
        fused=f"return normed({x}, self.weight, self.variance_epsilon)",
        helpers={"why_not_norm": why_not_plain_norm, "normed": norms.normed},
    )


def fuse_zero_centred_norm(theirs: Theirs, refuses: Callable[[Any], Refusal | None] = why_no_rms_norm) -> None:
    theirs.splice(
        refuses="why_not_norm(self, x)",
        fused="return normed(x, self.weight, self.eps)",
        helpers={"why_not_norm": partial(_why_not_either, refuses), "normed": norms.zero_centred_normed},
    )


def _why_not_either(refuses: Callable[[Any], Refusal | None], norm: Any, x: Tensor) -> Refusal | None:
    return refuses(norm) or why_not_norm(norm, x)


def fuse_gated_norm(theirs: Theirs) -> None:
    theirs.splice(
        refuses="why_not_norm(self, hidden_states, gate)",
        fused="return normed(hidden_states, gate, self.weight, self.variance_epsilon)",
        helpers={"why_not_norm": why_not_norm, "normed": norms.gated_normed},
    )


def fuse_mlp(theirs: Theirs) -> None:
    """Theirs takes SiLU whatever `act_fn` is, as the fusion does."""
    x = theirs.parameters[1]
    theirs.splice(
        guard=f"is_offered('swiglu', {x}.device)",
        fused=f"return gated_mlp(self, {x}, 'text_mlp')",
        helpers={"is_offered": is_offered, "gated_mlp": gated_mlp},
    )


def has_a_rotary(q: Tensor) -> bool:
    return is_offered("rotary_qk", q.device) or is_offered("rotary_mul", q.device)


def fuse_npu_rotary(theirs: Theirs, results: tuple[str, str] = ("Q_OUT", "K_OUT")) -> None:
    """By then q and k are cut to the part that turns."""
    q, k = (f"{out} = torch_npu.npu_rotary_mul({x}, cos, sin)" for out, x in zip(results, "QK", strict=True))
    theirs.splice(
        pattern=[f"{q}\n{k}", f"{q}.to(q.dtype)\n{k}.to(k.dtype)"],
        guard="has_a_rotary(Q)",
        refuses="why_not_alike(Q, K, cos, sin)",
        fused=f"{', '.join(results)} = rotary_qk(Q, K, cos, sin, False)",
        helpers={"has_a_rotary": has_a_rotary, "why_not_alike": why_not_alike, "rotary_qk": rotary_qk},
    )
