"""Quantised layers and weights: which are trusted, what their settings rule out, and where they keep their state.

Their own kernels run. Most are custom ops, whose inside no dispatch mode sees, so these guards decide alone.
"""

import enum
import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch
from torch import nn

from accel._internal import PLAIN_TYPES, package_of, stock_code
from accel.patches.libraries import TOKEN_BY_TOKEN, named
from accel.plugin import Refusal, trust

# Two of the policies, and "fewer tokens": some of a batch's tokens are left out, such as padding or finished rows.
# A layer that takes a maximum over the batch rules out only that. Tokens that repeat do not change a maximum.
Need = Literal["replay", "reshape", "fewer tokens"]
Limits = dict[Need, Refusal]
# An 8-bit layer writes these in each call, before it reads them.
SCRATCH = frozenset({"idx", "is_training"})
_LIBRARIES = ("bitsandbytes", "torchao", "compressed_tensors")
_TORCHAO_WEIGHTS = "Int8Tensor Float8Tensor Int4Tensor Int4TilePackedTo4dTensor IntxUnpackedToInt8Tensor"
_WITHOUT_STATE = (*PLAIN_TYPES, type(None))
_PACKED_STATES = ("compressed", "decompressed")  # before those, compressed-tensors rounds the weight in each call


def declare() -> None:
    trust(
        *named("bitsandbytes.nn", "Linear4bit Params4bit Linear8bitLt Int8Params"),
        "peft.tuners.lora.bnb:Linear8bitLt",
        "peft.tuners.lora.torchao:TorchaoLoraLinear",
        *named("transformers.integrations.finegrained_fp8", "FP8Linear FP8Experts"),
        "transformers.integrations.compressed_tensors:CompressedTensorsFP8Linear",
        *named("torchao.quantization", _TORCHAO_WEIGHTS),
        under=TOKEN_BY_TOKEN,
    )


def why_not_its_settings(module: nn.Module, need: Need) -> Refusal | None:
    """For a module whose class and weights are trusted."""
    kind: type = type(module)
    if (of_the_class := _limits_for(kind)) and (refusal := of_the_class(module).get(need)):
        return refusal
    if "quantization_scheme" in vars(module) and (refusal := _compressed_tensors(module).get(need)):
        return refusal
    for weight in stored(module._parameters).values():
        if type(weight) not in _WITHOUT_STATE:
            weight = getattr(weight, "_local_tensor", weight)  # in a DTensor
            if package_of(type(weight)) == "torchao" and (refusal := _torchao(module, weight).get(need)):
                return refusal
    return None


def stored(table: Any) -> Any:
    """A module's parameters, buffers or submodules as a dict. compressed-tensors keeps one behind a slow mapping."""
    return table if type(table) is dict else getattr(table, "offloaded_values", table)


def holders_of_state(modules: Iterable[nn.Module]) -> list[object]:
    """The objects whose attributes a quantised layer reads, besides its own: scales, packed values and settings."""
    found: dict[int, object] = {}
    values: list[Any] = []
    for module in modules:
        values += module._parameters, module._buffers  # which compressed-tensors replaces by objects of its own
        weights = [each for each in stored(module._parameters).values() if type(each) not in _WITHOUT_STATE]
        if weights or "quantization_scheme" in vars(module):
            found |= {id(weight): weight for weight in weights}
            values += [value for holder in (module, *weights) for value in vars(holder).values()]
    for value in values:  # which grows
        kind: type = type(value)
        if _holds_state(kind) and id(value) not in found and hasattr(value, "__dict__"):
            found[id(value)] = value
            values += vars(value).values()
    return list(found.values())


@functools.lru_cache(maxsize=256)
def _holds_state(kind: type) -> bool:
    return package_of(kind) in _LIBRARIES and not issubclass(kind, nn.Module | enum.Enum)


def _refusal(subject: str, predicate: str) -> Refusal:
    return Refusal("quantised", subject, predicate)


def _bitsandbytes(layer: Any) -> Limits:
    if "bitsandbytes._ops" not in sys.modules:
        return {
            "replay": _refusal(
                "bitsandbytes", "is older than 0.46, so PyTorch cannot see its kernels (upgrade bitsandbytes)"
            )
        }
    if layer.weight.device.type not in ("cpu", "cuda"):
        return {"replay": _refusal("bitsandbytes", "is known to avoid host-device syncs only on CUDA and the CPU")}
    if getattr(getattr(layer.weight, "quant_state", None), "packing_format_for_cpu", False):
        return {
            "replay": _refusal("bitsandbytes' AVX-512 kernel", "reads its quantisation table on the host in every call")
        }
    return {}


def _bitsandbytes_8bit(layer: Any) -> Limits:
    if layer.state.has_fp16_weights:
        subject = "llm_int8_has_fp16_weight"
        return {
            "replay": _refusal(subject, "lets any call quantise the weights again (set it to False)"),
            "reshape": _refusal(
                subject, "makes bitsandbytes quantise the weight gradients over the whole batch (set it to False)"
            ),
        }
    if layer.state.threshold > 0:
        subject, remedy = "llm_int8_threshold", "set it to 0, or load the model in 4 bits"
        return {
            "replay": _refusal(subject, f"is above 0, which causes a host-device sync in every layer ({remedy})"),
            "fewer tokens": _refusal(
                subject, f"is above 0, so each token's result depends on all other tokens, padding included ({remedy})"
            ),
        }
    return _bitsandbytes(layer)


def _adapted_bitsandbytes(layer: Any) -> Limits:
    if vars(layer).get("lora_variant") and layer.get_base_layer().weight.is_cpu:
        return {"replay": _refusal("DoRA", "makes PEFT replace the bitsandbytes weight in every call on the CPU")}
    return {}


def _fp8_linear(layer: Any) -> Limits:
    """Its kernels scale each token apart, or all by a stored scale."""
    if "synchronize" in stock_code(type(layer).forward).co_names:
        return {
            "replay": _refusal(
                "FP8Linear", "has a host-device sync in this release of transformers (upgrade transformers)"
            )
        }
    return {}


def _fp8_experts(layer: Any) -> Limits:
    chosen = getattr(getattr(layer, "config", None), "_experts_implementation", None) or "eager"
    if chosen in ("auto", "batched_mm", "grouped_mm", "deepgemm"):
        return {}
    predicate = f"is {chosen!r}, which causes a host-device sync in FP8 experts (set it to 'grouped_mm')"
    return {"replay": _refusal("experts_implementation", predicate)}


_BY_CLASS = {
    ("bitsandbytes", "Linear4bit"): _bitsandbytes,
    ("bitsandbytes", "Linear8bitLt"): _bitsandbytes_8bit,
    ("peft", "Linear4bit"): _adapted_bitsandbytes,
    ("peft", "Linear8bitLt"): _adapted_bitsandbytes,
    ("transformers", "FP8Linear"): _fp8_linear,
    ("transformers", "FP8Experts"): _fp8_experts,
}


@functools.lru_cache(maxsize=256)
def _limits_for(kind: type) -> Callable[[Any], Limits] | None:
    return next(filter(None, (_BY_CLASS.get((package_of(base), base.__name__)) for base in kind.__mro__)), None)


def _torchao(module: nn.Module, weight: Any) -> Limits:
    kind = type(weight).__name__
    if kind not in _TORCHAO_WEIGHTS.split() or not isinstance(module, nn.Linear | nn.Embedding):
        unknown = _refusal(kind, f"is a tensor type that accel does not support as a weight of {type(module).__name__}")
        return {"replay": unknown, "reshape": unknown}
    activations = vars(weight).get("act_quant_kwargs")
    if activations is None:  # they stay as they are, or else the class always scales each token apart
        return {}
    limits = _torchao_scales(activations.granularity, vars(weight).get("act_quant_scale"))
    if kind == "Int8Tensor" and not weight.qdata.is_cpu:  # `safe_int_mm` takes the `repr` of its input
        predicate = "copies int8 activations to the host (use Int8WeightOnlyConfig, or FP8 activations)"
        limits["replay"] = _refusal("torchao's int8 matmul", predicate)
    if getattr(activations, "hp_value_ub", None) is not None and "mslk" in sys.modules:
        limits["replay"] = _refusal(
            "activation_value_ub", "is copied from the host in every call of MSLK's kernel (leave it unset)"
        )
    return limits


def _torchao_scales(granularity: Any, stored: torch.Tensor | None) -> Limits:
    name = type(granularity).__name__
    if name == "PerTensor":
        predicate = "is PerTensor, so one activation scale depends on all tokens, padding included (use PerRow)"
        return {} if stored is not None else {"fewer tokens": _refusal("granularity", predicate)}
    is_by_token = (
        name in ("PerToken", "PerGroup")
        or (name == "PerRow" and getattr(granularity, "dim", -1) == -1)
        or (name == "PerBlock" and set(granularity.block_size[:-1]) <= {1})
    )
    if is_by_token and stored is None:
        return {}
    return {"reshape": _refusal("granularity", "makes the activation scales depend on the shape of the batch")}


def _compressed_tensors(layer: Any) -> Limits:
    """Once expanded, a layer multiplies by a plain weight. Its wrapper may still round the activations."""
    scheme, status = layer.quantization_scheme, getattr(layer, "quantization_status", None)
    if scheme is None or status is None or not getattr(layer, "quantization_enabled", True):
        return {}
    limits: Limits = {}
    activations = [each for each in (scheme.input_activations, scheme.output_activations) if each]
    if activations or status.value not in _PACKED_STATES:
        predicate = (
            "simulates quantisation in every call, which may copy constants from the host (load the model with "
            "CompressedTensorsConfig(dequantize=True))"
        )
        limits["replay"] = _refusal("compressed-tensors", predicate)
    for each in activations:
        if each.strategy == "tensor" and not each.dynamic:
            continue
        if not each.dynamic or each.strategy not in ("tensor", "token", "group", "tensor_group"):
            limits["reshape"] = _refusal(
                "compressed-tensors", "makes the activation scales depend on the shape of the batch"
            )
        elif each.strategy == "tensor" or (each.strategy == "token" and _pools_flat_inputs()):
            predicate = (
                "computes one activation scale from all tokens, padding included (use per-token scales with "
                "compressed-tensors 0.21 or later)"
            )
            limits["fewer tokens"] = _refusal("compressed-tensors", predicate)
    return limits


def _pools_flat_inputs() -> bool:
    """Before 0.21, an input of two axes gets one scale even where each token is to have its own."""
    return bool(torch.torch_version.TorchVersion(sys.modules["compressed_tensors"].__version__) < "0.21")
