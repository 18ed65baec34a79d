"""The model families, and what each calls the things that are patched.

A row lists only the patches that tests/patches/transformers/test_families.py proves on it,
and docs/models.md is made from the rows.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import ModuleType

# The part that each class or function plays, and its usual name.
_TEXT_PARTS = {
    "norm": "{text}RMSNorm",
    "mlp": "{text}MLP",
    "attention": "{text}Attention",
    "layer": "{text}DecoderLayer",
    "rotary": "apply_rotary_pos_emb",
    "body": "{body}",
    "head": "{head}",
}
_VISION_PARTS = {
    "tower": "{vision}Model",
    "patch_embed": "{vision}PatchEmbed",
    "vision_block": "{vision}Block",
    "vision_attention": "{vision}Attention",
    "vision_mlp": "{vision}MLP",
    "merger": "{vision}PatchMerger",
}


@dataclass(frozen=True)
class Family:
    model_type: str
    text: str
    """What the names of the text model's classes start with."""
    vision: str
    """Likewise for the vision tower, if there is one."""
    body: str
    """The class that joins the towers to the text model."""
    head: str
    """The class that adds the logits and the loss."""
    patches: tuple[str, ...]
    unusual: Mapping[str, str] = field(default_factory=dict, compare=False)
    """Further parts, and names that break the rule. Older releases' names follow, with spaces between."""

    @property
    def module(self) -> str:
        return f"transformers.models.{self.model_type}.modeling_{self.model_type}"

    @property
    def parts(self) -> dict[str, str]:
        return {**_TEXT_PARTS, **(_VISION_PARTS if self.vision else {}), **self.unusual}

    def name(self, part: str, module: ModuleType) -> str:
        """What the loaded release calls the part."""
        names = self.parts[part].format_map(vars(self)).split()
        return next((name for name in names if hasattr(module, name)), names[0])


_EVERY_FAMILY = ("text_norm", "text_mlp", "text_rotary", "attention", "linear", "loss", "fused_loss")
_LLAMA = (*_EVERY_FAMILY, "text_add_norm")
_QWEN3 = (*_LLAMA, "text_norm_rotary")
_VISION = ("vision_patch_embed", "vision_rotary", "vision_attention", "vision_grids")
_LAYER_NORM_VISION = (*_VISION, "vision_add_norm")
_RMS_NORM_VISION = (*_VISION, "vision_add_rms_norm", "vision_mlp")
_QWEN3_5 = (*_EVERY_FAMILY, *_LAYER_NORM_VISION, "position_ids")
_TRAINING = ("packed_attention", "mixed_batches")
_QWEN3_VL = (*_QWEN3, *_LAYER_NORM_VISION, "deepstack", "position_ids", *_TRAINING)
_THINKER = "Qwen3OmniMoeThinkerForConditionalGeneration"
_QWEN3_5_NAMES = {"gated_norm": "{text}RMSNormGated", "delta_net": "{text}GatedDeltaNet"}
_QWEN2_VL_NAMES = {
    "norm": "{text}RMSNorm Qwen2RMSNorm",
    "mlp": "Qwen2MLP",
    "rotary": "apply_rotary_pos_emb apply_multimodal_rotary_pos_emb",
}


def _text_only(model_type: str, name: str, *patches: str) -> Family:
    return Family(model_type, name, "", f"{name}Model", f"{name}ForCausalLM", patches)


def _multimodal(model_type: str, name: str, *patches: str, text: str = "", **unusual: str) -> Family:
    head = f"{name}ForConditionalGeneration"
    return Family(model_type, text or name, f"{name}Vision", f"{name}Model", head, patches, unusual)


FAMILIES = [
    _multimodal("qwen3_vl", "Qwen3VL", *_QWEN3_VL, text="Qwen3VLText"),
    _multimodal("qwen3_vl_moe", "Qwen3VLMoe", *_QWEN3_VL, "experts", text="Qwen3VLMoeText"),
    Family(
        "qwen3_omni_moe",
        "Qwen3OmniMoeThinkerText",
        "Qwen3OmniMoeVision",
        _THINKER,
        _THINKER,
        (*_QWEN3, *_LAYER_NORM_VISION, "deepstack", "position_ids", *_TRAINING, "experts"),
        {
            "final_norm": "Qwen3OmniMoeTextRMSNorm",
            "tower": "{vision}Encoder",
            "body": "Qwen3OmniMoeThinkerModel {body}",
        },
    ),
    _multimodal("qwen3_5", "Qwen3_5", *_QWEN3_5, **_QWEN3_5_NAMES),
    _multimodal("qwen3_5_moe", "Qwen3_5Moe", *_QWEN3_5, "experts", **_QWEN3_5_NAMES),
    _multimodal(
        "qwen2_5_vl",
        "Qwen2_5_VL",
        *_LLAMA,
        *_RMS_NORM_VISION,
        **_QWEN2_VL_NAMES,
        tower="Qwen2_5_VisionTransformerPretrainedModel",
        patch_embed="Qwen2_5_VisionPatchEmbed",
        vision_mlp="Qwen2_5_VLMLP",
        merger="Qwen2_5_VLPatchMerger",
    ),
    _multimodal(
        "qwen2_vl",
        "Qwen2VL",
        *_LLAMA,
        *_LAYER_NORM_VISION,
        **_QWEN2_VL_NAMES,
        tower="Qwen2VisionTransformerPretrainedModel",
        patch_embed="PatchEmbed",
        vision_attention="VisionAttention",
        vision_mlp="VisionMlp",
        merger="PatchMerger",
    ),
    _text_only("qwen3", "Qwen3", *_QWEN3),
    _text_only("qwen3_moe", "Qwen3Moe", *_QWEN3, "experts"),
    _text_only("qwen2", "Qwen2", *_LLAMA),
    _text_only("llama", "Llama", *_LLAMA),
]
