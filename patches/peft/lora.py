"""LoRA without a copy of the input in fp32, or a pass for the scale or the sum.

This can go once PEFT leaves the input's cast to autocast, and has its matmuls add to the base layer's result.
"""

import sys
from collections.abc import Callable, Collection
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from accel._adapters import ActiveAdapter, Layer, fusible, project_adapted, readers
from accel._registry._op import matmul_dtype
from accel._splicing._bare import Bypassed, is_bare, is_bare_linear
from accel._splicing._recompute import as_in_forward
from accel._splicing._skipped import stepped_aside
from accel._splicing._splice import Splice, reroute, splice
from accel._support._log import NothingToPatch
from accel.patches.fingerprints import FINGERPRINTS
from accel.patches.transformers.matmul import call_layer

PLAIN, QUANTIZED = "peft.tuners.lora.layer", "peft.tuners.lora.bnb"
_DROPOUT, _IDENTITY = Bypassed(nn.Dropout), Bypassed(nn.Identity)
_ROWS_TO_DEQUANTIZE = 32  # for fewer, bitsandbytes multiplies by the packed weight
Reader = Callable[[Any, Tensor], Layer | None]


class _LeftToStock(Exception):
    """Why a layer cannot be read."""


def fuse(module: ModuleType) -> Callable[[], None]:
    return _fuse(module, "Linear", FINGERPRINTS["LoRA Linear.forward"], _read_plain)


def fuse_4bit(module: ModuleType) -> Callable[[], None]:
    if not hasattr(module, "Linear4bit"):
        raise NothingToPatch("this bitsandbytes has no 4-bit layer")
    reader = partial(_read_4bit, Bypassed(sys.modules["bitsandbytes"].nn.Linear4bit))
    return _fuse(module, "Linear4bit", FINGERPRINTS["LoRA Linear4bit.forward"], reader)


def _fuse(module: ModuleType, name: str, known: Collection[str], reader: Reader) -> Callable[[], None]:
    kind = getattr(module, name)
    splice(
        module,
        f"{name}.forward",
        fingerprint=known,
        guard="not args and not kwargs and (_layer := layer_to_fuse(self, x))",
        fused="return project_adapted(x, _layer)",
        helpers={"layer_to_fuse": partial(_layer_to_fuse, reader), "project_adapted": project_adapted},
    )
    readers[kind] = partial(_read_if_bare, Bypassed(kind), reader)

    def forget() -> None:
        readers.pop(kind, None)

    return forget


def _layer_to_fuse(reader: Reader, module: Any, x: Tensor) -> Layer | None:
    if is_dynamo_compiling():  # the compiler fuses stock's passes by itself
        return None
    layer = _read(reader, module, x)
    return layer if layer and layer.adapters and fusible(layer, x) else None


def _read_if_bare(stock: Bypassed, reader: Reader, module: Any, x: Tensor) -> Layer | None:
    return _read(reader, module, x) if is_bare(module, stock) else None


def _read(reader: Reader, module: Any, x: Tensor) -> Layer | None:
    try:
        return reader(module, x)
    except _LeftToStock as reason:
        stepped_aside("lora", str(reason), x.device)
        return None


def _read_plain(module: Any, x: Tensor) -> Layer | None:
    base = module.base_layer
    if not is_bare_linear(base):
        raise _LeftToStock(f"the base layer ({type(base).__name__}) is hooked, wrapped, quantised or no nn.Linear")
    adapters = _active_adapters(module, x, casts_input=True)
    return None if adapters is None else Layer(base.weight, base.bias, adapters)


def _read_4bit(stock: Bypassed, module: Any, x: Tensor) -> Layer | None:
    base = module.base_layer
    state = getattr(base.weight, "quant_state", None)
    if not is_bare(base, stock) or state is None or getattr(state, "packing_format_for_cpu", False):
        raise _LeftToStock("the 4-bit base layer is hooked, wrapped, sharded or packed for inference")
    # The base layer may choose its dtype in its first call.
    if not as_in_forward("compute_dtype", base, base.compute_type_is_set and base.compute_dtype == matmul_dtype(x)):
        raise _LeftToStock("bnb_4bit_compute_dtype is not the dtype of the adapters' matmuls")
    casts_its_bias = base.bias is not None and base.bias.requires_grad and base.bias.dtype != base.compute_dtype
    if as_in_forward("bias", base, casts_its_bias):
        raise _LeftToStock("in its first call, the 4-bit base layer changes the dtype of its trained bias")
    if not torch.is_grad_enabled() and x.shape[:-1].numel() < _ROWS_TO_DEQUANTIZE:
        return None
    adapters = _active_adapters(module, x, casts_input=not torch.is_autocast_enabled())
    return Layer(None, base.bias, adapters, partial(_dequantize, base, matmul_dtype(x))) if adapters else None


def _dequantize(base: Any, dtype: torch.dtype) -> Tensor:
    dequantize = sys.modules["bitsandbytes"].functional.dequantize_4bit
    weight: Tensor = dequantize(base.weight.data.view(-1, 1), base.weight.quant_state)
    return weight.to(dtype)


def _active_adapters(module: Any, x: Tensor, *, casts_input: bool) -> list[ActiveAdapter] | None:
    if module.disable_adapters or module.merged:
        return None if module.disable_adapters and module.merged else []  # stock would unmerge them
    adapters, dtype = [], x.dtype
    for name in module.active_adapters:
        if name not in module.lora_A:
            continue
        if name in module.lora_variant:
            raise _LeftToStock(f"{type(module.lora_variant[name]).__name__} is not fused")
        a, b, dropout, scale = module.lora_A[name], module.lora_B[name], module.lora_dropout[name], module.scaling[name]
        if not (is_bare_linear(a) and is_bare_linear(b) and is_bare(dropout, _DROPOUT, _IDENTITY)):
            raise _LeftToStock("a part of an adapter is hooked, wrapped or sharded on its own")
        p = dropout.p * dropout.training if isinstance(dropout, nn.Dropout) else 0.0
        if a.bias is not None or not isinstance(scale, int | float) or p >= 1 or getattr(dropout, "inplace", False):
            raise _LeftToStock("an adapter has a bias, a scale or a dropout of a kind that PEFT does not make")
        if casts_input and getattr(module, "cast_input_dtype_enabled", True):
            dtype = a.weight.dtype
        adapters.append(ActiveAdapter(a.weight, b.weight, b.bias, float(scale), float(p), dtype))
    return adapters


def _call_base(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return layer(x, *args, **kwargs) if args or kwargs else call_layer(layer, x)


def reroute_the_base(module: ModuleType) -> Splice:
    """For the calls that `fuse` leaves to stock."""
    return reroute(module, "Linear.forward", {"self.base_layer": _call_base})
