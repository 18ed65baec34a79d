"""The gated MLP. This can go once transformers runs one kernel there on every device."""

import sys
from functools import partial
from typing import Any

from torch import Tensor, is_grad_enabled, nn

from accel import ops
from accel._internal import any_is_adapted, contains, gathered, project_gated, project_together, safe_to_save
from accel.ops._linear import linear_swiglu
from accel.patches.fingerprints import FINGERPRINTS
from accel.patches.transformers.layers.adapted import decode_gated, is_decoding, read_for_decoding
from accel.patches.transformers.layers.matmul import call_layer, only_multiply
from accel.patches.transformers.modeling import Modeling, per_family
from accel.plugin import Bypassed, is_offered, recognise, splice, why_not_bare


def stock_silus() -> tuple[Bypassed, ...]:
    activations = sys.modules["transformers.activations"]
    recognise(activations, "SiLUActivation.forward", FINGERPRINTS["SiLUActivation.forward"])
    return Bypassed(activations.SiLUActivation), Bypassed(nn.SiLU)


def _fuse(patch: str, model: Modeling, part: str) -> None:
    """Stock writes and saves the activation. Projections with adapters or hooks are still called."""
    path = model.forward(part)
    stock = "self.down_proj(self.act_fn(self.gate_proj(X)) * self.up_proj(X))"
    result = "return" if contains(model.module, path, f"return {stock}") else "OUT ="
    splice(
        model.module,
        path,
        pattern=f"{result} {stock}",
        guard="_act := gathered(self.act_fn)",
        refuses="why_not_bare(_act, *silus)",
        fused=f"{result} gated_mlp(self, X, {patch!r})",
        helpers={"why_not_bare": why_not_bare, "gathered": gathered, "silus": stock_silus(), "gated_mlp": gated_mlp},
    )


def gated_mlp(mlp: Any, x: Tensor, patch: str) -> Any:
    gate, up, down = mlp.gate_proj, mlp.up_proj, mlp.down_proj
    if any_is_adapted(gate, up, down):
        if is_decoding(x) and (layers := read_for_decoding(x, gate, up)):
            return call_layer(down, decode_gated(x, layers))
        return _adapted_mlp(gate, up, down, x)
    if is_offered("linear_swiglu", x.device) and only_multiply(patch, gate, up):
        return call_layer(down, linear_swiglu(x, gate.weight, up.weight))
    return call_layer(down, ops.swiglu(*_as_saved(call_layer(gate, x), call_layer(up, x))))


def _adapted_mlp(gate_proj: Any, up_proj: Any, down_proj: Any, x: Tensor) -> Any:
    gate, up = project_together(x, gate_proj, up_proj) or (call_layer(gate_proj, x), call_layer(up_proj, x))
    gate, up = _as_saved(gate, up)
    output = project_gated(gate, up, down_proj)
    return call_layer(down_proj, ops.swiglu(gate, up)) if output is None else output


def _as_saved(gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """Stock saves the two only for the gate's gradient."""
    return (safe_to_save(gate), safe_to_save(up)) if is_grad_enabled() and not gate.requires_grad else (gate, up)


_OPS = "swiglu", "linear_swiglu"
PATCHES = [
    *per_family("text_mlp", partial(_fuse, "text_mlp"), parts=["mlp"], ops=_OPS, label="SwiGLU"),
    *per_family("vision_mlp", partial(_fuse, "vision_mlp"), parts=["vision_mlp"], ops=_OPS),
]
