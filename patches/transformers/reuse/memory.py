"""Entries give their memory back before a model's call would need it.

The estimates are generous, since too much room costs only a miss. Where there is no telling, as for a backward and the
optimiser, nothing stays on a GPU or NPU.
"""

from typing import Any

import torch
from torch import Tensor

from accel._internal import HOST, current, head_dim, held, make_room, shrink
from accel.patches.transformers.calls import Generating
from accel.plugin import is_capturing

_SPARE = 1 << 30  # bytes, for workspaces, graphs and fragmentation
_WIDTHS_IN_A_LAYER = 32  # how many hidden states' worth a layer holds at once, its MLP included
_FP32 = 4


def leave_the_device(device: torch.device) -> None:
    if device != HOST:
        shrink(device, 0)


def make_room_to_encode(tower: Any, pixels: Tensor) -> None:
    config = tower.config
    width = getattr(config, "embed_dim", config.hidden_size) * _WIDTHS_IN_A_LAYER
    scores = 3 * config.num_heads * len(pixels) if config._attn_implementation == "eager" else 0
    _make_room(pixels.device, len(pixels) * (width + scores), config.depth)


def make_room_to_decode(model: Any, device: torch.device, rows: int, length: int) -> None:
    """For a cache that is about to grow to `length`, and is copied as it does. The logits are sorted too."""
    _make_room(device, rows * (2 * length * _cached_values(model.config) + 8 * model.config.vocab_size), 1)


def make_room_for_text(model: Any, tokens: Tensor) -> None:
    """`tokens` are ids or embeddings."""
    config, (rows, length) = model.config, tokens.shape[:2]
    scores = 3 * length * (config.num_attention_heads if config._attn_implementation == "eager" else 1)
    logits = 0 if current(Generating) else 3 * config.vocab_size
    width = config.hidden_size * _WIDTHS_IN_A_LAYER + scores + 2 * _cached_values(config)
    _make_room(tokens.device, rows * length * width, config.num_hidden_layers, rows * length * logits)


def _cached_values(config: Any) -> int:
    return int(2 * config.num_hidden_layers * config.num_key_value_heads * head_dim(config))


def _make_room(device: torch.device, values: int, layers: int, more: int = 0) -> None:
    """A layer needs so many `values`, which a backward keeps for all the `layers`."""
    if not held()[device] or is_capturing(device):
        return
    if torch.is_grad_enabled():
        leave_the_device(device)
        values *= layers
    make_room(device, (values + more) * _FP32 + _SPARE)
