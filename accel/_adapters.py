"""A model's linear layers with their LoRA adapters, for the fusions that go around them.

The patch of PEFT says here how its layers are read. Without it, no layer has adapters.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch import Tensor, distributed
from torch.compiler import is_dynamo_compiling

from accel._dispatch._composite import is_selectively_checkpointed
from accel._dispatch._conditions import is_plain, transform
from accel._dispatch._select import is_offered
from accel._guards._bare import why_not_dense, why_not_float, why_not_readable
from accel._guards._edits import safe_to_save
from accel._guards._gathering import gathered, is_partitioned, keeps_nothing_for_long
from accel._registry._casts import cast
from accel._registry._op import is_autocasting, matmul_dtype
from accel._report._record import note_refusal, note_run
from accel._report._refusal import Refusal
from accel.ops._dropout_mask import dropout_mask
from accel.ops._linear.matmul import is_slow
from accel.ops._lora import lora_linear
from accel.ops._lora.projections import Adapter, Projection, project_each, project_swiglu


def _cast(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Among ranks, a trained weight gets a node of its own even without a cast, which fixes its gradient's turn.

    DeepSpeed fills its buckets in the order in which gradients arrive. Where one node has those of several parameters,
    autograd orders them by what else is waiting, which depends on the batch. The ranks would then add unlike gradients.
    """
    if weight.dtype == dtype and weight.requires_grad and distributed.is_available() and distributed.is_initialized():
        return weight.view_as(weight)
    return cast(weight, dtype)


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
        return Adapter(_cast(self.a, dtype), _cast(self.b, dtype), mask, self.scale / (1 - self.dropout))


@dataclass(frozen=True)
class Layer:
    """All that a call of a linear layer would use."""

    weight: Tensor | None
    bias: Tensor | None
    adapters: Sequence[ActiveAdapter] = ()
    dequantize: Callable[[], Tensor] | None = None
    """Makes the weight where that is None, in the matmul's dtype. The output then has the input's."""

    def keeps(self, x: Tensor) -> bool:
        """Whether stock's backward keeps `x` itself, and not only what a cast or a dropout makes of it."""
        weights = [self.weight, *(each.a for each in self.adapters if not each.dropout)]
        return any(weight is not None and weight.requires_grad and weight.dtype == x.dtype for weight in weights)

    def drawn_for(self, x: Tensor) -> Projection:
        """`x` has the matmul's dtype."""
        weight, biases = self.weight, [] if self.bias is None else [self.bias]
        biases += [adapter.bias * adapter.scale for adapter in self.adapters if adapter.bias is not None]
        bias = _cast(sum(biases[1:], biases[0]), x.dtype) if biases else None
        weight = None if weight is None else _cast(weight, x.dtype)
        return Projection(weight, bias, [adapter.drawn_for(x, x.dtype) for adapter in self.adapters], self.dequantize)


readers: dict[type, Callable[[Any, Tensor], Layer | Refusal | None]] = {}
"""By the class of an adapted layer. Each gives a layer only if a call with that input would run only stock code."""


def any_is_adapted(*modules: Any) -> bool:
    return not is_dynamo_compiling() and bool(readers) and any(map(has_a_base, modules))


def has_a_base(module: Any) -> bool:
    return "base_layer" in getattr(module, "_modules", ())


def read(module: Any, x: Tensor) -> Layer | Refusal | None:
    """The module as a layer that may be gone around, given an input like `x`. None if there is no gain in that."""
    if reader := readers.get(type(module)):
        return reader(module, x)
    if has_a_base(module):
        kind = f"{type(module).__module__}.{type(module).__name__}"
        return Refusal("unsupported", kind, "is a kind of adapter layer that is not fused")
    module = lent(module)
    if isinstance(module, Refusal):
        return module
    return why_not_readable(module) or Layer(module.weight, module.bias)


def lent(module: Any) -> Any:
    """The layer, with whole weights under ZeRO-3. Or a refusal, where a fusion would end up holding the whole model."""
    if not is_partitioned(module):
        return module
    if keeps_nothing_for_long():
        return gathered(module)
    return Refusal("sharded", "a layer outside gradient checkpointing", "would stay gathered until the backward")


def is_fusible(layer: Layer | Refusal | None, x: Tensor) -> TypeGuard[Layer]:
    """Whether what `read` gave can take the fused path, with all its matmuls in one dtype. If not, it notes why."""
    if layer is None or not (x.numel() and is_offered("lora_linear", x.device)):
        return False
    if isinstance(layer, Refusal):
        note_refusal("lora", layer, x.device)
        return False
    refusal = transform() or _why_not_the_input(x) or _why_not_the_weights(layer, x)
    return not note_refusal("lora", refusal or why_no_masks(layer, x, matmul_dtype(x)), x.device)


def _why_not_the_input(x: Tensor) -> Refusal | None:
    if is_selectively_checkpointed():
        return Refusal("unsupported", "selective checkpointing", "is active")
    if refusal := why_not_dense("the input", x):
        return refusal
    if x.is_inference() and torch.is_grad_enabled():
        return Refusal("unsupported", "the input", "was made in inference mode, so it cannot be saved")
    if x.dtype != matmul_dtype(x) and is_slow(x):
        return Refusal("dtype", "this CPU's bf16 matmul", "would round sums that PEFT keeps in the dtype of the input")
    return why_not_float("the input", x)


def _why_not_the_weights(layer: Layer, x: Tensor) -> Refusal | None:
    of_adapters = [t for each in layer.adapters for t in (each.a, each.b, each.bias) if t is not None]
    of_the_base = [t for t in (layer.weight, layer.bias) if t is not None]
    for subject, tensors in [("the base layer", of_the_base), ("an adapter", of_adapters)]:
        for tensor in tensors:
            if tensor.device != x.device:
                return Refusal("sharded", subject, "is not on the same device as its input")
            if refusal := why_not_float(subject, tensor):
                return refusal
            if tensor.dtype != x.dtype and not is_autocasting(x):
                return unlike_its_input(subject)
    if layer.dequantize and x.dtype not in (torch.float32, matmul_dtype(x)):
        return Refusal("dtype", "the input", "has a different 16-bit dtype from autocast, so PEFT may sum in fp32")
    return None


def unlike_its_input(subject: str) -> Refusal:
    # Most of the gain is in what the backward saves and computes.
    if not torch.is_grad_enabled():
        return Refusal("no gain", subject, "has a different dtype from its input in inference, which costs little")
    return Refusal("dtype", subject, "has a different dtype from its input, and autocast is off")


def why_no_masks(layer: Layer, x: Tensor, dtype: torch.dtype) -> Refusal | None:
    """For `x` in `dtype`. A dropout's mask depends on the layout and the dtype of what is dropped."""
    dropped = {adapter.dropout_dtype for adapter in layer.adapters if adapter.dropout}
    if dropped and not x.is_contiguous():
        return Refusal("unsupported", "the input of a dropout", "is not contiguous")
    if not dropped <= {torch.float32, dtype}:
        return Refusal(
            "dtype", "the input of a dropout", "is cast to a dtype that is neither fp32 nor that of the matmul"
        )
    return None


def as_saved_by(x: Tensor, dtype: torch.dtype, layers: Sequence[Layer]) -> Tensor:
    """`x` in `dtype`, for a fusion of the layers to save. Its owner may change it wherever stock allows that."""
    if x.dtype != dtype or not torch.is_grad_enabled() or any(layer.keeps(x) for layer in layers):
        return x.to(dtype)
    return safe_to_save(x)


def project_adapted(x: Tensor, layer: Layer) -> Tensor:
    """For a layer that `is_fusible`."""
    narrow = as_saved_by(x, matmul_dtype(x), [layer])
    weight, bias, adapters, _ = projection = layer.drawn_for(narrow)
    if weight is not None and len(adapters) == 1:
        return lora_linear(narrow, weight, bias, *adapters[0])
    output = project_each(narrow, [projection])[0]
    return output.to(x.dtype) if layer.dequantize else output


def _read_together(x: Tensor, modules: Sequence[Any]) -> list[Layer] | None:
    # A wider input's gradients are summed in that wider dtype.
    if not (any_is_adapted(*modules) and isinstance(x, Tensor) and x.dtype == matmul_dtype(x)):
        return None
    layers = []
    for module in modules:
        if not is_fusible(layer := read(module, x), x):
            return None  # at once, since ZeRO-3 would gather the rest in vain
        layers.append(layer)
    if not any(layer.adapters for layer in layers):
        return None
    note_run("lora")  # which the layers' own splice cannot, since they are gone around
    return layers


def project_together(x: Tensor, *modules: Any) -> Sequence[Tensor] | None:
    """What each module gives for `x`, with one gradient of it. None if they have no adapters, or have to be called."""
    layers = _read_together(x, modules)
    if not layers:
        return None
    return project_each(as_saved_by(x, x.dtype, layers), [layer.drawn_for(x) for layer in layers])


def project_gated(gate: Tensor, up: Tensor, module: Any) -> Tensor | None:
    """Likewise `module(swiglu(gate, up))`."""
    alike = (gate.shape, gate.dtype) == (up.shape, up.dtype) and is_plain(up) and up.is_contiguous()
    layers = _read_together(gate, [module]) if alike else None
    return project_swiglu(gate, up, layers[0].drawn_for(gate)) if layers else None
