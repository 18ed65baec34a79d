"""A module may be skipped, or its weights read in its place, only if it is bare."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as all_modules

from accel._dispatch._context import PLAIN_TYPES
from accel._splicing._recompute import as_in_forward
from accel._splicing._skipped import Skipped
from accel._splicing._wrappers import is_vouched_for


class Bypassed(Skipped):
    """A kind of submodule that a fusion goes around. Make it when patching, and keep it for `is_bare`.

    Args:
        kind: The class. Its `forward`, and all that this reaches, is confirmed at each call.
        others: The names of further methods that a call comes to by ways that its code does not show.
    """

    def __init__(self, kind: Any, *others: str) -> None:
        self.kind, self.name = kind, f"{kind.__name__}.forward"
        super().__init__(kind.__module__.partition(".")[0], *((kind, name) for name in ("forward", *others)))


_LINEAR, _SEQUENTIAL = Bypassed(nn.Linear), Bypassed(nn.Sequential)


def is_bare(module: Any, *stock: Bypassed) -> bool:
    """Whether calling a submodule would run only stock code: no hook, wrapper or replaced function.

    That covers its class's code. What the instance holds, such as a setting or a callable, is the caller's to check.

    Args:
        module: The submodule.
        stock: The kinds that it may be.
    """
    for each in stock:
        if getattr(type(module), "forward", None) is each.kind.forward:
            unhooked = as_in_forward("hooks", module, _only_runs_forward(module))
            return unhooked and not each.steps_aside(each.name, module)
    return False


def _only_runs_forward(module: nn.Module) -> bool:
    return (
        type(module).__call__ is nn.Module._wrapped_call_impl
        and type(module)._call_impl.__globals__["__name__"] == nn.Module.__module__
        and ("forward" not in module.__dict__ or is_vouched_for(module, "forward"))
        and not (
            module._forward_hooks
            or module._forward_pre_hooks
            or module._backward_hooks
            or module._backward_pre_hooks
            or all_modules._global_forward_hooks
            or all_modules._global_forward_pre_hooks
            or all_modules._global_backward_hooks
            or all_modules._global_backward_pre_hooks
        )
    )


def has_bare_weights(module: Any, stock: Bypassed) -> bool:
    """Whether the module is bare, and its parameters whole and plain, so that they can be read in its place."""
    if not is_bare(module, stock):
        return False
    bias = module._parameters.get("bias")
    return type(module.weight) in PLAIN_TYPES and (bias is None or type(bias) in PLAIN_TYPES)


def is_bare_linear(module: Any) -> bool:
    return has_bare_weights(module, _LINEAR)


def is_bare_sequence(module: Any) -> bool:
    return is_bare(module, _SEQUENTIAL)


def head_weight(head: Any, hidden: object) -> Tensor | None:
    """The weight, if all that the head would do is multiply by it."""
    if type(hidden) not in PLAIN_TYPES:
        return None
    if type(head).__name__ == "ModulesToSaveWrapper":
        return (torch.compiler.disable(_chosen_weight) if is_dynamo_compiling() else _chosen_weight)(head)
    return head.weight if is_bare_linear(head) and head.bias is None else None


def _chosen_weight(wrapper: nn.Module) -> Tensor | None:
    """PEFT's `modules_to_save` holds copies of the head, and calls one. A stand-in for its input finds out which."""
    if not all(_only_runs_forward(part) for part in wrapper.modules()):
        return None
    try:
        answer = wrapper(_StandIn())
    except (AttributeError, TypeError):  # it does more with its input, or with the result
        return None
    return answer.weight if isinstance(answer, _StandIn) and type(answer.weight) in PLAIN_TYPES else None


class _StandIn:
    """Supports nothing but one product without a bias, whose weight it keeps."""

    def __init__(self, weight: Tensor | None = None) -> None:
        self.weight = weight

    @classmethod
    def __torch_function__(cls, function: object, types: object, args: Any = (), kwargs: object = None) -> Any:
        if function is torch._C._nn.linear and len(args) == 3 and args[0].weight is None and args[2] is None:
            return cls(args[1])
        return NotImplemented
