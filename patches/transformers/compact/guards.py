"""When `compact` falls back. All that runs on compact tokens must be known to treat each token alike and apart."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend

from accel._internal import contains, head_dim, is_container, matmul_dtype, transform, why_not_dense
from accel.ops._attention.sdpa_kernels import kernel_of_sdpa
from accel.patches.transformers.attention_guards import TextModelGuard, why_any_dropout, why_not_static_rope
from accel.patches.transformers.caches import ATTENTION_OPTIONS, attending, cache_in, is_set, tokens_in
from accel.patches.transformers.compact.samples import MARKS
from accel.patches.transformers.modeling import Modeling
from accel.patches.transformers.module_guards import why_noisy, why_not_known
from accel.patches.transformers.packing.delta_net import BOUNDS
from accel.plugin import Refusal, why_not_tolerated

FOR_THE_TEXT = (
    "num_items_in_batch",
    "shift_labels",
    "cache_position",
    "mm_token_type_ids",
    "text_position_ids",
    *MARKS,
)
_SEE_THE_FEATURES = ("get_image_features", "get_video_features", "get_placeholder_mask")
_EXPANDS_TO_FOUR_AXES = "position_ids = position_ids[None, ...].expand(4, position_ids.shape[0], -1)"
USED_CACHE = Refusal("unsupported", "the cache", "is not empty")


def attends_to_nothing_at_a_lead(config: Any, like: Tensor, shape: tuple[int, int]) -> bool:
    """Whether stock's attention gives zeros where all keys are masked. Eager attention takes the mean of the row."""
    if config._attn_implementation != "sdpa":
        return bool(config._attn_implementation != "eager")  # transformers pads FlashAttention's result with zeros
    if like.device.type != "cuda" or torch.__version__ >= (2, 12):  # type: ignore[operator]
        return like.device.type in ("cpu", "cuda")
    rows, tokens = shape  # before that release, cuDNN ignored the mask of such a query
    q = like.new_empty(head_dim(config), dtype=matmul_dtype(like)).expand(rows, config.num_attention_heads, tokens, -1)
    mask = q.new_empty(tokens, dtype=torch.bool).expand(rows, 1, tokens, tokens)
    return kernel_of_sdpa(q, q, q, mask, False) != SDPBackend.CUDNN_ATTENTION


def why_not_repeatable(model: nn.Module) -> Refusal | None:
    """Why the model could not be called once more, and differentiated, in the middle of its backward."""
    for part in model.modules():
        if "_fsdp_wrapped_module" in part._modules:
            return Refusal("sharded", "the model", "is wrapped by FSDP")
        if refusal := None if is_container(part) else why_not_tolerated(part, "replay"):
            return refusal
        checkpoint = vars(part).get("_gradient_checkpointing_func")
        is_reentrant = getattr(checkpoint, "keywords", {}).get("use_reentrant", True)
        is_reentrant = checkpoint and is_reentrant and part.training and part.gradient_checkpointing
        if is_reentrant or getattr(vars(part).get("checkpoint_impl"), "name", "") == "REENTRANT":
            return Refusal("unsupported", "gradient checkpointing", "is reentrant (pass use_reentrant=False)")
    return why_noisy(model)


def why_not_the_tower(tower: Any) -> Refusal | None:
    return why_any_dropout(tower) or why_not_known(tower, "reshape", drops_tokens=False)


def why_not_the_pixels(tower: Any, pixels: Tensor, patches: int, options: Mapping[str, Any]) -> Refusal | None:
    if pixels.requires_grad and torch.is_grad_enabled():
        return Refusal("unsupported", "each image", "needs its own gradient, because the pixels require gradients")
    if len(pixels) != patches:
        return Refusal("sharded", "the vision encoder", "receives only part of the pixels on this rank")
    for name, value in options.items():
        if isinstance(value, Tensor) and name not in FOR_THE_TEXT:
            return Refusal(
                "unsupported", name, "is passed to the vision encoder as a tensor that describes the whole batch"
            )
    if is_set("output_attentions", tower.config, options):
        return Refusal("unsupported", "output_attentions", "is set")
    return None


def why_not_the_embedding(owner: Any) -> Refusal | None:
    """Whoever hooks it may want the gradient of each row's own embeddings."""
    parts = list(owner.get_input_embeddings().modules())
    if any(getattr(part, "scale_grad_by_freq", False) for part in parts):
        return Refusal(
            "unsupported",
            "the embedding",
            "has scale_grad_by_freq set, so its gradients depend on how often a token occurs",
        )
    return next(filter(None, (why_not_tolerated(part, "reshape") for part in parts)), None)


class TextGuard(TextModelGuard):
    def __init__(self, model: Modeling) -> None:
        super().__init__(model, "reshape")
        self.recurrent, self.has_tower = model.family.recurrent, bool(model.family.vision)
        body = model.kind("body")
        self.feature_methods = {name: getattr(body, name) for name in _SEE_THE_FEATURES if hasattr(body, name)}
        # Older releases count the first of three mRoPE axes as the text's.
        self.three_axes_count = not contains(model.module, model.forward("text_model"), "text_position_ids = None")
        # Qwen2-VL and Qwen2.5-VL take ids of [batch, length] for mRoPE's alone.
        is_expanded = contains(model.module, model.forward("text_model"), _EXPANDS_TO_FOUR_AXES)
        self.one_axis_counts = not self.has_tower or self.three_axes_count or is_expanded

    def text_positions(self, positions: Tensor) -> Tensor | None:
        """Those from which stock would tell packed samples apart."""
        if positions.dim() == 2:
            return positions
        return positions[0] if len(positions) == 4 or self.three_axes_count else None

    def why_not_the_call(self, config: Any, inputs: Mapping[str, Any]) -> Refusal | None:
        """This is quick."""
        cache = cache_in(inputs)
        is_packed = inputs.get("attention_mask") is None and len(tokens_in(inputs)) == 1
        if self.recurrent and 1 in tokens_in(inputs).shape[:2] and not is_packed:
            # The delta nets must see zeros at padding.
            return Refusal(
                "unsupported",
                "a batch of one sequence or token",
                "may let padding into the recurrent state of the linear attention",
            )
        return (
            transform()
            or why_not_the_inputs(config, inputs)
            or (None if cache is None else self.why_not_the_cache(cache) or _why_not_new(cache))
            or (self._why_not_its_own_cache(config) if cache is None and is_set("use_cache", config, inputs) else None)
            or self.why_not_attention(config)
        )

    def _why_not_its_own_cache(self, config: Any) -> Refusal | None:
        """A config can ask for a sliding window in the cache alone."""
        return self.why_not_the_cache(sys.modules["transformers.cache_utils"].DynamicCache(config=config))

    def why_not_the_class(self, model: Any) -> Refusal | None:
        if isinstance(model, self.kinds["text_model"].kind):
            return None
        unknown = Refusal("unsupported", type(model).__name__, "is not a text model that accel supports")
        return why_not_tolerated(model, "reshape") or unknown

    def why_not_the_features(self, owner: Any) -> Refusal | None:
        """Whoever handles them between the tower and the text model may want each image's own gradient."""
        for name, stock in self.feature_methods.items():
            if getattr(getattr(owner, name), "__func__", None) is not stock:
                return Refusal(
                    "replaced", name, "has been replaced by code that may need a separate gradient for each image"
                )
        return None

    def why_not_the_model(self, model: Any, drops_tokens: bool = True) -> Refusal | None:
        layers = list(map(_unwrapped, model.layers))
        refusal = why_not_known(model, "reshape", but=model.get_input_embeddings(), drops_tokens=drops_tokens)
        if refusal := refusal or self.why_not_layers(model, layers, self.kinds) or why_not_static_rope(model):
            return refusal
        return self.why_padding_counts(model)

    def why_padding_counts(self, model: Any) -> Refusal | None:
        names = [name for name, _ in model.named_parameters()] if self.recurrent else []
        if any(".linear_attn." in name and name.endswith(".bias") for name in names):
            return Refusal("unsupported", "the linear attention", "has a bias, so padding affects its recurrent state")
        return None


def _unwrapped(layer: Any) -> Any:
    inner = layer._modules.get("_fsdp_wrapped_module", layer._modules.get("_checkpoint_wrapped_module"))
    return layer if inner is None else _unwrapped(inner)


def _why_not_new(cache: Any) -> Refusal | None:
    """One that is cropped to nothing still has the batch's shape."""
    is_used = any(layer.keys is not None and layer.keys.dim() > 1 for layer in attending(cache.layers))
    return USED_CACHE if is_used else None


def why_not_the_inputs(config: Any, inputs: Mapping[str, Any]) -> Refusal | None:
    tokens, mask, positions = tokens_in(inputs), inputs.get("attention_mask"), inputs.get("position_ids")
    has_ids = inputs.get("input_ids") is not None
    if (has_ids and inputs.get("inputs_embeds") is not None) or tokens.dim() != (2 if has_ids else 3):
        return Refusal(
            "unsupported",
            "the input",
            "is neither input_ids of shape [batch, length] nor inputs_embeds of shape [batch, length, width]",
        )
    if refusal := why_not_dense("input_ids" if has_ids else "inputs_embeds", tokens):
        return refusal
    if mask is not None and getattr(mask, "shape", None) != tokens.shape[:2]:
        return Refusal("unsupported", "the attention mask", "does not have the shape [batch, length]")
    if positions is not None and positions.dim() not in (2, 3):
        return Refusal("unsupported", "the position ids", "have neither two nor three dimensions")
    if positions is None and inputs.get("cache_position") is not None:
        return Refusal("unsupported", "cache_position", "is passed without position_ids")
    if is_set("output_attentions", config, inputs):
        return Refusal("unsupported", "output_attentions", "is set")
    if not is_set("return_dict", config, inputs):
        return Refusal("unsupported", "return_dict", "is off")
    if inputs.get("is_causal", getattr(config, "is_causal", True)) is False:
        return Refusal("unsupported", "attention", "is not causal")
    for name in ATTENTION_OPTIONS:
        if inputs.get(name) is not None and (name not in BOUNDS or mask is not None):
            return Refusal(
                "unsupported", name, "is passed to the text model, and compact does not support it in this call"
            )
    return None
