"""The model families, and what each calls the things that are patched."""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType


@dataclass(frozen=True)
class Family:
    model_type: str
    text: str
    """What the names of the text model's classes start with."""
    vision: str
    body: str
    """The class that joins the towers to the text model."""
    head: str
    """The class that adds the logits and the loss."""
    patches: tuple[str, ...]

    @property
    def module(self) -> str:
        return f"transformers.models.{self.model_type}.modeling_{self.model_type}"


Splicer = Callable[[Family, ModuleType], Callable[[], None]]

_TEXT = ("text_norm", "text_add_norm", "text_mlp", "text_rotary", "text_norm_rotary", "linear")
_VISION = ("vision_patch_embed", "vision_rotary", "vision_add_norm", "vision_attention", "vision_grids", "deepstack")
_TRAINING = ("loss", "fused_loss", "packed_attention", "mixed_batches")
_THINKER = "Qwen3OmniMoeThinkerForConditionalGeneration"


def _qwen3_vl(model_type: str, name: str, *more: str) -> Family:
    patches = (*_TEXT, *_VISION, "position_ids", *_TRAINING, *more)
    return Family(
        model_type, f"{name}Text", f"{name}Vision", f"{name}Model", f"{name}ForConditionalGeneration", patches
    )


FAMILIES = [
    _qwen3_vl("qwen3_vl", "Qwen3VL"),
    _qwen3_vl("qwen3_vl_moe", "Qwen3VLMoe", "experts"),
    Family(
        "qwen3_omni_moe", "Qwen3OmniMoeThinkerText", "Qwen3OmniMoeVision", _THINKER, _THINKER, (*_TRAINING, "experts")
    ),
]
