"""Make a kernel's forward and backward into one differentiable function."""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._profiler import _RecordFunctionFast
from torch.autograd import profiler
from torch.compiler import is_dynamo_compiling

from accel._dispatch._conditions import PLAIN_TYPES, Key, is_plain, layout_key, remember, transform
from accel._dispatch._plan import bound
from accel._registry._kernel import Gradients, Kernel, Needs, name_of, saved_by
from accel._registry._op import Args, Op, as_tuple
from accel._report._record import note_refusal
from accel._report._refusal import Refusal


def differentiable(op: Op, kernel: Kernel, args: Args) -> Callable[..., Any]:
    """The kernel with its gradient, for arguments of this layout."""
    return functools.partial(_function_of(op.name).apply, _Call(op, kernel, args))


def needs_of(op: Op, needed: Iterable[bool]) -> Needs:
    return _needs_type(op)(*needed)  # type: ignore[no-any-return]


@functools.cache
def _needs_type(op: Op) -> Any:
    return collections.namedtuple("Needs", op.parameters)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: "_Call", *args: Any) -> Any:
        ctx.call = call
        return call.forward(ctx, args)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Gradients:
        if is_dynamo_compiling():  # `loss.backward()` in a compiled function: a launch is not for tracing
            return None, *torch.compiler.disable(ctx.call.backward)(ctx, grad_outputs)
        return None, *ctx.call.backward(ctx, grad_outputs)


@functools.cache
def _function_of(op: str) -> Any:
    """A class for each op, so that `grad_fn` names it."""
    return type(f"accel_{op}", (_Function,), {})


class _Call:
    """A kernel on one layout of its arguments."""

    def __init__(self, op: Op, kernel: Kernel, args: Args) -> None:
        assert kernel.backward is not None
        self.op, self.saves = op, saved_by(kernel)
        self.run_forward, self.kernel_backward = bound(kernel.forward, args), kernel.backward
        self.backwards: dict[Key, Callable[..., Gradients]] = {}
        self.names = (*op.parameters, *op.outputs)
        self.saved_tensors = [name for name in self.saves if name in op.tensors or name in op.outputs]
        self.numbers = list(op.parameters)[len(op.tensors) :]

    def forward(self, ctx: Any, args: Args) -> Any:
        result = self.run_forward(*args)
        outputs = (result,) if isinstance(result, Tensor) else result
        values = dict(zip(self.names, (*args, *outputs), strict=True))
        tensors = [values[name] for name in self.saved_tensors]
        ctx.save_for_backward(*tensors)
        ctx.numbers = {name: values[name] for name in self.numbers}
        # The compiler's stand-in tensors are not plain, but it follows the kernel as a custom op.
        ctx.saved_kinds = _kinds(tensors) if type(args[0]) in PLAIN_TYPES else None
        if self.op.linear:
            pairs = zip(outputs, ctx.needs_input_grad[1:], strict=False)
            ctx.mark_non_differentiable(*(output for output, needed in pairs if not needed))
        return result

    def backward(self, ctx: Any, grad_outputs: Sequence[Tensor]) -> Gradients:
        tensors, needed = ctx.saved_tensors, ctx.needs_input_grad[1:]
        saved = dict(zip(self.saved_tensors, tensors, strict=True)) | ctx.numbers
        args = (*grad_outputs, *[saved[name] for name in self.saves])
        if ctx.saved_kinds is None:
            gradients = self.kernel_backward(*args, needs=needs_of(self.op, needed))
        elif refusal := _beyond_kernels(grad_outputs, tensors, ctx.saved_kinds):
            note_refusal(self.op.name, refusal, grad_outputs[0].device)
            gradients = _reference_backward(self.op, grad_outputs, saved, needed)
        else:
            gradients = self.launch_backward(args, needed)
        if len(gradients) != len(needed):
            wanted = f"one gradient for each of {', '.join(self.op.parameters)}"
            raise TypeError(f"{name_of(self.kernel_backward)} must return {wanted}, but returned {len(gradients)}")
        return [gradient if wanted else None for gradient, wanted in zip(gradients, needed, strict=True)]

    def launch_backward(self, args: Args, needed: tuple[bool, ...]) -> Gradients:
        key = layout_key(needed, args)
        if (run := self.backwards.get(key)) is None:
            run = remember(self.backwards, key, bound(self.kernel_backward, args, needs=needs_of(self.op, needed)))
        if profiler._is_profiler_enabled:
            with _RecordFunctionFast(f"accel::{name_of(self.kernel_backward)}"):
                return run(*args)
        return run(*args)


def _kinds(tensors: Sequence[Tensor | None]) -> list[Args]:
    return [() if t is None else (t.dtype, t.shape, t.device) for t in tensors]


def _beyond_kernels(grad_outputs: Sequence[Tensor], saved: Args, saved_kinds: list[Args]) -> Refusal | None:
    if torch.is_grad_enabled():
        return Refusal("unsupported", "the backward", "must itself be differentiable (create_graph=True)")
    if not all(is_plain(t) for t in (*grad_outputs, *saved) if t is not None):
        return Refusal("unsupported", "a tensor in the backward", "is no plain tensor")
    if _kinds(saved) != saved_kinds:  # by saved_tensors_hooks, or by assigning to .data
        return Refusal("unsupported", "a saved tensor", "has been changed since the forward")
    return transform()


def _reference_backward(
    op: Op, grad_outputs: Sequence[Tensor], saved: dict[str, Any], needed: Sequence[bool]
) -> Gradients:
    create_graph = torch.is_grad_enabled()
    if not all(name in saved for name in op.sum_of):  # the sum stands for both addends or for neither
        saved = {name: value for name, value in saved.items() if name not in op.sum_of}
    with torch.enable_grad(), torch.autocast(grad_outputs[0].device.type, enabled=False):
        args = [_stand_in(op, name, saved, grad_outputs) for name in op.parameters]
        leaves = [arg for arg, wanted in zip(args, needed, strict=True) if wanted]
        results = as_tuple(op.reference(*args))
    gradients = iter(torch.autograd.grad(results, leaves, grad_outputs, create_graph=create_graph))
    return [next(gradients) if wanted else None for wanted in needed]


def _stand_in(op: Op, name: str, saved: dict[str, Any], grad_outputs: Sequence[Tensor]) -> Any:
    """An argument at which the reference has the gradients that it had at the real one."""
    if name not in op.differentiable or (name in saved and saved[name] is None):
        return saved[name]
    like = op.shaped_like(name, saved, grad_outputs)
    is_whole_sum = name in op.sum_of[1:]
    if name in saved or is_whole_sum:
        return like.view_as(like)  # which keeps the gradients apart when one argument is the other, or made from it
    # The other addend, or the argument of a linear op, whose gradient is the same at every point.
    return torch.zeros(like.shape, dtype=like.dtype, device=like.device, requires_grad=True)
