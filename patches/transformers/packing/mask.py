"""The mask of a packed, compact or resumed batch, built only if other code than accel's attention uses it."""

import copy
from collections.abc import Mapping
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from accel._internal import is_on
from accel.ops._prefix_attention import prefix_attention
from accel.ops._varlen_attention import varlen_attention
from accel.patches.transformers.compact.layout import Layout
from accel.patches.transformers.packing.split import Attend, Split
from accel.plugin import Refusal, note_refusal

_aten = torch.ops.aten
_CHUNK = 64  # tokens, in the delta rule
SPARE = "accel_spare_mask"  # a keyword of the layers

# What wrappers such as checkpointing, FSDP and accelerate ask of each argument, and which needs no values.
_PROPERTIES = "shape ndim dtype device layout requires_grad grad_fn is_leaf is_cpu is_cuda is_meta is_nested is_sparse"
_METHODS = "size dim numel element_size get_device is_floating_point is_complex is_contiguous __len__ to cpu cuda"
_NEEDS_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
    torch.is_floating_point,
}
_KEEPS_THE_CLASS = {Tensor.detach, Tensor.requires_grad_}


class Bounds:
    """Where the samples lie in the `rows` of a batch."""

    def __init__(self, lengths: list[int], rows: int, device: torch.device) -> None:
        self.lengths, self.rows, self.width = lengths, rows, sum(lengths) // rows
        self.cu_seqlens = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
        self.device = self.cu_seqlens.device
        self.dense: Tensor | None = None
        self._apart: dict[int, Layout] = {}

    def apart(self, gap: int) -> Layout:
        """The samples in one row, at least `gap` apart. Each begins a chunk, so it is summed as if it were alone."""
        if gap not in self._apart:
            lengths = torch.tensor(self.lengths, device="cpu")
            gaps = gap + -(lengths + gap) % _CHUNK
            gaps[-1] = 0
            is_sample = torch.tensor([True, False] * len(lengths), device="cpu")
            real = is_sample.repeat_interleave(torch.stack([lengths, gaps], 1).flatten())[None]
            self._apart[gap] = Layout.of(real, torch.zeros_like(real), [0], [0], self.device)
        return self._apart[gap]

    def to(self, device: torch.device) -> "Bounds":
        return Bounds(self.lengths, self.rows, device)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        return varlen_attention(q, k, v, self.cu_seqlens.to(q.device), self.lengths, scale, True)

    def built(self) -> Tensor:
        """Stock's mask. It is kept, since whoever asked for it may change it in place."""
        if self.dense is None:
            note_refusal(
                "packed_attention",
                Refusal("unsupported", "other code", "has read the attention mask, so the dense mask had to be built"),
            )
            tokens = torch.arange(self.rows * self.width, dtype=torch.int32, device=self.cu_seqlens.device)
            starts = self.cu_seqlens[torch.searchsorted(self.cu_seqlens, tokens, right=True) - 1]
            queries, keys = tokens.view(self.rows, 1, -1, 1), tokens.view(self.rows, 1, 1, -1)
            self.dense = (keys >= starts.view_as(queries)) & (keys <= queries)
        return self.dense


class Tree:
    """Likewise for the one row of a compact batch, whose samples may share their beginnings."""

    def __init__(self, layout: Layout, device: torch.device, split: Split | None = None) -> None:
        self.layout, self.device, self.split = layout, device, split
        self.rows, self.width = 1, len(layout.kept) // (split.size if split else 1)
        self.attend: Attend = partial(split.attend, layout.attend) if split else layout.attend
        self.dense: Tensor | None = None

    def to(self, device: torch.device) -> "Tree":
        return Tree(self.layout, device, self.split)

    def built(self) -> Tensor:
        if not is_on("compact"):  # a checkpoint's recomputation would then attend by stock's code, to other tokens
            raise RuntimeError(
                "accel: compact=True was turned off between a checkpointed forward pass and its backward pass. Keep "
                "it on until the backward pass has finished"
            )
        if self.split:
            raise RuntimeError(
                "accel: other code reads the attention mask, which compact=True cannot build under sequence "
                "parallelism. Leave out compact=True"
            )
        if self.dense is None:
            self.dense = self.layout.dense_mask().to(self.device)[None, None]
        return self.dense


class Continued:
    """Likewise for `rows` without padding, whose `width` new tokens are the last of their `keys`."""

    def __init__(self, rows: int, width: int, keys: int, device: torch.device) -> None:
        self.rows, self.width, self.keys, self.device = rows, width, keys, device
        numbers = torch.arange(rows + 1, dtype=torch.int32, device=device)
        self._totals = numbers * width, numbers * keys
        self.dense: Tensor | None = None

    def to(self, device: torch.device) -> "Continued":
        return Continued(self.rows, self.width, self.keys, device)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        return prefix_attention(q, k, v, *self._totals, [self.width] * self.rows, [self.keys] * self.rows, scale)

    def built(self) -> Tensor:
        if self.dense is None:
            everything = torch.ones(self.rows, 1, self.width, self.keys, dtype=torch.bool, device=self.device)
            self.dense = everything.tril(self.keys - self.width)
        return self.dense


Sequences = Bounds | Tree | Continued


class PackedMask(Tensor):
    """Has the shape, dtype and device of stock's mask, and hands whatever else it is asked to the real one."""

    bounds: Sequences
    _real: Tensor | None = None

    def __new__(cls, bounds: Sequences) -> "PackedMask":
        shape = bounds.rows, 1, bounds.width, bounds.keys if isinstance(bounds, Continued) else bounds.width
        mask = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.bool, device=bounds.device)
        mask.bounds = bounds
        return mask

    def _built(self) -> Tensor:
        """An alias of its own, as a detached tensor shares its values and not its shape or its `data`."""
        if self._real is None:
            with torch._C.DisableTorchFunctionSubclass(), torch.inference_mode(self.is_inference()):
                self._real = self.bounds.built().detach()
        return self._real

    @classmethod
    def __torch_function__(cls, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        """Much of a tensor's interface, such as its storage, goes around the dispatcher."""
        is_lazy = function in _NEEDS_NO_VALUES and type(args[0]) is cls and args[0]._real is None
        if is_lazy or function in _KEEPS_THE_CLASS:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **(kwargs or {}))
        args, kwargs = tree_map_only(cls, cls._built, (args, kwargs or {}))
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # Checkpointing detaches its inputs, and accelerate moves them to each layer's device.
        if operator is _aten.detach.default:
            alias = cls(args[0].bounds)
            alias._real = None if args[0]._real is None else args[0]._real.detach()
            return alias
        if operator is _aten._to_copy.default and kwargs.get("dtype") in (None, torch.bool):
            mask, device = args[0], kwargs.get("device") or args[0].device
            if mask.bounds.dense is None and device != mask.device:
                return cls(mask.bounds.to(device))
        args, kwargs = tree_map_only(cls, cls._built, (args, kwargs))
        return operator(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return copy.deepcopy(self._built(), memo)


def spare(mask: PackedMask) -> dict[str, Any]:
    """A keyword for the layers, from which `restored` makes the mask again.

    An offloader gives a recomputation plain copies of the tensors. Only SDPA can do with such a copy of the mask.
    """
    return {SPARE: partial(PackedMask, mask.bounds)}


def restored(mask: Any, options: Mapping[str, Any]) -> Any:
    return options[SPARE]() if SPARE in options and type(mask) is not PackedMask else mask
