"""mRoPE position ids: Qwen3-VL's for a whole batch with no read of any value, and Qwen3-Omni's a medium at a time."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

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
    """Which tokens start an image, or a frame of a video."""
    is_regular: Tensor
    """Whether each image or frame is one run of as many tokens as its grid says. If not, the rest means nothing."""


def positions(types: Tensor, real: Tensor, images: Tensor | None, videos: Tensor | None, merge: int) -> Positions:
    """Text counts up on all three axes. An image at p takes (p, p + row, p + column), and text resumes past it."""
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
    advance = torch.where(visual, (place == area - 1) * torch.maximum(heights, widths)[grid], real.long())
    passed = advance.cumsum(1)
    within = torch.stack([torch.zeros_like(place), place // width, place % width])
    ids = (passed - advance + within * visual) * real

    starts = visual & (place == 0)
    checks = [
        image_count[-1] == ends[len(images)],
        image_count[-1] + video_count[-1] == ends[-2],
        (frames[: len(images)] == 1).all() & (frames * areas > 0).all(),
        (starts == (visual & (types != pad(types[:, :-1], (1, 0), value=-1)))).all(),
        (real == (visual | (types == TEXT))).all() & real.any(1).all(),
    ]
    return Positions(ids, passed[:, -1:], starts, torch.stack(checks).all())


class Unrounded(Tensor):
    """Float ids that stay fp32, since FSDP2 and DeepSpeed cast every float input, and bf16 counts only to 256.

    Anything computed from them is a plain tensor.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _is_param = True  # compiled graphs refuse any other subclass that has no __torch_dispatch__

    def to(self, *args: Any, **options: Any) -> Tensor:
        moved = super().to(*args, **options)
        if moved.dtype in (torch.bfloat16, torch.float16):
            moved = super().to(moved.device)
        return moved.as_subclass(Unrounded)

    def pin_memory(self, *args: Any, **options: Any) -> Tensor:
        return super().pin_memory(*args, **options).as_subclass(Unrounded)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone().as_subclass(Unrounded)


class Irregular(ValueError):
    """The placeholders of a row are not what its media need."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(row, problem)
        self.row, self.problem = row, problem


def timed_positions(
    config: Any,
    ids: Tensor,
    real: Tensor,
    images: Sequence[Sequence[int]],
    videos: Sequence[Sequence[int]],
    seconds: Sequence[float],
    audios: Sequence[int],
) -> Tensor:
    """Qwen3-Omni's ids, on the host. A video's slices are `seconds` apart, and `audios` counts the tokens of each.

    Time can be fractional, so each sum is made in fp32 and in stock's order, to round as it does.
    """
    rate, merge = config.position_id_per_seconds, config.vision_config.spatial_merge_size
    media = {
        "image": (_grid_positions(grid, 1, rate, merge) for grid in images),
        "video": (_grid_positions(grid, apart, rate, merge) for grid, apart in zip(videos, seconds, strict=True)),
        "audio": (_counting(tokens) for tokens in audios),
    }
    found = torch.zeros(3, *ids.shape, dtype=torch.float32, device="cpu")
    for row, (tokens, keep) in enumerate(zip(ids, real, strict=True)):
        found[:, row, keep] = torch.cat(list(_timed_pieces(config, row, tokens[keep], media)), 1)
    for name, rest in media.items():
        if unused := sum(piece.shape[1] for piece in rest):
            raise Irregular(len(ids) - 1, f"lacks {unused} {name} placeholders that its inputs need")
    return found


def _timed_pieces(config: Any, row: int, tokens: Tensor, media: dict[str, Any]) -> Iterator[Tensor]:
    placeholders = {name: tokens == getattr(config, f"{name}_token_id") for name in media}
    is_medium = torch.stack(list(placeholders.values())).any(0)
    edges = pad(is_medium, (1, 1)).diff().nonzero().reshape(-1, 2).tolist()
    done, start, opened = 0, torch.zeros((), dtype=torch.float32, device="cpu"), 0
    for first, end in edges:
        counts = {name: count for name, mask in placeholders.items() if (count := int(mask[first:end].sum()))}
        openers = []
        if "image" in counts or "video" in counts:
            openers.append(config.vision_start_token_id)
        if "audio" in counts:
            openers.append(config.audio_start_token_id)
        markers, text = len(openers), first - len(openers) - done
        is_framed = text >= 0 and tokens[first - markers : first].tolist() == openers and end + markers <= len(tokens)
        if not is_framed or len(counts) != markers or counts.keys() == {"image", "audio"}:
            raise Irregular(row, f"has {' and '.join(counts)} placeholders without start and end tokens of their own")
        streams = []
        for name, count in counts.items():
            stream = next(media[name], _counting(0))
            if stream.shape[1] != count:
                raise Irregular(row, f"has {count} {name} placeholders, but its inputs make {stream.shape[1]}")
            streams.append(stream + (start + text + markers))
        medium, last = _by_time(*streams) if len(streams) == 2 else (streams[0], streams[0])
        closing = _counting(markers) + (last.max() + 1)
        yield from (_counting(text) + start, _counting(markers) + (start + text), medium, closing)
        done, start, opened = end + markers, closing.max() + 1, opened + markers
    if ((tokens == config.vision_start_token_id) | (tokens == config.audio_start_token_id)).sum() != opened:
        raise Irregular(row, "has a start token that no placeholder follows")
    yield _counting(len(tokens) - done) + start


def _counting(tokens: int) -> Tensor:
    return torch.arange(tokens, dtype=torch.float32, device="cpu").expand(3, -1)


def _grid_positions(grid: Sequence[int], seconds: float, rate: float, merge: int) -> Tensor:
    slices, rows, columns = (_counting(n)[0] for n in (grid[0], grid[1] // merge, grid[2] // merge))
    return torch.stack(torch.meshgrid(slices * seconds * rate, rows, columns, indexing="ij")).flatten(1)


def _by_time(video: Tensor, audio: Tensor) -> tuple[Tensor, Tensor]:
    """The two merged, and the part of one that outlasts the other. Stock resumes past that part alone."""
    both = torch.cat([video, audio], 1)
    order = both[0].argsort(stable=True)
    merged, changes = both[:, order], (order < video.shape[1]).diff().nonzero()
    return merged, merged[:, int(changes[-1]) + 1 :]
