"""A live model's weights as vLLM loads them, for the weight sync in RL."""

import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from accel._models._families import FAMILIES, Family, find_family

Weights = Iterator[tuple[str, Tensor]]
# Where torch.compile, DDP and the checkpoint wrapper keep the module that they wrap.
_WRAPPED = {
    "OptimizedModule": "_orig_mod",
    "DistributedDataParallel": "module",
    "CheckpointWrapper": "_checkpoint_wrapped_module",
    "OffloadWrapper": "_checkpoint_wrapped_module",
}
_PARTS = {"model", "visual", "audio_tower", "lm_head"}  # a trainer may add others, such as a value head
_NEVER_MERGED = ("alora_invocation_tokens", "arrow_config")


def vllm_weights(model: nn.Module) -> Weights:
    """The model's weights, by the names and in the layouts of its released checkpoints, which is how vLLM loads them.

    LoRA adapters are merged into copies, and shards are gathered, as each tensor is asked for. The model does not
    change. Any other tensor shares its memory, so use it before the optimiser's next step.

    Args:
        model: Qwen3-VL, dense or MoE, or Qwen3-Omni or its thinker. It may be wrapped by PEFT, DDP or `torch.compile`,
            or sharded by FSDP2, in which case every rank has to call this and go through all of the result.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"vllm_weights takes a model, not a {type(model).__name__}")
    _require_readable(model)
    model = _unwrapped(model)
    body: Any = _unwrapped(getattr(model, "thinker", model))
    family = find_family(getattr(getattr(body, "config", None), "model_type", None))
    if not (family and family.vllm_weights and hasattr(body, "lm_head")):
        known = ", ".join(each.head for each in FAMILIES if each.vllm_weights)
        raise ValueError(f"vllm_weights takes {known}, and not {type(body).__name__}")
    parts = _PARTS - {"lm_head"} if _is_tied(body) else _PARTS
    return (
        (_checkpoint_name(name, family), tensor.contiguous())
        for part, module in body.named_children()
        if part in parts
        for name, tensor in _weights_of(module, family, f"{part}.")
    )


def _require_readable(model: nn.Module) -> None:
    """Before the first tensor, so that no engine is left with half of an update."""
    for name, module in model.named_modules():
        problem = None
        if type(module).__name__ == "FullyShardedDataParallel":
            problem = "is sharded by FSDP1. Use FSDP2"
        if (vars(module).get("_tp_size") or 1) > 1:
            problem = "is split by tensor parallelism"
        if "parametrizations" in module._modules:
            problem = "is parametrized"
        for config in getattr(module, "peft_config", {}).values():
            if config.peft_type != "LORA" or any(getattr(config, variant, None) for variant in _NEVER_MERGED):
                problem = "has an adapter that is not a LoRA which can be merged"
        if any(vars(module).get("lora_bias", {}).values()) and getattr(module.base_layer, "bias", None) is None:
            problem = "has an adapter with a bias, and no bias to merge it into"
        for parameter in module.parameters(recurse=False):
            if hasattr(parameter, "ds_id"):
                problem = "is sharded by DeepSpeed's ZeRO-3"
            elif parameter.is_meta:
                problem = "has no values: it is offloaded, or on the meta device"
            elif (
                not parameter.is_floating_point() or parameter.element_size() == 1 or hasattr(parameter, "quant_state")
            ):
                problem = "is quantised"
        if problem:
            raise ValueError(f"vllm_weights: {name or 'the model'} {problem}")


def _is_tied(model: Any) -> bool:
    """vLLM goes by the config, and then has one tensor for the embedding and the head."""
    configs = model.config, model.config.get_text_config()
    said = [config.tie_word_embeddings for config in configs if hasattr(config, "tie_word_embeddings")]
    if not (said and all(said)):
        return False
    ends = model.get_input_embeddings(), model.lm_head
    if any(any(end.children()) for end in ends) or ends[0].weight is not ends[1].weight:
        embedding, head = (_whole(_as_it_runs(end).get_parameter("weight")) for end in ends)
        if not torch.equal(embedding, head):
            raise ValueError(
                "vllm_weights: the config ties the head to the embedding, but an adapter or training made them differ"
            )
    return True


def _weights_of(module: nn.Module, family: Family, prefix: str) -> Weights:
    module = _as_it_runs(module)
    own = {name: _whole(parameter) for name, parameter in module.named_parameters(recurse=False)}
    if own.keys() == {"gate_up_proj", "down_proj"}:
        own = _experts(own["gate_up_proj"], own["down_proj"], family)
    for name, tensor in own.items():
        yield prefix + name, tensor
    for name, child in module.named_children():
        yield from _weights_of(child, family, f"{prefix}{name}.")


def _experts(gate_up: Tensor, down: Tensor, family: Family) -> dict[str, Tensor]:
    # Either stack can be square, so only the two together show which way this release of transformers holds them.
    if gate_up.shape[1] != 2 * down.shape[2]:
        gate_up, down = gate_up.mT, down.mT
    if family.experts_in_out:
        return {"gate_up_proj": gate_up.mT, "down_proj": down.mT}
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
        if kind.__name__ == "PeftModel":
            return _unwrapped(module.get_base_model())
    return module


def _as_it_runs(module: Any) -> nn.Module:
    """The plain module that computes what this one does, with the adapters that are active now."""
    module = _unwrapped(module)
    if "original_module" in module._modules or "token_adapter" in module._modules:
        return _as_it_runs(_chosen_copy(module))
    if "base_layer" not in module._modules:
        return module  # type: ignore[no-any-return]
    # By PEFT's own merge, which knows each variant of LoRA. Undoing it in place would not restore the rounded weights.
    layer = _copy(module)
    with torch.no_grad(), torch.autocast(next(layer.parameters()).device.type, enabled=False):
        while "base_layer" in layer._modules:  # one wrapper for each stack of experts
            if layer.disable_adapters and layer.merged:
                layer.unmerge()
            elif not (layer.disable_adapters or layer.merged):
                layer.merge()
            layer = _unwrapped(layer.base_layer)
    return layer  # type: ignore[no-any-return]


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
