"""The keys and values of a DFlash draft, written in place, and a block's attention to them."""

import contextlib
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from accel.ops._attention.sdpa_kernels import sdpa
from accel.ops._decode_attention import decode_attention

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # a layer's index, and the block's q, k and v


class Context:
    """Its columns are those of the target's cache. `real` is [rows, columns], and false at the prompt's padding.

    Tensors of tokens are [rows, tokens, heads, head_dim]. What is not to be kept is written to the last column.
    """

    def __init__(self, draft: Any, real: Tensor, capacity: int, earlier: "Context | None") -> None:
        self.capacity, self._settings, attention = capacity, draft.settings, draft.layers[0].self_attn
        self._scale, self._columns = attention.scaling, torch.arange(capacity, device=real.device)
        self._padding = torch.nn.functional.pad(~real, (0, capacity - real.shape[1]))
        self._starts = self._padding.float().argmin(1)
        self.positions = (~self._padding).cumsum(1) - 1
        """A draft counts plainly, also where the target has mRoPE."""
        shape = len(draft.layers), 2, len(real), draft.config.num_key_value_heads, capacity, attention.head_dim
        self._buffers = draft.fc.weight.new_zeros(shape)
        if earlier:
            self._buffers[..., : earlier.capacity, :] = earlier._buffers
        # For `Replays`. A step writes all that it changes before it reads it, so it can be repeated as it is.
        self.states: list[Tensor] = []
        self.prefixes = None

    def repeating_the_step(self, earlier_states: Sequence[Tensor]) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def write(self, layer: int, columns: Tensor, k: Tensor, v: Tensor) -> None:
        for buffer, new in zip(self._buffers[layer], (k, v), strict=True):
            new = new.transpose(1, 2).to(buffer.dtype)
            buffer.scatter_(2, columns[:, None, :, None].expand(new.shape), new)

    def attention(self, block: Tensor) -> Attend:
        """For a block at these columns, which has been written by the time that a layer attends."""
        ends = block[:, -1] + 1
        hidden = self._padding | (self._columns >= ends[:, None])
        seen_by = cache(partial(self._seen, block, hidden))

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            (keys, values), rule = self._buffers[layer], self._settings.attention[layer]
            if rule.is_causal or rule.window:
                return self._attend_by_mask(q, keys, values, *seen_by(rule))
            # The op is causal, so its tokens stand behind the block. The mask hides the copies that it writes there.
            k, v = k.to(keys.dtype), v.to(keys.dtype)
            return decode_attention(q, k, v, keys, values, hidden, self._starts, ends, self._scale)

        return attend

    def _seen(self, block: Tensor, hidden: Tensor, rule: Any) -> tuple[Tensor | None, Tensor]:
        """The columns within the block's reach, unless that is all of them, and which of those each token sees."""
        columns, reach = self._columns[None], rule.window and rule.window + block.shape[1] - 1
        if is_cut := bool(reach and reach < self.capacity):
            columns = (block[:, -1:] + 1 - reach).clamp(min=0) + columns[:, :reach]
            hidden = hidden.gather(1, columns)
        distances, seen = block[:, :, None] - columns[:, None], ~hidden[:, None]
        if rule.is_causal:
            seen = seen & (distances >= 0)
        if rule.window:
            seen = seen & (distances.abs() < rule.window)
        return columns if is_cut else None, seen

    def _attend_by_mask(self, q: Tensor, keys: Tensor, values: Tensor, columns: Tensor | None, seen: Tensor) -> Tensor:
        """The heads that share a key head become the queries of one, so that no key is repeated."""
        if columns is not None:
            index = columns[:, None, :, None].expand(-1, keys.shape[1], -1, keys.shape[3])
            keys, values = keys.gather(2, index), values.gather(2, index)
        rows, tokens, heads, head_dim = q.shape
        queries = q.transpose(1, 2).reshape(rows, keys.shape[1], -1, head_dim).to(keys.dtype)
        seen = seen.repeat(1, heads // keys.shape[1], 1)[:, None]
        out = sdpa(queries, keys, values, seen, self._scale, False)
        return out.reshape(rows, heads, tokens, head_dim).transpose(1, 2)
