"""Projections with LoRA adapters in decoding, where the launches and the host take the time.

The base layers multiply as they would without adapters, so a quantised one runs its own kernels. One op then adds the
adapters of all the projections that share an input. The patch of PEFT says here how its layers are read.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, is_grad_enabled, nn

from accel import ops
from accel._internal import FLOATS, autocast, current, has_a_base, is_autocasting, note_run, trusted_base
from accel.ops._linear import linear_qkv, linear_swiglu
from accel.ops._lora_add import Term, lora_add, lora_add_swiglu
from accel.patches.transformers.generate.step import Step
from accel.patches.transformers.layers.matmul import call_layer, only_multiply
from accel.plugin import is_offered, is_plain, why_not_tolerated

_MOST_ROWS = 256  # by estimate: the kernels read the adapters once for every 16
NO_ADAPTER: Term = None, None, 0.0


class Adapted(NamedTuple):
    base: Any
    term: Term


step_readers: dict[object, Callable[[Any, Tensor], Adapted | None]] = {}
"""By the `forward` of an adapted layer. Each gives None unless a call would only add one term to the base's result."""


def is_decoding(x: Tensor) -> bool:
    if is_grad_enabled() or type(x) is not Tensor or not is_plain(x):
        return False
    shape = x.shape
    is_a_step = current(Step) is not None or (len(shape) == 3 and shape[1] == 1)
    is_few = x.dtype in FLOATS and x.numel() > 0 and shape[:-1].numel() <= _MOST_ROWS
    return is_a_step and is_few and is_offered("lora_linear", x.device)


def is_known_base(layer: Any) -> bool:
    """The bases are called before any adapter is read, so they must run no code that could tell."""
    kind = type(layer)
    return (kind is nn.Linear or trusted_base(kind, "reshape") is not None) and not why_not_tolerated(layer, "replay")


def read_for_decoding(x: Tensor, *modules: Any) -> list[Adapted] | None:
    """For an `x` that `is_decoding`. None if one of the modules has to be called."""
    layers = []
    for module in modules:
        if reader := step_readers.get(type(module).forward):
            layer = reader(module, x)
        else:
            layer = Adapted(module, NO_ADAPTER) if not has_a_base(module) and is_known_base(module) else None
        if layer is None:
            return None
        layers.append(layer)
    return layers


def decode_projections(x: Tensor, layers: Sequence[Adapted]) -> Sequence[Tensor]:
    """The result of one layer, or those of q, k and v."""
    (narrow,), (bases, terms) = autocast(x), zip(*layers, strict=True)
    results: Sequence[Tensor]
    if len(bases) == 3 and is_offered("linear_qkv", x.device) and only_multiply("generate", *bases):
        results = linear_qkv(narrow, *(base.weight for base in bases))
    else:
        results = _call_each(bases, x, narrow)
    return lora_add(narrow, results, terms, is_autocasting(x)) if _has_adapters(terms) else results


def decode_gated(x: Tensor, layers: Sequence[Adapted]) -> Tensor:
    """The SwiGLU of the two layers' results."""
    (narrow,), (bases, terms) = autocast(x), zip(*layers, strict=True)
    if _has_adapters(terms):
        return lora_add_swiglu(narrow, _call_each(bases, x, narrow), terms, is_autocasting(x))
    if is_offered("linear_swiglu", x.device) and only_multiply("text_mlp", *bases):
        return linear_swiglu(narrow, *(base.weight for base in bases))
    return ops.swiglu(*_call_each(bases, x, narrow))


def _has_adapters(terms: Sequence[Term]) -> bool:
    if all(term is NO_ADAPTER for term in terms):  # they are merged or disabled
        return False
    note_run("lora")
    return True


def _call_each(bases: Sequence[Any], x: Tensor, narrow: Tensor) -> list[Tensor]:
    """Plain layers share autocast's cast of x. A quantised one may take its result's dtype from x."""
    return [call_layer(base, narrow if narrow is x or _is_dense(base) else x) for base in bases]


def _is_dense(base: Any) -> bool:
    return type(base) is nn.Linear and type(base._parameters.get("weight")) is nn.Parameter
