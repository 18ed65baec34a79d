import contextlib
import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed, nn

from accel._models._blank import blank_image
from accel.parallel._groups import rank_in
from accel.parallel._shares import Grid, Shares, divide, patches, rows

_GRIDS_OF = {"pixel_values": "image_grid_thw", "pixel_values_videos": "video_grid_thw"}


@contextlib.contextmanager
def share_vision(
    model: nn.Module, batch: Mapping[str, Any], group: "distributed.ProcessGroup | None" = None
) -> Iterator[dict[str, Any]]:
    """Splits the work of the vision encoder among ranks that hold the same batch, as under sequence parallelism.

    Use it as a context manager on every rank of the group, and run the forward inside the block. Each rank encodes its
    share of the images and video frames, and gathers the other features, so the model returns the result for the whole
    batch. The backward may come after the block. Average the gradients over the group, as DDP and FSDP2 do.

    Args:
        model: Qwen3-VL or the thinker of Qwen3-Omni, or a wrapper around one of them.
        batch: The model's inputs, with the same images and videos on every rank. If they are still on the host, each
            rank needs to copy only its share to the device.
        group: The process group, by default all ranks.

    Yields:
        A copy of `batch` in which `pixel_values` and `pixel_values_videos` hold only the share of this rank. Pass this
        copy to the model.

    Raises:
        TypeError: If the model is not supported.
        ValueError: If the ranks have different images or videos, the grids do not match the pixels, this rank is not in
            the group, or the model is given another batch.
        RuntimeError: If `torch.distributed` is not initialised, or the model is already inside `share_vision`.

    Example::

        with accel.parallel.share_vision(model, batch, group) as mine:
            loss = model(**{name: value.to(device) for name, value in mine.items()}).loss
        loss.backward()
    """
    tower = _vision_tower(model)
    rank = rank_in(group, "share_vision")
    if any(isinstance(getattr(hook, "__self__", None), _Sharing) for hook in tower._forward_hooks.values()):
        raise RuntimeError("this model is already within share_vision")
    grids = _agreed_grids(batch, group)
    shares = {name: divide(grids[name], distributed.get_world_size(group)) for name in grids}
    calls = {grids[name]: [shares[name]] for name in grids}
    calls[tuple(itertools.chain(*grids.values()))] = list(shares.values())  # `mixed_batches` makes one call of both
    sharing = _Sharing(calls, group, rank)
    with contextlib.ExitStack() as hooks:
        if grids:
            hooks.enter_context(tower.register_forward_pre_hook(sharing.narrow, with_kwargs=True))
            hooks.enter_context(tower.register_forward_hook(sharing.gather))
        yield {**batch, **{name: batch[name][rows(shares[name], rank)] for name in grids}}


def _vision_tower(model: nn.Module) -> nn.Module:
    towers = (dict(module.named_children()).get("visual") for module in model.modules())
    for tower in towers:
        if tower is not None and hasattr(tower, "deepstack_merger_list"):
            return tower
    raise TypeError(f"share_vision takes Qwen3-VL or Qwen3-Omni's thinker, and {type(model).__name__} holds neither")


def _agreed_grids(batch: Mapping[str, Any], group: Any) -> dict[str, tuple[Grid, ...]]:
    """By the name of their pixels. The ranks compare before any can raise, so that none is left waiting."""
    pixels = {name: batch[name] for name in _GRIDS_OF if batch.get(name) is not None}
    given = {name: batch.get(_GRIDS_OF[name]) for name in pixels}
    grids = {
        name: () if grid is None else tuple(map(tuple, torch.as_tensor(grid).tolist())) for name, grid in given.items()
    }
    samples = [(len(each), each[:: len(each) // 64 + 1, ::16].tolist()) for each in pixels.values()]
    digests: list[Any] = [None] * distributed.get_world_size(group)
    distributed.all_gather_object(digests, hashlib.sha256(repr((grids, samples)).encode()).digest(), group)
    if others := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
        raise ValueError(
            f"share_vision needs the same images and videos on every rank, but ranks 0 and {others[0]} differ"
        )
    for name, each in pixels.items():
        if len(each) != patches(grids[name]):
            raise ValueError(f"{name} has {len(each)} patches, but {_GRIDS_OF[name]} counts {patches(grids[name])}")
    return grids


@dataclass
class _Sharing:
    """Hooks that narrow a call of the tower to this rank's frames, and widen its result again."""

    calls: dict[tuple[Grid, ...], list[Shares]]
    """By the grids that a call gets, the shares of its images and of its videos."""
    group: Any
    rank: int
    current: Sequence[Shares] = ()

    def narrow(self, tower: nn.Module, args: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
        pixels, whole = args[0], options["grid_thw"]
        self.current = self.calls.get(tuple(map(tuple, whole.tolist())), ())
        if not self.current and torch.equal(whole, blank_image(tower, pixels)[1]):
            return None  # `mixed_batches` keeps step with it, on every rank alike
        mine = [grid for shares in self.current for grid in shares[self.rank]]
        if not self.current or len(pixels) != patches(mine):
            raise ValueError("inside share_vision, give the model the batch that share_vision yields")
        # A rank with no share still runs the tower, whose weights the others may need from it.
        pixels, grids = (pixels, whole.new_tensor(mine)) if mine else blank_image(tower, pixels)
        # Any other option is about the text, or holds indices into the whole batch's grids.
        return (pixels,), {"grid_thw": grids} | {name: options[name] for name in options.keys() & {"return_dict"}}

    def gather(self, tower: Any, args: Any, output: Any) -> Any:
        if not self.current:
            return None
        is_tuple = isinstance(output, tuple)  # as in transformers 4
        last, levels = output[-2:] if is_tuple else (output.pooler_output, output.deepstack_features)
        area = tower.spatial_merge_size**2
        tokens = [[patches(share) // area for share in kinds] for kinds in zip(*self.current, strict=True)]
        sent = [max(sum(kinds), 1) for kinds in tokens]  # a blank is one token
        blocks = _gathered(torch.stack([last, *levels], dim=1), sent, self.group).split(sent)
        pieces = [block[: sum(kinds)].split(kinds) for block, kinds in zip(blocks, tokens, strict=True)]
        last, *levels = torch.cat([piece for kind in zip(*pieces, strict=True) for piece in kind]).unbind(1)
        return (last, levels) if is_tuple else type(output)(pooler_output=last, deepstack_features=levels)


def _gathered(mine: Tensor, sizes: list[int], group: Any) -> Any:
    """Every rank's rows, in order. By all-to-all, which unlike all-gather takes uneven sizes on every backend."""
    return _Exchange.apply(mine.expand(len(sizes), *mine.shape).flatten(0, 1), [len(mine)] * len(sizes), sizes, group)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, outgoing: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.way_back = received, sent, group
        incoming = outgoing.new_empty(sum(received), *outgoing.shape[1:])
        distributed.all_to_all_single(incoming, outgoing.contiguous(), received, sent, group)
        return incoming

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None, None]:
        return _Exchange.apply(grad_output, *ctx.way_back), None, None, None
