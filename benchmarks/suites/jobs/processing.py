"""The processor alone, on the host."""

import contextlib
import hashlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

import accel
from accel._pixels import decode_pixels
from accel._support._runtime import require
from accel.benchmarks.runner import Implementation, Turn, accel_at_work
from accel.benchmarks.runner.subject import Subject
from accel.benchmarks.suites.jobs.case import IMPLEMENTATIONS, nothing_kept
from accel.benchmarks.suites.jobs.inputs import Pictures, described, processor_for

_PLACEHOLDER = "<|vision_start|><|{}_pad|><|vision_end|>"


@dataclass(frozen=True)
class _ProcessorCase:
    name: str
    subject: Subject
    pictures: Pictures
    implementations = IMPLEMENTATIONS
    tolerance = 0
    calls: ClassVar[int] = 5
    """In a turn, whose time is their mean."""
    key: ClassVar[str] = "pixel_values"

    @property
    def size(self) -> str:
        return f"the processor alone; {described(self.pictures, self.subject)}"

    def arguments(self, paths: list[str]) -> dict[str, Any]:
        raise NotImplementedError

    def warm_up(self, implementation: Implementation) -> Turn:
        accel.reset_status()  # or a fallback that an earlier case had would not be noted
        with (
            self._set_up(implementation) as call,
            nothing_kept(),
            accel_at_work(implementation, patch="processor") as turn,
        ):
            inputs = call()
        turn.metrics["pixel_bytes"] = inputs[self.key].nbytes
        inputs[self.key] = self._normalised(inputs[self.key])
        turn.answers = [_digest(inputs[name]) for name in sorted(inputs)]
        return turn

    def turn(self, implementation: Implementation) -> Turn:
        seconds = 0.0
        with self._set_up(implementation) as call:
            for _ in range(self.calls):
                with nothing_kept():
                    start = time.perf_counter()
                    call()
                    seconds += time.perf_counter() - start
        return Turn(seconds / self.calls)

    @contextlib.contextmanager
    def _set_up(self, implementation: Implementation) -> Iterator[Callable[[], Any]]:
        implementation.patch_process(self.subject.description["model_type"])
        with self.pictures.on_disk() as paths:
            yield partial(processor_for(self.subject), **self.arguments(paths), return_tensors="pt")

    def _normalised(self, pixels: Tensor) -> Tensor:
        """What the vision encoder makes of uint8 pixels."""
        if pixels.dtype != torch.uint8:
            return pixels
        vision = self.subject.description["vision_config"]
        return decode_pixels(pixels, vision["temporal_patch_size"], vision["patch_size"], torch.float32)


class JpegCase(_ProcessorCase):
    """The time includes reading and decoding the file."""

    def arguments(self, paths: list[str]) -> dict[str, Any]:
        return {"text": [_PLACEHOLDER.format("image")], "images": paths}


class PhotoCase(_ProcessorCase):
    def arguments(self, paths: list[str]) -> dict[str, Any]:
        return {"text": [_PLACEHOLDER.format("image")], "images": list(map(_decoded, paths))}


class VideoCase(_ProcessorCase):
    """The frames come as a decoder gives them. accel depends on none, so they are stored as images."""

    calls, key = 1, "pixel_values_videos"

    def arguments(self, paths: list[str]) -> dict[str, Any]:
        frames = require("numpy").stack(list(map(_decoded, paths)))
        metadata = {"total_num_frames": len(paths), "fps": 2, "frames_indices": list(range(len(paths)))}
        video = {"videos": [frames], "video_metadata": [metadata], "do_sample_frames": False}
        return {"text": [_PLACEHOLDER.format("video")], **video}


def _decoded(path: str) -> Any:
    with require("PIL.Image").open(path) as image:
        return image.convert("RGB")


def _digest(tensor: Tensor) -> list[float]:
    """Of all its bits, since a sample would miss a few wrong pixels."""
    return list(map(float, hashlib.sha256(tensor.contiguous().view(torch.uint8).numpy().data).digest()))
