"""LoRA as a case trains it: rank 16 on the seven projections of every text layer."""

from dataclasses import dataclass
from typing import Any

import torch

from accel._support._runtime import require

USUAL_DROPOUT = 0.05


@dataclass(frozen=True)
class Lora:
    dropout: float = 0.0
    checkpointing: bool = False
    in_fp32: bool = True
    """PEFT's default, which trainers run under autocast. Otherwise the adapters have the model's dtype."""

    def adapt(self, model: Any) -> Any:
        peft, targets = require("peft"), r".*language_model.*\.(q|k|v|o|gate|up|down)_proj"
        if self.checkpointing:
            enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
            enable({"use_reentrant": False})
        config = peft.LoraConfig(r=16, lora_dropout=self.dropout, target_modules=targets)
        return peft.get_peft_model(model, config, autocast_adapter_dtype=self.in_fp32)

    def autocast(self, model: Any) -> torch.autocast:
        is_half = model.dtype != torch.float32
        return torch.autocast(model.device.type, model.dtype if is_half else None, enabled=self.in_fp32 and is_half)
