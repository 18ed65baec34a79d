"""A module may be skipped, or its weights read in its place, only if it is bare."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules import module as all_modules

from accel._dispatching._context import PLAIN_TYPES

Function = Callable[..., Any]


def why_not_a_bare_head(head: Any, hidden: object) -> str | None:
    if type(hidden) in PLAIN_TYPES and is_bare_linear(head) and head.bias is None:
        return None
    return (
        f"the head ({type(head).__name__}) is adapted, hooked, sharded on its own, quantised or offloaded, "
        "or has a bias, so it is called and builds the logits"
    )


def is_bare_linear(module: Any) -> bool:
    forward = nn.Linear.forward  # which some libraries replace for the whole process
    return forward.__globals__["__name__"] == nn.Linear.__module__ and has_bare_weights(module, (forward,))


def is_bare_sequence(module: Any) -> bool:
    forward = nn.Sequential.forward
    return forward.__globals__["__name__"] == nn.Sequential.__module__ and is_bare(module, (forward,))


def has_bare_weights(module: Any, forwards: tuple[Function, ...]) -> bool:
    """Whether the module is bare, and its parameters whole and plain, so that they can be read in its place."""
    if not is_bare(module, forwards):
        return False
    bias = module._parameters.get("bias")
    return type(module.weight) in PLAIN_TYPES and (bias is None or type(bias) in PLAIN_TYPES)


def is_bare(module: object, forwards: tuple[Function, ...]) -> bool:
    """Whether calling `module` would run one of `forwards`, and nothing else."""
    return (
        isinstance(module, nn.Module)
        and type(module).forward in forwards
        and "forward" not in module.__dict__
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
