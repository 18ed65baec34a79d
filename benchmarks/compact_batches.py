"""The batches of the compact suite. Each row is an image, the rest of a prompt, and an answer."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from accel._models._building import token_types
from accel.benchmarks.subject import Subject

GROUP = 8
_MIXED = [1, 0.44, 0.68, 0.32] * 2  # of the longest row, which makes 39% padding
_UNIQUE_ROWS = 4


@dataclass(frozen=True)
class RowShape:
    prompt: int
    answer: int
    side: int
    """Of the square image, in tokens."""
    seed: int
    """Of the prompt and its image."""


@dataclass(frozen=True)
class Shapes:
    subject: Subject
    answer: int

    @property
    def prompt(self) -> int:
        return self.subject.tokens

    @property
    def side(self) -> int:
        """The image makes up to three quarters of the prompt."""
        return math.isqrt(self.prompt * 3 // 4)

    @property
    def size(self) -> str:
        model, _, dtype = self.subject.size.split("; ")
        lengths = f"prompts of {self.prompt} tokens, {self.side**2} of an image, answers of {self.answer}"
        return f"{model}; {lengths}; {dtype}"

    def group(self) -> list[RowShape]:
        return [RowShape(self.prompt, self.answer, self.side, 0)] * GROUP

    def unique(self) -> list[RowShape]:
        """Images of one size cost the most to plan for, since their pixels have to be compared."""
        return [RowShape(self.prompt, self.answer, self.side, seed) for seed in range(_UNIQUE_ROWS)]

    def mixed(self) -> list[RowShape]:
        """As in the other suites, up to a quarter of a row is its image, and the last quarter is labelled."""
        lengths = [round(share * (self.prompt + self.answer)) for share in _MIXED]
        return [RowShape(n - n // 4, n // 4, math.isqrt(n // 4), seed) for seed, n in enumerate(lengths)]


def batch_of(rows: list[RowShape], config: Any) -> dict[str, Tensor]:
    """Padded on the right. The labels are the answers, from one place before the earliest of them."""
    vision = config.vision_config
    width = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
    first_special = min(config.vision_start_token_id, config.image_token_id, config.video_token_id)
    ids, labels, pixels, grids = [], [], [], []
    for_answers = torch.Generator().manual_seed(len(rows))  # which no prompt has
    for row in rows:
        generator, patches = torch.Generator().manual_seed(row.seed), row.side * vision.spatial_merge_size
        image = [config.vision_start_token_id, *[config.image_token_id] * row.side**2, config.vision_end_token_id]
        text = torch.randint(first_special, (row.prompt - len(image),), generator=generator)
        answer = torch.randint(first_special, (row.answer,), generator=for_answers)
        ids.append(torch.cat([torch.tensor(image), text, answer]))
        labels.append(torch.cat([torch.full((row.prompt,), -100), answer]))
        pixels.append(torch.randn(patches**2, width, generator=generator))
        grids.append([1, patches, patches])
    input_ids = pad_sequence(ids, True)
    return {
        "input_ids": input_ids,
        "attention_mask": pad_sequence(list(map(torch.ones_like, ids)), True),
        "labels": pad_sequence(labels, True, -100)[:, min(row.prompt for row in rows) - 1 :].contiguous(),
        "pixel_values": torch.cat(pixels),
        "image_grid_thw": torch.tensor(grids),
        **token_types(input_ids, config.image_token_id, config.video_token_id),
    }
