"""Make a kernel's forward and backward into one differentiable function."""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import _VF, Tensor
from torch._C._profiler import _RecordFunctionFast
from torch.autograd import profiler
from torch.compiler import is_dynamo_compiling

from accel._dispatch._composite import SECOND_DERIVATIVE, gradients_of
from accel._dispatch._conditions import PLAIN_TYPES, Key, is_plain, layout_key, remember, transform
from accel._dispatch._plan import bound
from accel._registry._kernel import Gradients, Kernel, Needs, name_of, saved_by
from accel._registry._op import Args, Op
from accel._report._record import note_refusal
from accel._report._refusal import Refusal

_UNUSED = Refusal("no gain", "a result", "is not used by the loss, so PyTorch computes the gradients")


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
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> Gradients:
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
        # The compiler's stand-in tensors are not plain, but it follows the kernel as a custom op.
        self.is_eager = type(args[0]) in PLAIN_TYPES
        self.blanks = _blanks(op, args) if self.is_eager else {}
        tensors = [name for name in self.saves if name in op.tensors or name in op.outputs]
        self.saved_tensors = [name for name in tensors if name not in self.blanks]
        self.numbers = list(op.parameters)[len(op.tensors) :]
        self.output_kinds: list[Args] = []

    def forward(self, ctx: Any, args: Args) -> Any:
        result = self.run_forward(*args)
        outputs = (result,) if isinstance(result, Tensor) else result
        values = dict(zip(self.names, (*args, *outputs), strict=True))
        tensors = [values[name] for name in self.saved_tensors]
        ctx.save_for_backward(*tensors)
        ctx.numbers = {name: values[name] for name in self.numbers}
        if self.is_eager:
            ctx.saved_kinds, self.output_kinds = _kinds(tensors), self.output_kinds or _kinds(outputs)
            ctx.set_materialize_grads(False)
        if self.op.linear:
            pairs = zip(outputs, ctx.needs_input_grad[1:], strict=False)
            ctx.mark_non_differentiable(*(output for output, needed in pairs if not needed))
        return result

    def backward(self, ctx: Any, given: Sequence[Any]) -> Gradients:
        needed, grad_outputs, is_all_used = ctx.needs_input_grad[1:], given, True
        if missing := [index for index, gradient in enumerate(given) if gradient is None]:
            if len(missing) == len(given):
                return [None] * len(needed)
            grad_outputs = [_zeros(*kind) if t is None else t for t, kind in zip(given, self.output_kinds, strict=True)]
            is_all_used = self.op.linear and not any(needed[index] for index in missing)
        tensors = ctx.saved_tensors
        saved = dict(zip(self.saved_tensors, tensors, strict=True)) | ctx.numbers | self.blanks
        args = (*grad_outputs, *[saved[name] for name in self.saves])
        if not self.is_eager:
            gradients = self.kernel_backward(*args, needs=needs_of(self.op, needed))
        elif refusal := _beyond_kernels(grad_outputs, tensors, ctx.saved_kinds) if is_all_used else _UNUSED:
            note_refusal(self.op.name, refusal, grad_outputs[0].device)
            gradients = gradients_of(self.op.reference, _stand_ins(self.op, saved, grad_outputs), needed, given)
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


def _zeros(dtype: torch.dtype, shape: torch.Size, device: torch.device) -> Tensor:
    return _VF.zeros(shape, dtype=dtype, device=device)


def _blanks(op: Op, args: Args) -> dict[str, Tensor]:
    """Zeros that take no memory, for the arguments whose values no wanted gradient reads. Those may then be changed."""
    named = dict(zip(op.parameters, args, strict=True))
    unread = [name for name, readers in op.read_for.items() if not any(named[each].requires_grad for each in readers)]
    return {name: named[name].new_zeros(()).expand(named[name].shape) for name in unread if named[name] is not None}


def _beyond_kernels(grad_outputs: Sequence[Tensor], saved: Args, saved_kinds: list[Args]) -> Refusal | None:
    if torch.is_grad_enabled():
        return SECOND_DERIVATIVE
    if not all(is_plain(t) for t in (*grad_outputs, *saved) if t is not None):
        return Refusal("unsupported", "a tensor in the backward", "is not a plain tensor")
    if _kinds(saved) != saved_kinds:  # by saved_tensors_hooks, or by assigning to .data
        return Refusal("unsupported", "a saved tensor", "has been changed since the forward")
    return transform()


def _stand_ins(op: Op, saved: dict[str, Any], grad_outputs: Sequence[Tensor]) -> Args:
    """Arguments at which the reference has the gradients that it had at the real ones."""
    if not all(name in saved for name in op.sum_of):  # the sum stands for both addends or for neither
        saved = {name: value for name, value in saved.items() if name not in op.sum_of}
    return tuple(_stand_in(op, name, saved, grad_outputs) for name in op.parameters)


def _stand_in(op: Op, name: str, saved: dict[str, Any], grad_outputs: Sequence[Tensor]) -> Any:
    if name in saved:
        return saved[name]
    like = op.shaped_like(name, saved, grad_outputs)
    # The whole sum; or else the other addend, or the argument of a linear op, whose gradient is the same everywhere.
    return like if name in op.sum_of[1:] else _zeros(like.dtype, like.shape, like.device)
