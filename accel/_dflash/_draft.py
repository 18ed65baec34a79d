"""The weights of a draft, in transformers' own Qwen3 layers."""

from typing import Any

import torch
from torch import nn

from accel._dflash._settings import Settings
from accel._support._runtime import require

_READ_BY_STOCK = ("device", "generate")  # before anything else, when transformers' own loop is given a draft


class DFlashDraft(nn.Module):
    """It has no forward, since its attention belongs with the drafter's buffers. Its weights are not initialised."""

    def __init__(self, config: Any, settings: Settings, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        qwen3, width = require("transformers.models.qwen3.modeling_qwen3"), config.hidden_size
        self.config, self.settings = config, settings
        with torch.device("meta"):
            self.fc = nn.Linear(len(settings.target_layer_ids) * width, width, bias=False)
            self.hidden_norm = qwen3.Qwen3RMSNorm(width, config.rms_norm_eps)
            self.layers = nn.ModuleList(qwen3.Qwen3DecoderLayer(config, i) for i in range(config.num_hidden_layers))
            self.norm = qwen3.Qwen3RMSNorm(width, config.rms_norm_eps)
        self.to(dtype).to_empty(device=device)
        self.rotary_emb = qwen3.Qwen3RotaryEmbedding(config).to(device)  # whose frequencies stay in fp32
        self.requires_grad_(False).eval()

    def __getattr__(self, name: str) -> Any:
        if name in _READ_BY_STOCK:
            advice = "To generate with it, call accel.patch_all(), and skip neither 'speculation' nor 'generate'"
            raise AttributeError(f"a DFlash draft is not a transformers model, so it has no {name!r}. {advice}")
        return super().__getattr__(name)


def require_fit(config: Any, settings: Settings, target: Any) -> None:
    """A draft borrows the target's embedding and LM head, and reads its hidden states."""
    text = target.config.get_text_config()
    sizes = {"hidden_size": config.hidden_size, "vocab_size": config.vocab_size}
    for name, size in (sizes | {"num_hidden_layers": settings.num_target_layers}).items():
        if getattr(text, name) != size:
            raise ValueError(f"the draft was made for a model whose {name} is {size}, not {getattr(text, name)}")
