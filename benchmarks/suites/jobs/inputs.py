"""What the jobs start from: image files, a processor, and a model that has the processor's special tokens."""

import contextlib
import functools
import io
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import interpolate

from accel._models import tiny_inputs, tiny_model
from accel._models._building import transformers_release
from accel._support._runtime import require
from accel.benchmarks.runner.subject import Subject

MOST_IMAGE_TOKENS = 16384  # in the released processors


@dataclass(frozen=True)
class Pictures:
    """Different images of one size. A PNG has flat areas, like a screenshot, and a JPEG has grain, like a photo."""

    count: int
    width: int
    height: int
    format: str = "JPEG"

    def __str__(self) -> str:
        return f"{self.count} {self.format}{'s' * (self.count != 1)} of {self.width} x {self.height}"

    @contextlib.contextmanager
    def on_disk(self) -> Iterator[list[str]]:
        """Yields the paths of files that are the same in every process."""
        with tempfile.TemporaryDirectory(prefix="accel-") as folder:
            paths = [str(Path(folder, f"{seed}.{self.format.lower()}")) for seed in range(self.count)]
            for seed, path in enumerate(paths):
                Path(path).write_bytes(_drawn(self.width, self.height, self.format, seed))
            yield paths


@functools.cache
def _drawn(width: int, height: int, file_format: str, seed: int) -> bytes:
    generator, size, file = torch.Generator().manual_seed(seed), (height, width), io.BytesIO()
    colours = 255 * torch.rand(1, 3, 18, 32, generator=generator)
    if file_format == "PNG":
        pixels = interpolate(colours, size)
    else:
        pixels = interpolate(colours, size, mode="bilinear") + 4 * torch.randn(size, generator=generator)
    array = pixels[0].clamp(0, 255).byte().permute(1, 2, 0).contiguous().numpy()
    require("PIL.Image").fromarray(array).save(file, file_format, quality=90)
    return file.getvalue()


def with_special_tokens(subject: Subject) -> Subject:
    """The tokenizer has the first few hundred tokens of the model's vocabulary."""
    description: dict[str, Any] = subject.description | {
        "vision_start_token_id": tiny_model.START,
        "vision_end_token_id": tiny_model.END,
        "image_token_id": tiny_model.IMAGE,
        "video_token_id": tiny_model.VIDEO,
    }
    text = description["text_config"]
    text |= {"pad_token_id": tiny_model.PAD, "bos_token_id": None, "eos_token_id": tiny_model.STOP}
    text["vocab_size"] = max(text["vocab_size"], tiny_model.VIDEO + 1)
    return Subject.of(subject.label, description, subject.tokens, subject.dtype)


def processor_for(subject: Subject) -> Any:
    """It shrinks an image that would take more than the subject's tokens."""
    patch_size = subject.description["vision_config"]["patch_size"]
    processor = tiny_inputs.byte_level_processor(patch_size)
    processor.tokenizer.pad_token = tiny_model.SPECIAL_TOKENS[0]
    # The class that AutoProcessor gives. In older releases, the one without the suffix runs on NumPy.
    kind = getattr(require("transformers"), "Qwen2VLImageProcessor" + "Fast" * (transformers_release() < (5, 4)))
    area = (2 * patch_size) ** 2
    settings = {
        "patch_size": patch_size,
        "size": {"shortest_edge": 4 * area, "longest_edge": subject.tokens * area},
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    processor.image_processor, processor.video_processor = kind(**settings), type(processor.video_processor)(**settings)
    return processor


def described(pictures: Pictures, subject: Subject) -> str:
    return str(pictures) + (f", in at most {subject.tokens} tokens" if subject.tokens != MOST_IMAGE_TOKENS else "")
