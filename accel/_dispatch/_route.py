"""The path of every call to an op. Decoding is bound by host time, so it is one table look-up."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from accel._dispatch import _compile
from accel._dispatch._context import is_plain, transform
from accel._dispatch._plan import Key, Launch, Planned, layout_key, remember
from accel._dispatch._select import choose, routes, validate
from accel._dispatch._verify import Candidate
from accel._registry._op import OPS, Args, Op
from accel._support._log import note_fallback

functions: dict[str, Callable[..., Any]] = {}  # by op


def dispatcher(op: Op) -> Callable[[Args], Any]:
    def dispatch(args: Args) -> Any:
        if is_dynamo_compiling():
            return traced(args)
        key = layout_key((op, is_grad_enabled(), transform()), args)
        run, candidate = routes.get(key) or _new_route(op, args, key)
        if candidate:
            candidate.calls += 1
        return run(*args)

    traced = _compile.define(op, dispatch)
    functions[op.name] = lambda *args: dispatch(args)
    return dispatch


def has_kernel(name: str, args: Args) -> bool:
    """Whether a kernel would serve this call, for callers that have something better than the reference."""
    key = layout_key((OPS[name], is_grad_enabled(), transform()), args)
    return (routes.get(key) or _new_route(OPS[name], args, key))[1] is not None


def _new_route(op: Op, args: Args, key: Key) -> tuple[Launch, Candidate | None]:
    validate(op, args)
    unusual = [f"a {type(a).__name__} is no plain tensor" for a in args if _is_unusual(a)]
    if reason := transform() or next(iter(unusual), None):
        note_fallback(op.name, args[0].device, reason)
        return op.reference, None
    choice = choose(op, args)
    if choice.candidate:
        run = choice.candidate.function(choice.backward)
        run = run.launch_for(*args) if isinstance(run, Planned) else run
    elif choice.composed and op.composition:
        run = partial(op.composition, *(functions[name] for name in op.built_from))
    else:
        run = op.reference
    if choice.lasting:
        remember(routes, key, (run, choice.candidate))
    return run, choice.candidate


def _is_unusual(arg: object) -> bool:
    return isinstance(arg, Tensor) and not is_plain(arg)
