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
    """The definition of an op: a PyTorch function that gives its result, and the inputs on which kernels are checked.

    Several of the functions below take `make`. Calling `make(*shape)` returns a random tensor on the device and in the
    dtype under test.

    Args:
        name: The name of the op in kernels, `only`, `skip` and the status.
        reference: The function that defines the result. It must round as the replaced code does, and be exact in
            float64. Its parameters are those of the op, with the tensors first. Annotate each as `Tensor`, `Tensor |
            None`, `float`, `int`, `bool` or `Sequence[int]`.
        differentiable: The parameters for which kernels compute gradients. If another parameter needs a gradient, the
            reference runs. It is empty for an inference-only op.
        probe: A function `(make, width, *traits)` that returns small arguments for the check at a kernel's first use.
            The last dimension of the first tensor must be `width`.
        samples: A function `(make)` that returns named sets of arguments for `accel check` and the tests. The most
            common case comes first.
        outputs: The names of the results. An op with several results returns a tuple.
        validate: A function that takes the op's arguments, and raises if their shapes do not fit together.
        indices: The tensor parameters that hold integers or booleans.
        writes: The tensor parameters that an inference-only op changes in place, such as a cache. Checks compare them
            along with the results. Under `torch.compile`, the reference runs.
        random: Whether the result is drawn from the device's default generator, regardless of the values in any tensor.
            A kernel must draw exactly what the reference would, and leave the generator in the same state. Under
            `torch.compile`, the reference runs.
        uses_sdpa: Whether the reference calls SDPA, whose error depends on the kernel that PyTorch picks. Checks then
            compute the reference in fp32 on the host and round only its results. They allow twice that error, or three
            times in gradients.
        traits: A function that takes the op's arguments, and returns the properties besides dtypes and width that can
            select another code path in a kernel. Each combination is checked separately. The default returns the
            boolean arguments.
        bad_inputs: A function `(make)` that returns named sets of arguments that `validate` must reject, for the tests.
        workloads: A function `(widths)` that returns the cases that `accel bench ops` times for a model of those
            widths. Each maps a label to a function `(make, tokens)` that returns the arguments.
        linear: Whether output i is linear in argument i, so that a kernel need not save the differentiable arguments.
        sum_of: Two parameters whose sum is the last output. A kernel may save that output instead of them.
        read_for: A mapping from a parameter to the parameters whose gradients depend on it. While none of those
            gradients is needed, the argument is not saved, and the backward receives zeros of its shape.
        optional: Whether the reference gains nothing over stock. Patches then call the op only where `is_offered` is
            true.
        built_from: The names of the ops from which `composition` builds the result on a device that has no kernel for
            this op.
        composition: A function that takes a function for each op of `built_from`, followed by this op's arguments.

    Raises:
        TypeError: If the parameters of `reference` are not annotated or ordered as described.
        ValueError: If a field names an unknown tensor, an output has the name of a parameter, or the op is both
            differentiable and writes to its arguments.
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
