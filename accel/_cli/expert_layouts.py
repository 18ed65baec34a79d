"""The three ways to store a layer's E experts of width I, for a hidden size H.

per-expert      N.gate_proj.weight and N.up_proj.weight [I, H]    N.down_proj.weight [H, I]
stacked-out-in  gate_up_proj [E, 2I, H]                           down_proj [E, H, I]
stacked-in-out  gate_up_proj [E, H, 2I]                           down_proj [E, I, H]
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from accel._cli.checkpoint_files import Checkpoint, Read, Weight
from accel._support._log import Unavailable
from accel.flops._config import get

PER_EXPERT, OUT_IN, IN_OUT = "per-expert", "stacked-out-in", "stacked-in-out"
NOTE = "accel.stacked_experts"  # in the files' metadata: the orientation that they have, or came from
_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


@dataclass(frozen=True)
class Experts:
    """Those of one layer."""

    prefix: str
    stored: dict[str, Weight]  # by what follows the prefix
    layout: str
    count: int
    width: int
    hidden: int

    @property
    def has_a_square_stack(self) -> bool:
        return self.hidden in (self.width, 2 * self.width)

    def as_layout(self, layout: str) -> dict[str, Weight]:
        weights = self.stored if layout == self.layout else dict(self._converted(layout))
        return {self.prefix + name: weight for name, weight in weights.items()}

    def _converted(self, layout: str) -> Iterator[tuple[str, Weight]]:
        sample = next(iter(self.stored.values()))
        for name, shape in _shapes(layout, self.count, self.width, self.hidden):
            if layout == PER_EXPERT:
                expert, projection, _ = name.split(".")
                load = partial(self._matrix, int(expert), projection)
            else:
                load = partial(self._stack, name, layout)
            yield name, Weight(shape, sample.dtype, sample.size // math.prod(sample.shape) * math.prod(shape), load)

    def _matrix(self, expert: int, projection: str, read: Read) -> Tensor:
        name, parts = next(item for item in _STACKS.items() if projection in item[1])
        return self._stack(name, OUT_IN, read)[expert].chunk(len(parts))[parts.index(projection)]

    def _stack(self, name: str, layout: str, read: Read) -> Tensor:
        if self.layout != PER_EXPERT:
            stack = self.stored[name].load(read)
            return stack if layout == self.layout else stack.mT
        matrices = [self.stored[f"{n}.{part}.weight"].load(read) for n in range(self.count) for part in _STACKS[name]]
        stack = torch.cat(matrices).view(self.count, -1, matrices[0].shape[1])
        return stack if layout == OUT_IN else stack.mT


def _shapes(layout: str, count: int, width: int, hidden: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    """One at a time, so that a check ends at the first missing expert, however many a file claims."""
    if layout == OUT_IN:
        yield from {"gate_up_proj": (count, 2 * width, hidden), "down_proj": (count, hidden, width)}.items()
    elif layout == IN_OUT:
        yield from {"gate_up_proj": (count, hidden, 2 * width), "down_proj": (count, width, hidden)}.items()
    else:
        one = {"gate_proj": (width, hidden), "up_proj": (width, hidden), "down_proj": (hidden, width)}
        yield from ((f"{n}.{projection}.weight", shape) for n in range(count) for projection, shape in one.items())


def find(source: Checkpoint, orientation: str | None) -> list[Experts]:
    """Every layer's experts, which must be complete and plain. `orientation` is the user's word on stacked ones."""
    layers: dict[str, dict[str, Weight]] = {}
    for name, weight in source.weights.items():
        if match := re.fullmatch(r"((?:.*\.)?experts\.)(.*)", name):
            if not re.fullmatch(r"gate_up_proj|down_proj|[0-9]{1,18}\.(gate|up|down)_proj\.weight", match[2]):
                raise Unavailable(
                    f"{name} is not a plain gate, up or down weight. Quantised experts, biases and adapters "
                    "cannot be converted. Dequantise or merge them first"
                )
            layers.setdefault(match[1], {})[match[2]] = weight
    if not layers:
        raise Unavailable(f"{source.path} has no experts, so there is nothing to convert")
    for name in source.weights:
        if name.endswith("mlp.gate.weight") and name.removesuffix("gate.weight") + "experts." not in layers:
            raise Unavailable(f"all the experts of the router {name} are missing")
    return [_layer(source, prefix, stored, orientation) for prefix, stored in layers.items()]


def _layer(source: Checkpoint, prefix: str, stored: dict[str, Weight], orientation: str | None) -> Experts:
    stacked = bool(stored.keys() & _STACKS.keys())
    if stacked and stored.keys() - _STACKS.keys():
        raise Unavailable(f"the layout is ambiguous: {prefix}* has both stacked and per-expert weights")

    def shape_of(name: str) -> tuple[int, ...]:
        if name not in stored:
            raise Unavailable(f"an expert's weight is missing: {prefix}{name}")
        if len(shape := stored[name].shape) != 2 + stacked or 0 in shape:
            raise Unavailable(f"{prefix}{name} cannot have the shape {list(shape)}")
        return shape

    if stacked:
        (count, rows, columns), down = shape_of("gate_up_proj"), shape_of("down_proj")
        # At most one orientation fits both stacks, but a square one may have been left as it was.
        layout = orientation or (OUT_IN if down[1:] == (columns, rows // 2) else IN_OUT)
        hidden, width = (columns, rows // 2) if layout == OUT_IN else (rows, columns // 2)
    else:
        layout, (width, hidden) = PER_EXPERT, shape_of("0.gate_proj.weight")
        count = 1 + max(int(name.partition(".")[0]) for name in stored)
    experts = Experts(prefix, stored, layout, _declared_count(source, prefix) or count, width, hidden)

    surplus, dtype = set(stored), next(iter(stored.values())).dtype
    for name, shape in _shapes(layout, experts.count, width, hidden):
        if (shape_of(name), stored[name].dtype) != (shape, dtype):
            raise Unavailable(
                f"{prefix}{name} is {stored[name].dtype} {list(stored[name].shape)}, but {experts.count} experts "
                f"in the layout {layout} need {dtype} {list(shape)}"
            )
        surplus.remove(name)
    if surplus:
        raise Unavailable(f"{prefix}{min(surplus)} is not one of the layer's {experts.count} experts")
    if stacked and experts.has_a_square_stack and layout not in (orientation, source.metadata.get(NOTE)):
        raise Unavailable(
            f"the layout is ambiguous: one stacked tensor of {prefix}* has square matrices, which may be transposed. "
            f"If both tensors have the same layout, pass --from {layout}"
        )
    return experts


def _declared_count(source: Checkpoint, prefix: str) -> int | None:
    """The names alone would not show that the last expert is missing. Omni's thinker and talker have a count each."""
    router = source.weights.get(prefix.removesuffix("experts.") + "gate.weight")
    if router and len(router.shape) == 2:
        return router.shape[0]
    config = source.config
    try:
        for part in (f"{prefix.partition('.')[0]}_config", "text_config"):
            if not isinstance(config := config.get(part) or config, dict):
                raise ValueError(f"the config's {part} is not a JSON object")
        count: int | None = get(config, "num_experts", None) or get(config, "num_local_experts", None)
    except ValueError as error:
        raise Unavailable(f"{source.config_file} is damaged: {error}") from error
    return count
