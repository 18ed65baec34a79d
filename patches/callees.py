"""What a fusion skips over has to be known code, and still be so at the time of the call."""

import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from torch import nn
from torch.nn.modules import module as all_modules

from accel._context import PLAIN_TYPES
from accel._source import locate, recognise

Function = Callable[..., Any]
_SDPA = "transformers.integrations.sdpa_attention"


def stock_rotate_half(module: ModuleType) -> Function:
    return recognise(module, "rotate_half", "e72b0b29bb89")


def stock_silu_forwards() -> tuple[Function, ...]:
    activations = sys.modules["transformers.activations"]
    return recognise(activations, "SiLUActivation.forward", "b657318b7e5e"), torch_forward(nn.SiLU)


def torch_forward(layer: type[nn.Module]) -> Function:
    return locate(sys.modules[layer.__module__], f"{layer.__name__}.forward")


def is_stock_sdpa(interface: Any, options: Mapping[str, Any]) -> bool:
    """Whether transformers' attention function is its plain call of PyTorch's, and is asked for nothing more."""
    is_stock = interface is sys.modules[_SDPA].sdpa_attention_forward and interface.__globals__["__name__"] == _SDPA
    return is_stock and not any([options.get(name) is not None for name in ("position_bias", "softcap")])  # noqa: C419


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
