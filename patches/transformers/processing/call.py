"""One call of a processor. Its own code resizes and normalises, each different image once, and accel cuts between."""

import dataclasses
import enum
import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from accel._internal import Store, encode_pixels, is_on, note_run, record, why_not_bytes
from accel.patches.transformers.processing.contents import Content, count_repeats, distinct, why_no_content
from accel.patches.transformers.processing.cutting import Patches, cut, runs_of, widen
from accel.plugin import Refusal, note_refusal

_RESIZE_ONLY = "accel_resize_only"
_NORMALISATION = "do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std"
_CHANNELS = 3
_store = Store()


class _Resized(Exception):
    """Ends `_preprocess` early, with the resized image."""


def stop_if_asked(settings: Mapping[str, Any], resized: Sequence[Tensor]) -> None:
    if _RESIZE_ONLY in settings:
        raise _Resized(*resized)


@dataclass(frozen=True)
class Call:
    processor: Any
    settings: Mapping[str, Any]
    """The keywords of `_preprocess`."""
    conversion: Mapping[str, Any] | None
    """Those of the method that makes a tensor of an image. None for videos, which are tensors already."""
    module: str

    @property
    def subject(self) -> str:
        return "the video" if self.conversion is None else "the image"

    @property
    def frames(self) -> int:
        return int(self.settings["temporal_patch_size"])

    def why_not_the_settings(self) -> Refusal | None:
        settings = self.settings
        if str((self.conversion or {}).get("device") or "cpu") != "cpu" or not torch.empty(0).is_cpu:
            return Refusal(
                "no gain",
                self.subject,
                "is processed on an accelerator, and accel speeds up processing only on the CPU",
            )
        for name in "patch_size", "merge_size", "temporal_patch_size":
            if type(settings.get(name)) is not int or settings[name] < 1:
                return Refusal("unsupported", name, "is not a positive integer")
        # With another filter, the last bit can depend on the layout in memory and on how images are grouped.
        resample = settings.get("resample", settings.get("interpolation"))
        if settings.get("do_resize") and getattr(resample, "value", resample) not in (3, "bicubic"):
            return Refusal("unsupported", "resample", "is not bicubic")
        for name in "rescale_factor", "image_mean", "image_std":
            values = settings[name] if isinstance(settings.get(name), list | tuple) else [settings.get(name)]
            if not all(isinstance(value, int | float | None) for value in values):
                return Refusal("unsupported", name, "is not made of plain numbers")
        if self.conversion is None and not (settings.get("do_rescale") or settings.get("do_normalize")):
            return Refusal("no gain", self.subject, "is neither rescaled nor normalised, so it already stays in uint8")
        return None

    def outputs(self, items: Sequence[Any]) -> tuple[Tensor, Tensor] | Refusal:
        """The pixels and the grids."""
        if refusal := next(filter(None, (why_no_content(item, self.subject) for item in items)), None):
            return refusal
        contents, order = distinct(items)
        key = self._key() if is_on("reuse") else None
        parts, processed = [], 0
        for content in contents:
            part, is_new = (self.patches(content), True) if key is None else self._kept_patches(content, key)
            if isinstance(part, Refusal):
                return part
            parts.append(part)
            processed += is_new
        if is_on("reuse"):
            note_run("reuse", self.module)
            record.counters["reuse"].update(images_processed=processed, processor_hits=len(items) - processed)
        else:
            count_repeats(contents)
        pixels = self._encoded(parts, order) if is_on("uint8_pixels") else None
        return self.widened(parts, order) if pixels is None else pixels, grids_of(parts, order)

    def patches(self, content: Content) -> Patches | Refusal:
        is_video = self.conversion is None
        tensor = content.item if is_video else self._converted(content)
        if tensor.dtype != torch.uint8:
            return Refusal("dtype", self.subject, f"is {tensor.dtype}, not uint8")
        if tensor.dim() != 3 + is_video or tensor.shape[-3] != _CHANNELS or not tensor.numel():
            return Refusal("unsupported", self.subject, f"is empty, or does not have {_CHANNELS} channels")
        if is_video and self.frames > 2 and len(tensor) % self.frames:  # which releases fill in different ways
            return Refusal(
                "unsupported", self.subject, "has a number of frames that is not a multiple of temporal_patch_size"
            )
        try:
            self.processor._preprocess([tensor], **self.settings, **{_RESIZE_ONLY: True})
        except _Resized as stop:
            resized = stop.args[0]
        else:
            return Refusal("switched off", "the patch", "was removed during a call of the processor")
        side, merged = self.settings["patch_size"], self.settings["merge_size"]
        if any(size % (side * merged) for size in resized.shape[-2:]):
            return Refusal(
                "unsupported", self.subject, "has a height or width that is not a multiple of patch_size * merge_size"
            )
        return cut(resized, side, merged, self.frames) if is_video else cut(resized[None], side, merged, 1)

    def widened(self, parts: Sequence[Patches], order: Sequence[int]) -> Tensor:
        return widen(parts, order, self.frames, self._normalise)

    def _normalise(self, values: Tensor) -> Tensor:
        settings = [self.settings[name] for name in _NORMALISATION]
        return cast(Tensor, self.processor.rescale_and_normalize(values, *settings))

    def _converted(self, content: Content) -> Any:
        """As [channel, height, width]. Plain RGB stays interleaved, which AVX2 resizes twice as fast."""
        item, options = content.item, self.conversion or {}
        if options.get("input_data_format") is None and _has_avx2():
            if content.is_picture:
                if item.mode == "RGB" and item.info.get("transparency") is None and min(item.size):
                    return content.as_rgb(is_planar=self._keeps_its_size(*item.size))
            elif item.ndim == 3 and item.shape[0] == _CHANNELS and item.shape[2] > 4:
                return torch.as_tensor(item)
            elif item.ndim == 3 and item.shape[2] == _CHANNELS and item.shape[0] > 4:
                return torch.as_tensor(item).permute(2, 0, 1)
        return getattr(self.processor, converter_of(type(self.processor)))(item, **options)

    def _keeps_its_size(self, width: int, height: int) -> bool:
        """A guess, on which only the speed depends."""
        block = self.settings["patch_size"] * self.settings["merge_size"]
        most = getattr(self.settings["size"], "longest_edge", None) or 0
        return width % block == height % block == 0 and width * height <= most

    def _key(self) -> Hashable | None:
        """All that the bytes depend on, since the code is stock. It may read a setting from the processor itself."""
        given = {**self.settings, **(self.conversion or {})}
        names = sorted(given.keys() - {*_NORMALISATION, "return_tensors"})
        values = [(given[name], getattr(self.processor, name, None)) for name in names]
        for name, pair in zip(names, values, strict=True):
            if not _is_plain(pair):
                note_refusal(
                    "reuse",
                    Refusal(
                        "unsupported", name, "is a processor setting whose value accel cannot compare between calls"
                    ),
                )
                return None
        return self.module, repr([names, values])

    def _kept_patches(self, content: Content, settings: Hashable) -> tuple[Patches | Refusal, bool]:
        """And whether they had to be made."""
        content = content.snapshot()
        key = settings, content.digest()
        if found := _store.get(key):
            return Patches(found[0][0], found[1]), False
        part = self.patches(content)
        if not isinstance(part, Refusal):
            _store.put(key, [part.values], part.grid)
        return part, True

    def _encoded(self, parts: Sequence[Patches], order: Sequence[int]) -> Tensor | None:
        table = self._normalise(torch.arange(256, dtype=torch.uint8).repeat(_CHANNELS, 1, 1))[:, 0]
        if note_refusal("uint8_pixels", why_not_bytes(table)):
            return None
        encoded, (runs, order) = [], runs_of(parts, order)
        for run in runs:
            rows = encode_pixels(run, table)
            if isinstance(rows, Refusal):
                note_refusal("uint8_pixels", rows)
                return None
            encoded.append(rows)
        note_run("uint8_pixels", self.module)
        return encoded[0] if len(order) == 1 else torch.cat([encoded[index] for index in order])


def grids_of(parts: Sequence[Patches], order: Sequence[int]) -> Tensor:
    return torch.tensor([parts[index].grid for index in order])


def converter_of(kind: type) -> str:
    """The name of the method that makes a tensor of one image."""
    return "process_image" if hasattr(kind, "process_image") else "_process_image"


@functools.cache
def _has_avx2() -> bool:
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def _is_plain(value: Any) -> bool:
    """Whether its `repr` says all that there is to it."""
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    if type(value) is dict:
        return _is_plain(list(value.items()))
    if dataclasses.is_dataclass(value) and type(value).__name__ == "SizeDict":
        return _is_plain(vars(value))
    return value is None or type(value) in (bool, int, float, str, torch.device) or isinstance(value, enum.Enum)
