"""Circumstances in which a kernel that works on raw memory would give a wrong result, silently."""

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack, _len_torch_function_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.overrides import _get_current_function_mode_stack

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's values are simply what its memory holds."""
    dense = type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided and torch._C._has_storage(tensor)
    return dense and not tensor.is_neg() and not tensor._is_zerotensor()


def can_read(value: object) -> bool:
    """Whether this is a tensor whose values the host may use: nothing is tracing, and it has some."""
    return not is_dynamo_compiling() and type(value) is Tensor and not value.is_meta and not transform()


def transform() -> str | None:
    """What is following PyTorch's operators just now, and would miss a kernel."""
    if _are_functorch_transforms_active():
        return "a torch.func transform is active"
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation is active"
    if _is_tracing() or (_len_torch_dispatch_stack() and _has_tracing_mode()):
        return "a tracer other than torch.compile is recording"
    return None


def interceptor() -> str | None:
    """What can change any of PyTorch's functions just now, without replacing one."""
    if Module.__call__ is not Module._wrapped_call_impl and _is_fx(Module.__call__):
        return "torch.fx is tracing"
    if _len_torch_function_stack():
        modes = [mode for mode in _get_current_function_mode_stack() if type(mode).__name__ != "DeviceContext"]
        return f"the TorchFunctionMode {type(modes[0]).__name__} is active" if modes else None
    return None


def _is_fx(function: object) -> bool:
    return str(getattr(function, "__globals__", {}).get("__name__")).startswith("torch.fx.")


def _has_tracing_mode() -> bool:
    keys = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(key) is not None for key in (keys.PROXY, keys.FAKE))


def is_capturing(device: torch.device) -> bool:
    """Whether launches on the device are being recorded into a graph instead of run."""
    module = getattr(torch, device.type, None)
    return bool(getattr(module, "is_current_stream_capturing", bool)())
