"""bf16 products on a device where PyTorch's are slow, which a backend shows by offering a `linear`.

This can go once PyTorch's bf16 matmul keeps up with its fp32 one on every processor.
"""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from accel._choice import is_offered
from accel._op import is_autocasting
from accel._splice import Splice, reroute
from accel.ops._linear import linear
from accel.patches.callees import is_bare_linear, is_stock_sdpa
from accel.patches.families import Family


def _is_slow(x: Tensor) -> bool:
    if not is_offered("linear", x.device):
        return False
    return (torch.get_autocast_dtype(x.device.type) if is_autocasting(x) else x.dtype) == torch.bfloat16


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return linear(x, weight, bias) if _is_slow(x) else functional.linear(x, weight, bias)


def _project(layer: Any, x: Tensor) -> Any:
    return linear(x, layer.weight, layer.bias) if _is_slow(x) and is_bare_linear(layer) else layer(x)


def _attend(interface: Any, module: Any, q: Tensor, k: Tensor, v: Tensor, *args: Any, **options: Any) -> Any:
    """The products inside attention are just as slow, so there it runs in fp32."""
    if not (_is_slow(q) and is_stock_sdpa(interface, options) and q.dtype == k.dtype == v.dtype == torch.bfloat16):
        return interface(module, q, k, v, *args, **options)
    mask = args[0] if args else options.get("attention_mask")
    if mask is not None and mask.dtype != torch.bool:
        return interface(module, q, k, v, *args, **options)
    result, weights = interface(module, q.float(), k.float(), v.float(), *args, **options)
    return result.to(q.dtype), weights


def _reroute(path: str, layers: str, family: Family, module: ModuleType) -> Splice:
    helpers: dict[str, Callable[..., Any]] = {f"self.{layer}": _project for layer in layers.split()}
    return reroute(module, f"{path.format(family)}.forward", helpers | {"attention_interface": _attend})


SPLICERS = [
    partial(_reroute, "{.text}Attention", "q_proj k_proj v_proj o_proj"),
    partial(_reroute, "{.text}MLP", "gate_proj up_proj down_proj"),
    partial(_reroute, "{.vision}Attention", "qkv proj"),
    partial(_reroute, "{.vision}MLP", "linear_fc1 linear_fc2"),
    partial(_reroute, "{.vision}PatchMerger", "linear_fc1 linear_fc2"),
    partial(_reroute, "{.head}", "lm_head"),
]
