"""A live model's weights as vLLM loads them, for the weight sync in RL."""

import copy
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from accel._models._families import FAMILIES, Family, find_family
from accel._models._mtp_checkpoint import PREFIX, declared_layers, kept_tensors, mtp_family, unquantised
from accel._models._mtp_head import blank_head, place_of
from accel._support._log import Unavailable, warn_once
from accel._support._runtime import require

Weights = Iterator[tuple[str, Tensor]]
Shapes = dict[str, torch.Size]
# Where wrappers that change no result keep their module. Any other may stand around the model, but not within it.
_WRAPPED = {
    "OptimizedModule": "_orig_mod",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "CheckpointWrapper": "_checkpoint_wrapped_module",
    "OffloadWrapper": "_checkpoint_wrapped_module",
    "PeftModel": "base_model",
    "PeftMixedModel": "base_model",
    "BaseTuner": "model",
}
_NEVER_MERGED = ("alora_invocation_tokens", "arrow_config")
_CHECKPOINTS: dict[str, Shapes] = {}  # by config, since RL asks at every step


def vllm_weights(model: nn.Module) -> Weights:
    """Yields the weights of a model in the form that vLLM loads, for the weight sync in reinforcement learning.

    The names and layouts are those of the released checkpoints. Each tensor is prepared when the iterator reaches it:
    LoRA adapters are merged into a copy, and FSDP2 shards are gathered. The model does not change.

    A tensor that needs no copy shares its memory with the model, so use it before the next optimiser step. The MTP head
    of Qwen3.5 comes last. It is read from the model's checkpoint unless it is being trained.

    Args:
        model: A dense or MoE Qwen3-VL or Qwen3.5, Qwen3-Omni or its thinker, or a wrapper around one of these. Under
            FSDP2, every rank must call this function and iterate to the end.

    Returns:
        An iterator of `(name, tensor)` pairs.

    Raises:
        TypeError: If `model` is not a `torch.nn.Module`.
        ValueError: If the model is not supported, or its weights do not match its config or cannot be read. That
            includes quantised and offloaded weights, FSDP1, ZeRO-3, tensor parallelism, and adapters that cannot be
            merged. The error comes before the first tensor.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"vllm_weights takes a model, not a {type(model).__name__}")
    _require_readable(model)
    body, family = _the_model_in(model)
    expected = _checkpoint_shapes(body.config, family)
    if mtp_family(body) and "mtp" in body._modules:
        expected = expected | {PREFIX + name: t.shape for name, t in blank_head(body).state_dict().items()}
    # A trainer may add other parts, such as a value head.
    wanted = {name.partition(".")[0] for name in expected}
    parts = {name: module for name, module in _children(body) if name in wanted}
    _require_complete(parts, expected)
    if _is_tied(body, expected):
        del parts["lm_head"]
    own = (
        (_checkpoint_name(name, family), tensor.contiguous())
        for part, module in parts.items()
        for name, tensor in _weights_of(module, family, f"{part}.")
    )
    return chain(own, _kept_head(body) if mtp_family(body) and "mtp" not in parts else ())


def _kept_head(model: Any) -> Weights:
    try:
        tensors = unquantised(kept_tensors(model))
    except Unavailable as error:
        if declared_layers(model):
            warn_once(f"vllm_weights leaves out the MTP head that the config declares, since {error}")
        tensors = {}
    device, dtype = place_of(model)
    if mesh := getattr(model.get_decoder().norm.weight, "device_mesh", None):  # as for the shards in `_whole`
        device = torch.device(mesh.device_type)
    return ((name, tensor.to(device, dtype)) for name, tensor in tensors.items())


def _the_model_in(wrapper: nn.Module) -> tuple[Any, Family]:
    found = dict(_models_in(wrapper))
    if not found:
        known = ", ".join(each.head for each in FAMILIES if each.vllm_weights)
        raise ValueError(f"vllm_weights supports {known}, but got {type(_unwrapped(wrapper)).__name__}")
    if len(found) > 1:
        raise ValueError(f"vllm_weights: this {type(wrapper).__name__} holds {len(found)} models. Pass the one to send")
    return found.popitem()


def _models_in(module: nn.Module) -> Iterator[tuple[nn.Module, Family]]:
    """By what each module has itself, since a wrapper may forward the attributes of another."""
    family = find_family(getattr(vars(module).get("config"), "model_type", None))
    if family and family.vllm_weights and "lm_head" in module._modules:
        yield module, family
    else:
        for child in module.children():
            yield from _models_in(child)


def _checkpoint_shapes(config: Any, family: Family) -> Shapes:
    """Those of a model that transformers builds from the config, by this release's names."""
    key = repr(config.to_dict())
    if key not in _CHECKPOINTS:
        kind = getattr(require(family.module), family.head)
        with torch.device("meta"):
            stock = kind(copy.deepcopy(config))
        _CHECKPOINTS[key] = {name: tensor.shape for name, tensor in stock.state_dict().items()}
    return _CHECKPOINTS[key]


def _require_complete(parts: dict[str, nn.Module], expected: Shapes) -> None:
    found = {name: shape for part, module in parts.items() for name, shape in _shapes_of(module, f"{part}.")}
    missing, extra = [name for name in expected if name not in found], [name for name in found if name not in expected]
    problems = [f"lacks {missing[0]}"] if missing else []
    problems += [f"has {extra[0]}, which the config does not describe"] if extra else []
    if resized := next((name for name in expected if found.get(name, expected[name]) != expected[name]), None):
        problems.append(f"has {resized} of the shape {list(found[resized])}, not {list(expected[resized])}")
    if problems:
        raise ValueError(
            f"vllm_weights: the weights of the model do not match its config. The model {' and '.join(problems)}. "
            "One of its modules may have been wrapped, replaced or removed"
        )


def _shapes_of(module: nn.Module, prefix: str) -> Iterator[tuple[str, torch.Size]]:
    """What `_weights_of` will read, with nothing merged or gathered."""
    module = chosen(module)
    while _is_a(module, "BaseTunerLayer"):
        module = _unwrapped(module.base_layer)
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        yield prefix + name, parameter.shape
    for name, child in _children(module):
        yield from _shapes_of(child, f"{prefix}{name}.")


def _children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Unlike `named_children`, it has a shared one under each name."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def _require_readable(model: nn.Module) -> None:
    """Before the first tensor, so that no engine is left with half of an update."""
    for name, module in model.named_modules():
        problem = None
        if type(module).__name__ == "FullyShardedDataParallel":
            problem = "is sharded by FSDP1, which is not supported. Use FSDP2"
        if (vars(module).get("_tp_size") or 1) > 1:
            problem = "is split by tensor parallelism, which is not supported"
        if "parametrizations" in module._modules:
            problem = "is parametrized, which is not supported"
        for config in getattr(module, "peft_config", {}).values():
            if config.peft_type != "LORA" or any(getattr(config, variant, None) for variant in _NEVER_MERGED):
                problem = "has an adapter that cannot be merged into the weights as a LoRA"
        if any(vars(module).get("lora_bias", {}).values()) and getattr(module.base_layer, "bias", None) is None:
            problem = "has an adapter with a bias, but the base layer has no bias to merge it into"
        if "lora_A" in module._modules and getattr(module.base_layer, "groups", 1) > 1:  # as a delta net's is
            problem = "is a grouped convolution, into which PEFT cannot merge its adapter"
        for parameter in module.parameters(recurse=False):
            if hasattr(parameter, "ds_id"):
                problem = "is sharded by DeepSpeed's ZeRO-3, which is not supported"
            elif parameter.is_meta:
                problem = "has no values, because it is offloaded or on the meta device"
            elif (
                not parameter.is_floating_point() or parameter.element_size() == 1 or hasattr(parameter, "quant_state")
            ):
                problem = "is quantised, which is not supported"
        if problem:
            raise ValueError(f"vllm_weights: {name or 'the model'} {problem}")


def _is_tied(model: Any, expected: Shapes) -> bool:
    """vLLM goes by the config, and then has one tensor for the embedding and the head."""
    configs = model.config, model.config.get_text_config()
    said = [config.tie_word_embeddings for config in configs if hasattr(config, "tie_word_embeddings")]
    if not (said and all(said)):
        return False
    (embedding_name,) = (name for name in expected if name.endswith("embed_tokens.weight"))
    ends = _at(model, embedding_name.removesuffix(".weight")), model.lm_head
    if any(any(end.children()) for end in ends) or ends[0].weight is not ends[1].weight:
        embedding, head = (_whole(_as_it_runs(end).get_parameter("weight")) for end in ends)
        if not torch.equal(embedding, head):
            raise ValueError(
                "vllm_weights: the config ties the LM head to the embedding, "
                "but an adapter or training has made them differ"
            )
    return True


def _at(module: Any, path: str) -> Any:
    for name in path.split("."):
        module = chosen(module)._modules[name]
    return module


def _weights_of(module: nn.Module, family: Family, prefix: str) -> Weights:
    module = _as_it_runs(module)
    own = {name: _whole(p) for name, p in module.named_parameters(recurse=False, remove_duplicate=False)}
    if own.keys() == {"gate_up_proj", "down_proj"}:
        own = _experts(own["gate_up_proj"], own["down_proj"], family)
    for name, tensor in own.items():
        yield prefix + name, tensor
    for name, child in _children(module):
        yield from _weights_of(child, family, f"{prefix}{name}.")


def _experts(gate_up: Tensor, down: Tensor, family: Family) -> dict[str, Tensor]:
    # Either stack can be square, so only the two together show which way this release of transformers holds them.
    if gate_up.shape[1] != 2 * down.shape[2]:
        gate_up, down = gate_up.mT, down.mT
    if family.experts_in_out:
        return {"gate_up_proj": gate_up.mT, "down_proj": down.mT}
    if not family.thinker_type:  # only Omni has a tensor for each expert
        return {"gate_up_proj": gate_up, "down_proj": down}
    gate, up = gate_up.chunk(2, 1)
    stacks = {"gate_proj": gate, "up_proj": up, "down_proj": down}
    return {f"{index}.{name}.weight": stack[index] for index in range(len(down)) for name, stack in stacks.items()}


def _checkpoint_name(name: str, family: Family) -> str:
    if not family.thinker_type:
        return name
    # Later releases of transformers move the thinker's towers and its text model down a level.
    name = re.sub(r"^model\.(?=visual\.|audio_tower\.)", "", name)
    return "thinker." + re.sub(r"^model\.language_model\.", "model.", name)


def _unwrapped(module: Any) -> Any:
    for kind in type(module).__mro__:
        if kind.__name__ in _WRAPPED:
            return _unwrapped(getattr(module, _WRAPPED[kind.__name__]))
    return module


def _is_a(module: nn.Module, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(module).__mro__)


def _as_it_runs(module: Any) -> nn.Module:
    """The plain module that computes what this one does, with the adapters that are active now."""
    module = chosen(module)
    if not _is_a(module, "BaseTunerLayer"):
        return module  # type: ignore[no-any-return]
    # By PEFT's own merge, which knows each variant of LoRA. Undoing it in place would not restore the rounded weights.
    layer = _copy(module)
    with torch.no_grad(), torch.autocast(next(layer.parameters()).device.type, enabled=False):
        while _is_a(layer, "BaseTunerLayer"):  # one wrapper for each stack of experts
            if layer.disable_adapters and layer.merged:
                layer.unmerge()
            elif not (layer.disable_adapters or layer.merged):
                layer.merge()
            layer = _unwrapped(layer.base_layer)
    return layer  # type: ignore[no-any-return]


def chosen(module: nn.Module) -> Any:
    """Beneath wrappers that change no result. Of the copies that PEFT trains, it is the active one."""
    module = _unwrapped(module)
    return chosen(_chosen_copy(module)) if _is_a(module, "AuxiliaryTrainingWrapper") else module


def _chosen_copy(wrapper: Any) -> Any:
    """Of PEFT's `modules_to_save` or `trainable_token_indices`."""
    if "token_adapter" in wrapper._modules:
        return wrapper.token_adapter
    active = wrapper.active_adapters
    if wrapper.disable_adapters or not active or any(name not in wrapper.modules_to_save for name in active):
        return wrapper.original_module
    return wrapper.modules_to_save[active[0]]


def _copy(module: nn.Module) -> Any:
    """With whole parameters of its own. `deepcopy` would follow hooks to process groups, and FSDP2 forbids it."""
    new = object.__new__(type(module))
    vars(new).update({name: copy.copy(v) if type(v) in (dict, list) else v for name, v in vars(module).items()})
    new._modules = {name: child if child is None else _copy(child) for name, child in module._modules.items()}
    new._parameters = {
        name: p if p is None else nn.Parameter(_whole(p).clone()) for name, p in module._parameters.items()
    }
    return new


def _whole(parameter: Any) -> Tensor:
    tensor = parameter.detach()
    if hasattr(tensor, "full_tensor"):  # a DTensor, which FSDP2 may have offloaded to the host
        tensor = tensor.to(tensor.device_mesh.device_type).full_tensor()
    return tensor  # type: ignore[no-any-return]
