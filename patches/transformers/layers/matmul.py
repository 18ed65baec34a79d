"""Matmuls where PyTorch's are slow and a backend offers a `linear`: in bf16, and of a few fp32 rows in inference.

A layer also takes the cast of its weight from here, where `generate` keeps one. The rest can go once, on every
processor, PyTorch's bf16 matmul keeps up with its fp32 one, and that with the memory.
"""

from typing import Any

from torch import Tensor, nn
from torch._C import _nn

from accel._internal import KeptCasts, autocast, current, is_autocasting, kept_cast, matmul_dtype, why_not_readable
from accel.ops._linear import linear
from accel.ops._linear.matmul import is_few_fp32_rows, is_slow
from accel.patches.transformers.modeling import Modeling, per_family
from accel.plugin import Bypassed, is_bare, note_refusal, reroute

_SEQUENTIAL = Bypassed(nn.Sequential)


def call_layer(layer: Any, x: Tensor) -> Any:
    if is_slow(x):
        if _is_readable("linear", layer):
            return linear(x, layer.weight, layer.bias)
        if is_bare(layer, _SEQUENTIAL):
            for sublayer in layer:
                x = call_layer(sublayer, x)
            return x
    elif type(layer) is nn.Linear and not layer.training:
        weight = layer._parameters.get("weight")  # which ZeRO-3 would gather if it were read as an attribute
        if weight is not None and is_few_fp32_rows(x, weight) and _is_readable("linear", layer):
            return linear(x, weight, layer.bias)
    if _has_a_kept_cast(layer, x) and _is_readable("decode_casts", layer):
        return _nn.linear(*autocast(x, layer.weight, layer.bias))
    return layer(x)


def _has_a_kept_cast(layer: Any, x: Tensor) -> bool:
    if current(KeptCasts) is None or type(layer) is not nn.Linear or not is_autocasting(x):
        return False
    return kept_cast(layer._parameters.get("weight"), matmul_dtype(x)) is not None


def _is_readable(patch: str, layer: Any) -> bool:
    """Layers of other classes, such as adapters, have kernels of their own, so calling those is no fallback."""
    refusal = why_not_readable(layer)
    if refusal and type(layer) is nn.Linear:
        note_refusal(patch, refusal)
    return refusal is None


def only_multiply(patch: str, *layers: Any) -> bool:
    """Whether each of the layers would only multiply by its weight."""
    return all([_is_readable(patch, each) and each.bias is None for each in layers])  # noqa: C419  (for Dynamo)


def _reroute(model: Modeling, part: str) -> None:
    reroute(model.module, model.forward(part), dict.fromkeys(_LAYERS[part].split(), call_layer))


_GATED = "self.gate_proj self.up_proj self.down_proj"
_LAYERS = {  # by part, in one family or another
    "attention": "self.q_proj self.k_proj self.v_proj self.o_proj",
    "delta_net": "self.in_proj_qkv self.in_proj_z self.in_proj_a self.in_proj_b self.out_proj",
    "mlp": _GATED,
    "vision_attention": "self.qkv self.proj",
    "vision_mlp": f"self.linear_fc1 self.linear_fc2 self.fc1 self.fc2 {_GATED}",
    "merger": "self.linear_fc1 self.linear_fc2 self.mlp layer",
    "head": "self.lm_head",
}
PATCHES = [*per_family("linear", _reroute, parts=_LAYERS, ops=("linear",), label="matmuls")]
