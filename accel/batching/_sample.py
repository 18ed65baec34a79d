"""One sample, checked and without padding."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from accel._models._mrope import Irregular
from accel.batching import _positions
from accel.batching._media import ITEMS, PIXELS, grids, placeholders, token_counts
from accel.batching._values import Batch, as_list, integers, numbers

IGNORED = -100
_MEDIA = [*PIXELS.values(), *(key for keys in ITEMS.values() for key in keys)]


@dataclass(frozen=True)
class Sample:
    name: str
    ids: Tensor
    labels: Tensor | None
    positions: Tensor
    media: dict[str, Tensor]


def read_all(samples: Iterable[Batch], config: Any) -> list[Sample]:
    if isinstance(samples, Mapping):
        raise TypeError("expected a list of samples, each the processor's output for one, not a batch")
    if not (found := [_read(f"sample {index}", sample, config) for index, sample in enumerate(as_list(samples))]):
        raise ValueError("there are no samples")
    return found


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    """For the code that does not know which sample it reads."""
    try:
        yield
    except Irregular as error:
        raise ValueError(f"{name} {error.problem}") from None
    except ValueError as error:
        raise ValueError(f"in {name}, {error}") from None


def _read(name: str, inputs: Batch, config: Any) -> Sample:
    if not hasattr(inputs, "keys"):  # a row of a DataFrame has them, and is no Mapping
        raise TypeError(
            f"{name} is a {type(inputs).__name__}: it must be the processor's output, with return_dict=True"
        )
    ids, labels = _read_tokens(name, inputs)
    media = _read_media(name, inputs)
    for medium, token in placeholders(config).items():
        found, made = int((ids == token).sum()), int(token_counts(config, media, medium).sum())
        if found != made:
            source = f"{medium}_grid_thw" if medium in PIXELS else "feature_attention_mask"
            raise ValueError(f"{name} has {found} {medium} placeholders, but its {source} makes {made}")
    for medium, key in PIXELS.items():
        if (rows := len(media.get(key, ()))) != (patches := int(grids(media, medium).prod(1).sum())):
            raise ValueError(f"{name} has {rows} rows of {key}, but its {medium}_grid_thw has {patches} patches")
    with _naming(name):
        positions = _positions.on_host(config, media, ids[None], torch.ones_like(ids[None], dtype=torch.bool))
    return Sample(name, ids, labels, positions[:, 0], media)


def _read_tokens(name: str, inputs: Batch) -> tuple[Tensor, Tensor | None]:
    """The ids and any labels, without padding."""
    ids, labels, mask = (_row(name, inputs, key) for key in ("input_ids", "labels", "attention_mask"))
    if ids is None:
        raise ValueError(f"{name} has no input_ids: it must be the processor's output")
    for key, row in (("labels", labels), ("attention_mask", mask)):
        if row is not None and len(row) != len(ids):
            raise ValueError(f"{name} has {len(ids)} input_ids, but {len(row)} {key}")
    mask = torch.ones_like(ids) if mask is None else mask
    real = mask.bool()
    for key, row in (("input_ids", ids[real]), ("attention_mask", mask)):
        if (row < 0).any():
            raise ValueError(f"{name} has {row.min()} in its {key}, which cannot be negative")
    with _naming(name):
        sign = _sign_of_packing(inputs, mask)
    if sign:  # read as one, they would attend to each other
        raise ValueError(f"{name} is already packed, judging by its {sign}. Pass its samples one by one")
    return ids[real], None if labels is None else labels[real]


def _sign_of_packing(inputs: Batch, mask: Tensor) -> str | None:
    """The key that shows it, as `pack`, transformers, TRL or LLaMA-Factory leave a packed row."""
    positions = numbers(inputs, "position_ids")
    if positions is not None and len(mask) and positions.shape[-1:] == mask.shape:
        starts = (positions.cpu().reshape(-1, len(mask)) == 0).all(0) & mask.bool()
        if starts.sum() > 1:
            return "position_ids"
    for key, entries_for_one in (("cu_seq_lens_q", 2), ("seq_lengths", 1)):
        if (found := numbers(inputs, key)) is not None and found.numel() > entries_for_one:
            return key
    return "attention_mask" if (mask > 1).any() else None


def _read_media(name: str, inputs: Batch) -> dict[str, Tensor]:
    """Each with a row for each item, even where a data set has squeezed a lone one."""
    with _naming(name):
        found = {f"{medium}_grid_thw": grids(inputs, medium) for medium in PIXELS}
        found |= {key: value for key in _MEDIA if key not in found and (value := numbers(inputs, key)) is not None}
        integers(found, "feature_attention_mask")  # checked only, since it keeps the processor's dtype
    media = {key: torch.atleast_1d(value) for key, value in found.items() if value.numel()}
    media |= {key: _narrowed(media[key]) for key in PIXELS.values() if key in media}
    for key, dimensions in zip(ITEMS["audio"], (3, 2), strict=True):
        if key in media and media[key].dim() < dimensions:
            media[key] = media[key][None]
        if key in media and media[key].dim() != dimensions:
            raise ValueError(f"{name} cannot have {key} of the shape {list(found[key].shape)}")
    clips, masks = (len(media.get(key, ())) for key in ITEMS["audio"])
    if clips != masks:  # without its clip, a placeholder would be read as text
        raise ValueError(f"{name} has {clips} clips in input_features, but {masks} in feature_attention_mask")
    return media


def _narrowed(pixels: Tensor) -> Tensor:
    """A data set gives bytes back as int64."""
    if pixels.is_floating_point() or pixels.dtype == torch.uint8:
        return pixels
    as_bytes = pixels.to(torch.uint8)
    return as_bytes if (as_bytes == pixels).all() else pixels


def _row(name: str, inputs: Batch, key: str) -> Tensor | None:
    with _naming(name):
        row = integers(inputs, key)
    if row is None:
        return None
    if not (row.dim() == 1 or (row.dim() == 2 and len(row) == 1)):
        raise ValueError(f"{name} must be one sequence, but its {key} has the shape {list(row.shape)}")
    return row.cpu().flatten()


def truncated(sample: Sample, length: int, config: Any) -> Sample:
    """Without the tokens past `length`, and without the whole of any image, video or audio that this would cut."""
    if len(sample.ids) <= length:
        return sample
    spans = {medium: _spans(sample, medium, config) for medium in placeholders(config)}
    length = min([length, *(start for found in spans.values() for start, end in found if start < length < end)])
    if not length:
        raise ValueError(f"{sample.name} starts with an image, video or audio that is longer than max_length")
    media: dict[str, Tensor] = {}
    for medium, found in spans.items():
        if kept := sum(start < length for start, _ in found):
            media |= {key: sample.media[key][:kept] for key in ITEMS[medium] if key in sample.media}
            if key := PIXELS.get(medium):
                media[key] = sample.media[key][: int(grids(media, medium).prod(1).sum())]
    labels = None if sample.labels is None else sample.labels[:length]
    return Sample(sample.name, sample.ids[:length], labels, sample.positions[:, :length], media)


def _spans(sample: Sample, medium: str, config: Any) -> list[tuple[int, int]]:
    """Where each item starts and ends, with its markers. A video with sound has two on each side."""
    tokens, placeholder_ids = sample.ids.tolist(), set(placeholders(config).values())
    openers = {config.vision_start_token_id, getattr(config, "audio_start_token_id", None)}
    places = (sample.ids == placeholders(config)[medium]).nonzero().flatten()
    spans = []
    for item in places.split(token_counts(config, sample.media, medium).tolist()) if len(places) else ():
        first, end = int(item[0]), int(item[-1]) + 1
        while end < len(tokens) and tokens[end] in placeholder_ids:
            end += 1
        markers = 0
        while markers < first and tokens[first - markers - 1] in openers:
            markers += 1
        spans.append((first - markers, end + markers))
    return spans


def joined_media(samples: Sequence[Sample]) -> dict[str, Tensor]:
    joined = {}
    for key in _MEDIA:
        if parts := {sample.name: sample.media[key] for sample in samples if key in sample.media}:
            if key in ITEMS["audio"]:  # each sample's is padded to its own longest
                frames = max(part.shape[-1] for part in parts.values())
                parts = {name: pad(part, (0, frames - part.shape[-1])) for name, part in parts.items()}
            if len(by_shape := {part.shape[1:]: name for name, part in parts.items()}) > 1:
                shapes = " and ".join(f"{list(shape)} in {name}" for shape, name in by_shape.items())
                raise ValueError(f"the rows of {key} differ in shape: {shapes}")
            joined[key] = torch.cat(list(parts.values()))
    return joined
