"""The record that defines an op, and drives its dispatch, its checks and its tests."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

Args = tuple[Any, ...]
FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class Make(Protocol):
    def __call__(self, *shape: int) -> Tensor:
        """Normally distributed values, on the device and in the dtype under test."""


@dataclass(frozen=True)
class Widths:
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head: int
    vision_heads: int
    vision_head: int


def _flags(*args: Any) -> Args:
    return tuple(a for a in args if isinstance(a, bool))


@dataclass(frozen=True, eq=False, kw_only=True)
class Op:
    name: str
    parameters: dict[str, str]
    """Name to schema type, tensors first."""
    indices: tuple[str, ...] = ()
    """The tensors that hold integers."""
    reference: Callable[..., Any]
    """Defines the result. Rounds as transformers does, and is exact in float64."""
    validate: Callable[..., None]
    """Raises on shapes that do not fit together."""
    outputs: int = 1
    differentiable: int
    """Kernels give gradients for this many leading arguments."""
    linear: bool = False
    """Output i is linear in argument i, so the backward does not need the differentiable arguments."""
    sums: bool = False
    """The last output is the sum of the first two arguments. The backward takes it in their place."""
    optional: bool = False
    """Patches call it only where a kernel is offered, since stock is as good as the reference."""
    built_from: tuple[str, ...] = ()
    composition: Callable[..., Any] | None = None
    """(*functions of the ops `built_from`, *args) -> the same result, for devices with no kernel for this op."""
    traits: Callable[..., Args] = _flags
    """(*args) -> what, besides dtypes and width, may send a kernel down another path. Each is checked apart."""
    probe: Callable[..., Args]
    """(make, width, *traits) -> a small input, for the first-use check."""
    samples: Callable[[Make], dict[str, Args]]
    bad_inputs: Callable[[Make], dict[str, Args]]
    workloads: Callable[[Widths], dict[str, Callable[[Make, int], Args]]]
    """By label: (make, tokens) -> the input that a model of those widths gives it."""

    def saved(self, args: Args, results: Args) -> Args:
        """What a kernel's backward gets after the incoming gradients."""
        if self.sums:
            return results[-1], *args[2:]
        return args[self.differentiable :] if self.linear else args

    def needing_gradients(self, args: Args, needed: bool = True) -> Args:
        leaves = (None if t is None else t.detach().requires_grad_(needed) for t in args[: self.differentiable])
        return *leaves, *args[self.differentiable :]

    def leaves(self, args: Args) -> list[Tensor]:
        return [t for t in args[: self.differentiable] if t is not None]

    def bytes_moved(self, args: Args, results: Args, *, backward: bool) -> int:
        """The least traffic of the forward, and of the `backward` with it: each byte read or written once."""
        gradients = self.leaves(args)[self.sums :]
        moved = [*args, *results, *([*results, *self.saved(args, results), *gradients] if backward else [])]
        return sum(t.nbytes for t in moved if isinstance(t, Tensor))

    def __post_init__(self) -> None:
        OPS[self.name] = self


OPS: dict[str, Op] = {}


def as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def is_autocasting(x: Tensor) -> bool:
    return torch._C._is_any_autocast_enabled() and not x.is_meta and torch.is_autocast_enabled(x.device.type)


def autocast(*tensors: Any) -> Args:
    """The tensors as autocast would hand them to a matrix product. Kernels are out of its reach."""
    if not is_autocasting(tensors[0]):
        return tensors
    dtype = torch.get_autocast_dtype(tensors[0].device.type)
    return tuple([t.to(dtype) if t is not None and t.dtype in FLOATS else t for t in tensors])
