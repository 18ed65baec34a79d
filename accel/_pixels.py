"""The form of pixels under `uint8_pixels`: bytes that say how they are to be normalised.

A row is one patch, as [channel, frame, y, x], with one frame for an image. Eight more columns follow, which make it a
width that no stock vision encoder takes. Every value is in 0..255, so a cast to any float of 16 bits or more keeps it.
"""

import functools

import torch
from torch import Tensor

from accel._context import current
from accel._report._refusal import Refusal

CHANNELS = 3
# Adding to the pixels changes the 0, and clamping or scaling them changes the 255.
_MARK = (0, 255, 173, 89, 1, 222)
_EXTRA = len(_MARK) + 2  # then the number of the normalisation, and the sum of all before it, modulo 256

# Datasets keep the numbers on disk, so add only at the end.
_MEANS_AND_DEVIATIONS = [
    ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
    ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),  # CLIP's
    ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),  # ImageNet's
]


class StockPixels:
    """While this is entered, processors return stock's floats, since the caller has a vision encoder of its own."""


@functools.cache
def _tables() -> Tensor:
    """As [normalisation, channel, byte]. The first is all zeros, so that a row of zeros means what it does in stock."""
    tables = [torch.zeros(CHANNELS, 256, dtype=torch.float32, device="cpu")]
    values = torch.arange(256, dtype=torch.float32, device="cpu")
    for pair in _MEANS_AND_DEVIATIONS:
        mean, deviation = torch.tensor(pair, dtype=torch.float32, device="cpu").unsqueeze(2)
        # The processors on torchvision fold the scale into the constants, and those on PIL do not. The bits differ.
        tables.append((values - mean * 255) / (deviation * 255))
        tables.append(((values.double() * (1 / 255)).float() - mean) / deviation)
    return torch.stack(tables)


def _number_of(table: Tensor) -> int | None:
    if table.dtype != torch.float32 or table.shape != (CHANNELS, 256):
        return None
    bits = table.cpu().view(torch.int32)
    return next((i for i, each in enumerate(_tables().view(torch.int32)) if i and torch.equal(each, bits)), None)


def why_not_bytes(table: Tensor) -> Refusal | None:
    """`table` is what stock's normalisation makes of each byte in each channel, as [channel, 256]."""
    if current(StockPixels):
        return Refusal("not asked for", "vLLM", "has a vision encoder of its own")
    if _number_of(table) is None:
        return Refusal("unsupported", "the normalisation", "is not one that uint8 pixels can name")
    return None


def encode_pixels(patches: Tensor, table: Tensor) -> Tensor | Refusal:
    """`patches` is [..., channel, frame, y, x] with any strides, and is copied once. The leading axes become rows."""
    if patches.dtype != torch.uint8:
        return Refusal("dtype", "the image", f"is {patches.dtype}")
    if patches.shape[-4] != CHANNELS:
        return Refusal("unsupported", "the image", f"does not have {CHANNELS} channels")
    if refusal := why_not_bytes(table):
        return refusal
    width = patches.shape[-4:].numel()
    rows = patches.new_empty(patches.shape[:-4].numel(), width + _EXTRA)
    rows[:, :width].view(patches.shape).copy_(patches)
    rows[:, width:-1] = patches.new_tensor([*_MARK, _number_of(table)])
    rows[:, -1] = rows[:, :-1].sum(1, dtype=torch.uint8)
    return rows
