"""Batches whose rows share prompts and images, and a step on them with and without `compact`."""

import contextlib
import dataclasses
import inspect
import math
from types import SimpleNamespace

import pytest
import torch

import accel
from accel._models._building import token_types, transformers_release
from accel._models.tiny_model import END, IMAGE, PAD, START, VIDEO
from helpers import assert_close

# By name: the placeholder, the grid and the seed of the pixels.
MEDIA = {"cat": (IMAGE, (1, 4, 4), 0), "dog": (IMAGE, (1, 4, 4), 1), "flag": (IMAGE, (1, 2, 4), 2)}
MEDIA |= {"clip": (VIDEO, (1, 4, 4), 3), "film": (VIDEO, (1, 4, 4), 4)}
_INPUTS = {IMAGE: ("pixel_values", "image_grid_thw"), VIDEO: ("pixel_values_videos", "video_grid_thw")}
PROMPT = [1, 2, "cat", 3, 4]
GROUP = [[*PROMPT, *answer] for answer in ([10, 11, 12], [13, 14], [10, 15, 16, 17])]
from_release_5 = pytest.mark.skipif(
    transformers_release() < (5, 0), reason="4 records outputs by wrapping, and needs ids"
)


def batch_of(rows, left=None, device="cpu"):
    """Each row is a list of token ids and names of media. `left` has each one's padding on the left."""
    tokens, media = [], {IMAGE: [], VIDEO: []}
    for row, padding in zip(rows, left or [0] * len(rows), strict=True):
        tokens.append([PAD] * padding)
        for item in row:
            if item not in MEDIA:
                tokens[-1].append(item)
                continue
            kind, grid, seed = MEDIA[item]
            tokens[-1] += [START, *[kind] * (math.prod(grid) // 4), END]
            media[kind].append((grid, torch.randn(math.prod(grid), 96, generator=torch.Generator().manual_seed(seed))))
    ids = torch.tensor([row + [PAD] * (max(map(len, tokens)) - len(row)) for row in tokens])
    batch = {"input_ids": ids, "attention_mask": (ids != PAD).long(), **token_types(ids, IMAGE, VIDEO)}
    for kind, names in _INPUTS.items():
        if media[kind]:
            grids, pixels = zip(*media[kind], strict=True)
            batch |= dict(zip(names, (torch.cat(pixels), torch.tensor(grids)), strict=True))
    return {name: tensor.to(device) for name, tensor in batch.items()}


def positions_of(model, padded):
    """Each row counts from 0. With a vision encoder, the three axes of mRoPE follow that count."""
    counter = padded["attention_mask"].cumsum(1) - 1
    if not hasattr(model.config, "vision_config"):
        return counter
    parameters = inspect.signature(model.model.get_rope_index).parameters
    mrope, _ = model.model.get_rope_index(**{name: padded[name] for name in padded.keys() & parameters.keys()})
    return torch.cat([counter[None], mrope])


def packed_batch(model, rows, device="cpu"):
    """The samples end to end, as verl and `padding_free` lay them out."""
    padded = batch_of(rows)
    real, media = real_in(padded), {name: padded[name] for name in padded if name.startswith(("pixel", "image", "vid"))}
    positions = positions_of(model, padded)[..., real].unsqueeze(-2)
    batch = {"input_ids": padded["input_ids"][real][None], "position_ids": positions, **media}
    return {name: tensor.to(device) for name, tensor in batch.items()}


def flash_bounds(batch):
    """What a collator for FlashAttention adds to a packed batch."""
    counter = batch["position_ids"].flatten(0, -2)[0]
    ends = torch.cat([(counter == 0).nonzero().flatten(), counter.new_tensor([len(counter)])]).int()
    longest = int(ends.diff().max())
    return {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends, "max_length_q": longest, "max_length_k": longest}


def as_text(rows):
    """With as many ids in the place of each image or video."""
    return [row[row != PAD].tolist() for row in (batch_of([row])["input_ids"][0] for row in rows)]


def real_in(batch):
    return batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()


def labels_of(batch):
    """All that are predicted from a real token."""
    real = real_in(batch)
    return batch["input_ids"].masked_fill(~(real & real.roll(1, 1)), -100)


def step(model, batch, **options):
    """The loss, the logits of the real tokens, and every gradient."""
    torch.manual_seed(0)
    model.train().zero_grad()
    output = model(**{"labels": labels_of(batch), "use_cache": False, **batch, **options})
    output.loss.backward()
    results = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    real = real_in(batch)
    return results | {"loss": output.loss.detach()} | ({} if output.logits is None else {"logits": output.logits[real]})


@contextlib.contextmanager
def saving():
    """Yields what, on exit, has the growth of each total in `status().compact`."""
    grown, before = SimpleNamespace(), dataclasses.asdict(accel.status().compact)
    yield grown
    vars(grown).update({name: getattr(accel.status().compact, name) - total for name, total in before.items()})


def like_stock(run, tolerance=1e-4, **options):
    """Requires that `run()` gives stock's results under `compact`, and returns what was saved."""
    accel.unpatch_all()
    stock = run()
    accel.patch_all(compact=True, strict=True, **options)
    with saving() as saved:
        results = run()
    if options.get("fused_loss"):
        stock.pop("logits", None)
    assert_close(results, stock, tolerance)
    return saved
