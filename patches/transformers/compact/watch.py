"""Whether the caller wants the gradient of a tensor: by a hook, by `retain_grad`, or as an input of `autograd.grad`."""

import contextlib
import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from accel._internal import author_of, is_on, is_trusted
from accel.plugin import rewrite

_ASKED_FOR, _HAS_NODE_HOOK = "accel: asked for", "accel: has a hook"  # in the metadata of a node


class Watch:
    """Knows whether the caller wants a tensor's gradient, and does not keep the tensor alive."""

    def __init__(self, tensor: Tensor, when_freed: Callable[[Any], None]) -> None:
        tensor.register_hook(when_freed).remove()  # which leaves the table that later hooks go into
        self.hooks: Any = tensor._backward_hooks
        self.tensor = weakref.ref(tensor, when_freed)
        self.notes: Any = tensor.grad_fn.metadata if tensor.grad_fn else {}

    def has_hooks(self) -> bool:
        return _HAS_NODE_HOOK in self.notes or not all(map(_reads_no_gradient, self.hooks.values()))

    def is_watched(self) -> bool:
        tensor = self.tensor()
        # After `unpatch_all()`, nothing tells which gradients `autograd.grad` asks for.
        may_be_asked_for = not (is_on("compact") or torch.autograd._is_checkpoint_valid())
        is_asked_for = self.notes.get(_ASKED_FOR) or (tensor is not None and may_be_asked_for)
        return bool(is_asked_for or self.has_hooks() or (tensor is not None and tensor.retains_grad))


def _reads_no_gradient(hook: Any) -> bool:
    if author_of(hook) == "torch.autograd.graph":  # one of `register_multi_grad_hook`'s, as from `FlopCounterMode`
        hook = inspect.getclosurevars(hook).nonlocals.get("fn")
    return is_trusted(hook, "reshape")


def noting_node_hooks(function: Any) -> Any:
    """For an `autograd.Function` whose results are watched, since the hooks on a `grad_fn` cannot be listed."""

    def noting(register: Callable[..., Any]) -> Callable[..., Any]:
        def note_and_register(node: Any, hook: Any) -> Any:
            node.metadata[_HAS_NODE_HOOK] = True
            return register(node, hook)

        return note_and_register

    kind = function._backward_cls
    kind.register_hook, kind.register_prehook = noting(kind.register_hook), noting(kind.register_prehook)
    return function


@contextlib.contextmanager
def _asking_for(engine_arguments: Sequence[Any]) -> Iterator[None]:
    inputs = engine_arguments[3] if len(engine_arguments) > 3 else None
    nodes = [each.grad_fn if isinstance(each, Tensor) else getattr(each, "node", None) for each in inputs or ()]
    notes: list[Any] = [node.metadata for node in nodes if node]
    try:
        for each in notes:
            each[_ASKED_FOR] = True
        yield
    finally:
        for each in notes:
            each.pop(_ASKED_FOR, None)


def note_what_is_asked_for(_: ModuleType) -> None:
    """Within a backward, autograd does not tell a tensor that it is to return from one that it only passes."""
    helpers = {"asking_for": _asking_for}
    rewrite(torch.autograd.graph, "_engine_run_backward", template="with asking_for(args): ...", helpers=helpers)
