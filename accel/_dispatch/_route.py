"""The path of every call to an op. Decoding is bound by host time, so it is one table look-up."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, is_grad_enabled
from torch._C._profiler import _RecordFunctionFast
from torch.autograd import profiler
from torch.compiler import is_dynamo_compiling

from accel._dispatch import _compile
from accel._dispatch._conditions import Key, is_plain, layout_key, remember, transform
from accel._dispatch._select import Route, routes, select, validate
from accel._dispatch._verify import Candidate
from accel._registry._op import OPS, Args, Op
from accel._report._record import note_refusal
from accel._report._refusal import Refusal

functions: dict[str, Callable[..., Any]] = {}  # by op


def dispatch(op: Op, *args: Any) -> Any:
    """Runs the first checked kernel that supports the arguments, or else the reference of the op.

    Args:
        op: A registered op.
        *args: All arguments of the op, in order. Autocast does not apply inside a kernel, so cast them first if needed.

    Returns:
        The result of the op, which is a tuple if the op has several outputs.

    Raises:
        TypeError: If an argument has the wrong type. The op's `validate` may raise other errors.
    """
    if is_dynamo_compiling():
        return _compile.traced(op, args)
    key = layout_key((op, is_grad_enabled(), transform()), args)
    route = routes.get(key) or _new_route(op, args, key)
    run = route.run
    if candidate := route.candidate:
        candidate.calls += 1
        if profiler._is_profiler_enabled:
            with _RecordFunctionFast(candidate.label):
                return run(*args)
    return run(*args)


def register_op(op: Op) -> Op:
    """Registers an op, so that backends, `only`, `skip`, `accel check`, `accel bench` and `torch.compile` know it.

    Args:
        op: The new op.

    Returns:
        The same op.

    Raises:
        ValueError: If the name is taken, or an op in its `built_from` is not registered yet.
    """
    if op.name in OPS:
        raise ValueError(f"the op name {op.name!r} is taken by another op")
    for part in op.built_from:
        find_op(part)
    OPS[op.name], functions[op.name] = op, partial(dispatch, op)
    _compile.define(op, functions[op.name])
    return op


def find_op(name: str) -> Op:
    """Returns a registered op, which you can pass to `dispatch` or whose `reference` you can call.

    Args:
        name: The name of the op, as `accel doctor --details` lists it.

    Raises:
        ValueError: If no op has that name.
    """
    if name not in OPS:
        raise ValueError(f"there is no op {name!r}. Choose from {', '.join(OPS)}")
    return OPS[name]


def has_kernel(name: str, args: Args) -> bool:
    """Whether a kernel would serve this call, for callers that have something better than the reference."""
    return candidate_for(name, args) is not None


def candidate_for(name: str, args: Args) -> Candidate | None:
    """The checked kernel that would serve this call."""
    key = layout_key((OPS[name], is_grad_enabled(), transform()), args)
    return (routes.get(key) or _new_route(OPS[name], args, key)).candidate


def _new_route(op: Op, args: Args, key: Key) -> Route:
    validate(op, args)
    if note_refusal(op.name, transform() or _why_not_plain(args), args[0].device):
        return Route(op.reference, None)
    choice = select(op, args)
    if choice.candidate:
        run = choice.candidate.bind(args, backward=choice.backward)
    elif choice.composed and op.composition:
        run = partial(op.composition, *(functions[name] for name in op.built_from))
    else:
        run = op.reference
    route = Route(run, choice.candidate)
    return remember(routes, key, route) if choice.lasting else route


def _why_not_plain(args: Args) -> Refusal | None:
    for arg in args:
        if isinstance(arg, Tensor) and not is_plain(arg):
            kind = type(arg).__name__
            return Refusal("sharded" if kind == "DTensor" else "unsupported", f"a {kind}", "is not a plain tensor")
    return None
