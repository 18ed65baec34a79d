"""Ulysses' sequence parallelism: each rank of a group has a slice of the tokens, and in attention a slice of the heads.

A trainer brings it by wrapping transformers' call of FlashAttention. Its patch enters that wrapper in `WRAPPERS`.
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from accel._internal import send

Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor]


@dataclass(frozen=True)
class Split:
    size: int
    rank: int
    to_heads: Callable[[Tensor], Tensor]
    """From [a slice of the tokens, heads, ...] to [tokens, a slice of the heads, ...]. All ranks must call it."""
    to_tokens: Callable[[Tensor], Tensor]
    """And back."""
    slices_on_entry: Callable[[Any], bool]
    """Whether a text model is given the whole row, and takes this rank's slice itself."""

    def mine(self, tensor: Tensor, axis: int) -> Tensor:
        return tensor.chunk(self.size, axis)[self.rank]

    def whole(self, tensor: Tensor, axis: int) -> Tensor:
        """The slices of all ranks. Its backward sums their gradients."""
        tokens = tensor.movedim(axis, 0)
        for_each_rank = tokens[:, None].expand(-1, self.size, *tokens.shape[1:])
        return self.to_heads(for_each_rank).squeeze(1).movedim(0, axis)

    def agrees_on(self, number: int, device: torch.device) -> bool:
        return len(set(self.whole(send(torch.tensor([number], device="cpu"), device), 0).tolist())) == 1

    def attend(self, attend: Attend, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """`attend` takes whole rows, of [tokens, heads, head_dim]."""
        if (copies := self.size // k.shape[1]) > 1:  # each rank needs a head of keys
            k, v = (t[:, :, None].expand(-1, -1, copies, -1).flatten(1, 2) for t in (k, v))
        return self.to_tokens(attend(self.to_heads(q), self.to_heads(k), self.to_heads(v), scale))


# For each wrapper: what it calls, and how it splits the rows at this moment, if at all.
WRAPPERS: dict[object, Callable[[], tuple[object, Split | None]]] = {}


def flash_call() -> tuple[object, Split | None]:
    """The function that transformers' FlashAttention comes to, beneath any known wrapper, and that one's split."""
    function = importlib.import_module("transformers.integrations.flash_attention")._flash_attention_forward
    return WRAPPERS[function]() if function in WRAPPERS else (function, None)


def is_flash(config: Any) -> bool:
    return "flash" in str(config._attn_implementation)


def split_of(config: Any) -> Split | None:
    return flash_call()[1] if WRAPPERS and is_flash(config) else None
