"""A graph holds launches and addresses, and none of the Python that chose them."""

import functools
import operator
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as all_modules

from accel._dispatch._context import is_plain
from accel._splicing._bare import Bypassed
from accel._splicing._source import home

# Their modules do the same at each step, and keep no count of their own.
_KNOWN_PACKAGES = ("torch", "transformers", "peft")
# Upstream leaves these behind for good. They do nothing unless outputs or gradients are asked for.
_IDLE_HOOKS = ("output_capturing_hook", "make_inputs_require_grads", "make_inputs_require_grad")


def is_hooked(module: nn.Module) -> bool:
    """Whether a call without gradients would run more than the `forward` of the module's class."""
    hooks = module._forward_pre_hooks, module._forward_hooks, *_global_hooks()
    if any(hooks) and not all(_is_idle(hook) for each in hooks for hook in each.values()):
        return True
    # transformers 4.57 leaves the class's own method on the instance.
    is_wrapped = getattr(module.forward, "__func__", None) is not type(module).forward
    return is_wrapped or module._compiled_call_impl is not None


def _global_hooks() -> tuple[dict[int, Any], ...]:
    return all_modules._global_forward_pre_hooks, all_modules._global_forward_hooks


def _is_idle(hook: object) -> bool:
    return getattr(hook, "__name__", "") in _IDLE_HOOKS and _is_known(hook)


def _is_known(code: object) -> bool:
    return home(code).partition(".")[0] in _KNOWN_PACKAGES


_bypassed = functools.cache(Bypassed)


def why_not_replayable(model: nn.Module) -> str | None:
    """A replay skips every module, so each must be stock."""
    confirmed: set[type] = set()
    for name, module in model.named_modules():
        kind: Any = type(module)
        if kind.forward is nn.Module.forward:  # a container
            continue
        if is_hooked(module):
            return f"{name} is hooked, wrapped or compiled"
        if kind not in confirmed and (not _is_known(kind) or _bypassed(kind).steps_aside("decode_graph", module)):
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
        states = [vars(module) for module in model.modules()]
        held = [value for state in states for value in state.values() if isinstance(value, dict | list)]
        containers = [*states, *held, *_global_hooks(), vars(model.config)]
        self._empty = [each for each in containers if not each]
        self._live = [each.values() if isinstance(each, dict) else each for each in containers if each]
        self._sizes, self._items = list(map(len, self._live)), list(chain.from_iterable(self._live))
        self._tensors = [item for item in self._items if isinstance(item, Tensor)]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self._memory = [t.untyped_storage() for t in self._tensors]  # for the replay that comes before the check

    def holds(self) -> bool:
        """This runs for each token, while the device is busy with the replay, so its loops are all in C."""
        return (
            not any(self._empty)
            and list(map(len, self._live)) == self._sizes
            and all(map(operator.is_, chain.from_iterable(self._live), self._items))
            and list(map(Tensor.data_ptr, self._tensors)) == self._addresses
        )
