"""PyTorch's own variable-length FlashAttention, which needs no other package, and versions 3 and 4 where installed.

Its operator is called directly. `varlen_attn` may lead to cuDNN, which would build a plan for each new batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from accel.backends.cuda import flash_versions
from accel.backends.cuda.flash_versions import Version
from accel.backends.cuda.launch import capability, lacks_tensor_cores
from accel.ops.layouts import with_second_derivative
from accel.plugin import ForNow, Kernel, NoGain, find_op, is_checking, is_plain

_WIDEST = 256
# Cards with 99 KB of shared memory have no backward for these widths, by PyTorch's sdp_utils.cpp.
_LITTLE_SHARED_MEMORY, _WITHOUT_BACKWARD = {(8, 6), (8, 7), (8, 9), (12, 0), (12, 1)}, range(193, 225)
# From about this many patches an image, cuDNN's faster kernel makes up for a call for each image.
_LONG = 1024
# Version 3 or 4 is called through Python, for up to 0.1 ms. On an H100, so many FLOPs should save as much.
_LEAST_WORK = 75e9


class _NotNow(NoGain, ForNow):
    """Nothing is lost, and the next call asks again."""


@dataclass(frozen=True)
class _FlashAttention:
    version: Version | None
    """None for whichever PyTorch's operator is: 2, unless the user has switched it."""
    newer: Sequence[Version]
    """The versions that have kernels of their own."""

    def kernels(self) -> list[Kernel]:
        # Settings may change after the dispatcher has remembered its choice, so each call reads them again.
        def varlen(
            q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, lengths: Sequence[int], scale: float, causal: bool
        ) -> Any:
            version = self._version_for(q, lengths, lengths, causal)
            if not torch.backends.cuda.flash_sdp_enabled() or (not version and _suits_cudnn(q, k, v, lengths, causal)):
                return find_op("varlen_attention").reference(q, k, v, cu_seqlens, lengths, scale, causal)
            attend = partial(_attend, version, (cu_seqlens, cu_seqlens), (max(lengths), max(lengths)), scale, causal)
            return with_second_derivative("varlen_attention", attend, (q, k, v), lengths, lengths, scale, causal)

        def prefix(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
            """Its causal mask ends at the last key, unlike SDPA's."""
            if not torch.backends.cuda.flash_sdp_enabled():  # as under `sdpa_kernel(MATH)`
                return find_op("prefix_attention").reference(q, k, v, *rest)
            *cu_seqlens, q_lengths, k_lengths, scale = rest
            # Told of single queries, it takes a path for decoding, which regroups the heads. A bound may be too high.
            longest = max(2, *q_lengths), max(k_lengths)
            attend = partial(
                _attend, self._version_for(q, q_lengths, k_lengths, True), cu_seqlens, longest, scale, True
            )
            return with_second_derivative("prefix_attention", attend, (q, k, v), q_lengths, k_lengths, scale, True)

        name = f"flash_attention_{self.version.number}" if self.version else "flash_attention"
        varlen.__name__, prefix.__name__ = f"{name}_varlen", f"{name}_prefix"
        return [
            Kernel("varlen_attention", varlen, refuses=self._refuses_varlen, composite=True),
            Kernel("prefix_attention", prefix, refuses=self._refuses_prefix, composite=True),
        ]

    def _version_for(self, q: Tensor, *sizes: Any) -> Version | None:
        return self.version if self.version and not _why_not(self.version, q, *sizes) else None

    def _refuses_varlen(
        self, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, lengths: Sequence[int], scale: float, causal: bool
    ) -> str | None:
        if reason := self._refuses(q, k, v, lengths, lengths, causal):
            return reason
        if not self.version and _suits_cudnn(q, k, v, lengths, causal):
            return ForNow("on images this large, SDPA with cuDNN is estimated to be faster than FlashAttention 2")
        return None

    def _refuses_prefix(self, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> str | None:
        *_, q_lengths, k_lengths, _ = rest
        return self._refuses(q, k, v, q_lengths, k_lengths, True)

    def _refuses(
        self, q: Tensor, k: Tensor, v: Tensor, q_lengths: Sequence[int], k_lengths: Sequence[int], causal: bool
    ) -> str | None:
        if reason := _beyond_any_version(q, k, v, q_lengths):
            return reason
        if self.version:
            return _why_not(self.version, q, q_lengths, k_lengths, causal)
        # Each version has a first-use check of its own, so one must not run under another's name.
        chosen = flash_versions.chosen_by_user() if self.newer else None
        has_own_kernel = is_plain(q) and not torch.are_deterministic_algorithms_enabled()
        if has_own_kernel and any(version.name == chosen for version in self.newer):
            return ForNow(f"PyTorch is set to use {chosen}")
        return None


def _attend(
    version: Version | None,
    cu_seqlens: Sequence[Tensor],
    longest: Sequence[int],
    scale: float,
    causal: bool,
    *qkv: Tensor,
) -> Any:
    """`cu_seqlens` and `longest` are of the queries and of the keys."""
    q, k, v = (t if _is_aligned(t) else t.clone(memory_format=torch.contiguous_format) for t in qkv)
    bounds = *(totals.to(torch.int32).contiguous() for totals in cu_seqlens), *longest
    if version:
        return flash_versions.Attention.apply(q, k, v, bounds, scale, causal, version)
    return torch.ops.aten._flash_attention_forward.default(q, k, v, *bounds, 0.0, causal, False, scale=scale)[0]


def _why_not(
    version: Version, q: Tensor, q_lengths: Sequence[int], k_lengths: Sequence[int], causal: bool
) -> str | None:
    if not is_plain(q) or capability(q.device)[0] not in version.generations:
        return NoGain("this FlashAttention version does not support torch.compile or this GPU")
    chosen = flash_versions.chosen_by_user()
    if torch.are_deterministic_algorithms_enabled() or chosen not in (None, version.name):
        return _NotNow("deterministic algorithms are on, or PyTorch is set to use another FlashAttention version")
    if chosen:
        return None
    if q.shape[2] > version.widest:
        return NoGain(f"this FlashAttention version supports head dimensions up to {version.widest}")
    pairs = sum(n * (keys - n / 2 if causal else keys) for n, keys in zip(q_lengths, k_lengths, strict=True))
    if not is_checking() and 4 * pairs * q.shape[1] * q.shape[2] < _LEAST_WORK:
        return NoGain("the input is too small to make up for the launch overhead")
    return None


def _suits_cudnn(q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int], causal: bool) -> bool:
    """Stock attends to each image in turn, so doing the same pays for no plan that it would not.

    Packed text it takes as one masked row, and there a plan for each sample's length would be new.
    """
    return not causal and sum(n * n for n in lengths) > _LONG**2 * len(lengths) and _sdpa_runs_cudnn(q, k, v)


def _beyond_any_version(q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int]) -> str | None:
    if not torch.backends.cuda.flash_sdp_enabled():  # the first-use check would pass on the reference
        return ForNow("FlashAttention is switched off in PyTorch")
    if q.dtype == torch.float32:
        return "FlashAttention supports only bf16 and fp16"
    width = q.shape[2]
    if width % 8 or width > _WIDEST or min(lengths) == 0:
        return f"the head dimension must be a multiple of 8 up to {_WIDEST}, and no sequence may be empty"
    backward = torch.is_grad_enabled() and any(t.requires_grad for t in (q, k, v))
    if backward and int(width) in _WITHOUT_BACKWARD and capability(q.device) in _LITTLE_SHARED_MEMORY:
        return "on this GPU, FlashAttention has no backward for head dimensions from 193 to 224"
    return lacks_tensor_cores(q.device)


def _is_aligned(x: Tensor) -> bool:
    return x.stride(2) == 1 and all(x.stride()) and not any(n % 8 for n in (*x.stride()[:2], x.storage_offset()))


def _sdpa_runs_cudnn(*heads_last: Tensor) -> bool:
    if not is_plain(heads_last[0]):  # while compiling
        return False
    q, k, v = (t.transpose(0, 1).unsqueeze(0) for t in heads_last)
    return torch._fused_sdp_choice(q, k, v, enable_gqa=q.shape[1] != k.shape[1]) == SDPBackend.CUDNN_ATTENTION.value


def kernels() -> list[Kernel]:
    newer = flash_versions.installed()
    return [kernel for version in (*newer, None) for kernel in _FlashAttention(version, newer).kernels()]
