"""verl gives a model forwards of its own around the text model, and Ulysses' exchanges around FlashAttention.

These patches lead those forwards to `compact`, and tell accel how the ranks split a row. They can go once verl calls
transformers' forwards.
"""

import inspect
import sys
from collections.abc import Collection
from functools import partial
from types import ModuleType
from typing import Any

from accel._internal import FAMILIES, assign, know, require_confined, require_statements
from accel.patches.fingerprints import FINGERPRINTS
from accel.patches.trainers.releases import VERL
from accel.patches.transformers.calls import made_from
from accel.patches.transformers.compact.text import call_compacted
from accel.patches.transformers.compact.tower import call_once_for_each
from accel.patches.transformers.packing.split import WRAPPERS, Split, is_flash
from accel.patches.transformers.vision.grids import with_host_copy
from accel.plugin import Patch, Refusal, recognise, reroute, rewrite

_MODELS = "verl.models.transformers"
_MONKEY_PATCH = f"{_MODELS}.monkey_patch"
_SLICER = (  # around a text model's forward
    "patch_vlm_for_ulysses_input_slicing.<locals>._create_ulysses_wrapped_decoder_forward"
    ".<locals>.ulysses_wrapped_decoder_forward"
)
_FAMILIES = {  # by verl's module for them
    "qwen3_vl": ("qwen3_vl", "qwen3_vl_moe"),
    "qwen3_5": ("qwen3_5", "qwen3_5_moe"),
    "qwen2_vl": ("qwen2_vl", "qwen2_5_vl"),
    "dense_common": [family.model_type for family in FAMILIES if not family.vision],
}
_HEADS = [f"forward_with_{backend}_backend" for backend in ("normal", "torch", "triton")]
# Rows may share a gradient only if an embedding depends on nothing but its token's id or its image's features.
_USES_OF_THE_EMBEDDINGS = (
    *("inputs_embeds.device", "inputs_embeds.dtype", "MASK.expand_as(inputs_embeds)"),
    "inputs_embeds.masked_scatter(MASK, FEATURES)",
    *("inputs_embeds + 0.0 * FEATURES.mean()", "inputs_embeds += 0.0 * FEATURES.mean()"),
    "return inputs_embeds, MASK",
    "return {'inputs_embeds': inputs_embeds, 'attention_mask': MASK}",
    "return {'inputs_embeds': inputs_embeds, 'attention_mask': MASK, "
    "'visual_pos_masks': VISUAL, 'deepstack_visual_embeds': LEVELS}",
)


def _encode(tower: Any, pixels: Any, *, grid_thw: Any) -> Any:
    return call_once_for_each(tower, pixels, grid_thw=with_host_copy(grid_thw))


def _compact_with_images(name: str, module: ModuleType) -> None:
    require_statements(module, "_get_input_embeds", "inputs_embeds = model.get_input_embeddings()(input_ids)")
    require_confined(module, "_get_input_embeds", "inputs_embeds", *_USES_OF_THE_EMBEDDINGS)
    reroute(module, "_get_input_embeds", {"model.visual": _encode})
    path, media = f"{name}_base_forward", "(pixel_values, image_grid_thw), (pixel_values_videos, video_grid_thw)"
    template = f"with made_from(self, input_ids, None, {media}): ..."
    rewrite(module, path, template=template, helpers={"made_from": made_from})
    reroute(module, path, {"self.language_model(**)": call_compacted})


def _compact_text(module: ModuleType) -> None:
    """For `use_fused_kernels`. Without it, a text model keeps transformers' forward."""
    reroute(module, "forward_base_model", {"self.model(**)": call_compacted})


def _know_ulysses(module: ModuleType) -> None:
    exchange = recognise(module, "_ulysses_flash_attention_forward", FINGERPRINTS["verl Ulysses attention"])
    assign(WRAPPERS, exchange, partial(_beneath_the_exchanges, module))


def _beneath_the_exchanges(module: Any) -> tuple[object, Split | None]:
    size = module.get_ulysses_sequence_parallel_world_size()
    if size == 1:
        return module._flash_attention_forward, None
    group = module.get_ulysses_sequence_parallel_group()  # which may be another by the time of a recomputation
    return module._flash_attention_forward, Split(
        size,
        group.rank(),
        to_heads=partial(module.gather_seq_scatter_heads, seq_dim=0, head_dim=1, group=group),
        to_tokens=partial(module.gather_heads_scatter_seq, seq_dim=0, head_dim=1, group=group),
        slices_on_entry=lambda model: type(model).forward.__qualname__ == _SLICER,
    )


def _why_not_sliced(model: Any) -> Refusal | None:
    if sys.modules[_MONKEY_PATCH].get_ulysses_sequence_parallel_world_size() == 1 or is_flash(model.config):
        return None
    return Refusal(
        "sharded",
        "the text model",
        "runs under Ulysses sequence parallelism, which accel supports only with FlashAttention",
    )


def _places(model_types: Collection[str], part: str, method: str = "forward") -> list[str]:
    families = [family for family in FAMILIES if family.model_type in model_types and part in family.parts]
    return [f"{family.module}:{name}.{method}" for family in families for name in family.names(part)]


def declare() -> None:
    for name, model_types in _FAMILIES.items():
        for function, part in [(f"{name}_base_forward", "body"), *((head, "head") for head in _HEADS)]:
            know(f"{_MODELS}.{name}:{function}", None, stands_for=_places(model_types, part), under=[])
    for name in ("qwen3_vl", "qwen3_5"):
        method = "fast_pos_embed_interpolate"  # which older releases of transformers call
        places = _places(_FAMILIES[name], "tower", method)
        know(
            f"{_MODELS}.{name}:{method}", FINGERPRINTS["verl position embeddings"], stands_for=places, under=["reshape"]
        )
    know(
        f"{_MONKEY_PATCH}:{_SLICER}",
        FINGERPRINTS["verl Ulysses slicing"],
        stands_for=_places([family.model_type for family in FAMILIES if family.vision], "text_model"),
        under=["reshape"],
        refuses=_why_not_sliced,
        unwrap=lambda wrapper: inspect.getclosurevars(wrapper).nonlocals["original_forward"],
    )


_compact = partial(Patch, "compact", tested_with=VERL, without="compact does not share prompts within a micro-batch")
PATCHES = [
    *(
        _compact(f"{_MODELS}.{name}", partial(_compact_with_images, name))
        for name in ("qwen3_vl", "qwen3_5", "qwen2_vl")
    ),
    _compact(f"{_MODELS}.dense_common", _compact_text),
    _compact(_MONKEY_PATCH, _know_ulysses),
    Patch(
        "flash_lengths", _MONKEY_PATCH, _know_ulysses, tested_with=VERL, without="every layer has a host-device sync"
    ),
]
