"""Under DeepSpeed, ms-swift has a forward of its own around Qwen3-VL's text model. This leads it to `compact`.

That forward is made for each model, so this reaches those that are loaded from now on. It can go once ms-swift calls
transformers' forward there too.
"""

from types import ModuleType
from typing import Any

from accel._internal import require_confined, require_statements
from accel.patches.transformers.calls import made_from
from accel.patches.transformers.compact.text import call_compacted
from accel.patches.transformers.compact.tower import call_once_for_each
from accel.patches.transformers.vision.grids import with_host_copy
from accel.plugin import reroute, rewrite

_EMBED, _MAKER = "_forward_qwen3_vl_or_qwen3_omni", "_compat_qwen3_vl_mixed_data"
# Rows may share a gradient only if an embedding depends on nothing but its token's id or its image's features.
_USES_OF_THE_EMBEDDINGS = (
    *("inputs_embeds is None", "inputs_embeds.device", "inputs_embeds.dtype"),
    *(
        f"(input_ids == self.config.{kind}_token_id).unsqueeze(-1).expand_as(inputs_embeds)"
        for kind in ("image", "video")
    ),
    "inputs_embeds.masked_scatter(MASK, FEATURES)",
    "inputs_embeds + FEATURES.mean().to(device=inputs_embeds.device) * 0.0",
    "return inputs_embeds, MASK, LEVELS",
)
_FROM_THE_IDS_TO_THE_TEXT_MODEL = f"""
    inputs_embeds, visual_pos_masks, deepstack_visual_embeds = {_EMBED}(
        self, processor, input_ids, inputs_embeds, pixel_values, pixel_values_videos, image_grid_thw, video_grid_thw
    )
    mm_token_type_ids = kwargs.pop("mm_token_type_ids", None)
    if position_ids is None: ...
    outputs = self.language_model(
        input_ids=None, position_ids=position_ids, attention_mask=attention_mask, past_key_values=past_key_values,
        inputs_embeds=inputs_embeds, cache_position=cache_position, visual_pos_masks=visual_pos_masks,
        deepstack_visual_embeds=deepstack_visual_embeds, **kwargs
    )
"""


def _encode(tower: Any, pixels: Any, *, grid_thw: Any) -> Any:
    return call_once_for_each(tower, pixels, grid_thw=with_host_copy(grid_thw))


def lead_to_compact(module: ModuleType) -> None:
    require_statements(module, _EMBED, "inputs_embeds = self.get_input_embeddings()(input_ids)")
    require_confined(module, _EMBED, "inputs_embeds", *_USES_OF_THE_EMBEDDINGS)
    reroute(module, _EMBED, {"self.visual": _encode})
    media = "(pixel_values, image_grid_thw), (pixel_values_videos, video_grid_thw)"
    rewrite(
        module,
        _MAKER,
        pattern=_FROM_THE_IDS_TO_THE_TEXT_MODEL,
        template=f"with made_from(self, input_ids, inputs_embeds, {media}): ...",
        helpers={"made_from": made_from},
    )
    reroute(module, _MAKER, {"self.language_model(**)": call_compacted})
