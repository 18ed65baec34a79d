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


@dataclass(frozen=True, eq=False, kw_only=True)
class Op:
    name: str
    parameters: dict[str, str]
    """Name to schema type, tensors first."""
    reference: Callable[..., Any]
    """Defines the result. Rounds as transformers does, and is exact in float64."""
    validate: Callable[..., None]
    """Raises on shapes that do not fit together."""
    outputs: int = 1
    """Output i has the shape of argument i."""
    differentiable: int
    """Kernels give gradients for this many leading arguments."""
    linear: bool = False
    """Output i is linear in argument i, so the backward does not need the differentiable arguments."""
    built_from: str | None = None
    composition: Callable[..., Any] | None = None
    """(function of the op `built_from`, *args) -> the same result, for devices with no kernel for this op."""
    probe: Callable[..., Args]
    """(make, width, *flags) -> a small input, for the first-use check."""
    samples: Callable[[Make], dict[str, Args]]
    bad_inputs: Callable[[Make], dict[str, Args]]
    workloads: Callable[[Widths], dict[str, Callable[[Make, int], Args]]]
    """By label: (make, tokens) -> the input that a model of those widths gives it."""

    def bytes_moved(self, args: Args, results: Args, *, backward: bool) -> int:
        """The least traffic of the forward, and of the `backward` with it: each byte read or written once."""
        given, made = ([t.nbytes for t in group if isinstance(t, Tensor)] for group in (args, results))
        saved, gradients = given[self.first_saved :], given[: self.differentiable]
        return sum(given + made + (made + saved + gradients if backward else []))

    @property
    def first_saved(self) -> int:
        """The backward gets the arguments from this one on."""
        return self.differentiable if self.linear else 0

    def __post_init__(self) -> None:
        OPS[self.name] = self


OPS: dict[str, Op] = {}


def as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
