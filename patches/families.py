"""The model families, and what each calls the things that are patched."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    model_type: str
    norm: str
    mlp: str

    @property
    def module(self) -> str:
        return f"transformers.models.{self.model_type}.modeling_{self.model_type}"


FAMILIES = [
    Family("qwen3_vl", norm="Qwen3VLTextRMSNorm", mlp="Qwen3VLTextMLP"),
    Family("qwen3_vl_moe", norm="Qwen3VLMoeTextRMSNorm", mlp="Qwen3VLMoeTextMLP"),
]
