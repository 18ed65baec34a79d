"""ZeRO-3 hooks every module, and has a weight whole only between those hooks. A fusion borrows it by running them.

DeepSpeed then sees a call of the module, in the forward and in the backward. Its ranks must all see the same calls in
the same order, so whether a weight is borrowed must never depend on the batch.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from accel._guards._decorators import beneath_decorators
from accel._guards._modules import attachments, is_container, stands_for_its_own
from accel._guards._recompute import checkpoint
from accel._guards._trust import home, is_trusted, layers_of

_HOOKS_ARE_IN = "deepspeed.runtime.zero.parameter_offload"
_HOOKS = {"_pre_forward_module_hook", "_post_forward_module_hook"}
_HOOKS |= {"_pre_backward_module_hook", "_post_backward_module_hook"}


def gathered(module: Any) -> Any:
    """The module, or under ZeRO-3 a stand-in for one use, which has no hooks and gathers weights when they are read.

    Whatever saves such a weight keeps it whole until the backward, so this is for those that are small or soon done.
    """
    if is_dynamo_compiling() or "ds_id" not in getattr(module, "__dict__", ()):
        return module
    return _stand_in(module) if all(map(_can_lend, module.modules())) else module


def is_partitioned(module: Any) -> bool:
    """Whether ZeRO-3 has put its hooks on the module. It puts none inside a leaf module, whose weights are whole."""
    return "ds_id" in getattr(module, "__dict__", ()) and any(map(_is_zeros, module._forward_pre_hooks.values()))


def keeps_nothing_for_long() -> bool:
    """Whether what is saved now is dropped at once, or else made again for a backward that is running."""
    return not torch.is_grad_enabled() or checkpoint.run is not None or torch._C._current_graph_task_id() != -1


def _is_zeros(hook: object) -> bool:
    hook = beneath_decorators(hook)
    *_, function = layers_of(hook)
    return home(function) == _HOOKS_ARE_IN and function.__name__ in _HOOKS and is_trusted(hook, "reshape")


def _can_lend(module: Any) -> bool:
    """The hooks of a leaf module gather its submodules' weights too, and reduce their gradients."""
    weights = [weight for weight in module._parameters.values() if weight is not None]
    if is_container(module):  # so it is never called, and nothing gathers its weights
        return not weights
    if vars(module).get("_z3_leaf") or any(type(weight) is not nn.Parameter for weight in weights):
        return False
    return all(
        stands_for_its_own(module, "forward", "bypass") if kind == "wrapper" else _is_zeros(code)
        for kind, code in attachments(module)
    )


def shallow_copy(module: Any, of_child: Callable[[Any], Any]) -> Any:
    """It shares all but its submodules, and has the `forward` of its class."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module))
    vars(copy).pop("forward", None)
    vars(copy)["_modules"] = {name: None if each is None else of_child(each) for name, each in module._modules.items()}
    return copy


def _stand_in(module: Any) -> Any:
    copy = shallow_copy(module, _stand_in)
    vars(copy).pop("ds_id", None)
    vars(copy).update(_forward_pre_hooks={}, _forward_hooks={}, _parameters=_Weights(module))
    return copy


class _Weights(dict[str, Any]):
    """The first read gathers them all. Merely going through them gives the partitioned ones."""

    def __init__(self, module: Any) -> None:
        super().__init__(module._parameters.items())
        self._module = module

    def __getitem__(self, name: str) -> Any:
        if self._module is not None and super().__getitem__(name) is not None:
            self.update(_borrow(self._module))
            self._module = None
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


def _borrow(module: Any) -> dict[str, Tensor]:
    """Aliases, which keep their values when ZeRO-3 empties the parameters.

    The hooks gather again before the backward of a call's outputs, and release after that of its inputs. A gradient can
    only be added to a whole parameter, so the trained aliases pass for outputs, which are made from an empty input.
    """
    weights = {name: weight for name, weight in module._parameters.items() if weight is not None}
    trained = {name: weight for name, weight in weights.items() if weight.requires_grad and torch.is_grad_enabled()}
    inputs = tuple(weight.new_empty(0).requires_grad_() for weight in list(trained.values())[:1])
    for hook in module._forward_pre_hooks.values():
        inputs = hook(module, inputs) or inputs
    aliases = {name: weight.detach() for name, weight in weights.items()}
    outputs = _Aliases.apply(*inputs, *trained.values()) if trained else ()
    for hook in module._forward_hooks.values():
        outputs = hook(module, inputs, outputs) or outputs
    return aliases | dict(zip(trained, outputs, strict=True))


class _Aliases(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, empty: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(weight.detach() for weight in weights)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *gradients
