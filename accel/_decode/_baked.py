"""A graph holds launches and addresses, and none of the Python that chose them."""

import functools
import inspect
import operator
import sys
from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as all_modules

from accel._dispatch._context import is_plain
from accel._splicing._bare import Bypassed
from accel._splicing._source import home
from accel._splicing._wrappers import is_vouched_for

# Their modules do the same at each step, and keep no count of their own.
_KNOWN_PACKAGES = ("torch", "transformers", "peft")
# Upstream leaves these behind for good. They do nothing unless outputs or gradients are asked for.
_IDLE_HOOKS = ("output_capturing_hook", "make_inputs_require_grads", "make_inputs_require_grad")
# Few of these bear on a step. With adapters, to look at them all would take longer than the device's step does.
_PYTORCHS_TABLES = vars(nn.Module()).keys() - {"training"}


def is_hooked(module: nn.Module) -> bool:
    """Whether a call without gradients would run more than the `forward` of the module's class."""
    hooks = module._forward_pre_hooks, module._forward_hooks, *_global_hooks()
    if any(hooks) and not all(is_idle(hook) for each in hooks for hook in each.values()):
        return True
    # transformers 4.57 leaves the class's own method on the instance.
    is_wrapped = getattr(module.forward, "__func__", None) is not type(module).forward
    return (is_wrapped and not is_vouched_for(module, "forward")) or module._compiled_call_impl is not None


def _global_hooks() -> tuple[dict[int, Any], ...]:
    return all_modules._global_forward_pre_hooks, all_modules._global_forward_hooks


def is_idle(hook: object) -> bool:
    return getattr(hook, "__name__", "") in _IDLE_HOOKS and _is_known(hook)


def _is_known(code: object) -> bool:
    return home(code).partition(".")[0] in _KNOWN_PACKAGES


def _is_container(module: nn.Module) -> bool:
    return type(module).forward is nn.Module.forward


_bypassed = functools.cache(Bypassed)


def _is_stock(module: nn.Module) -> bool:
    kind: Any = type(module)
    if not home(kind).startswith("peft."):
        return _is_known(kind) and not _bypassed(kind).steps_aside("decode_graph", module)
    # PEFT's classes override one another's methods, which `Bypassed` would take for a replacement.
    methods = [each for base in kind.__mro__ for each in vars(base).values() if inspect.isfunction(each)]
    return all(_is_known(each) or home(each) in sys.stdlib_module_names for each in methods)


def why_not_replayable(model: nn.Module) -> str | None:
    """A replay skips every module, so each must be stock."""
    confirmed: set[type] = set()
    for name, module in model.named_modules():
        kind = type(module)
        if _is_container(module):
            continue
        if is_hooked(module):
            return f"{name} is hooked, wrapped or compiled"
        if kind not in confirmed and not _is_stock(module):
            return f"{name} ({kind.__name__}) runs code that is not stock"
        confirmed.add(kind)
    tensors = [*model.parameters(), *model.buffers()]
    if not all(map(is_plain, tensors)) or len({t.device for t in tensors}) > 1:
        return "the weights are sharded, quantised or on several devices"
    return None


class Snapshot:
    """All that the modules of `model` hold: weights, adapters and their scales, hooks and settings.

    Values may change in place, since a graph reads them anew.
    """

    def __init__(self, model: nn.Module) -> None:
        self._tables: list[Any] = []
        self._owners: list[Any] = []
        self._keys: list[Any] = []
        for module in model.modules():
            tables: list[Any] = [table for table in (module._parameters, module._buffers, module._modules) if table]
            if not _is_container(module):
                own = {name: value for name, value in vars(module).items() if name not in _PYTORCHS_TABLES}
                self._watch(vars(module), own)
                tables += [module._forward_pre_hooks, module._forward_hooks]
                tables += [value for value in own.values() if isinstance(value, dict | list)]
            for table in tables:
                self._watch(table)
        for table in (*_global_hooks(), vars(model.config)):
            self._watch(table)
        self._sizes, self._items = list(map(len, self._tables)), list(self._current_items())
        self._tensors = [item for item in self._items if isinstance(item, Tensor)]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self._memory = [t.untyped_storage() for t in self._tensors]  # for the replay that comes before the check

    def _watch(self, table: Any, keys: Collection[Any] | None = None) -> None:
        """The size of a dict or list, and what it holds under `keys`, or under all."""
        if keys is None:
            keys = table if isinstance(table, dict) else range(len(table))
        self._tables.append(table)
        self._owners += [table] * len(keys)
        self._keys += keys

    def _current_items(self) -> Iterator[Any]:
        return map(operator.getitem, self._owners, self._keys)

    def holds(self) -> bool:
        """This runs for each token, while the device is busy with the replay, so its loops are all in C."""
        try:
            return (
                list(map(len, self._tables)) == self._sizes
                and all(map(operator.is_, self._current_items(), self._items))
                and list(map(Tensor.data_ptr, self._tensors)) == self._addresses
            )
        except KeyError:
            return False
