"""From a batch to its compact layout, with one host-device sync, or two if it is packed.

The advice asks the same code what would be saved.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor

from accel._internal import Labels, current, send
from accel.patches.transformers.caches import cache_in, is_set, tokens_in
from accel.patches.transformers.calls import is_generating
from accel.patches.transformers.compact.guards import TextGuard, attends_to_nothing_at_a_lead
from accel.patches.transformers.compact.layout import Layout, leads_of
from accel.patches.transformers.compact.prefixes import Tokens, find_prefixes
from accel.patches.transformers.compact.rows import numbered, running_total
from accel.patches.transformers.compact.samples import Packing
from accel.patches.transformers.packing.cost import NOT_REPAID, compacting_repays
from accel.patches.transformers.packing.split import Split
from accel.plugin import Refusal, is_plain

_BEYOND_ANY_VOCABULARY = 1 << 30
_NOT_A_MASK = Refusal("unsupported", "the attention mask", "has values other than 0 and 1")
_INNER_PADDING = Refusal(
    "unsupported",
    "a sequence",
    "of the batch has padding between its tokens, which changes the recurrent state of the linear attention",
)
_SCORED_PADDING = Refusal("unsupported", "a label", "is predicted from a padding token (set such labels to -100)")
_UNCHECKED_PADDING = Refusal(
    "unsupported",
    "the text model",
    "is frozen while gradients are enabled, so accel cannot check whether a loss reads padding (use torch.no_grad() "
    "if nothing is being trained)",
)
_MOST_PADDED = 2  # a delta net has each sample in a row of its own, and those may be this many times the packed row
_UNEVEN = Refusal("no gain", "the packed samples", "differ so much in length that the linear attention would be slower")
_ONE_AXIS = Refusal(
    "unsupported", "the packed samples", "need position ids with four axes (text, time, height and width) in this model"
)
_ONLY_NUMBERED = Refusal(
    "unsupported", "seq_idx", "is passed, but attention treats each sequence of this batch as a single sample"
)
_LAST_PADDING = Refusal(
    "unsupported",
    "a sequence",
    "of the batch ends in padding, so generate predicts from a padding token (pad on the left)",
)


@dataclass(frozen=True)
class Batch:
    """All that decides a layout, but for the embeddings. Making one launches nothing."""

    shape: tuple[int, int]
    device: torch.device
    dtype: torch.dtype
    """Of the embeddings."""
    has_ids: bool
    """Whether the text model is to look the embeddings up itself."""
    packing: Packing
    mask: Tensor | None
    position_ids: Tensor | None
    labels: Labels | None
    generates: bool
    has_cache: bool
    is_frozen: bool
    """Whether gradients are enabled, and none would reach the text model. Something on top of it may be learning."""

    @classmethod
    def of(cls, model: Any, inputs: Mapping[str, Any]) -> "Batch":
        """From a call of the text model."""
        tokens, has_ids = tokens_in(inputs), inputs.get("inputs_embeds") is None
        return cls(
            shape=(len(tokens), tokens.shape[1]),
            device=tokens.device,
            dtype=_dtype_of_embeddings(model) if has_ids else tokens.dtype,
            has_ids=has_ids,
            packing=Packing.of(model.config, inputs),
            mask=inputs.get("attention_mask"),
            position_ids=inputs.get("position_ids"),
            labels=current(Labels),
            generates=is_generating(inputs.get("attention_mask")),
            has_cache=cache_in(inputs) is not None
            or (is_set("use_cache", model.config, inputs) and not model.training),
            is_frozen=torch.is_grad_enabled() and not any(t.requires_grad for t in chain([tokens], model.parameters())),
        )

    def samples(self, guard: TextGuard) -> list[int] | Refusal:
        """The lengths of those in packed rows. Empty if each row is one sample."""
        finds_none = self.has_cache and not self.packing.marks and not (self.packing.is_flash and self.shape[0] == 1)
        found: list[int] | Refusal = []
        if self.mask is None and not finds_none:
            counter = None if self.position_ids is None else guard.text_positions(self.positions())
            found = self.packing.lengths(self.shape, counter, guard.recurrent)
        if found and self.position_ids is not None and self.position_ids.dim() == 2 and not guard.one_axis_counts:
            return _ONE_AXIS
        # Stock may raise for samples that only this tells apart.
        is_unconfirmed = not found and "seq_idx" in self.packing.marks and (self.mask is not None or self.shape[0] > 1)
        return _ONLY_NUMBERED if is_unconfirmed else found

    def real(self) -> Tensor:
        """False at padding."""
        if self.mask is None:
            return torch.ones(self.shape, dtype=torch.bool, device=self.device)
        return self.mask.to(self.device) != 0

    def positions(self) -> Tensor:
        """With a row for each of the batch."""
        positions = self.position_ids
        if positions is None:
            positions = torch.arange(self.shape[1], device=self.device)[None]
        return positions.expand(*positions.shape[:-2], *self.shape)

    def position_values(self) -> Tensor:
        """[rows, length, axes]. Of four axes, the first is the text's own count, which only a mask is built from."""
        positions = self.positions().to(self.device)
        return positions[..., None] if positions.dim() == 2 else positions[-3:].permute(1, 2, 0)


def _dtype_of_embeddings(model: Any) -> torch.dtype:
    weight = next(model.get_input_embeddings().parameters(), None)
    # A shard may be cast as it is gathered. In bf16, the most kernels of attention have to be reckoned with.
    return weight.dtype if weight is not None and is_plain(weight) else torch.bfloat16


def origins(ids: Tensor, config: Any, features: Sequence[Tensor]) -> Tensor:
    """Equal where two embeddings were computed as one. Only then may one of them get the gradients of both."""
    shape, ids = ids.shape, ids.flatten().int()
    is_image, is_video = ids == config.image_token_id, ids == config.video_token_id
    is_media = is_image | is_video | (ids == getattr(config, "audio_token_id", -1))
    found = torch.where(is_media, -1 - numbered(len(ids), ids.device), ids)
    if features:
        # The tower sees the images and then the videos. Their origins follow those of the vocabulary.
        starts = accumulate(map(len, features), initial=_BEYOND_ANY_VOCABULARY)
        known = send(torch.cat([each + start for each, start in zip(features, starts, strict=False)]), ids.device)
        images, videos = running_total(is_image), running_total(is_video)
        numbers = torch.where(is_image, images, images[-1] + videos) - 1
        is_known = (is_image | is_video) & (images[-1] + videos[-1] == len(known))
        found = torch.where(is_known, known[numbers.clamp(0, len(known) - 1)], found)
    return found.view(*shape, 1)


def _doubts(guard: TextGuard, batch: Batch, real: Tensor, with_leads: bool) -> dict[Refusal, Tensor]:
    """The refusals that only the device can decide, each with whether it holds."""
    doubts = {}
    if batch.mask is not None:
        doubts[_NOT_A_MASK] = (batch.mask.to(real.device) != real).any()
        if guard.recurrent:
            starts = real[:, 0] + (real[:, 1:] & ~real[:, :-1]).sum(1, dtype=torch.int32)
            doubts[_INNER_PADDING] = (starts > 1).any()
    computed = real | leads_of(real) if with_leads and (batch.labels or batch.is_frozen) else real
    if batch.labels:
        doubts[_SCORED_PADDING] = _may_score_padding(batch.labels, computed)
    elif batch.is_frozen and batch.mask is not None:
        doubts[_UNCHECKED_PADDING] = ~computed.all()
    if batch.generates:
        doubts[_LAST_PADDING] = ~real[:, -1].all()
    return doubts


def _may_score_padding(labels: Labels, real: Tensor) -> Tensor:
    scored, (rows, length) = labels.scored().to(real.device), real.shape
    if not (labels.are_aligned and scored.dim() == 2 and len(scored) == rows and scored.shape[1] <= length):
        return scored.any() & ~real.all()  # these labels could be anywhere
    first_scored = length - scored.shape[1]  # `logits_to_keep` leaves the last positions
    return (scored & ~real[:, first_scored:]).any()


def lay_out(
    guard: TextGuard, batch: Batch, samples: list[int], tokens: Tokens, config: Any, split: Split | None = None
) -> Layout | Refusal | None:
    """None if nothing would be saved. `samples` are the batch's."""
    like = tokens.real.new_empty(0, dtype=batch.dtype)
    with_leads = (
        batch.mask is not None and not batch.generates and attends_to_nothing_at_a_lead(config, like, batch.shape)
    )
    count, doubts = len(samples or tokens.real), _doubts(guard, batch, tokens.real, with_leads)
    prefixes = find_prefixes(tokens, samples) if tokens.values and count > 1 else [tokens.real.new_zeros(count)] * 2
    parts = [tokens.real, tokens.visual, *prefixes, *doubts.values()]
    on_host = torch.cat([part.flatten().int() for part in parts]).cpu()  # the sync
    real, visual, parents, shared, *verdicts = on_host.split([part.numel() for part in parts])
    for refusal, holds in zip(doubts, verdicts, strict=True):
        if holds:
            return refusal
    if not real.any():
        return None
    real, multiple = real.view(batch.shape) != 0, split.size if split else 1
    layout = Layout.of(
        real, visual != 0, parents.tolist(), shared.tolist(), batch.device, with_leads, samples, multiple
    )
    if len(layout.kept) >= real.numel():
        return None
    if guard.recurrent and samples and count * max(samples) > _MOST_PADDED * real.numel():
        return _UNEVEN
    return layout if compacting_repays(config, like, layout) else NOT_REPAID
