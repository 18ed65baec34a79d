"""When `compact` does less. All that runs on compact tokens must be known to treat each token alike and apart."""

import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules

from accel._decode._baked import is_idle
from accel._dispatch._context import is_plain, transform
from accel._models._families import Family
from accel._splicing._bare import Bypassed
from accel._splicing._source import home
from accel._splicing._splice import contains
from accel._splicing._wrappers import is_vouched_for
from accel.patches.transformers.callees import AttentionGuard
from accel.patches.transformers.delta_net import BOUNDS
from accel.patches.transformers.generate_guards import ATTENTION_OPTIONS, cache_in, why_cache_is_stock

_TOKEN_BY_TOKEN = ("torch.", "transformers.", "kernels.", "peft.", "bitsandbytes.", "liger_kernel.")
# Their hooks fetch weights, move tensors or keep count, whatever the shapes.
_BLIND_TO_SHAPES = (
    "torch.distributed.fsdp.",
    "torch.distributed._composable",
    "torch.distributed.algorithms._checkpoint.",
    "torch.utils.module_tracker",
    "deepspeed.runtime.zero.",
    "accel.parallel._offload",
)
_HOOKS = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")
_FOR_THE_TEXT = (
    "num_items_in_batch",
    "shift_labels",
    "cache_position",
    "mm_token_type_ids",
    *BOUNDS,
    "text_position_ids",
)


def is_hooked(module: nn.Module) -> bool:
    """Whether something sees the module's tensors that may expect the batch's shape."""
    tables = [table for name in _HOOKS for table in (vars(module)[f"_{name}"], getattr(all_modules, f"_global_{name}"))]
    if any(tables) and not all(_is_blind(hook) for table in tables for hook in table.values()):
        return True
    forward = vars(module).get("forward")
    is_own = forward is None or getattr(forward, "__func__", None) is type(module).forward
    only_moves = type(getattr(module, "_hf_hook", None)).__name__ == "AlignDevicesHook"  # accelerate's
    return not (is_own or only_moves or is_vouched_for(module, "forward")) or module._compiled_call_impl is not None


def _is_blind(hook: Any) -> bool:
    hook = getattr(hook, "func", hook)  # of a partial
    return is_idle(hook) or str(getattr(hook, "__module__", "")).startswith(_BLIND_TO_SHAPES)


def has_dropout(model: nn.Module) -> bool:
    return any(isinstance(each, nn.modules.dropout._DropoutNd) and each.training and each.p for each in model.modules())


def _why_modules_are_stock(model: nn.Module, but: object = None) -> str | None:
    for name, module in model.named_modules():
        if module is not but and is_hooked(module):
            return f"{name or type(module).__name__} has a hook or wrapper that may expect the batch's shape"
        if not home(type(module).forward).startswith(_TOKEN_BY_TOKEN) or hasattr(module, "_orig_mod"):
            return f"{name} ({type(module).__name__}) is compiled, or runs code that may mix tokens"
        if module.training and getattr(module, "attention_dropout", 0):
            return "attention has dropout"
    return None


def _is_asked(name: str, config: Any, options: Mapping[str, Any]) -> bool:
    return bool(getattr(config, name, False) if options.get(name) is None else options[name])


def why_tower_is_stock(tower: Any, pixels: Tensor, patches: int, options: Mapping[str, Any]) -> str | None:
    if pixels.requires_grad and torch.is_grad_enabled():
        return "the caller wants the gradient of each image"
    indices = [name for name, value in options.items() if isinstance(value, Tensor) and name not in _FOR_THE_TEXT]
    if indices or len(pixels) != patches or _is_asked("output_attentions", tower.config, options):
        return "the tower is given a share of the pixels or indices of the whole batch, or is asked for attentions"
    return "the tower has dropout" if has_dropout(tower) else _why_modules_are_stock(tower)


class TextGuard:
    def __init__(self, family: Family, module: ModuleType) -> None:
        self.recurrent = family.recurrent
        parts = ["text_model", "layer", "attention", *(["delta_net"] if family.recurrent else [])]
        names = [family.name(part, module) for part in parts]
        self.kinds = [Bypassed(getattr(module, name)) for name in names]
        self.attention = AttentionGuard(module)
        # Older releases count the first of three mRoPE axes as the text's.
        self.three_axes_count = not contains(module, f"{names[0]}.forward", "text_position_ids = None")

    def text_positions(self, positions: Tensor) -> Tensor | None:
        """Those from which stock would tell packed samples apart."""
        if positions.dim() == 2:
            return positions
        return positions[0] if len(positions) == 4 or self.three_axes_count else None

    def objection(self, model: Any, inputs: Mapping[str, Any]) -> str | None:
        cache = cache_in(inputs)
        return (
            transform()
            or _why_inputs_are_stock(model.config, inputs)
            or (cache is not None and why_cache_is_stock(cache))
            or self.attention.objection(model.config._attn_implementation, "compact")
            or _why_modules_are_stock(model, but=model.get_input_embeddings())
            or self._why_layers_are_stock(model)
            or (_why_recurrence_is_stock(model, inputs) if self.recurrent else None)
        )

    def _why_layers_are_stock(self, model: Any) -> str | None:
        wrapper = getattr(sys.modules.get(f"{_BLIND_TO_SHAPES[2]}checkpoint_wrapper"), "ActivationWrapper", ())
        layers = [each._checkpoint_wrapped_module if isinstance(each, wrapper) else each for each in model.layers]
        delta_nets = [layer.linear_attn for layer in layers if hasattr(layer, "linear_attn")]
        attentions = [getattr(layer, "self_attn", None) for layer in layers if not hasattr(layer, "linear_attn")]
        for stock, modules in zip(self.kinds, ([model], layers, attentions, delta_nets), strict=False):
            is_other = not all(_inherits(each, stock.kind.forward) for each in modules)
            if is_other or (modules and stock.steps_aside(stock.name, modules[0])):
                return f"{stock.name} has been replaced, or runs code that is not stock"
        if any(getattr(each, "sliding_window", None) or each.config is not model.config for each in attentions):  # type: ignore[union-attr]
            return "attention has a sliding window, or a config of its own"
        if any(kind in getattr(model.rotary_emb, "rope_type", "") for kind in ("dynamic", "longrope")):
            return "RoPE scales with the batch's largest position, which may be padding's"
        return None


def _inherits(module: Any, forward: object) -> bool:
    """transformers wraps a layer's `forward` for checkpointing anew in each subclass, such as the one FSDP2 makes."""
    found = getattr(type(module), "forward", None)
    while found is not forward and home(found) == "transformers.modeling_layers":
        found = getattr(found, "__wrapped__", None)
    return found is forward


def _why_recurrence_is_stock(model: Any, inputs: Mapping[str, Any]) -> str | None:
    """The delta nets must see zeros at padding."""
    if 1 in inputs["inputs_embeds"].shape[:2]:
        return "the batch has one row or one token, where some releases let padding into the recurrent state"
    if any(".linear_attn." in name and name.endswith(".bias") for name, _ in model.named_parameters()):
        return "the linear attention has a bias, through which padding reaches the recurrent state"
    return None


def _why_inputs_are_stock(config: Any, inputs: Mapping[str, Any]) -> str | None:
    embeds, mask, positions = inputs["inputs_embeds"], inputs.get("attention_mask"), inputs.get("position_ids")
    if not is_plain(embeds) or (mask is not None and getattr(mask, "shape", None) != embeds.shape[:2]):
        return "the embeddings are sharded, or the attention mask is not of [rows, length]"
    if positions is not None and positions.dim() not in (2, 3):
        return "the position ids have an unusual shape"
    if _is_asked("output_attentions", config, inputs) or not inputs.get("return_dict", config.return_dict):
        return "output_attentions is set, or return_dict is off"
    if inputs.get("is_causal", getattr(config, "is_causal", True)) is False:
        return "attention is not causal"
    for name, value in inputs.items():
        if value is not None and name in ATTENTION_OPTIONS:
            return f"the text model is given {name}"
    return None
