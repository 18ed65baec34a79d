"""Qwen3-VL's position ids for a whole batch at once, with no read of any value."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

TEXT, IMAGE, VIDEO = range(3)  # as in the processor's mm_token_type_ids


class Positions(NamedTuple):
    ids: Tensor
    """[time, height and width; batch; token]. Padding has 0."""
    following: Tensor
    """[batch, 1]: the position of the next token."""
    starts: Tensor
    """Which tokens start a picture: an image, or a frame of a video."""
    is_regular: Tensor
    """Whether each picture is one run of as many tokens as its grid says. If not, the rest means nothing."""


def positions(types: Tensor, real: Tensor, images: Tensor | None, videos: Tensor | None, merge: int) -> Positions:
    """Text counts up on all three axes. A picture at p takes (p, p + row, p + column), and text resumes past it."""
    types, nothing = types.masked_fill(~real, -1), types.new_zeros(0, 3, dtype=torch.long)
    images, videos = (nothing if grids is None else grids.to(nothing) for grids in (images, videos))
    # The last grid takes the tokens that no other has room for.
    frames, heights, widths = torch.cat([images, videos, nothing.new_full((1, 3), merge)]).unbind(1)
    heights, widths = heights // merge, widths // merge
    areas = heights * widths
    ends = pad((frames * areas).cumsum(0), (1, 0))

    is_image, is_video = types == IMAGE, types == VIDEO
    image_count, video_count = (mask.flatten().cumsum(0) for mask in (is_image, is_video))
    rank = torch.where(is_image.flatten(), image_count, ends[len(images)] + video_count).view_as(types) - 1
    grid = torch.searchsorted(ends[1:-1].contiguous(), rank, right=True)
    area, width = areas[grid].clamp(min=1), widths[grid].clamp(min=1)
    place = (rank - ends[grid]) % area

    visual = is_image | is_video
    step = torch.where(visual, (place == area - 1) * torch.maximum(heights, widths)[grid], real.long())
    passed = step.cumsum(1)
    within = torch.stack([torch.zeros_like(place), place // width, place % width])
    ids = (passed - step + within * visual) * real

    starts = visual & (place == 0)
    checks = [
        image_count[-1] == ends[len(images)],
        image_count[-1] + video_count[-1] == ends[-2],
        (frames[: len(images)] == 1).all() & (frames * areas > 0).all(),
        (starts == (visual & (types != pad(types[:, :-1], (1, 0), value=-1)))).all(),
        (real == (visual | (types == TEXT))).all() & real.any(1).all(),
    ]
    return Positions(ids, passed[:, -1:], starts, torch.stack(checks).all())
