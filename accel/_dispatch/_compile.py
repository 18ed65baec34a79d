"""Ops under `torch.compile`.

Dynamo records `accel::<op>` and looks no further. That operator is a decomposition, which the compiler
runs as ordinary Python on stand-in tensors: there the kernel is chosen and checked. What remains in the
graph is the reference, a composite kernel's own operators, or the opaque `accel::<op>_forward` and
`accel::<op>_backward`.
"""

import glob
import hashlib
import itertools
import re
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from accel._dispatch._autograd import differentiable, needs_of
from accel._dispatch._conditions import PLAIN_TYPES
from accel._dispatch._select import Offer, candidates, select, validate
from accel._dispatch._verify import Candidate
from accel._registry._kernel import Gradients, Kernel, Needs, saved_by, saves
from accel._registry._op import Args, Op, as_tuple
from accel._report._record import note_refusal
from accel._report._refusal import Refusal

_library = torch.library.Library("accel", "DEF")
_ops = torch.ops.accel


def define(op: Op, eager: Callable[..., Any]) -> None:
    """Register the op's three operators."""
    parameters = [f"{kind} {name}" for name, kind in op.parameters.items()]
    signature = f"({', '.join(parameters)}) -> ({', '.join(['Tensor'] * len(op.outputs))})"
    _library.define(f"{op.name}{signature}")
    _library.impl(op.name, partial(_decompose, op, eager), "CompositeImplicitAutograd")
    _define_opaque(f"{op.name}_forward", signature, partial(_forward, eager), partial(_fake_forward, op))

    # It gets each argument and output of the forward, or None for a tensor that the kernel did not save.
    kernel = ["str backend", "int index", "bool[] needed", "Tensor[] grad_outputs"]
    values = [f"{'Tensor?' if name in op.tensors else kind} value_{name}" for name, kind in op.parameters.items()]
    values += [f"Tensor? value_{name}" for name in op.outputs]
    signature = f"({', '.join(kernel + values)}) -> Tensor[]"
    _define_opaque(f"{op.name}_backward", signature, partial(_backward, op), partial(_fake_backward, op))


def _define_opaque(name: str, signature: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    _library.define(f"{name}{signature}", tags=[torch.Tag.needs_fixed_stride_order])
    _library.impl(name, real, "CompositeExplicitAutograd")
    _library.impl(name, fake, "Meta")


def traced(op: Op, args: Args) -> Any:
    """What Dynamo sees of a call."""
    # torch 2.7's Dynamo traces no generator here.
    plain = all([type(a) in PLAIN_TYPES for a in args if isinstance(a, Tensor)])  # noqa: C419
    is_pure = not (op.writes or op.random)  # as the compiler takes accel's operators to be
    if plain and is_pure and not torch._C._are_functorch_transforms_active() and not _is_exporting():
        return getattr(_ops, op.name).default(*args)
    return op.reference(*args)


def _is_exporting() -> bool:
    """Asked of Dynamo itself, since in torch 2.7 it takes `torch.compiler.is_exporting()` to be always true."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return bool(InstructionTranslator.current_tx().export)


_is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]


def why_no_graph_break() -> Refusal | None:
    """For code that would end the graph that Dynamo is tracing."""
    if is_dynamo_compiling() and _needs_one_graph():
        return Refusal("compiling", "fullgraph=True", "does not allow tensor sizes that depend on the data")
    return None


def _needs_one_graph() -> bool:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer = InstructionTranslator.current_tx()
    return bool(tracer.one_graph or getattr(tracer, "error_on_graph_break", False))


_needs_one_graph._dynamo_marked_constant = True  # type: ignore[attr-defined]


def forget_graphs() -> None:
    """Compiled graphs hold the patches and kernels of their day, and no guard notices a change."""
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.reset_code_caches()
        torch.compiler.config.cache_key_tag = re.sub(r" accel-[^;]*;", "", torch.compiler.config.cache_key_tag)


def _decompose(op: Op, eager: Callable[..., Any], *args: Any) -> Any:
    if type(args[0]) in PLAIN_TYPES:  # a compiler backend that runs Dynamo's graph as it is
        return eager(*args)
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols  # slow to import

    if any(free_unbacked_symbols(a.shape) for a in args if isinstance(a, Tensor)):
        note_refusal(
            op.name,
            Refusal("compiling", "a size", "depends on the data while torch.compile is tracing"),
            args[0].device,
        )
        return op.reference(*args)
    validate(op, args)
    choice = select(op, args)
    candidate = choice.candidate
    _add_to_cache_key(f"{op.name}={candidate.backend if candidate else 'none'}")
    if choice.composed and op.composition:
        return op.composition(*(getattr(_ops, name) for name in op.built_from), *args)
    if candidate is None:
        return op.reference(*args)
    if candidate.kernel.composite:
        return candidate.kernel.forward(*args)
    forward = getattr(_ops, f"{op.name}_forward")
    if not choice.backward:
        return forward(*args)
    forward = saves(*saved_by(candidate.kernel))(partial(forward))
    opaque = Kernel(op.name, forward, partial(_call_backward, candidate, args[len(op.tensors) :]))
    return differentiable(op, opaque, args)(*args)


def _add_to_cache_key(choice: str) -> None:
    """The on-disk cache knows a graph by `accel::<op>` alone, and would replay another run's choice."""
    config, entry = torch.compiler.config, f" accel-{source_digest()}:{choice};"
    if entry not in config.cache_key_tag:
        config.cache_key_tag += entry


@cache
def source_digest() -> str:
    """Cached graphs hold accel's schemas and composite kernels, and installs from git all have one version."""
    package = Path(__file__).parents[1]
    files = sorted(glob.glob("**/*.py", root_dir=package, recursive=True))  # noqa: PTH207  (it follows links)
    return hashlib.sha256(b"".join((package / file).read_bytes() for file in files)).hexdigest()[:12]


def _call_backward(candidate: Candidate, numbers: Args, *args: Any, needs: Needs) -> Gradients:
    op, count = candidate.op, len(candidate.op.outputs)
    saved = dict(zip(saved_by(candidate.kernel), args[count:], strict=True))
    values = [*map(saved.get, op.tensors), *numbers, *map(saved.get, op.outputs)]
    needed = {name: getattr(needs, name) for name in op.parameters}
    dtypes = [op.shaped_like(name, saved, args[:count]).dtype for name in op.sum_of if needed[name]]
    shared = len(dtypes) == 2 and dtypes[0] == dtypes[1]
    if shared:  # an operator cannot return one tensor twice
        needed[op.sum_of[1]] = False
    index = candidates[Offer(op.name, candidate.device, candidate.backend)].index(candidate)
    found = getattr(_ops, f"{op.name}_backward")(candidate.backend, index, list(needed.values()), args[:count], *values)
    gradients = dict(zip((name for name in needed if needed[name]), found, strict=True))
    if shared:
        gradients[op.sum_of[1]] = gradients[op.sum_of[0]]
    return [gradients.get(name) for name in op.parameters]


def _forward(eager: Callable[..., Any], *args: Any) -> Any:
    # Selects and checks for itself: vLLM loads a saved graph into a process that has traced nothing.
    results = as_tuple(eager(*args))
    return _unpack(list(map(_laid_out_as, _promised(results, args), results)))


def _fake_forward(op: Op, *args: Any) -> Any:
    return _unpack(_promised(as_tuple(op.reference(*args)), args))


def _promised(results: Args, args: Args) -> list[Tensor]:
    """Output i is laid out as argument i if they are of one shape."""
    promised = []
    for result, arg in itertools.zip_longest(results, args[: len(results)]):
        if isinstance(arg, Tensor) and arg.shape == result.shape:
            promised.append(torch.empty_like(arg, dtype=result.dtype))
        else:
            promised.append(result.new_empty(result.shape))
    return promised


def _backward(
    op: Op, backend: str, index: int, needed: list[bool], grad_outputs: list[Tensor], *values: Any
) -> list[Tensor]:
    kernel = candidates[Offer(op.name, grad_outputs[0].device, backend)][index].kernel
    assert kernel.backward is not None
    saved = _by_name(op, values)
    gradients = kernel.backward(*grad_outputs, *map(saved.get, saved_by(kernel)), needs=needs_of(op, needed))
    wanted: list[Any] = list(itertools.compress(gradients, needed))
    return list(map(_laid_out_as, _fake_backward(op, backend, index, needed, grad_outputs, *values), wanted))


def _fake_backward(
    op: Op, backend: str, index: int, needed: list[bool], grad_outputs: list[Tensor], *values: Any
) -> list[Tensor]:
    saved, names = _by_name(op, values), itertools.compress(op.parameters, needed)
    return [torch.empty_like(op.shaped_like(name, saved, grad_outputs)) for name in names]


def _by_name(op: Op, values: Args) -> dict[str, Any]:
    named = zip((*op.parameters, *op.outputs), values, strict=True)
    return {name: value for name, value in named if value is not None}


def _laid_out_as(promised: Tensor, result: Tensor) -> Tensor:
    """Compiled code relies on the strides that the stand-in had."""
    sizes = zip(result.shape, result.stride(), promised.stride(), strict=True)
    as_promised = result.dtype == promised.dtype and all(n == 1 or a == b for n, a, b in sizes)
    return result if as_promised and not result.storage_offset() else promised.copy_(result)


def _unpack(results: list[Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)
