"""What the head is trained on: the real tokens of one batch or several, padded or packed, in one row."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from accel._support._runtime import send

IGNORED = -100


class Tokens(NamedTuple):
    hidden: Tensor
    """The model's, after its final norm."""
    ids: Tensor
    targets: Tensor
    """The label that the model itself predicts from each token."""
    positions: Tensor
    """[tokens, 3], for mRoPE."""
    starts: Tensor
    """On the host: whether each token is the first of a sample."""


def tokens_of(
    hidden: Tensor, ids: Tensor | None, labels: Tensor, mask: Any, positions: Tensor | None, options: Mapping[str, Any]
) -> Tokens:
    """From the arguments of the model's forward. `options` are its further keywords."""
    if ids is None:
        raise ValueError("the MTP head embeds the next tokens itself, so training it needs input_ids")
    if mask is not None and getattr(mask, "shape", None) != ids.shape:
        raise ValueError("training the MTP head needs an attention mask of the shape of input_ids, or none")
    targets = options.get("shift_labels")
    targets = pad(labels[:, 1:], (0, 1), value=IGNORED) if targets is None else targets
    if not targets.shape == ids.shape == hidden.shape[:2]:
        raise ValueError("training the MTP head needs a label and a hidden state for each of the input_ids")
    targets = targets.masked_fill(targets == options.get("ignore_index", IGNORED), IGNORED)
    positions = torch.arange(ids.shape[1], device=ids.device)[None] if positions is None else positions
    axes = positions.expand(len(positions) if positions.dim() == 3 else 4, *ids.shape).flatten(1)

    kept = torch.arange(ids.numel(), device="cpu") if mask is None else mask.cpu().flatten().nonzero().flatten()
    starts = _starts(kept, ids.shape[1], axes[0] if len(axes) != 3 else None, options)
    kept, tensors = send(kept, hidden.device), (hidden.flatten(0, 1), ids.flatten(), targets.flatten(), axes.T)
    hidden, ids, targets, positions = (t.to(hidden.device).index_select(0, kept) for t in tensors)
    return Tokens(hidden, ids, targets, positions[:, -3:].expand(-1, 3), starts)


def _starts(kept: Tensor, width: int, counter: Tensor | None, options: Mapping[str, Any]) -> Tensor:
    """A sample begins with a row, where the text's position ids do not rise, and where the batch's bounds say so."""
    changes = [(kept // width).diff() != 0]
    if counter is not None:
        changes.append(counter.cpu()[kept].diff() <= 0)
    if (numbers := options.get("seq_idx")) is not None:
        changes.append(numbers.cpu().flatten()[kept].diff() != 0)
    starts = pad(torch.stack(changes).any(0), (1, 0), value=True)[: len(kept)]
    if (bounds := options.get("cu_seq_lens_q")) is not None:
        starts |= torch.isin(torch.arange(len(kept), device="cpu"), bounds.cpu())
    return starts


def joined(parts: Sequence[Tokens]) -> Tokens:
    return Tokens(*(torch.cat(each) for each in zip(*parts, strict=True)))
