"""DFlash as the drafter: one pass of a few layers fills a block of masks behind the last token.

Each of those layers also attends to a context, which it projects from the target's hidden states.
"""

from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from accel._internal import DFlashDraft, record, require_fit, send
from accel.ops import rotary_mul
from accel.patches.transformers.generate.replays import Inputs, Replays
from accel.patches.transformers.layers.matmul import call_layer
from accel.patches.transformers.speculation.dflash_context import Context
from accel.patches.transformers.speculation.drafter import Accepted, Drafter, Prompt, in_chunks

_LEAST_ROOM, _ALIGNMENT = 256, 64  # tokens
_LOADED_BY_OTHERS = "accel cannot run a DFlash draft that was loaded as {}. Load it with accel.speculation.load_dflash"


def is_dflash(assistant: Any) -> bool:
    """Raises for such a checkpoint in another class. `AutoModel` makes a plain Qwen3 of it, without `fc`."""
    if not isinstance(assistant, DFlashDraft) and hasattr(getattr(assistant, "config", None), "dflash_config"):
        raise ValueError(_LOADED_BY_OTHERS.format(type(assistant).__name__))
    return isinstance(assistant, DFlashDraft)


class DFlash(Drafter):
    """It always computes a whole block, as in its training, however few of the tokens are asked for."""

    def __init__(self, draft: Any, target: Any, most: int | None) -> None:
        require_fit(draft.config, draft.settings, target)
        self._draft, self._block_size = draft, draft.settings.block_size
        self.most = min(most or self._block_size, self._block_size - 1)
        self.hidden_layers = [index + 1 for index in draft.settings.target_layer_ids]  # after the embeddings
        self._embedding, self._head = target.get_input_embeddings(), target.get_output_embeddings()
        self._weight = draft.fc.weight
        self._replays = Replays(draft, self._weight.device)
        self._context: Context | None = None

    def start(self, prompt: Prompt) -> None:
        assert prompt.hidden is not None
        hidden, self._may_change = prompt.hidden.to(self._weight), prompt.may_change
        rows, length, _ = hidden.shape  # without the tokens that were in the caller's cache
        mask = hidden.new_ones(rows, length) if prompt.mask is None else prompt.mask[:, -length:]
        self._real, self._lengths = mask.to(hidden.device) != 0, [0] * rows
        # The last token comes again with the first news. Padding may hold NaN, which no mask keeps out of a sum.
        if length > 1:
            self._extend(hidden[:, :-1].masked_fill(~self._real[:, :-1, None], 0), [length - 1] * rows)

    def draft(self, news: Sequence[Accepted], count: int) -> Tensor:
        *earlier, latest = news
        for chunk in in_chunks(earlier, len(earlier)) if earlier else ():
            assert chunk.hidden is not None
            self._extend(chunk.hidden.to(self._weight), chunk.counts)
        assert latest.hidden is not None
        mask, width = self._draft.settings.mask_token_id, self.most + 1  # one width, and so one graph
        blocks = [(row[-1:] or [mask]) + [mask] * (self._block_size - 1) for row in latest.tokens]
        embeds = self._embedding(send(torch.tensor(blocks, device="cpu"), latest.hidden.device))
        hidden = torch.nn.functional.pad(latest.hidden, (0, 0, 0, width - latest.hidden.shape[1]))
        context, columns = self._advance(latest.counts, width, self._block_size)
        inputs = {"hidden": hidden.to(self._weight), "embeds": embeds.to(self._weight), "columns": columns}
        states = self._step(context, inputs).last_hidden_state[:, 1 : count + 1]
        drafts: Tensor = call_layer(self._head, states.to(latest.hidden).contiguous()).argmax(-1)
        return drafts

    def close(self) -> None:
        self._replays.drop()
        self._context = None

    def _advance(self, counts: list[int], width: int, block_size: int) -> tuple[Context, Tensor]:
        """The columns for `width` tokens of context, of which each row keeps its count, and then for a block."""
        starts, self._lengths = self._lengths, [sum(each) for each in zip(self._lengths, counts, strict=True)]
        context = self._context_with_room()
        start, end = torch.tensor([starts, self._lengths], device="cpu")[..., None]
        kept = start + torch.arange(width, device="cpu")
        columns = kept.where(kept < end, context.capacity - 1), end + torch.arange(block_size, device="cpu")
        return context, send(torch.cat(columns, 1), self._weight.device)

    def _context_with_room(self) -> Context:
        needed = max(self._lengths) + 2 * self._block_size + 1  # a block, the op's copy of it, and the last column
        if not self._context or needed > self._context.capacity:
            self._replays.drop()
            room = _LEAST_ROOM + (needed - self._real.shape[1]) // 2
            capacity = -(-(needed + room) // _ALIGNMENT) * _ALIGNMENT
            self._context = Context(self._draft, self._real, capacity, self._context)
        return self._context

    def _extend(self, hidden: Tensor, counts: list[int]) -> None:
        """For the prompt, and for the tokens of a pause."""
        context, columns = self._advance(counts, hidden.shape[1], 0)
        features, angles = _features(self._draft, context, hidden, columns)
        for index, layer in enumerate(self._draft.layers):
            context.write(index, columns, *_keys_and_values(layer.self_attn, features, angles))

    def _step(self, context: Context, inputs: Inputs) -> Any:
        record.counters["generate"].update(row_steps=len(self._lengths))
        return self._replays.take(partial(_fill_block, self._draft, context), inputs, context, self._may_change)


def _fill_block(draft: Any, context: Context, inputs: Inputs) -> Any:
    """The new context and the block go through each projection together, so that its weight is read once."""
    x, columns = inputs["embeds"], inputs["columns"]
    block = slice(None), slice(-x.shape[1], None)
    features, angles = _features(draft, context, inputs["hidden"], columns)
    attend, block_angles = context.attention(columns[block]), [each[block] for each in angles]
    for index, layer in enumerate(draft.layers):
        attention, normed = layer.self_attn, layer.input_layernorm(x)
        k, v = _keys_and_values(attention, torch.cat([features, normed], 1), angles)
        context.write(index, columns, k, v)
        q = rotary_mul(attention.q_norm(_heads(attention, attention.q_proj, normed)), *block_angles)
        x = x + call_layer(attention.o_proj, attend(index, q, k[block], v[block]).flatten(2))
        x = x + layer.mlp(layer.post_attention_layernorm(x))
    return SimpleNamespace(last_hidden_state=draft.norm(x), hidden_states=None)


def _features(draft: Any, context: Context, hidden: Tensor, columns: Tensor) -> tuple[Tensor, list[Tensor]]:
    """What all layers project, and the cos and sin of the columns."""
    angles = draft.rotary_emb(hidden, context.positions.gather(1, columns))
    return draft.hidden_norm(call_layer(draft.fc, hidden)), [each[:, :, None] for each in angles]


def _keys_and_values(attention: Any, x: Tensor, angles: list[Tensor]) -> tuple[Tensor, Tensor]:
    k = attention.k_norm(_heads(attention, attention.k_proj, x))
    return rotary_mul(k, *angles), _heads(attention, attention.v_proj, x)


def _heads(attention: Any, projection: Any, x: Tensor) -> Tensor:
    heads: Tensor = call_layer(projection, x).unflatten(-1, (-1, attention.head_dim))
    return heads
