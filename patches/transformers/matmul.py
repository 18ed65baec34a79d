"""Matmuls where PyTorch's are slow and a backend offers a `linear`: in bf16, and of a few fp32 rows in inference.

This can go once, on every processor, PyTorch's bf16 matmul keeps up with its fp32 one, and that with the memory.
"""

from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from accel._splicing._bare import is_bare_linear, is_bare_sequence
from accel._splicing._splice import Splice, reroute
from accel.ops._linear import linear
from accel.ops._linear.matmul import is_few_fp32_rows, is_slow
from accel.patches.transformers.splicers import On


def call_layer(layer: Any, x: Tensor) -> Any:
    if is_slow(x):
        if is_bare_linear(layer):
            return linear(x, layer.weight, layer.bias)
        if is_bare_sequence(layer):
            for sublayer in layer:
                x = call_layer(sublayer, x)
            return x
    elif _is_in_eval(layer) and is_few_fp32_rows(x, layer.weight) and is_bare_linear(layer):
        return linear(x, layer.weight, layer.bias)
    return layer(x)


def _is_in_eval(layer: Any) -> bool:
    return type(layer) is nn.Linear and not layer.training


def _reroute(layers: str, name: str, module: ModuleType) -> Splice:
    return reroute(module, f"{name}.forward", dict.fromkeys(layers.split(), call_layer))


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
SPLICERS = [On(part, partial(_reroute, layers)) for part, layers in _LAYERS.items()]
