"""The record that defines an op, and drives its dispatch, its checks, its tests and its benchmarks."""

import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from accel._registry._casts import cast

Args = tuple[Any, ...]
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    float: "float",
    int: "int",
    bool: "bool",
    Sequence[int]: "int[]",
}


class Make(Protocol):
    """Makes the inputs of probes, samples and workloads."""

    def __call__(self, *shape: int) -> Tensor:
        """Normally distributed values, on the device and in the dtype under test."""


@dataclass(frozen=True)
class Widths:
    """The sizes of a model, for workloads."""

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
    """A small PyTorch function that defines a result, with the inputs on which kernels are held to it.

    Args:
        name: What kernels, `only=`, `skip=` and `status()` call it.
        reference: Defines the result. It rounds as upstream does, and is exact in float64. Its parameters are the
            op's: tensors first, each annotated as `Tensor`, `Tensor | None`, `float`, `int`, `bool` or `Sequence[int]`.
        differentiable: The parameters for which kernels give gradients. If another needs one, the reference runs.
            An op for inference has none.
        probe: `(make, width, *traits)` gives a small input whose first tensor's last dimension is `width`. A kernel
            is checked on it at first use.
        samples: `(make)` gives inputs by name, for `accel check` and the tests. The first is the most usual.
        outputs: The names of the results. With several, they are a tuple.
        validate: Takes the op's arguments, and raises if their shapes do not fit together.
        indices: The tensors that hold integers or booleans.
        writes: The tensors that an op for inference changes in place, such as a cache. They count among its results
            in every check, and `torch.compile` gets the reference.
        random: The result is drawn from the device's default generator, and depends on no tensor's values. A kernel
            must draw just what the reference would, and leave the generator in the same state. `torch.compile` gets
            the reference.
        uses_sdpa: The reference calls SDPA, whose error depends on the kernel that PyTorch picks. So checks compute it
            in fp32 on the host, round only its results, and allow twice that error, or in gradients three times.
        traits: Takes the op's arguments, and gives what besides dtypes and width may send a kernel down another path.
            Each combination is checked apart. By default, the boolean arguments.
        bad_inputs: `(make)` gives inputs by name that `validate` must refuse, for the tests.
        workloads: `(widths)` gives, by label, functions `(make, tokens)` for the input that a model of those widths
            has. `accel bench ops` times them.
        linear: Output i is linear in argument i, so a kernel need not save the differentiable arguments.
        sum_of: Two arguments whose sum is the last output. A kernel may save that in their place.
        read_for: For an argument that only some gradients depend on, the arguments whose gradients those are. While
            none of them is needed, it is not saved, and the backward gets zeros in its shape.
        optional: Stock is as good as the reference, so patches call the op only where `is_offered`.
        built_from: Other ops from which `composition` makes the result, on a device with no kernel for this one.
        composition: Takes a function for each op of `built_from`, then the op's arguments.
    """

    name: str
    reference: Callable[..., Any]
    differentiable: tuple[str, ...]
    probe: Callable[..., Args]
    samples: Callable[[Make], dict[str, Args]]
    outputs: tuple[str, ...] = ("out",)
    validate: Callable[..., None] = lambda *args: None
    indices: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    random: bool = False
    uses_sdpa: bool = False
    traits: Callable[..., Args] = _flags
    bad_inputs: Callable[[Make], dict[str, Args]] = lambda make: {}
    workloads: Callable[[Widths], dict[str, Callable[[Make, int], Args]]] = lambda widths: {}
    linear: bool = False
    sum_of: tuple[str, ...] = ()
    read_for: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    optional: bool = False
    built_from: tuple[str, ...] = ()
    composition: Callable[..., Any] | None = None

    parameters: dict[str, str] = field(init=False)
    """Each name, with its type in an operator's schema."""
    tensors: tuple[str, ...] = field(init=False)

    def __post_init__(self) -> None:
        parameters = _parameters_of(self.name, self.reference)
        tensors = tuple(name for name, kind in parameters.items() if kind.startswith("Tensor"))
        if list(parameters.values())[:1] != ["Tensor"] or tensors != tuple(parameters)[: len(tensors)]:
            raise TypeError(f"{self.name}: the reference must take a Tensor first, and all tensors before any number")
        if unknown := {*self.differentiable, *self.indices, *self.writes, *self.sum_of, *self.read_for} - set(tensors):
            raise ValueError(f"{self.name}: {min(unknown)!r} is not one of its tensors, {', '.join(tensors)}")
        if self.writes and self.differentiable:
            raise ValueError(f"{self.name}: an op that writes to its arguments cannot be differentiable")
        if taken := set(self.outputs) & set(parameters):
            raise ValueError(f"{self.name}: {min(taken)!r} names both a parameter and an output")
        object.__setattr__(self, "parameters", parameters)
        object.__setattr__(self, "tensors", tensors)

    @property
    def least_saved(self) -> tuple[str, ...]:
        """The names of all that a backward needs."""
        spared = self.differentiable if self.linear else self.sum_of
        total = self.outputs[-1:] if self.sum_of else ()
        return *total, *(name for name in self.parameters if name not in spared)

    def shaped_like(self, name: str, saved: dict[str, Any], grad_outputs: Sequence[Tensor]) -> Tensor:
        """In a backward: a tensor with the shape that the argument had, whether or not it was saved."""
        if name in saved:
            return saved[name]  # type: ignore[no-any-return]
        return saved[self.outputs[-1]] if name in self.sum_of else grad_outputs[self.tensors.index(name)]

    def needing_gradients(self, args: Args, needed: bool = True) -> Args:
        return tuple(
            arg.detach().requires_grad_(needed) if name in self.differentiable and arg is not None else arg
            for name, arg in zip(self.parameters, args, strict=True)
        )

    def leaves(self, args: Args) -> list[Tensor]:
        named = zip(self.parameters, args, strict=True)
        return [arg for name, arg in named if name in self.differentiable and arg is not None]

    def bytes_moved(self, args: Args, results: Args, *, backward: bool) -> int:
        """The least traffic of the forward, and of the `backward` with it: each byte read or written once."""
        values = dict(zip((*self.parameters, *self.outputs), (*args, *results), strict=True))
        moved = list(results if self.random else values.values())
        if backward:
            gradients = [name for name in self.differentiable if name not in self.sum_of[:1]]  # addends share one
            moved += [values[name] for name in (*self.outputs, *self.least_saved, *gradients)]
        return sum(t.nbytes for t in moved if isinstance(t, Tensor))


OPS: dict[str, Op] = {}


def _parameters_of(op: str, reference: Callable[..., Any]) -> dict[str, str]:
    annotations, code = typing.get_type_hints(reference), reference.__code__
    parameters = {}
    for name in code.co_varnames[: code.co_argcount]:
        if annotations.get(name) not in _SCHEMA_TYPES:
            kinds = "Tensor, Tensor | None, float, int, bool or Sequence[int]"
            raise TypeError(f"{op}: annotate the reference's parameter {name!r} as {kinds}")
        parameters[name] = _SCHEMA_TYPES[annotations[name]]
    return parameters


def as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def is_autocasting(x: Tensor) -> bool:
    return torch._C._is_any_autocast_enabled() and not x.is_meta and torch.is_autocast_enabled(x.device.type)


def matmul_dtype(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype(x.device.type) if is_autocasting(x) else x.dtype


def autocast(*tensors: Any) -> Args:
    """The tensors as autocast would hand them to a matmul. Kernels are out of its reach."""
    if not is_autocasting(tensors[0]):
        return tensors
    dtype = torch.get_autocast_dtype(tensors[0].device.type)
    return tuple([cast(t, dtype) if t is not None and t.dtype in FLOATS else t for t in tensors])
