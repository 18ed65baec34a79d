"""When `compact` falls back. All that runs on compact tokens must be known to treat each token alike and apart."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from accel._internal import contains, transform, why_not_all_tolerated, why_not_dense
from accel.patches.transformers.attention_guards import TextModelGuard, why_dropout
from accel.patches.transformers.caches import ATTENTION_OPTIONS, cache_in, is_set, why_not_a_plain_cache
from accel.patches.transformers.modeling import Modeling
from accel.patches.transformers.packing.delta_net import BOUNDS
from accel.plugin import Refusal, why_not_tolerated

_FOR_THE_TEXT = (
    "num_items_in_batch",
    "shift_labels",
    "cache_position",
    "mm_token_type_ids",
    "text_position_ids",
    *BOUNDS,
)
PACKED = Refusal("no gain", "the rows", "are packed already")


def why_noisy(model: nn.Module) -> Refusal | None:
    """Then equal inputs do not give equal outputs, and nothing may be shared."""
    if any(isinstance(each, nn.modules.dropout._DropoutNd) and each.training and each.p for each in model.modules()):
        return Refusal("unsupported", "dropout", "gives each row its own noise, so nothing is shared")
    return None


def why_not_the_tower(tower: Any) -> Refusal | None:
    in_attention = next(filter(None, map(why_dropout, tower.modules())), None)
    return why_noisy(tower) or in_attention or why_not_all_tolerated(tower, "reshape")


def why_not_the_pixels(tower: Any, pixels: Tensor, patches: int, options: Mapping[str, Any]) -> Refusal | None:
    if pixels.requires_grad and torch.is_grad_enabled():
        return Refusal("unsupported", "each image", "needs a gradient of its own")
    if len(pixels) != patches:
        return Refusal("sharded", "the vision tower", "is given only a share of the pixels")
    for name, value in options.items():
        if isinstance(value, Tensor) and name not in _FOR_THE_TEXT:
            return Refusal("unsupported", name, "is given to the vision tower, and holds for the whole batch")
    if is_set("output_attentions", tower.config, options):
        return Refusal("unsupported", "output_attentions", "is set")
    return None


def why_not_the_embedding(owner: Any) -> Refusal | None:
    """Whoever hooks it may want the gradient of each row's own embeddings."""
    parts = owner.get_input_embeddings().modules()
    return next(filter(None, (why_not_tolerated(part, "reshape") for part in parts)), None)


class TextGuard(TextModelGuard):
    def __init__(self, model: Modeling) -> None:
        super().__init__(model)
        self.recurrent = model.family.recurrent
        # Older releases count the first of three mRoPE axes as the text's.
        self.three_axes_count = not contains(model.module, model.forward("text_model"), "text_position_ids = None")

    def text_positions(self, positions: Tensor) -> Tensor | None:
        """Those from which stock would tell packed samples apart."""
        if positions.dim() == 2:
            return positions
        return positions[0] if len(positions) == 4 or self.three_axes_count else None

    def why_not_the_call(self, config: Any, inputs: Mapping[str, Any]) -> Refusal | None:
        """This is quick."""
        cache = cache_in(inputs)
        if self.recurrent and 1 in inputs["inputs_embeds"].shape[:2]:
            # The delta nets must see zeros at padding.
            return Refusal("unsupported", "a batch of one row or token", "lets padding into the recurrent state")
        return (
            transform()
            or _why_not_the_inputs(config, inputs)
            or (None if cache is None else why_not_a_plain_cache(cache))
            or self.why_not_attention(config)
        )

    def why_not_the_model(self, model: Any) -> Refusal | None:
        layers = [getattr(layer, "_checkpoint_wrapped_module", layer) for layer in model.layers]
        refusal = why_not_all_tolerated(model, "reshape", but=model.get_input_embeddings())
        if refusal := refusal or self.why_not_layers(model, layers, self.kinds):
            return refusal
        if any(kind in getattr(model.rotary_emb, "rope_type", "") for kind in ("dynamic", "longrope")):
            return Refusal("unsupported", "RoPE", "scales with the batch's largest position, which may be padding's")
        names = [name for name, _ in model.named_parameters()] if self.recurrent else []
        if any(".linear_attn." in name and name.endswith(".bias") for name in names):
            return Refusal("unsupported", "the linear attention", "has a bias, through which padding reaches its state")
        return None


def _why_not_the_inputs(config: Any, inputs: Mapping[str, Any]) -> Refusal | None:
    embeds, mask, positions = inputs["inputs_embeds"], inputs.get("attention_mask"), inputs.get("position_ids")
    if inputs.get("cu_seq_lens_q") is not None:
        return PACKED
    if refusal := why_not_dense("inputs_embeds", embeds):
        return refusal
    if mask is not None and getattr(mask, "shape", None) != embeds.shape[:2]:
        return Refusal("unsupported", "the attention mask", "is not of [batch, length]")
    if positions is not None and positions.dim() not in (2, 3):
        return Refusal("unsupported", "the position ids", "have an unusual shape")
    if is_set("output_attentions", config, inputs):
        return Refusal("unsupported", "output_attentions", "is set")
    if not inputs.get("return_dict", config.return_dict):
        return Refusal("unsupported", "return_dict", "is off")
    if inputs.get("is_causal", getattr(config, "is_causal", True)) is False:
        return Refusal("unsupported", "attention", "is not causal")
    for name in ATTENTION_OPTIONS:
        if inputs.get(name) is not None:
            return Refusal("unsupported", name, "is given to the text model")
    return None
