"""What makes a token the same as an earlier call's: all that it brings to the layers.

That is its id or embedding, its DeepStack features and its position. So an image counts by its features, and it does
not matter what has made the embeddings.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from accel.ops._digest import digest_rows
from accel.patches.transformers.caches import tokens_in
from accel.patches.transformers.compact.guards import TextGuard
from accel.patches.transformers.compact.planning import Batch
from accel.patches.transformers.packing.split import is_flash
from accel.plugin import Refusal, Unavailable

_NOT_LEFT_PADDED = Refusal(
    "unsupported", "the attention mask", "is not a mask of 0 and 1 with all padding on the left (pad on the left)"
)
_PACKED = Refusal(
    "unsupported",
    "the position ids",
    "do not increase in steps of 1, so FlashAttention would treat the sequence as packed",
)
_AXES = 3


@dataclass(frozen=True)
class Prompts:
    """On the host."""

    rows: list[Tensor]
    """Each is [tokens, width], with a line of integers for each real token."""
    length: int
    """Of the batch, with its padding."""
    ends_of_media: list[int]
    """For each row, the position after its last image or video, or 0."""
    visual: Tensor
    """[rows, length], and true at the tokens that have DeepStack features."""

    @property
    def paddings(self) -> list[int]:
        return [self.length - len(row) for row in self.rows]

    def visual_numbers(self, start: int, stop: int) -> Tensor:
        """Of those in a range of columns, among all that have DeepStack features."""
        numbers = self.visual.flatten().cumsum(0).view_as(self.visual) - 1
        return numbers[:, start:stop][self.visual[:, start:stop]]

    def distinct_tokens(self) -> int:
        """Those that `compact` would compute."""
        rows = sorted(self.rows, key=lambda row: row.numpy().tobytes())
        return sum(map(len, rows)) - sum(map(common_length, rows, rows[1:]))


def common_length(first: Tensor, second: Tensor) -> int:
    length = min(len(first), len(second))
    differences = (first[:length] != second[:length]).any(1).nonzero()
    return int(differences[0]) if len(differences) else length


def read_prompts(guard: TextGuard, model: Any, inputs: Mapping[str, Any], more: Tensor) -> tuple[Prompts, Tensor]:
    """From a call of the text model. `more` comes to the host in the same sync. Raises `Unavailable`."""
    batch = Batch.of(model, inputs)
    visual, levels = inputs.get("visual_pos_masks"), inputs.get("deepstack_visual_embeds") or ()
    visual = (
        torch.zeros_like(batch.real()) if visual is None else visual.view(*batch.shape, -1)[..., 0].to(batch.device)
    )
    lines = _lines(tokens_in(inputs), batch.positions(), visual, levels)
    mask = batch.real() if batch.mask is None else batch.mask.to(batch.device)
    counter = guard.text_positions(batch.positions()) if is_flash(model.config) else None
    parts = [lines, visual, mask != 0, mask == 1, more, *([] if counter is None else [counter.to(batch.device)])]
    on_host = torch.cat([part.flatten().long() for part in parts]).cpu().split([part.numel() for part in parts])
    lines, visual, real, is_one, more, *counters = (
        each.view(part.shape) for each, part in zip(on_host, parts, strict=True)
    )
    if not (torch.equal(real, is_one) and real[:, -1].all() and (real.diff() >= 0).all()):
        raise Unavailable(_NOT_LEFT_PADDED)
    if counters and ((counters[0].diff() != 1) & (real[:, :-1] == 1)).any():
        raise Unavailable(_PACKED)
    rows = [each[-count:] for each, count in zip(lines, real.sum(1).tolist(), strict=True)]
    return Prompts(rows, batch.shape[1], _ends_of_media(lines[..., -_AXES:]), visual == 1), more


def read_answers(steps: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """[rows, steps, width] on the device, from the ids or embeddings and the position ids of each step."""
    tokens, positions = zip(*steps, strict=True)
    return _lines(torch.cat(tokens, 1), torch.cat(positions, -1), None, ())


def _lines(tokens: Tensor, positions: Tensor, visual: Tensor | None, levels: Sequence[Tensor]) -> Tensor:
    rows, length = tokens.shape[:2]
    own = digest_rows(tokens.reshape(rows * length, -1))
    features = torch.zeros_like(own)
    if visual is not None and levels and len(levels[0]):
        digests = digest_rows(torch.cat([digest_rows(level) for level in levels], 1)).to(own.device)
        numbers = visual.flatten().cumsum(0, dtype=torch.int32) * visual.flatten()  # from 1, and 0 for text
        features = pad(digests, (0, 0, 1, 0)).index_select(0, numbers.clamp(max=len(digests)))
    # Of four axes, the first is the text's own count, which the rotary embedding does not read.
    axes = (positions[None] if positions.dim() == 2 else positions[-_AXES:]).expand(_AXES, rows, length)
    if axes.is_floating_point():  # as Omni's are
        axes = axes.float().view(torch.int32)
    return torch.cat([own, features, axes.flatten(1).T.to(own)], 1).view(rows, length, -1)


def _ends_of_media(positions: Tensor) -> list[int]:
    """mRoPE's axes differ only within an image or video."""
    is_media = (positions != positions[..., :1]).any(-1)
    ends = torch.arange(1, is_media.shape[1] + 1, device="cpu")
    return (is_media * ends).amax(1).tolist()
