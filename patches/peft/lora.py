"""LoRA without a copy of the input in fp32, or a pass for the scale or the sum.

This can go once PEFT leaves the input's cast to autocast, and has its matmuls add to the base layer's result.
"""

import contextlib
import sys
from collections.abc import Callable, Collection
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from accel._internal import (
    FLOATS,
    ActiveAdapter,
    Layer,
    Status,
    as_in_forward,
    assign,
    is_autocasting,
    is_fusible,
    is_partitioned,
    lent,
    matmul_dtype,
    project_adapted,
    readers,
    unlike_its_input,
    why_not_readable,
)
from accel.patches.fingerprints import FINGERPRINTS
from accel.patches.transformers.layers.adapted import (
    NO_ADAPTER,
    Adapted,
    decode_projections,
    is_decoding,
    is_known_base,
    step_readers,
)
from accel.patches.transformers.layers.matmul import call_layer
from accel.plugin import (
    Bypassed,
    Patch,
    Refusal,
    Unavailable,
    is_plain,
    note_refusal,
    reroute,
    rewrite,
    splice,
    why_not_bare,
)

_PLAIN, _QUANTIZED = "peft.tuners.lora.layer", "peft.tuners.lora.bnb"
_DROPOUT, _IDENTITY = Bypassed(nn.Dropout), Bypassed(nn.Identity)
_ROWS_TO_DEQUANTIZE = 32  # for fewer, bitsandbytes multiplies by the packed weight
_UNFUSED = "Embedding", "_ConvNd", "MultiheadAttention", "ParamWrapper"
Reader = Callable[[Any, Tensor], Layer | Refusal | None]
StepReader = Callable[[Any, Tensor], Adapted | None]


def _fuse_plain(module: ModuleType) -> None:
    _fuse(module, "Linear", FINGERPRINTS["LoRA Linear.forward"], _read_plain)
    _list_the_others(module)


def _fuse_4bit(module: ModuleType) -> None:
    if not hasattr(module, "Linear4bit"):
        raise Unavailable(Refusal("absent", "this bitsandbytes", "has no 4-bit layer"))
    reader = partial(_read_4bit, Bypassed(sys.modules["bitsandbytes"].nn.Linear4bit))
    _fuse(module, "Linear4bit", FINGERPRINTS["LoRA Linear4bit.forward"], reader)


def _fuse_8bit(module: ModuleType) -> None:
    if not hasattr(module, "Linear8bitLt"):
        raise Unavailable(Refusal("absent", "this bitsandbytes", "has no 8-bit layer"))
    _fuse(module, "Linear8bitLt", FINGERPRINTS["LoRA Linear8bitLt.forward"], _read_8bit)


def _fuse(module: ModuleType, name: str, known: Collection[str], reader: Reader) -> None:
    kind, step_reader = getattr(module, name), partial(_read_for_decoding, module.__name__ == _QUANTIZED)
    splice(
        module,
        f"{name}.forward",
        fingerprint=known,
        guard="_layer := layer_to_fuse(self, x, args, kwargs)",
        fused="return project(x, _layer)",
        helpers={"layer_to_fuse": partial(_layer_to_fuse, reader, step_reader), "project": _project},
    )
    stock = Bypassed(kind)
    assign(readers, kind, partial(_read, reader, stock))
    assign(step_readers, kind.forward, lambda layer, x: None if why_not_bare(layer, stock) else step_reader(layer, x))


def _project(x: Tensor, layer: Layer | Adapted) -> Tensor:
    return project_adapted(x, layer) if isinstance(layer, Layer) else decode_projections(x, [layer])[0]


def _layer_to_fuse(
    reader: Reader, step_reader: StepReader, module: Any, x: Tensor, args: object, kwargs: object
) -> Layer | Adapted | None:
    if is_dynamo_compiling():
        note_refusal(
            "lora",
            Refusal("compiling", "the compiler", "is tracing the layer, so accel leaves PEFT's code for it to fuse"),
        )
        return None
    if args or kwargs:
        note_refusal(
            "lora", Refusal("unsupported", "the call", "to a LoRA layer has extra arguments, such as adapter_names")
        )
        return None
    if is_decoding(x) and (adapted := step_reader(module, x)):
        return None if adapted.term is NO_ADAPTER else adapted
    layer = _read(reader, None, module, x)
    if isinstance(layer, Layer) and not layer.adapters:
        return None
    return layer if is_fusible(layer, x) else None


def _read(reader: Reader, stock: Bypassed | None, module: Any, x: Tensor) -> Layer | Refusal | None:
    """`stock` is the layer's class, if the layer itself is gone around too."""
    if is_partitioned(module):
        if module.disable_adapters or module.merged:  # as for a reference model, whose weights are then gathered once
            return None
        if not is_autocasting(x) and any(weight.dtype != x.dtype for weight in module.lora_A.parameters()):
            return unlike_its_input("an adapter")  # before the base layer is gathered in vain
        if isinstance(module := lent(module), Refusal):
            return module
    return (stock and why_not_bare(module, stock)) or reader(module, x)


def _read_for_decoding(is_quantized: bool, module: Any, x: Tensor) -> Adapted | None:
    """All else takes the path of training, which says why if it falls back too."""
    adapters = _active_adapters(module, x, casts_input=not (is_quantized and torch.is_autocast_enabled()))
    base = module._modules.get("base_layer")
    if not isinstance(adapters, list) or len(adapters) > 1 or not is_known_base(base):
        return None
    if not adapters:
        return Adapted(base, NO_ADAPTER)
    (adapter,) = adapters
    a, b = adapter.a, adapter.b
    if adapter.dropout or adapter.bias is not None or a.dtype != b.dtype or a.dtype not in FLOATS:
        return None
    if not (a.device == b.device == x.device and is_plain(a) and is_plain(b)):
        return None
    if is_autocasting(x):  # where PEFT sums two 16-bit dtypes in fp32, over a quantised base
        fits = not is_quantized or x.dtype in (torch.float32, matmul_dtype(x))
    else:
        fits = adapter.dropout_dtype == a.dtype
    return Adapted(base, (a, b, adapter.scale)) if fits else None


def _read_plain(module: Any, x: Tensor) -> Layer | Refusal | None:
    base = module.base_layer
    adapters = _active_adapters(module, x, casts_input=True)  # first, since ZeRO-3 gathers the base when it is read
    if not isinstance(adapters, list):
        return adapters
    return why_not_readable(base) or Layer(base.weight, base.bias, adapters)


def _read_4bit(stock: Bypassed, module: Any, x: Tensor) -> Layer | Refusal | None:
    base = module.base_layer
    if refusal := why_not_bare(base, stock) or _why_not_dequantized(base, x):
        return refusal
    if not torch.is_grad_enabled() and x.shape[:-1].numel() < _ROWS_TO_DEQUANTIZE:
        return None
    adapters = _active_adapters(module, x, casts_input=not torch.is_autocast_enabled())
    if not isinstance(adapters, list):
        return adapters
    return Layer(None, base.bias, adapters, partial(_dequantize, base, matmul_dtype(x))) if adapters else None


def _read_8bit(module: Any, x: Tensor) -> Refusal | None:
    if module.disable_adapters or module.merged:
        return None
    return Refusal("quantised", f"{_QUANTIZED}.Linear8bitLt", "is fused only during decoding")


def _why_not_dequantized(base: Any, x: Tensor) -> Refusal | None:
    state = getattr(base.weight, "quant_state", None)
    if state is None:
        return Refusal("sharded", "the 4-bit weight", "has no quant_state, as happens when it is sharded")
    if getattr(state, "packing_format_for_cpu", False):
        return Refusal("quantised", "the 4-bit weight", "has been repacked by bitsandbytes for inference on the CPU")
    # The base layer may choose its dtype in its first call.
    if not as_in_forward("compute_dtype", base, base.compute_type_is_set and base.compute_dtype == matmul_dtype(x)):
        return Refusal(
            "dtype",
            "bnb_4bit_compute_dtype",
            "differs from the dtype in which the adapters compute (set it to that dtype)",
        )
    casts_its_bias = base.bias is not None and base.bias.requires_grad and base.bias.dtype != base.compute_dtype
    if as_in_forward("bias", base, casts_its_bias):
        return Refusal("dtype", "the 4-bit base layer", "casts its trainable bias to another dtype in its first call")
    return None


def _dequantize(base: Any, dtype: torch.dtype) -> Tensor:
    dequantize = sys.modules["bitsandbytes"].functional.dequantize_4bit
    weight: Tensor = dequantize(base.weight.data.view(-1, 1), base.weight.quant_state)
    return weight.to(dtype)


def _active_adapters(module: Any, x: Tensor, *, casts_input: bool) -> list[ActiveAdapter] | Refusal | None:
    if module.disable_adapters or module.merged:
        return None if module.disable_adapters and module.merged else []  # stock would unmerge them
    adapters, dtype = [], x.dtype
    for name in module.active_adapters:
        if name not in module.lora_A:
            continue
        if name in module.lora_variant:
            return Refusal("unsupported", type(module.lora_variant[name]).__name__, "is not fused")
        a, b, dropout, scale = module.lora_A[name], module.lora_B[name], module.lora_dropout[name], module.scaling[name]
        if refusal := why_not_readable(a) or why_not_readable(b) or why_not_bare(dropout, _DROPOUT, _IDENTITY):
            return refusal
        p = dropout.p * dropout.training if isinstance(dropout, nn.Dropout) else 0.0
        if a.bias is not None or not isinstance(scale, int | float) or p >= 1 or getattr(dropout, "inplace", False):
            return Refusal(
                "unsupported",
                "an adapter",
                "has a bias in lora_A, a scaling that is not a number, or a dropout that is in-place or has p=1",
            )
        if casts_input and getattr(module, "cast_input_dtype_enabled", True):
            dtype = a.weight.dtype
        adapters.append(ActiveAdapter(a.weight, b.weight, b.bias, float(scale), float(p), dtype))
    return adapters


def _note_unfused(subject: str, layer: Any) -> None:
    if not (layer.disable_adapters or layer.merged):
        note_refusal("lora", Refusal("unsupported", subject, "is not fused"))


def _list_the_others(module: ModuleType) -> None:
    """So that `status()` names the adapted layers that always run stock."""
    for name in filter(partial(hasattr, module), _UNFUSED):
        helpers = {"note_unfused": partial(_note_unfused, f"{module.__name__}.{name}")}
        with contextlib.suppress(Unavailable):  # no result depends on it
            rewrite(module, f"{name}.forward", template="note_unfused(self)\n...", helpers=helpers)


def _call_base(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return layer(x, *args, **kwargs) if args or kwargs else call_layer(layer, x)


def _reroute_the_base(module: ModuleType) -> None:
    """For the calls that are left to stock."""
    reroute(module, "Linear.forward", {"self.base_layer": _call_base})


def _advice(status: Status) -> str:
    if any((f.name, f.cause, f.subject) == ("lora", "dtype", "an adapter") for f in status.fallbacks):
        return (
            "To fuse LoRA, train under autocast (for example, with a trainer's bf16=True and without DeepSpeed), or "
            "cast the adapters to the model's dtype."
        )
    return ""


_OPS = "lora_linear", "dropout_mask", "lora_down", "lora_down_grad", "lora_add", "lora_add_swiglu", "lora_add_qkv"
PATCHES = [
    Patch("lora", _PLAIN, _fuse_plain, ops=_OPS, label="LoRA", advice=_advice),
    Patch("lora", _QUANTIZED, _fuse_4bit, ops=_OPS),
    Patch("lora", _QUANTIZED, _fuse_8bit, ops=_OPS),
    Patch("linear", _PLAIN, _reroute_the_base, ops=("linear",)),
]
