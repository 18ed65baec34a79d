"""The one table of model families, for the patches, FLOPs, batching, the commands, the tiny models and the docs.

A row lists only the patches that tests/patches/transformers/test_families.py proves on it,
and the tables in docs/reference/models.md are made from the rows.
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
    "text_model": "{text}Model",
    "rotary": "apply_rotary_pos_emb",
    "rotary_embedding": "{text}RotaryEmbedding {text}TextRotaryEmbedding",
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
    "vision_rotary_embedding": "{vision}RotaryEmbedding",
}
_MOE_PARTS = {
    "moe_block": "{text}SparseMoeBlock",
    "router": "{text}TopKRouter {text}Router",
    "experts": "{text}Experts",
}
_RECURRENT_PARTS = {"gated_norm": "{text}RMSNormGated", "delta_net": "{text}GatedDeltaNet"}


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

    # What the model is like.
    thinker_type: str = ""
    """The `model_type` of its `thinker_config`, if only that part of the model takes a batch."""
    moe: bool = False
    """Whether the text model has experts."""
    experts_in_out: bool = False
    """Whether its checkpoints stack the experts as [expert, in, out], and cannot be loaded with a tensor for each."""
    recurrent: bool = False
    """Whether some layers have a gated delta net in place of attention."""
    zero_centred: bool = False
    """Whether its norms scale by 1 + weight, and round only at the end. Its attention is then gated too."""
    audio: bool = False
    """Whether it has an audio tower. Its mRoPE then counts a video's time in seconds, to line up with the sound."""
    video_timestamps: bool = False
    """Whether the processor puts a timestamp before each frame, so that a video is several runs of placeholders."""

    # What covers it, beside the patches.
    flops: bool = False
    """Whether the formulas of `accel.flops` hold for it."""
    batching: bool = False
    """Whether `accel.batching` lays out its batches and position ids as its own code does."""
    commands: bool = False
    """Whether `accel demo`, `check` and `bench` run it. They build it from Qwen3-VL's sizes."""
    vllm_weights: bool = False
    """Whether `accel.vllm_weights` names its weights as vLLM loads them."""

    @property
    def config_type(self) -> str:
        """The `model_type` of the config that `head` is built from."""
        return self.thinker_type or self.model_type

    @property
    def module(self) -> str:
        return f"transformers.models.{self.model_type}.modeling_{self.model_type}"

    @property
    def parts(self) -> dict[str, str]:
        kinds = [(_VISION_PARTS, self.vision), (_MOE_PARTS, self.moe), (_RECURRENT_PARTS, self.recurrent)]
        return (
            _TEXT_PARTS | {part: name for parts, has in kinds if has for part, name in parts.items()} | {**self.unusual}
        )

    def names(self, part: str) -> list[str]:
        """What one release or another calls the part."""
        return self.parts[part].format_map(vars(self)).split()

    def name(self, part: str, module: ModuleType) -> str:
        """What the loaded release calls it."""
        names = self.names(part)
        return next((name for name in names if hasattr(module, name)), names[0])


_EVERY_FAMILY = ("text_norm", "text_mlp", "text_rotary", "attention", "linear", "loss", "fused_loss")
_LLAMA = (*_EVERY_FAMILY, "text_add_norm", "generate", "flash_lengths", "compact", "reuse")
_QWEN3 = (*_LLAMA, "text_norm_rotary")
_VISION = ("vision_patch_embed", "vision_rotary", "vision_attention", "vision_grids")
_LAYER_NORM_VISION = (*_VISION, "vision_add_norm")
_RMS_NORM_VISION = (*_VISION, "vision_add_rms_norm", "vision_mlp")
_TRAINING = ("packed_attention", "mixed_batches")
_QWEN3_VL = (*_QWEN3, *_LAYER_NORM_VISION, "deepstack", "position_ids", *_TRAINING)
_QWEN3_5 = (*_QWEN3, *_LAYER_NORM_VISION, "position_ids", *_TRAINING, "mtp")
_QWEN4 = (
    *(name for name in _EVERY_FAMILY if name not in ("text_rotary", "attention")),
    *("text_norm_rotary", *_LAYER_NORM_VISION, "position_ids", "mixed_batches"),
)
_THINKER = "Qwen3OmniMoeThinkerForConditionalGeneration"
_QWEN3_5_NAMES = {"text_model": "{text}TextModel"}
_QWEN2_VL_NAMES = {
    "norm": "{text}RMSNorm Qwen2RMSNorm",
    "mlp": "Qwen2MLP",
    "text_model": "{text}TextModel",
    "rotary": "apply_rotary_pos_emb apply_multimodal_rotary_pos_emb",
}


FAMILIES = [
    Family(
        model_type="qwen3_vl",
        text="Qwen3VLText",
        vision="Qwen3VLVision",
        body="Qwen3VLModel",
        head="Qwen3VLForConditionalGeneration",
        patches=_QWEN3_VL,
        video_timestamps=True,
        flops=True,
        batching=True,
        commands=True,
        vllm_weights=True,
    ),
    Family(
        model_type="qwen3_vl_moe",
        text="Qwen3VLMoeText",
        vision="Qwen3VLMoeVision",
        body="Qwen3VLMoeModel",
        head="Qwen3VLMoeForConditionalGeneration",
        patches=(*_QWEN3_VL, "experts"),
        moe=True,
        experts_in_out=True,
        video_timestamps=True,
        flops=True,
        batching=True,
        commands=True,
        vllm_weights=True,
    ),
    Family(
        model_type="qwen3_omni_moe",
        text="Qwen3OmniMoeThinkerText",
        vision="Qwen3OmniMoeVision",
        body=_THINKER,
        head=_THINKER,
        patches=(*_QWEN3_VL, "experts"),
        unusual={
            "final_norm": "Qwen3OmniMoeTextRMSNorm",
            "tower": "{vision}Encoder",
            "body": "Qwen3OmniMoeThinkerModel {body}",
        },
        thinker_type="qwen3_omni_moe_thinker",
        moe=True,
        audio=True,
        flops=True,
        batching=True,
        vllm_weights=True,
    ),
    Family(
        model_type="qwen3_5",
        text="Qwen3_5",
        vision="Qwen3_5Vision",
        body="Qwen3_5Model",
        head="Qwen3_5ForConditionalGeneration",
        patches=_QWEN3_5,
        unusual=_QWEN3_5_NAMES,
        recurrent=True,
        zero_centred=True,
        video_timestamps=True,
        flops=True,
        batching=True,
        vllm_weights=True,
    ),
    Family(
        model_type="qwen3_5_moe",
        text="Qwen3_5Moe",
        vision="Qwen3_5MoeVision",
        body="Qwen3_5MoeModel",
        head="Qwen3_5MoeForConditionalGeneration",
        patches=(*_QWEN3_5, "experts"),
        unusual=_QWEN3_5_NAMES,
        recurrent=True,
        zero_centred=True,
        moe=True,
        video_timestamps=True,
        flops=True,
        batching=True,
        vllm_weights=True,
    ),
    Family(
        model_type="qwen4",
        text="Qwen4Text",
        vision="Qwen4Vision",
        body="Qwen4Model",
        head="Qwen4ForConditionalGeneration",
        patches=_QWEN4,
        recurrent=True,
        zero_centred=True,
        video_timestamps=True,
    ),
    Family(
        model_type="qwen4_moe",
        text="Qwen4MoeText",
        vision="Qwen4MoeVision",
        body="Qwen4MoeModel",
        head="Qwen4MoeForConditionalGeneration",
        patches=(*_QWEN4, "experts"),
        recurrent=True,
        zero_centred=True,
        moe=True,
        video_timestamps=True,
    ),
    Family(
        model_type="qwen4_exp",
        text="Qwen4ExpText",
        vision="Qwen4ExpVision",
        body="Qwen4ExpModel",
        head="Qwen4ExpForConditionalGeneration",
        patches=(*_QWEN4, "experts"),
        recurrent=True,
        zero_centred=True,
        moe=True,
        video_timestamps=True,
    ),
    Family(
        model_type="qwen2_5_vl",
        text="Qwen2_5_VL",
        vision="Qwen2_5_VLVision",
        body="Qwen2_5_VLModel",
        head="Qwen2_5_VLForConditionalGeneration",
        patches=(*_LLAMA, *_RMS_NORM_VISION),
        unusual={
            **_QWEN2_VL_NAMES,
            "tower": "Qwen2_5_VisionTransformerPretrainedModel",
            "patch_embed": "Qwen2_5_VisionPatchEmbed",
            "vision_mlp": "Qwen2_5_VLMLP",
            "merger": "Qwen2_5_VLPatchMerger",
            "vision_rotary_embedding": "{vision}RotaryEmbedding Qwen2_5_VisionRotaryEmbedding",
        },
    ),
    Family(
        model_type="qwen2_vl",
        text="Qwen2VL",
        vision="Qwen2VLVision",
        body="Qwen2VLModel",
        head="Qwen2VLForConditionalGeneration",
        patches=(*_LLAMA, *_LAYER_NORM_VISION),
        unusual={
            **_QWEN2_VL_NAMES,
            "tower": "Qwen2VisionTransformerPretrainedModel",
            "patch_embed": "PatchEmbed",
            "vision_attention": "VisionAttention",
            "vision_mlp": "VisionMlp",
            "merger": "PatchMerger",
            "vision_rotary_embedding": "{vision}RotaryEmbedding VisionRotaryEmbedding",
        },
    ),
    Family(
        model_type="qwen3",
        text="Qwen3",
        vision="",
        body="Qwen3Model",
        head="Qwen3ForCausalLM",
        patches=_QWEN3,
        flops=True,
    ),
    Family(
        model_type="qwen3_moe",
        text="Qwen3Moe",
        vision="",
        body="Qwen3MoeModel",
        head="Qwen3MoeForCausalLM",
        patches=(*_QWEN3, "experts"),
        moe=True,
        flops=True,
    ),
    Family(
        model_type="qwen2",
        text="Qwen2",
        vision="",
        body="Qwen2Model",
        head="Qwen2ForCausalLM",
        patches=_LLAMA,
        flops=True,
    ),
    Family(
        model_type="llama",
        text="Llama",
        vision="",
        body="LlamaModel",
        head="LlamaForCausalLM",
        patches=_LLAMA,
        flops=True,
    ),
]
BY_TYPE = {family.model_type: family for family in FAMILIES}


def find_family(model_type: object) -> Family | None:
    """By the `model_type` of a whole model or of its thinker. A damaged config.json may hold anything there."""
    for family in FAMILIES:
        if model_type in (family.model_type, family.config_type):
            return family
    return None
