"""All that a call's route depends on: the layout of its arguments, and what is following PyTorch just now."""

import contextlib
from collections.abc import Iterator
from numbers import Real
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack, _len_torch_function_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Module, Parameter
from torch.overrides import _get_current_function_mode_stack

from accel._context import current
from accel._report._refusal import Refusal

PLAIN_TYPES = (Tensor, Parameter)
Key = tuple[Any, ...]
T = TypeVar("T")
_MOST_REMEMBERED = 4096  # each new sequence length adds a few
_TRACING = Refusal("compiling", "a tracer other than torch.compile", "is recording")


def layout_key(key: Key, args: tuple[Any, ...]) -> Key:
    """`key`, extended by all that a choice of kernel or a plan may depend on."""
    for arg in args:
        kind = type(arg)
        if kind is Tensor or kind is Parameter:
            if arg.is_contiguous():
                key += (arg.dtype, arg.device, arg.requires_grad, arg.shape)
            else:  # views with a pending negation (`z.conj().imag`) are strided, or of one element
                key += (arg.dtype, arg.device, arg.requires_grad, arg.shape, arg.stride(), arg.is_neg())
        elif kind is float or kind is bool:  # far quicker to tell than `Real`
            key += (kind, arg)
        elif isinstance(arg, list | tuple):
            key += (kind, tuple(arg))
        else:
            key += (kind, arg if isinstance(arg, Real) else None)
    return key


def remember(table: dict[Key, T], key: Key, value: T) -> T:
    if len(table) >= _MOST_REMEMBERED:
        table.clear()
    table[key] = value
    return value


def is_plain(tensor: Tensor) -> bool:
    """Returns whether a tensor is an ordinary strided one, whose values a kernel can read directly from memory.

    Sparse tensors, subclasses such as DTensor, and the fake tensors of the compiler are not plain.

    Args:
        tensor: A tensor of any class.
    """
    dense = type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided and torch._C._has_storage(tensor)
    return dense and not tensor.is_neg() and not tensor._is_zerotensor()


def can_read(value: object) -> bool:
    """Whether this is a tensor whose values the host may use: nothing is tracing, and it has some."""
    return not is_dynamo_compiling() and type(value) is Tensor and not value.is_meta and not transform()


def transform() -> Refusal | None:
    """What is following PyTorch's operators just now, and would miss a kernel."""
    if _are_functorch_transforms_active():
        return Refusal("compiling", "a torch.func transform", "is active")
    if forward_ad._current_level >= 0:
        return Refusal("unsupported", "forward-mode differentiation", "is active")
    if _is_tracing() or (_len_torch_dispatch_stack() and _has_tracing_mode()):
        return _TRACING
    return None


def interceptor() -> Refusal | None:
    """What can change or record any of PyTorch's functions just now, without replacing one."""
    if _is_tracing():  # torch.jit traces with gradients and without, and requires the same graph of both
        return _TRACING
    if Module.__call__ is not Module._wrapped_call_impl and _is_fx(Module.__call__):
        return Refusal("compiling", "torch.fx", "is tracing")
    return function_mode() if _len_torch_function_stack() else None


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """For work that is done once, and so must not be part of a torch.jit trace. Some operators cannot be traced."""
    if not _is_tracing():
        yield
        return
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def function_mode() -> Refusal | None:
    for mode in _get_current_function_mode_stack():
        if type(mode).__name__ != "DeviceContext":  # that of `torch.device`, which changes no value
            return Refusal("unsupported", f"the TorchFunctionMode {type(mode).__name__}", "is active")
    return None


def _is_fx(function: object) -> bool:
    return str(getattr(function, "__globals__", {}).get("__name__")).startswith("torch.fx.")


def _has_tracing_mode() -> bool:
    keys = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(key) is not None for key in (keys.PROXY, keys.FAKE))


class CaptureOnCpu:
    """Entered while this thread's work on the CPU is recorded."""


def is_capturing(device: torch.device) -> bool:
    """Returns whether kernel launches on a device are being captured into a graph instead of executed.

    Args:
        device: The device of the kernel's tensors.
    """
    if device.type == "cpu" and current(CaptureOnCpu) is not None:
        return True
    module = getattr(torch, device.type, None)
    return bool(getattr(module, "is_current_stream_capturing", bool)())


def capture(device: torch.device) -> Refusal | None:
    """For what reads the host, or has sizes that depend on the data."""
    if is_dynamo_compiling() or not is_capturing(device):
        return None
    return Refusal("compiling", "a graph", "is being captured")


class Check:
    """Entered while a kernel is compared with its reference."""


def is_checking() -> bool:
    """Returns whether a kernel is being compared with its reference.

    The input of such a check is small, so `Kernel.refuses` must not reject it as too small to be worth a launch.
    """
    return current(Check) is not None
