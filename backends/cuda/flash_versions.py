"""FlashAttention 3 and 4, by PyTorch's own switch, which puts them behind its FlashAttention operators.

The switch is the whole process's. Left on, it would reach stock's SDPA, which then raises on dropout or on a second GPU
of another kind. So it is on only during accel's own forward or backward, and `unpatch_all()` has nothing to undo.
"""

import contextlib
import importlib.metadata
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import attention as switch

from accel.plugin import refuse_second_derivative, sample_by_sample

_switching = threading.Lock()  # autograd has a thread for each GPU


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


_VERSIONS = Version(3, generations=(9,), widest=256), Version(4, generations=(9, 10), widest=128)


def installed() -> list[Version]:
    """Empty in a PyTorch whose switch cannot be turned back."""
    return [each for each in _VERSIONS if hasattr(switch, "restore_flash_attention_impl") and each.is_installed()]


def chosen_by_user() -> str | None:
    with _switching:
        return switch.current_flash_attention_impl()


@contextlib.contextmanager
def _switched_to(version: Version) -> Iterator[None]:
    with _switching:
        before = switch.current_flash_attention_impl()
        try:
            if before != version.name:
                switch.activate_flash_attention_impl(version.name)
            yield
        finally:
            if switch.current_flash_attention_impl() != before:
                switch.activate_flash_attention_impl(before) if before else switch.restore_flash_attention_impl()


class Attention(torch.autograd.Function):
    """The operator's own backward would run after the switch is back. `bounds` are its offsets and longest lengths."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, bounds: Sequence[Any], scale: float, causal: bool, version: Version
    ) -> Tensor:
        with _switched_to(version):
            results: Sequence[Tensor] = torch.ops.aten._flash_attention_forward.default(
                q, k, v, *bounds, 0.0, causal, False, scale=scale
            )
        ctx.save_for_backward(q, k, v, *results[:4])
        ctx.settings = bounds, scale, causal, version
        return results[0]

    @staticmethod
    @sample_by_sample
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("FlashAttention", "Use sdpa_kernel(SDPBackend.MATH)")
        bounds, scale, causal, version = ctx.settings
        *saved, random_state, unused = ctx.saved_tensors
        with _switched_to(version):
            gradients = torch.ops.aten._flash_attention_backward.default(
                grad_output.contiguous(), *saved, *bounds, 0.0, causal, random_state, unused, scale=scale
            )
        return *gradients, None, None, None, None
