"""Whether packing or `compact` saves enough to repay a slower attention kernel than the model's own, by an estimate."""

from typing import Any

import torch
from torch import Tensor

from accel._internal import head_dim, matmul_dtype, text_weights
from accel.ops._attention.speed import causal_pairs, fastest, speed_of, speed_of_sdpa, time_of_op
from accel.patches.transformers.compact.layout import Layout
from accel.plugin import Refusal

NOT_REPAID = Refusal(
    "no gain",
    "the model's own attention kernel",
    "is estimated to be faster on this batch, even though it computes more",
)
# With its backward, attention costs 3.5 forwards, and a matmul 3, or 2 if its weight is frozen. This takes the latter.
_WEIGHT_OF_ATTENTION_IN_TRAINING = 3.5 / 2


def packing_repays(config: Any, embeds: Tensor, lengths: list[int]) -> bool:
    """Stock's SDPA computes each row squared, under a mask."""
    if embeds.device.type != "cuda":
        return True
    rows, tokens, _ = embeds.shape
    q = _like_queries(embeds, (rows, config.num_attention_heads, tokens, head_dim(config)))
    return time_of_op(q, lengths, lengths) <= rows * tokens**2 / speed_of_sdpa(q, masked=True)


def compacting_repays(config: Any, embeds: Tensor, layout: Layout) -> bool:
    """Times are given as work at FlashAttention 2's speed."""
    if embeds.device.type != "cuda":
        return True
    (rows, tokens), lengths = layout.shape, layout.lengths
    q = _like_queries(embeds, (rows, config.num_attention_heads, tokens, head_dim(config)))
    if config._attn_implementation == "sdpa":
        masked = min(lengths) < tokens  # and then nothing is skipped
        stock = rows * tokens**2 / (1 if masked else 2) / speed_of_sdpa(q, masked=masked)
        if len(lengths) > rows:  # packed rows have `packing_repays` to fall back on
            stock = min(stock, time_of_op(q, lengths, lengths))
    else:
        stock = causal_pairs(lengths, lengths) / speed_of(config._attn_implementation, q.device)
    lost = time_of_op(q, layout.q_lengths, layout.k_lengths) - stock
    if lost <= 0:
        return True

    layers = config.num_hidden_layers - list(getattr(config, "layer_types", None) or ()).count("linear_attention")
    lost *= 4 * q.shape[1] * q.shape[3] * layers  # from pairs to FLOPs
    if torch.is_grad_enabled():
        lost *= _WEIGHT_OF_ATTENTION_IN_TRAINING
    saved = (rows * tokens - sum(layout.q_lengths)) * 2 * text_weights(config) / fastest(q.device)
    return bool(lost <= saved)


def _like_queries(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """With the memory of one head, which is enough to ask what kernel would run."""
    head = x.new_empty(shape[-1], dtype=matmul_dtype(x), requires_grad=torch.is_grad_enabled())
    return head.expand(shape)
