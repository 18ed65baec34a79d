"""Gives each tensor that a compact call returns the gradient that it has in stock.

Hidden states, router logits, the cache and an image's features have a value for each row, where the compact call had
one for several rows. Its backward never knows a single row's gradient there. So if a backward finds one of them
watched, by a hook, `retain_grad` or `autograd.grad`, stock's call is repeated for those gradients alone. What a hook
makes of one then goes on down the compact graph. An ordinary backward repeats nothing.
"""

import contextlib
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from accel._internal import is_on, is_trusted
from accel.patches.transformers.compact.rows import after_the_backward
from accel.plugin import Refusal, rewrite

Spread = Callable[[Tensor], Tensor]
_ASKED_FOR = "accel: asked for"
_CHANGED = Refusal("replaced", "the model or its input", "has changed since the forward")
_FREED = Refusal("unsupported", "the forward's inputs", "have been freed")
_SECOND_ORDER = Refusal("unsupported", "this", "is a second derivative")


class _Watch:
    """Knows whether the caller wants a tensor's gradient, and does not keep the tensor alive."""

    def __init__(self, tensor: Tensor, when_freed: Callable[[Any], None]) -> None:
        tensor.register_hook(when_freed).remove()  # which leaves the table that later hooks go into
        self.hooks: Any = tensor._backward_hooks
        self.tensor = weakref.ref(tensor, when_freed)
        self.notes: Any = tensor.grad_fn.metadata if tensor.grad_fn else {}

    def has_hooks(self) -> bool:
        return not all(is_trusted(hook, "reshape") for hook in self.hooks.values())

    def is_watched(self) -> bool:
        tensor = self.tensor()
        # After `unpatch_all()`, nothing tells which gradients `autograd.grad` asks for.
        may_be_asked_for = not (is_on("compact") or torch.autograd._is_checkpoint_valid())
        is_asked_for = self.notes.get(_ASKED_FOR) or (tensor is not None and may_be_asked_for)
        return bool(is_asked_for or self.has_hooks() or (tensor is not None and tensor.retains_grad))


class Returned:
    """The tensors of one compact call, by name.

    Args:
        repeat: Runs stock's call on the inputs, and gives its tensors by name. It must not hold any of ours.
        inputs: Those that may need gradients.
        refusal: Why `repeat` would not give the same again.
    """

    def __init__(
        self, repeat: Callable[..., Mapping[str, Tensor]], inputs: Sequence[Tensor], refusal: Refusal | None
    ) -> None:
        self.repeat: Any = repeat
        self.inputs, self.refusal = list(inputs), refusal
        self.watches: list[tuple[Collection[str], _Watch]] = []
        self.previous: dict[str, str | None] = {}
        self.ends: dict[str, Callable[[], Tensor]] = {}
        self.backward: _Backward | None = None

    def inputs_made_from(self, features: Sequence[Tensor]) -> list[Tensor]:
        """What the compact call must take for its inputs, if the caller gets `features` too."""
        aliases = {f"input {number}": each.view_as(each) for number, each in enumerate(self.inputs)}
        for name, alias in aliases.items():
            if alias.requires_grad:
                alias.register_hook(partial(self._each_rows_gradient, name))
        self.watches += [(list(aliases), _Watch(each, self._free_if_unreachable)) for each in features]
        return list(aliases.values())

    def spread(self, originals: Mapping[str, tuple[Tensor, Spread]], ends: Collection[str]) -> dict[str, Tensor]:
        """Each compact tensor in the batch's shape. The `ends` are those from which the call computes nothing more."""
        device = next(iter(originals.values()))[0].device.type
        self.autocast = torch.autocast(device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
        copies = {name: spread(t) for name, (t, spread) in originals.items() if not t.grad_fn}
        order = {name: t.grad_fn._sequence_nr() for name, (t, _) in originals.items() if t.grad_fn}
        previous = None
        # Each copy depends on the one before, so that the backward reaches them all, and in stock's order.
        for name in sorted(order, key=lambda name: (name in ends, order[name])):
            original, spread = originals[name]
            alias = original.view_as(original)
            copies[name] = _Link.apply(self, name, spread(alias), copies[previous] if previous else None)
            self.previous[name] = previous
            if name in ends:
                self.ends[name] = partial(spread, original.detach())
                continue
            alias.register_hook(partial(self._keep_total, name))
            original.register_hook(partial(self._total, name))
            self.watches.append(([name], _Watch(copies[name], self._free_if_unreachable)))
            previous = name
        self._free_if_unreachable()
        return copies

    def begin_backward(self) -> "_Backward":
        if not (backward := self._running()):
            watched = {name for names, watch in self.watches if watch.is_watched() for name in names}
            backward = self.backward = _Backward(self, watched)
            after_the_backward(partial(self._end_backward, torch._C._autograd._get_current_graph_task_keep_graph()))
        return backward

    def _running(self) -> "_Backward | None":
        return self.backward if self.backward and self.backward.task == torch._C._current_graph_task_id() else None

    def _end_backward(self, keeps_graph: bool) -> None:
        self.backward = None
        if not keeps_graph:
            self._free()

    def _free_if_unreachable(self, _: object = None) -> None:
        """A trainer drops the outputs before the backward, and the inputs are as large as several layers' are."""
        if not self.backward and not any(w.tensor() is not None or w.has_hooks() for _, w in self.watches):
            self._free()

    def _free(self) -> None:
        self.repeat, self.inputs, self.ends, self.refusal = None, [], {}, self.refusal or _FREED

    def _each_rows_gradient(self, name: str, _: Tensor) -> Tensor | None:
        backward = self._running()
        return backward.due_to(name) if backward else None

    def _keep_total(self, name: str, grad: Tensor) -> None:
        if (backward := self._running()) and name in backward.watched:
            backward.totals[name] = grad

    def _total(self, name: str, _: Tensor) -> Tensor | None:
        """A watched copy has had all of its original's gradient, so that must not count twice."""
        backward = self._running()
        return backward.totals.get(name) if backward else None


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, returned: Returned, name: str, copy: Tensor, previous: Tensor | None) -> Tensor:
        ctx.returned, ctx.name = returned, name
        ctx.set_materialize_grads(False)
        return copy.detach()  # as a view, it could not be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, None, Tensor | None, Tensor | None]:
        return None, None, grad, ctx.returned.begin_backward().pass_on(ctx.name, grad)


class _Backward:
    """One backward through the tensors of a call."""

    def __init__(self, call: Returned, watched: set[str]) -> None:
        self.call, self.watched, self.task = call, watched, torch._C._current_graph_task_id()
        self.stock: Mapping[str, Tensor] = {}
        self.arrived: dict[str, Tensor] = {}
        """At each copy. If that is watched, it is the whole gradient, and else what comes from outside the call."""
        self.sent: dict[str, Tensor] = {}
        self.due: dict[str, Tensor | None] = {}
        self.totals: dict[str, Tensor] = {}
        """For each watched copy, its gradient in the compact shape."""

    def pass_on(self, name: str, grad: Tensor | None) -> Tensor | None:
        """Takes a copy's gradient, and gives that of the copy before it, if that is watched."""
        if not self.watched:
            return None
        if grad is not None:
            self.arrived[name] = grad
            if not (name in self.sent and torch.equal(grad, self.sent[name])):
                self.due = {}
        previous = self.call.previous[name]
        if previous is None or previous in self.sent or (due := self.due_to(previous)) is None:
            return None
        self.sent[previous] = due
        return due.clone()  # a hook may change it in place

    def due_to(self, name: str) -> Tensor | None:
        if name in self.watched and self.arrived and name not in self.due:
            self.due = self._stocks_gradients()
        return self.due.get(name)

    def _stocks_gradients(self) -> dict[str, Tensor | None]:
        stock = self.stock = self.stock or self._repeat()
        names = [name for name in self.watched - self.arrived.keys() if stock[name].requires_grad]
        with contextlib.ExitStack() as hooks:
            for name in self.watched & self.arrived.keys():
                hooks.enter_context(stock[name].register_hook(lambda _, grad=self.arrived[name]: grad))
            grads = torch.autograd.grad(
                [stock[name] for name in self.arrived],
                [stock[name] for name in names],
                list(self.arrived.values()),
                retain_graph=True,
                create_graph=torch.is_grad_enabled(),
                allow_unused=True,
            )
        return dict(zip(names, grads, strict=True))

    def _repeat(self) -> Mapping[str, Tensor]:
        call = self.call
        _require_none(call.refusal)
        with torch.enable_grad(), call.autocast:
            inputs = {f"input {number}": each.view_as(each) for number, each in enumerate(call.inputs)}
            stock = {**inputs, **call.repeat(*inputs.values())}
            for name in call.ends.keys() & self.arrived.keys():
                _require_none(None if _agree(call.ends[name](), stock[name], self.arrived[name] != 0) else _CHANGED)
        if torch.is_grad_enabled():  # the next backward would go through stock's tensors, and miss our copies
            call.refusal = _SECOND_ORDER
        return stock


def _agree(ours: Tensor, stock: Tensor, counts: Tensor) -> bool:
    tolerance = 1e-2 if ours.element_size() > 2 and not torch.is_autocast_enabled(ours.device.type) else 0.2
    ours, stock = ours[counts].float(), stock.detach()[counts].float()
    return not (ours - stock).norm() > tolerance * stock.norm()


def _require_none(refusal: Refusal | None) -> None:
    if refusal:
        raise RuntimeError(
            "accel: the gradient of a tensor that the model returned is asked for. compact=True finds it by repeating "
            f"the forward, and cannot, since {refusal}. Leave out compact=True for this batch"
        )


@contextlib.contextmanager
def _asking_for(engine_arguments: Sequence[Any]) -> Iterator[None]:
    inputs = engine_arguments[3] if len(engine_arguments) > 3 else ()
    nodes = [each.grad_fn if isinstance(each, Tensor) else each.node for each in inputs]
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
