"""A model's linear layers with their LoRA adapters, for the fusions that go around them.

The patch of PEFT says here how its layers are read. Without it, no layer has adapters.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from accel._dispatch._composite import is_selectively_checkpointed
from accel._dispatch._context import is_plain, transform
from accel._dispatch._select import is_offered
from accel._registry._op import FLOATS, is_autocasting, matmul_dtype
from accel._splicing._bare import is_bare_linear
from accel._splicing._skipped import stepped_aside
from accel.ops._dropout_mask import dropout_mask
from accel.ops._linear.matmul import is_slow
from accel.ops._lora import lora_linear
from accel.ops._lora.projections import Adapter, Projection, project_each, project_swiglu


@dataclass(frozen=True)
class ActiveAdapter:
    a: Tensor
    b: Tensor
    bias: Tensor | None
    scale: float
    dropout: float
    """Zero outside training."""
    dropout_dtype: torch.dtype

    def drawn_for(self, x: Tensor, dtype: torch.dtype) -> Adapter:
        """In `dtype`, and with the mask that stock would draw now."""
        mask = dropout_mask(x, self.dropout, self.dropout_dtype == torch.float32) if self.dropout else None
        return Adapter(self.a.to(dtype), self.b.to(dtype), mask, self.scale / (1 - self.dropout))


@dataclass(frozen=True)
class Layer:
    """All that a call of a linear layer would use."""

    weight: Tensor | None
    bias: Tensor | None
    adapters: Sequence[ActiveAdapter] = ()
    dequantize: Callable[[], Tensor] | None = None
    """Makes the weight where that is None, in the matmul's dtype. The output then has the input's."""

    def drawn_for(self, x: Tensor) -> Projection:
        """`x` has the matmul's dtype."""
        weight, biases = self.weight, [] if self.bias is None else [self.bias]
        biases += [adapter.bias * adapter.scale for adapter in self.adapters if adapter.bias is not None]
        bias = sum(biases[1:], biases[0]).to(x.dtype) if biases else None
        adapters = [adapter.drawn_for(x, x.dtype) for adapter in self.adapters]
        return Projection(None if weight is None else weight.to(x.dtype), bias, adapters, self.dequantize)


readers: dict[type, Callable[[Any, Tensor], Layer | None]] = {}
"""By the class of an adapted layer. Each gives None unless a call with that input would run only stock code."""


def any_is_adapted(*modules: Any) -> bool:
    return not is_dynamo_compiling() and bool(readers) and any(map(has_a_base, modules))


def has_a_base(module: Any) -> bool:
    return "base_layer" in getattr(module, "_modules", ())


def read(module: Any, x: Tensor) -> Layer | None:
    """The module as a layer that may be gone around, given an input like `x`."""
    if reader := readers.get(type(module)):
        return reader(module, x)
    if has_a_base(module):
        kind = type(module)
        stepped_aside("lora", f"{kind.__module__}.{kind.__name__} is not fused", x.device)
    return Layer(module.weight, module.bias) if is_bare_linear(module) else None


def fusible(layer: Layer, x: Tensor) -> bool:
    """Whether all of the layer's matmuls would run in one dtype, and it can take the fused path."""
    if not (x.numel() and is_offered("lora_linear", x.device)):
        return False
    if reason := transform() or _why_not_the_input(x) or _why_not_the_weights(layer, x):
        return stepped_aside("lora", reason, x.device)
    return can_draw_masks(layer, x, matmul_dtype(x))


def _why_not_the_input(x: Tensor) -> str | None:
    if is_selectively_checkpointed():
        return "selective checkpointing is active"
    if not (is_plain(x) and x.dtype in FLOATS):
        return "the input is sharded, or is not fp32, bf16 or fp16"
    if x.is_inference() and torch.is_grad_enabled():
        return "the input was made in inference mode, so it cannot be saved"
    if x.dtype != matmul_dtype(x) and is_slow(x):
        return "stock's sums are in the input's dtype, and this processor's bf16 matmul would round them once more"
    return None


def _why_not_the_weights(layer: Layer, x: Tensor) -> str | None:
    own = [layer.weight, layer.bias, *(t for each in layer.adapters for t in (each.a, each.b, each.bias))]
    tensors = [t for t in own if t is not None]
    if not all(t.dtype in FLOATS and t.device == x.device for t in tensors):
        return "a weight is on another device, or is not fp32, bf16 or fp16"
    if not is_autocasting(x) and any(t.dtype != x.dtype for t in tensors):
        return "outside autocast, the adapters compute in a dtype of their own"
    if layer.dequantize and x.dtype not in (torch.float32, matmul_dtype(x)):
        return "the input and autocast have two 16-bit dtypes, whose sum PEFT may leave in fp32"
    return None


def can_draw_masks(layer: Layer, x: Tensor, dtype: torch.dtype) -> bool:
    """For `x` in `dtype`. A mask depends on the layout and the dtype of what is dropped."""
    dropped = {adapter.dropout_dtype for adapter in layer.adapters if adapter.dropout}
    if not dropped or (x.is_contiguous() and dropped <= {torch.float32, dtype}):
        return True
    return stepped_aside("lora", "the input of a dropout is not contiguous, or is cast to a third dtype", x.device)


def project_adapted(x: Tensor, layer: Layer) -> Tensor:
    """For a layer that is `fusible`."""
    narrow = x.to(matmul_dtype(x))
    weight, bias, adapters, _ = projection = layer.drawn_for(narrow)
    if weight is not None and len(adapters) == 1:
        return lora_linear(narrow, weight, bias, *adapters[0])
    output = project_each(narrow, [projection])[0]
    return output.to(x.dtype) if layer.dequantize else output


def _read_together(x: Tensor, modules: Sequence[Any]) -> list[Layer] | None:
    # A wider input's gradients are summed in that wider dtype.
    if not (any_is_adapted(*modules) and isinstance(x, Tensor) and x.dtype == matmul_dtype(x)):
        return None
    layers = [layer for module in modules if (layer := read(module, x)) and fusible(layer, x)]
    return layers if len(layers) == len(modules) and any(layer.adapters for layer in layers) else None


def project_together(x: Tensor, *modules: Any) -> Sequence[Tensor] | None:
    """What each module gives for `x`, with one gradient of it. None if they have no adapters, or have to be called."""
    layers = _read_together(x, modules)
    return project_each(x, [layer.drawn_for(x) for layer in layers]) if layers else None


def project_gated(gate: Tensor, up: Tensor, module: Any) -> Tensor | None:
    """Likewise `module(swiglu(gate, up))`."""
    alike = (gate.shape, gate.dtype) == (up.shape, up.dtype) and is_plain(up) and up.is_contiguous()
    layers = _read_together(gate, [module]) if alike else None
    return project_swiglu(gate, up, layers[0].drawn_for(gate)) if layers else None
