"""The form of pixels under `uint8_pixels`: bytes that say how they are to be normalised.

A row is one patch, as [channel, frame, y, x], with one frame for an image. Eight more columns follow, which make it a
width that no stock vision encoder takes. Every value is in 0..255, so a cast to any float of 16 bits or more keeps it.
"""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from accel._context import current
from accel._dispatch._compile import why_no_graph_break
from accel._dispatch._conditions import capture
from accel._report._refusal import Refusal
from accel._support._runtime import send

_CHANNELS = 3
# Adding to the pixels changes the 0, and clamping or scaling them changes the 255.
_MARK = (0, 255, 173, 89, 1, 222)
_EXTRA = len(_MARK) + 2  # then the number of the normalisation, and a checksum of all before it
_MODULUS = 251  # modulo 256, the sum would miss a shift of one channel's 16 x 16 values
_ROWS_AT_ONCE = 1024  # of the checksum on the host, which widens what it sums
_ALTERED = (
    "accel: with uint8_pixels=True the processor returns bytes, but these pixels were changed as if they were "
    "normalised. Change the images before they reach the processor, or switch uint8_pixels off"
)

# Datasets keep the numbers on disk, so add only at the end.
_MEANS_AND_DEVIATIONS = [
    ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
    ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),  # CLIP's
    ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),  # ImageNet's
]


def _tables() -> Tensor:
    """As [normalisation, channel, byte]. The first is all zeros, so that a row of zeros means what it does in stock."""
    values = torch.arange(256, dtype=torch.float32, device="cpu")
    tables = [values.new_zeros(_CHANNELS, 256)]
    for pair in _MEANS_AND_DEVIATIONS:
        mean, deviation = values.new_tensor(pair).unsqueeze(2)
        # The processors on torchvision fold the scale into the constants, and those on PIL do not. The bits differ.
        tables.append((values - mean * 255) / (deviation * 255))
        tables.append(((values.double() * (1 / 255)).float() - mean) / deviation)
    return torch.stack(tables)


_TABLES = _tables()
# For each table: the mark and the number that its rows have, and then where each of its channels starts.
_KEYS = torch.tensor(
    [
        [*(_MARK if number else [0] * len(_MARK)), number, *range(start, start + _CHANNELS * 256, 256)]
        for number, start in enumerate(range(0, _TABLES.numel(), _CHANNELS * 256))
    ],
    dtype=torch.int32,
    device="cpu",
)


class StockPixels:
    """While this is entered, processors return stock's floats, since the caller has a vision encoder of its own."""


def _number_of(table: Tensor) -> int | None:
    if table.dtype != torch.float32 or table.shape != (_CHANNELS, 256):
        return None
    bits, known = table.cpu().view(torch.int32), _TABLES.view(torch.int32)
    return next((number for number in range(1, len(known)) if torch.equal(known[number], bits)), None)


def why_not_bytes(table: Tensor) -> Refusal | None:
    """`table` is what stock's normalisation makes of each byte in each channel, as [channel, 256]."""
    if current(StockPixels):
        return Refusal("not asked for", "vLLM", "has a vision encoder of its own")
    if _number_of(table) is None:
        return Refusal(
            "unsupported", "the normalisation", "has a mean, standard deviation or scale that is not supported"
        )
    return None


def encode_pixels(patches: Tensor, table: Tensor) -> Tensor | Refusal:
    """`patches` is [..., channel, frame, y, x] with any strides, and is copied once. The leading axes become rows."""
    if patches.dtype != torch.uint8:
        return Refusal("dtype", "the image", f"is {patches.dtype}, not uint8")
    if patches.shape[-4] != _CHANNELS:
        return Refusal("unsupported", "the image", f"does not have {_CHANNELS} channels")
    if refusal := why_not_bytes(table):
        return refusal
    width = patches.shape[-4:].numel()
    rows = patches.new_empty(patches.shape[:-4].numel(), width + _EXTRA)
    rows[:, :width].view(patches.shape).copy_(patches)
    rows[:, width:-1] = patches.new_tensor([*_MARK, _number_of(table)])
    for part in rows.split(_ROWS_AT_ONCE):
        part[:, -1] = part[:, :-1].sum(1, dtype=torch.int32) % _MODULUS
    return rows


def has_encoded_width(pixels: Tensor, frames: int, side: int) -> bool:
    """For a vision encoder whose patches have that many frames, and that side."""
    image = _CHANNELS * side**2
    return pixels.dim() > 1 and pixels.shape[-1] - _EXTRA in (image, image * frames)


def decode_pixels(pixels: Tensor, frames: int, side: int, dtype: torch.dtype) -> Tensor:
    """Stock's pixels in `dtype`. Looking them up is exact on any device, and dividing is not."""
    if pixels.requires_grad and torch.is_grad_enabled():
        raise ValueError("accel: uint8 pixels can have no gradient. Switch uint8_pixels off if you need one")
    rows = pixels.flatten(0, -2)
    as_bytes = rows.to(torch.uint8)
    indices, tail = as_bytes[:, :-_EXTRA].to(torch.int32), as_bytes[:, -_EXTRA:].to(torch.int32)
    numbers = tail[:, -2].clamp(max=len(_TABLES) - 1)
    keys = send(_KEYS, rows.device).index_select(0, numbers)
    is_intact = _is_intact(indices, tail, keys[:, :-_CHANNELS])
    _require(is_intact if rows.dtype == torch.uint8 else is_intact & (as_bytes == rows).all())

    # A cast of the bytes stands for the same cast of stock's floats, which rounds them.
    tables = _TABLES.to(rows.dtype) if rows.is_floating_point() else _TABLES
    indices = indices.unflatten(1, (_CHANNELS, -1)).add_(keys[:, -_CHANNELS:, None])
    values = send(tables.to(dtype).flatten(), rows.device).index_select(0, indices.flatten())
    del indices  # before an image's frame is repeated
    values = values.view(len(rows), _CHANNELS, (rows.shape[1] - _EXTRA) // (_CHANNELS * side**2), side**2)
    return values.expand(-1, -1, frames, -1).flatten(1)


def _is_intact(values: Tensor, tail: Tensor, marks: Tensor) -> Tensor:
    """Whether each row is as it was encoded, or all zeros."""
    sums = values.sum(1, dtype=torch.int32) + marks.sum(1, dtype=torch.int32)
    expected = torch.cat([marks, (sums % _MODULUS).unsqueeze(1)], 1)
    return (tail == expected).all() & ((marks[:, -1] > 0) | (sums == 0)).all()


def _require(is_intact: Tensor) -> None:
    """The host waits for the answer wherever it can, since a failed assertion on a device ends the process."""
    is_abstract = not is_dynamo_compiling() and (type(is_intact) is not Tensor or is_intact.is_meta)
    if is_abstract or why_no_graph_break() or capture(is_intact.device):
        torch._assert_async(is_intact, _ALTERED)
    elif not is_intact:
        raise ValueError(_ALTERED)
