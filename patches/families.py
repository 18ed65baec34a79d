"""The model families, and what each calls the things that are patched."""

from dataclasses import dataclass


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

    @property
    def module(self) -> str:
        return f"transformers.models.{self.model_type}.modeling_{self.model_type}"


def _qwen3_vl(model_type: str, name: str) -> Family:
    return Family(model_type, f"{name}Text", f"{name}Vision", f"{name}Model", f"{name}ForConditionalGeneration")


FAMILIES = [_qwen3_vl("qwen3_vl", "Qwen3VL"), _qwen3_vl("qwen3_vl_moe", "Qwen3VLMoe")]
