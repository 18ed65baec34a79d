"""FlashAttention 3 and 4, by the functions that PyTorch has for them.

PyTorch's switch would put those behind its FlashAttention operators for the whole process, and so behind the SDPA of
every thread. accel calls them directly, and leaves the switch as the user has set it.
"""

import contextlib
import importlib.metadata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import attention as switch

from accel.plugin import sample_by_sample


@dataclass(frozen=True)
class Version:
    number: int
    generations: tuple[int, ...]
    """The major compute capabilities that it runs on."""
    widest: int
    """Of the heads that all its releases take there."""

    @property
    def name(self) -> str:
        return f"FA{self.number}"

    def is_installed(self) -> bool:
        """By its distribution, since FlashAttention 2's also holds the modules of 4, without what they import."""
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            importlib.metadata.distribution(f"flash-attn-{self.number}")
            return self.name in getattr(switch, "list_flash_attention_impls", list)()
        return False

    def function(self, direction: str) -> Any:
        """PyTorch's "forward" or "backward" for this version, which takes the arguments of its operator."""
        return getattr(_ADAPTERS[self.number](), f"_fa{self.number}_flash_attention_{direction}_impl")


# Each does what PyTorch's switch does first, and stops before the operators are overridden.
def _adapter_of_3() -> Any:
    from torch.nn.attention import _fa3

    if _fa3._FA3_CUDA_BWD is None:
        _fa3._fa3_import_module("flash_attn_interface")
    return _fa3


def _adapter_of_4() -> Any:
    from torch.nn.attention import _fa4

    _fa4._FA4_MODULE_PATH = _fa4._FA4_MODULE_PATH or "flash_attn.cute.interface"
    return _fa4


_ADAPTERS = {3: _adapter_of_3, 4: _adapter_of_4}
_VERSIONS = Version(3, generations=(9,), widest=256), Version(4, generations=(9, 10), widest=128)


def installed() -> list[Version]:
    """Empty in a PyTorch whose functions for them are an early draft, from before its switch could be turned back."""
    return [each for each in _VERSIONS if hasattr(switch, "restore_flash_attention_impl") and each.is_installed()]


def chosen_by_user() -> str | None:
    return switch.current_flash_attention_impl()


class Attention(torch.autograd.Function):
    """`bounds` are the operator's offsets and longest lengths."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, bounds: Sequence[Any], scale: float, causal: bool, version: Version
    ) -> Tensor:
        results: Sequence[Tensor] = version.function("forward")(q, k, v, *bounds, 0.0, causal, False, scale=scale)
        ctx.save_for_backward(q, k, v, *results[:4])
        ctx.settings = bounds, scale, causal, version
        return results[0]

    @staticmethod
    @sample_by_sample
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        bounds, scale, causal, version = ctx.settings
        *saved, random_state, unused = ctx.saved_tensors
        with torch.no_grad():  # under `create_graph=True`, the caller takes other gradients
            gradients = version.function("backward")(
                grad_output.contiguous(), *saved, *bounds, 0.0, causal, random_state, unused, scale=scale
            )
        return *gradients, None, None, None, None
