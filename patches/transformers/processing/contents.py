"""Tell images and videos apart by their content, before a processor has converted them."""

import collections
import hashlib
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from accel._internal import author_of, record
from accel.plugin import Refusal

_SAMPLED = 16  # places along each axis
_COMPARED = 16  # earlier images with the same sample, so that many near copies cost no quadratic time
_REMEMBERED = 4096  # samples, for the advice


def why_no_content(item: Any, subject: str) -> Refusal | None:
    """None for a PIL image, and for an array or tensor of bytes on the host."""
    import numpy as np
    from PIL.Image import Image

    if isinstance(item, Image) and author_of(item.convert) == "PIL.Image":
        return None
    if type(item) not in (np.ndarray, Tensor):
        return Refusal(
            "unsupported",
            subject,
            f"is a {type(item).__name__}, and accel supports only plain PIL images, NumPy arrays and tensors",
        )
    if isinstance(item, Tensor) and not item.is_cpu:
        return Refusal("no gain", subject, "is already on an accelerator")
    if not str(item.dtype).endswith("uint8"):
        return Refusal("dtype", subject, f"is {item.dtype}, not uint8")
    if item.ndim < 2 or min(np.asarray(item).strides) < 0:
        return Refusal("unsupported", subject, "has fewer than two dimensions, or negative strides")
    return None


class Content:
    """That of an item that `why_no_content` accepts. Its values are read only if the sample leaves a doubt."""

    def __init__(self, item: Any) -> None:
        self.item, self.is_picture = item, not hasattr(item, "shape")
        self.header, values = _sample_picture(item) if self.is_picture else _sample_array(item)
        self.sample: Hashable = self.header, values
        self._data: Any = None

    def data(self) -> Any:
        """The values as a flat array, in the order of their memory."""
        import numpy as np

        if self._data is None and self.is_picture:
            self._data = np.frombuffer(bytearray(self.item.tobytes()), np.uint8)
        elif self._data is None:
            array = np.asarray(self.item)
            self._data = array.transpose(_axes_in_memory(array)).ravel()
        return self._data

    def as_rgb(self, is_planar: bool) -> Tensor:
        """A PIL image in RGB as [channel, height, width], with its channels apart in memory or interleaved."""
        width, height = self.item.size
        if not is_planar:
            return torch.from_numpy(self.data()).view(height, width, 3).permute(2, 0, 1)
        planes = bytearray().join(self.item.tobytes("raw", band) for band in "RGB")
        return torch.frombuffer(planes, dtype=torch.uint8).view(3, height, width)

    def equals(self, other: "Content") -> bool:
        """For two with the same sample."""
        return self.item is other.item or bool((self.data() == other.data()).all())

    def digest(self) -> Hashable:
        return self.header, hashlib.sha256(self.data()).digest()

    def snapshot(self) -> "Content":
        """A copy, so that what is processed is what was hashed, even while another thread writes to the original."""
        if self.is_picture:
            return Content(self.item.copy())
        return Content(self.item.clone() if isinstance(self.item, Tensor) else self.item.copy(order="K"))


def _sample_picture(image: Any) -> tuple[Hashable, bytes]:
    from PIL.Image import Resampling

    image.load()  # which may change the size and the mode
    values = image.resize((_SAMPLED, _SAMPLED), Resampling.NEAREST).tobytes() if min(image.size) else b""
    palette = image.palette and (image.palette.mode, bytes(image.getpalette(None) or ()))
    return (image.mode, image.size, palette, repr(image.info.get("transparency"))), values


def _sample_array(item: Any) -> tuple[Hashable, bytes]:
    import numpy as np

    array = np.asarray(item)
    places = tuple(slice(None, None, size // _SAMPLED + 1) for size in array.shape)
    return (type(item).__name__, array.shape, _axes_in_memory(array)), array[places].tobytes()


def _axes_in_memory(array: Any) -> tuple[int, ...]:
    return tuple(sorted(range(array.ndim), key=lambda axis: -array.strides[axis]))


def distinct(items: Sequence[Any]) -> tuple[list[Content], list[int]]:
    """The different contents, and for each item the index of its own."""
    contents: list[Content] = []
    order, by_sample = [], collections.defaultdict[Hashable, list[int]](list)
    for content in map(Content, items):
        alike = by_sample[content.sample]
        index = next((each for each in alike[-_COMPARED:] if content.equals(contents[each])), len(contents))
        if index == len(contents):
            contents.append(content)
            alike.append(index)
        order.append(index)
    return contents, order


def count_repeats(contents: Sequence[Content]) -> None:
    """Estimates how many of a call's different images `reuse` would have found."""
    seen = record.kept.setdefault(count_repeats, collections.OrderedDict())
    samples = [hash(content.sample) for content in contents]
    record.counters["processor"].update(images=len(samples), seen_again=sum(sample in seen for sample in samples))
    for sample in samples:
        seen.pop(sample, None)
        seen[sample] = None
        if len(seen) > _REMEMBERED:
            seen.popitem(last=False)
