"""Ops under `torch.compile`.

Dynamo records `accel::<op>` and looks no further. That operator is a decomposition, which the compiler
runs as ordinary Python on stand-in tensors: there the kernel is chosen and checked. What remains in the
graph is the reference, a composite kernel's own operators, or the opaque `accel::<op>_forward` and
`accel::<op>_backward`.
"""

import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from accel._dispatch._autograd import differentiable
from accel._dispatch._context import PLAIN_TYPES
from accel._dispatch._select import candidates, choose, validate
from accel._dispatch._verify import Candidate
from accel._registry._hooks import Kernel
from accel._registry._op import Args, Op, as_tuple
from accel._support._log import note_fallback
from accel._version import VERSION

_library = torch.library.Library("accel", "DEF")
_ops = torch.ops.accel


def define(op: Op, eager: Callable[..., Any]) -> Callable[..., Any]:
    """Register the op's operators, and return the function for Dynamo to trace."""
    parameters = [f"{kind} {name}" for name, kind in op.parameters.items()]
    saved = list(op.saved(tuple(parameters), ("Tensor total",)))
    upstream = [f"Tensor upstream{i}" for i in range(op.outputs)]
    returns = f"({', '.join(['Tensor'] * op.outputs)})"

    _library.define(f"{op.name}({', '.join(parameters)}) -> {returns}")
    _library.impl(op.name, partial(_decompose, op, eager), "CompositeImplicitAutograd")
    for suffix, schema, real, fake in [
        ("forward", f"({', '.join(parameters)}) -> {returns}", partial(_forward, eager), _fake_forward),
        (
            "backward",
            f"(str backend, int index, bool[] needs, {', '.join(upstream + saved)}) -> Tensor[]",
            partial(_backward, op),
            _fake_backward,
        ),
    ]:
        _library.define(f"{op.name}_{suffix}{schema}", tags=[torch.Tag.needs_fixed_stride_order])
        _library.impl(f"{op.name}_{suffix}", real, "CompositeExplicitAutograd")
        _library.impl(f"{op.name}_{suffix}", partial(fake, op), "Meta")
    operator = getattr(_ops, op.name).default

    def traced(args: Args) -> Any:
        # torch 2.7's Dynamo traces no generator here.
        plain = all([type(a) in PLAIN_TYPES for a in args if isinstance(a, Tensor)])  # noqa: C419
        if plain and not torch._C._are_functorch_transforms_active() and not _is_exporting():
            return operator(*args)
        return op.reference(*args)

    return traced


def _is_exporting() -> bool:
    """Asked of Dynamo itself, since in torch 2.7 it takes `torch.compiler.is_exporting()` to be always true."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return bool(InstructionTranslator.current_tx().export)


_is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]


def forget_graphs() -> None:
    """Compiled graphs hold the patches and kernels of their day, and no guard notices a change."""
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.reset_code_caches()
        torch.compiler.config.cache_key_tag = re.sub(r" accel-[^;]*;", "", torch.compiler.config.cache_key_tag)


def _decompose(op: Op, eager: Callable[..., Any], *args: Any) -> Any:
    if type(args[0]) in PLAIN_TYPES:  # a compiler backend that runs Dynamo's graph as it is
        return eager(args)
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols  # slow to import

    if any(free_unbacked_symbols(a.shape) for a in args if isinstance(a, Tensor)):
        note_fallback(op.name, args[0].device, "under torch.compile, a size depends on data")
        return op.reference(*args)
    validate(op, args)
    choice = choose(op, args)
    candidate = choice.candidate
    _add_to_cache_key(f"{op.name}={candidate.backend if candidate else 'none'}")
    if choice.composed and op.composition:
        return op.composition(*(getattr(_ops, name) for name in op.built_from), *args)
    if candidate is None:
        return op.reference(*args)
    if candidate.kernel.composite:
        return candidate.kernel.forward(*args)
    opaque = _opaque(candidate)
    return differentiable(op, opaque)(*args) if choice.backward else opaque.forward(*args)


def _add_to_cache_key(choice: str) -> None:
    """The on-disk cache knows a graph by `accel::<op>` alone, and would replay another run's choice."""
    config, entry = torch.compiler.config, f" accel-{VERSION}:{choice};"
    if entry not in config.cache_key_tag:
        config.cache_key_tag += entry


def _opaque(candidate: Candidate) -> Kernel:
    name = candidate.op.name
    where = candidate.backend, candidates[name, candidate.device, candidate.backend].index(candidate)

    def backward(*args: Any, needs: Sequence[bool]) -> list[Tensor | None]:
        gradients = iter(getattr(_ops, f"{name}_backward")(*where, needs, *args))
        return [next(gradients) if needed else None for needed in needs]

    return Kernel(name, getattr(_ops, f"{name}_forward"), backward)


def _forward(eager: Callable[..., Any], *args: Any) -> Any:
    # Chooses and checks for itself: vLLM loads a saved graph into a process that has traced nothing.
    pairs = zip(as_tuple(eager(args)), args, strict=False)
    return _unpack([_laid_out_as(_promised(result, arg), result) for result, arg in pairs])


def _fake_forward(op: Op, *args: Any) -> Any:
    pairs = zip(as_tuple(op.reference(*args)), args, strict=False)
    return _unpack([_promised(result, arg) for result, arg in pairs])


def _promised(result: Tensor, arg: Tensor) -> Tensor:
    """Output i is laid out as argument i if they are of one shape."""
    return torch.empty_like(arg, dtype=result.dtype) if arg.shape == result.shape else result.new_empty(result.shape)


def _backward(op: Op, backend: str, index: int, needs: list[bool], *args: Any) -> list[Tensor]:
    backward: Any = candidates[op.name, args[0].device, backend][index].kernel.backward
    gradients = [t for t, needed in zip(backward(*args, needs=tuple(needs)), needs, strict=True) if needed]
    return list(map(_laid_out_as, _fake_backward(op, backend, index, needs, *args), gradients))


def _fake_backward(op: Op, backend: str, index: int, needs: list[bool], *args: Any) -> list[Tensor]:
    models = args if op.linear else args[op.outputs :]
    return [torch.empty_like(model) for model, needed in zip(models, needs, strict=False) if needed]


def _laid_out_as(promised: Tensor, result: Tensor) -> Tensor:
    """Compiled code relies on the strides that the stand-in had."""
    sizes = zip(result.shape, result.stride(), promised.stride(), strict=True)
    as_promised = result.dtype == promised.dtype and all(n == 1 or a == b for n, a, b in sizes)
    return result if as_promised and not result.storage_offset() else promised.copy_(result)


def _unpack(results: list[Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)
