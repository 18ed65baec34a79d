"""What a fusion skips over has to be known code, and still be so at the time of the call."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import nn
from torch.nn.modules import activation as torch_activations
from torch.nn.modules import module as all_modules

from accel._source import locate, recognise

Function = Callable[..., Any]


def stock_rotate_half(module: ModuleType) -> Function:
    return recognise(module, "rotate_half", "e72b0b29bb89")


def stock_silu_forwards() -> tuple[Function, ...]:
    activations = sys.modules["transformers.activations"]
    return recognise(activations, "SiLUActivation.forward", "b657318b7e5e"), locate(torch_activations, "SiLU.forward")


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
