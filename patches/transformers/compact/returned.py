"""Gives each tensor that a compact call returns the gradient that it has in stock.

Hidden states, router logits, the cache and an image's features have a value for each row, where the compact call had
one for several rows. Its backward never knows a single row's gradient there. So if a backward finds one of them
watched, by a hook, `retain_grad` or `autograd.grad`, stock's call is repeated for those gradients alone. What a hook
makes of one then goes on down the compact graph. An ordinary backward repeats nothing.
"""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from accel.patches.transformers.compact.guards import why_not_repeatable
from accel.patches.transformers.compact.outputs import Name, nearest_sources
from accel.patches.transformers.compact.rows import after_the_backward
from accel.patches.transformers.compact.watch import Watch, noting_node_hooks
from accel.patches.transformers.snapshot import Snapshot
from accel.plugin import Refusal, is_plain, note_refusal

Spread = Callable[[Name, Tensor], Tensor]
Repeat = Callable[..., dict[Name, Tensor]]
_CHANGED = Refusal("replaced", "the model or its input", "has changed since the forward pass")
_FREED = Refusal("unsupported", "the forward's inputs", "have been freed")
_BATCHED = Refusal("unsupported", "the gradients", "are batched, as under vmap or is_grads_batched=True")
_WATCHED = Refusal(
    "hooked",
    "a returned tensor",
    "needed its own gradient for a hook, retain_grad or autograd.grad, so the forward pass was repeated without "
    "compact",
)
_SECOND_ORDER = Refusal("unsupported", "the backward pass", "takes a second derivative")


class Returned:
    """The tensors of one compact call.

    Args:
        model: What is called.
        repeat: Runs stock's call on the options and the inputs, and gives its tensors.
        options: The call's other arguments. They must hold none of the tensors that it returns.
        inputs: The arguments that may need gradients.
        device: That of the arguments.
    """

    def __init__(
        self,
        model: nn.Module,
        repeat: Repeat,
        options: Mapping[str, Any],
        inputs: Sequence[Tensor],
        device: torch.device,
    ) -> None:
        refusal = why_not_repeatable(model)
        self.call: _StockCall | Refusal = refusal or _StockCall(model, repeat, options, inputs, device)
        self.watches: list[tuple[Collection[Name], Watch]] = []
        self.sources: dict[Name, list[Name]] = {}
        """For each tensor, the nearest others from which it was computed."""
        self.backward: _Backward | None = None

    def made_from(self, features: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
        """What the compact call must take for its inputs, if the caller gets `features` too."""
        aliases = _named([each.view_as(each) for each in inputs])
        for name, alias in aliases.items():
            if alias.requires_grad:
                alias.register_hook(partial(self._each_rows_gradient, name))
        self.watches += [(list(aliases), Watch(each, self._free_if_unreachable)) for each in features]
        return list(aliases.values())

    def linking(self, originals: Mapping[Name, Tensor], spread: Spread) -> Spread:
        """What takes the place of `spread`, which gives each compact tensor the batch's shape."""
        if isinstance(self.call, _StockCall):
            self.call.note_the_state()
        self.sources = nearest_sources({name: t for name, t in originals.items() if t.grad_fn})
        inner = {name for names in self.sources.values() for name in names}
        copies = {name: spread(name, t) for name, t in originals.items() if name not in self.sources}
        for name, sources in self.sources.items():
            alias = originals[name].view_as(originals[name])
            # A copy depends on those of its sources, so that a backward reaches them where it would in stock.
            copies[name] = _Link.apply(self, name, spread(name, alias), *map(copies.get, sources))
            if name in inner:
                alias.register_hook(partial(self._keep_total, name))
                originals[name].register_hook(partial(self._total, name))
                self.watches.append(([name], Watch(copies[name], self._free_if_unreachable)))
        self._free_if_unreachable()
        return lambda name, _: copies[name]

    def begin_backward(self) -> "_Backward":
        if not (backward := self._running()):
            watched = {name for names, watch in self.watches if watch.is_watched() for name in names}
            backward = self.backward = _Backward(self, watched)
            is_partial = not torch.autograd._is_checkpoint_valid()
            keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph()
            after_the_backward(partial(self._end_backward, is_last=not (is_partial or keeps_graph)))
        return backward

    def _running(self) -> "_Backward | None":
        return self.backward if self.backward and self.backward.task == torch._C._current_graph_task_id() else None

    def _end_backward(self, is_last: bool) -> None:
        self.backward = None
        if is_last:
            self.call = _FREED
        self._free_if_unreachable()

    def _free_if_unreachable(self, _: object = None) -> None:
        """A trainer drops the outputs before the backward, and the inputs are as large as several layers' are."""
        if not self.backward and not any(w.tensor() is not None or w.has_hooks() for _, w in self.watches):
            self.call = _FREED

    def _each_rows_gradient(self, name: Name, _: Tensor) -> Tensor | None:
        backward = self._running()
        return backward.due_to(name) if backward else None

    def _keep_total(self, name: Name, grad: Tensor) -> None:
        if (backward := self._running()) and name in backward.watched:
            backward.totals[name] = grad

    def _total(self, name: Name, _: Tensor) -> Tensor | None:
        """A watched copy has had all of its original's gradient, so that must not count twice."""
        backward = self._running()
        return backward.totals.get(name) if backward else None


@noting_node_hooks
class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, returned: Returned, name: Name, copy: Tensor, *sources: Tensor) -> Tensor:
        ctx.returned, ctx.name = returned, name
        ctx.set_materialize_grads(False)
        return copy.detach()  # as a view, it could not be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        backward = ctx.returned.begin_backward()
        backward.receive(ctx.name, grad)
        return None, None, grad, *map(backward.send_to, ctx.returned.sources[ctx.name])


class _StockCall:
    """The call as stock runs it, which a backward may need."""

    def __init__(
        self,
        model: nn.Module,
        repeat: Repeat,
        options: Mapping[str, Any],
        inputs: Sequence[Tensor],
        device: torch.device,
    ) -> None:
        self.model, self.repeat, self.options, self.inputs = model, repeat, options, list(inputs)
        self.device = device
        is_enabled, dtype = torch.is_autocast_enabled(device.type), torch.get_autocast_dtype(device.type)
        self.autocast = partial(torch.autocast, device.type, dtype, is_enabled)

    def note_the_state(self) -> None:
        """After the forward, in which transformers may have added hooks."""
        self.snapshot, self.versions = Snapshot(self.model, self.device), self._current_versions()

    def _current_versions(self) -> list[int]:
        tensors = [each for each in (*self.inputs, *self.options.values()) if isinstance(each, Tensor)]
        return [each._version for each in tensors if not each.is_inference()]

    def run(self) -> dict[Name, Tensor]:
        with torch.enable_grad(), self.autocast():
            if not self.snapshot.holds() or self._current_versions() != self.versions:
                _refuse(_CHANGED)
            # So that all need gradients, even if the weights have been frozen since.
            inputs = [t.view_as(t) if t.requires_grad else t.detach().requires_grad_() for t in self.inputs]
            return _named(inputs) | self.repeat(self.model, self.options, *inputs)


def _named(inputs: Sequence[Tensor]) -> dict[Name, Tensor]:
    return {("input", 0, number): each for number, each in enumerate(inputs)}


class _Backward:
    """One backward through the tensors of a call."""

    def __init__(self, returned: Returned, watched: set[Name]) -> None:
        self.returned, self.watched, self.task = returned, watched, torch._C._current_graph_task_id()
        self.stock: Mapping[Name, Tensor] = {}
        self.arrived: dict[Name, Tensor] = {}
        """At each copy. If that is watched, it is the whole gradient, and else what comes from outside the call."""
        self.sent: dict[Name, Tensor] = {}
        self.due: dict[Name, Tensor | None] = {}
        self.totals: dict[Name, Tensor] = {}
        """For each watched copy, its gradient in the compact shape."""

    def receive(self, name: Name, grad: Tensor | None) -> None:
        if grad is None or not self.watched:
            return
        if not is_plain(grad):
            _refuse(_BATCHED)
        self.arrived[name] = grad
        if not (name in self.sent and torch.equal(grad, self.sent[name])):
            self.due = {}

    def send_to(self, name: Name) -> Tensor | None:
        """What a watched copy has not had yet of its gradient. Several others may have it for a source."""
        due, sent = self.due_to(name), self.sent.get(name)
        if due is None or due is sent:
            return None
        self.sent[name] = due
        return due.clone() if sent is None else due - sent  # a copy, since a hook may change it in place

    def due_to(self, name: Name) -> Tensor | None:
        if name in self.watched and self.arrived and name not in self.due:
            self.due = self._stocks_gradients()
        return self.due.get(name)

    def _stocks_gradients(self) -> dict[Name, Tensor | None]:
        stock = self.stock = self.stock or self._repeat()
        names = sorted(self.watched - self.arrived.keys())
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

    def _repeat(self) -> Mapping[Name, Tensor]:
        call = self.returned.call
        if isinstance(call, Refusal):
            _refuse(call)
        note_refusal("compact", _WATCHED)
        if torch.is_grad_enabled():  # the next backward would go through stock's tensors, and miss our copies
            self.returned.call = _SECOND_ORDER
        return call.run()


def _refuse(refusal: Refusal) -> NoReturn:
    raise RuntimeError(
        "accel: your code asks for the gradient of a tensor that the model returned. compact=True has to repeat the "
        f"forward pass to compute that gradient, but it cannot, since {refusal}. Leave out compact=True for this batch"
    )
