"""Batches, from words that say what each holds."""

import pytest
import torch
from family_models import AUDIO, AUDIO_END, AUDIO_START, OMNI

from accel._models._building import token_types, transformers_release
from accel._models._families import BY_TYPE
from accel._models.tiny_model import END, IMAGE, START, VIDEO
from shared_batches import GROUP, batch_of, labels_of

_IMAGE_GRIDS = [[1, 4, 6], [1, 2, 4], [1, 2, 2]]
_FRAMES = 3
_ROWS = {
    "group": GROUP,
    "padded": [[1, "dog", 2, 3, 4, 5], [6, "flag", 7]],
    "full": [[1, "cat", 2], [3, "dog", 4]],
    "one row": [[1, "flag", 2]],
    "same image": [[1, "cat", 2], [3, "cat", 4]],
    "labelled padding": [[1, "dog", 2, 3, 4, 5], [6, "flag", 7]],
    "text group": [[1, 2, 3, 4, 5], [1, 2, 3, 6]],
    "full text": [[1, 2, 3], [4, 5, 6]],
    "both media": [[1, "cat", 2, "clip", 3, 4], [1, "cat", 2, "clip", 5]],
}


def sample(model_type, contents, seed=0):
    """`contents` has any of "text", "audio", "video" and, up to three times, "image"."""
    family = BY_TYPE[model_type]
    words, generator = contents.split(), torch.Generator().manual_seed(seed)

    def text(length):
        return torch.randint(200, (length,), generator=generator).tolist()

    ids, batch = text(2), {}
    if "video" in words:
        runs = [2] * _FRAMES if family.video_timestamps else [2 * _FRAMES]
        ids += [token for run in runs for token in [*text(1), START, *[VIDEO] * run, END]]
        # transformers 5.3 fails on a grid of several frames.
        split = transformers_release() == (5, 3) and family.video_timestamps
        batch["video_grid_thw"] = torch.tensor([[1, 2, 4]] * _FRAMES if split else [[_FRAMES, 2, 4]])
        batch["pixel_values_videos"] = torch.randn(_FRAMES * 8, 96, generator=generator)
        batch |= {"video_second_per_grid": torch.tensor([1.0])} if family.audio else {}
    if grids := _IMAGE_GRIDS[: words.count("image")]:
        ids += [token for _, h, w in grids for token in [*text(1), START, *[IMAGE] * (h * w // 4), END]]
        batch["image_grid_thw"] = torch.tensor(grids)
        batch["pixel_values"] = torch.randn(sum(h * w for _, h, w in grids), 96, generator=generator)
    if "audio" in words:
        ids += [AUDIO_START, *[AUDIO] * 3, AUDIO_END]
        batch["input_features"] = torch.randn(1, 16, 24, generator=generator)
        batch["feature_attention_mask"] = torch.ones(1, 24, dtype=torch.long)
    ids = torch.tensor([ids + text(1 + 5 * words.count("text"))])
    batch |= {} if family.audio else token_types(ids, IMAGE, VIDEO)
    return batch | {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "labels": ids.masked_fill(ids >= 200, -100),
    }


def rows_of(model_type, name):
    """A batch of which `compact` can save more or less."""
    batch = batch_of(_ROWS[name])
    if BY_TYPE[model_type].audio:
        batch.pop("mm_token_type_ids", None)
    labels = batch["input_ids"] if name == "labelled padding" else labels_of(batch)
    return batch | {"labels": labels}


def skip_if_stock_fails(model_type, *contents):
    both = any({"image", "video"} <= set(each.split()) for each in contents)
    if both and model_type == OMNI and transformers_release() < (5, 0):
        pytest.skip("this release's Omni fails on images with videos")
