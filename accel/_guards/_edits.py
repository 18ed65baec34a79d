"""A fusion often saves its input where stock saves a copy or nothing, and so lets that input be changed in place.

The fusion then has to copy it too, unless no other code can reach it. That holds inside a closed block: one whose
submodules run only stock code, and which hands none of its inner tensors out. Only the block's own inputs are copied.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling

from accel._context import current, entered
from accel._dispatch._conditions import is_plain
from accel._guards._modules import is_container, why_not_tolerated, why_not_trusted
from accel._guards._recompute import as_in_forward
from accel._guards._trust import home, layers_of, own_packages, package_of


class _Block(NamedTuple):
    is_closed: bool
    inputs: tuple[Tensor, ...] = ()


_OPEN = _Block(False)
_AS_IT_IS = nullcontext()


def safe_to_save(x: Tensor) -> Tensor:
    """`x`, or a copy if other code may change it before the backward."""
    if is_dynamo_compiling() or not (is_grad_enabled() and is_plain(x)):
        return x
    block = current(_Block) or _OPEN
    is_exposed = not block.is_closed or any(x.untyped_storage() is each.untyped_storage() for each in block.inputs)
    return x.clone() if as_in_forward("is exposed", None, is_exposed) else x


class Closing:
    """Gives the context for the forward of a block. `module` names the model's file, whose classes are stock."""

    def __init__(self, module: str) -> None:
        self._homes = module, "torch.nn.modules."
        self._known: set[tuple[object, object]] = set()  # a class's `forward` and `__call__`

    def __call__(self, block: nn.Module, inputs: Any, hands_out: object = False) -> AbstractContextManager[None]:
        """Its caller holds the `inputs`, which may be nested tuples. With `hands_out`, it gets inner tensors too."""
        if is_dynamo_compiling() or not is_grad_enabled():
            return _AS_IT_IS
        if hands_out:
            return entered(_OPEN)
        if (current(_Block) or _OPEN).is_closed or not self._runs_only_stock_code(block):
            return _AS_IT_IS
        tensors = tuple(_tensors_in(inputs))
        return entered(_Block(True, () if any(map(_is_a_checkpoints_own, tensors)) else tensors))

    def _runs_only_stock_code(self, block: nn.Module) -> bool:
        """The hooks of the block itself see only what its caller does. With adapters, this loop is long."""
        is_hooked_globally = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
        modules: list[Any] = list(block._modules.values())
        for module in modules:  # which grows
            if module is None:
                continue
            kind = type(module)
            is_known = (kind.forward, kind.__call__) in self._known
            is_hooked = module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__
            if (is_hooked or is_hooked_globally or not is_known) and not self._is_stock(module):
                return False
            modules += module._modules.values()
        return True

    def _is_stock(self, module: Any) -> bool:
        """What may be called on other shapes is known to neither keep a tensor nor change one."""
        kind = type(module)
        if not is_container(module) and why_not_tolerated(module, "reshape"):
            return False
        code = kind.forward, kind.__call__
        if code not in self._known:
            *decorators, forward = layers_of(kind.forward)
            upstream = own_packages(package_of(forward))
            is_own = home(forward).startswith(self._homes) and all(package_of(each) in upstream for each in decorators)
            if not is_own and why_not_trusted(kind, "reshape") and why_not_trusted(kind, "replay"):
                return False
            self._known.add(code)
        return True


def _tensors_in(inputs: Any) -> Iterator[Tensor]:
    if isinstance(inputs, tuple | list):
        for each in inputs:
            yield from _tensors_in(each)
    elif isinstance(inputs, Tensor) and is_plain(inputs):
        yield inputs


def _is_a_checkpoints_own(x: Tensor) -> bool:
    """A reentrant checkpoint recomputes from a leaf, inside the backward, and autograd lets nobody change a leaf."""
    return x.requires_grad and x.is_leaf and torch._C._current_graph_task_id() != -1
