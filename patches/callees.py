"""What a fusion skips over has to be known code, and still be so at the time of the call."""

import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from torch import nn

from accel._splicing._bare import Function
from accel._splicing._source import locate, recognise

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
