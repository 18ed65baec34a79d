"""The work in one training forward, read from what the model was given and what it returned."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention

from accel.flops._count import count

_INPUTS = (
    "attention_mask",
    "position_ids",
    "cu_seq_lens_q",
    "image_grid_thw",
    "video_grid_thw",
    "feature_attention_mask",
    "audio_feature_lengths",
    "labels",
    "shift_labels",
)
_HIDDEN = -1e3  # added to a score, this or less leaves it no weight
_QUERIES = 512  # summed at a time, since a sum widens its input to 8 bytes

Batch = dict[str, Any]


@dataclass
class Work:
    tokens: int = 0
    text: int = 0
    """FLOPs, with the head's."""
    towers: int = 0
    shared: int = 0
    """The tokens that `compact` did not compute."""
    digest: int = 0
    """Equal on ranks that were given the same tokens."""

    def add(self, batch: Batch, config: Any, frozen: dict[str, bool], is_split: bool) -> None:
        is_flash = "flash" in str(getattr(config, "_attn_implementation", ""))
        tokens, squares = _of_a_piece(batch) if is_split else extent(batch, is_flash)
        flops = count(
            config,
            [tokens],
            batch["image_grid_thw"],
            batch["video_grid_thw"],
            audio_lengths=_clips(batch),
            labelled_tokens=_head_rows(batch, tokens),
            **frozen,
        )
        attention = flops.text_attention * squares // max(1, tokens**2)  # it was counted for one long sample
        self.tokens += tokens
        self.text += flops.text_linear + attention + flops.delta_rule + flops.lm_head
        self.towers += flops.vision_linear + flops.vision_attention + flops.audio_linear + flops.audio_attention
        self.digest = hash((self.digest, squares, *batch["ids"].flatten().tolist()))


def noted(args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Batch:
    """It reads no values, so that the forward does not wait for the device."""
    given = next(t for t in (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")) if t is not None)
    ids = given if given.dim() == 2 else given.detach()[..., 0].clone()
    return {"ids": ids, "logit_rows": _logit_rows(output), **{name: kwargs.get(name) for name in _INPUTS}}


def extent(batch: Batch, is_flash: bool = False) -> tuple[int, int]:
    """The tokens without padding, and the sum of the samples' lengths squared."""
    mask = batch["attention_mask"]
    if isinstance(mask, dict):  # by kind of layer
        mask = mask.get("full_attention")
    if isinstance(mask, flex_attention.BlockMask):
        queries, keys = mask.seq_lengths
        mask = flex_attention.create_mask(mask.mask_mod, len(batch["ids"]), 1, queries, keys, mask.kv_indices.device)
    if isinstance(mask, Tensor) and mask.dim() == 4:
        rows, length = batch["ids"].shape
        tokens, squares = zip(*map(_under_a_mask, mask[:, 0].expand(rows, length, -1)), strict=True)
        return sum(tokens), sum(squares)
    lengths = _lengths(batch, mask, is_flash)
    return sum(lengths), sum(n * n for n in lengths)


def _under_a_mask(mask: Tensor) -> tuple[int, int]:
    """Of [queries, keys]. A sample of n tokens has n (n + 1) / 2 pairs, from which its square follows."""
    sees = mask > _HIDDEN if mask.is_floating_point() else mask.bool()
    queries, keys = sees.shape
    seen = torch.cat([part.sum(1) for part in sees.split(_QUERIES)])
    # Padding is hidden from itself. Or else, to keep its softmax finite, it sees itself alone or everything.
    real = sees.diagonal(keys - queries)
    if 1 < (seen == keys).sum() < queries:
        real = real & (seen < keys)
    watchers = torch.stack([sees[some].sum(0) for some in real.nonzero().flatten().split(_QUERIES)]).sum(0)
    real = real & ((seen > 1) | (watchers[keys - queries :] > 1))
    return int(real.sum()), int((2 * seen[real] - 1).sum())


def _lengths(batch: Batch, mask: Any, is_flash: bool) -> list[int]:
    """Of the samples in a padded or a packed batch."""
    rows, length = batch["ids"].shape
    if batch["cu_seq_lens_q"] is not None:
        return list(batch["cu_seq_lens_q"].diff().tolist())
    # Beside a mask of ones, only FlashAttention goes by the position ids.
    if isinstance(mask, Tensor) and mask.dim() == 2 and not (is_flash and rows == 1 and mask.eq(1).all()):
        # LLaMA-Factory numbers the samples of a row from 1.
        return [n for row in mask.cpu().long() for n in row.bincount()[1:].tolist()]
    if (counter := _counter(batch)) is not None:
        starts = counter.diff(prepend=counter[:, :1]).ne(1).flatten().nonzero().flatten()
        return list(starts.diff(append=torch.tensor([rows * length])).tolist())
    return [length] * rows


def _of_a_piece(batch: Batch) -> tuple[int, int]:
    """As `extent`, for one rank's piece of the rows. The token at position p adds 2 p + 1 to its sample's square."""
    mask, counter = batch["attention_mask"], _counter(batch)
    if counter is None:
        return extent(batch)
    if isinstance(mask, Tensor) and mask.shape == counter.shape:
        counter = counter[mask.cpu().bool()]
    return counter.numel(), int((2 * counter.long() + 1).sum())


def _counter(batch: Batch) -> Tensor | None:
    """Packed samples restart a text counter, which is row 0 of four. The three mRoPE rows alone are no guide."""
    positions: Tensor | None = batch["position_ids"]
    if positions is None or (positions.dim() == 3 and len(positions) != 4):
        return None
    return (positions[0] if positions.dim() == 3 else positions).cpu().expand(batch["ids"].shape)


def _logit_rows(output: Any) -> Tensor | int | None:
    candidates = output[:2] if isinstance(output, tuple) else [getattr(output, "logits", None)]
    logits = next((t for t in candidates if isinstance(t, Tensor) and t.dim() > 1), None)
    if logits is None:
        return None
    # Under `token_logprobs` a row holds just a loss and an entropy, which are zero if it was skipped.
    return logits.shape[:-1].numel() if logits.shape[-1] > 2 else logits.detach()[..., 0].ne(0).sum()


def _head_rows(batch: Batch, tokens: int) -> int:
    """Those of the logits. A loss that builds none, whoever fused it, has need of the labelled rows alone."""
    rows, labels = batch["logit_rows"], batch["shift_labels"]
    if labels is None and batch["labels"] is not None:
        labels = batch["labels"][..., 1:]
    if rows is None:
        rows = tokens if labels is None else labels.ne(-100).sum()
    return min(tokens, int(rows))


def _clips(batch: Batch) -> Any:
    mask = batch["feature_attention_mask"]
    return batch["audio_feature_lengths"] if mask is None else mask.bool().sum(-1)
