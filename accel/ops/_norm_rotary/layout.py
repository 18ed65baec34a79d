"""q and k as [tokens, heads, width] with a stride for each of the first two, and cos and sin as rows that repeat."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from accel.ops._rows import Rows, allocator


@dataclass(frozen=True)
class NormRotaryLayout:
    """The sizes, strides, dtypes and output allocators for `norm_rotary_qk` or its zero-centred form.

    It describes the forward or the backward. All tensors except q and k are contiguous.
    """

    tokens: int
    table_rows: int
    """Token i takes row `i % table_rows` of cos and sin."""
    width: int
    """The head dimension."""
    half: int
    """Half the width of the rotated part, which is the whole head unless `zero_centred` is set."""
    eps: float
    zero_centred: bool
    q_heads: int
    k_heads: int
    q_stride: int
    k_stride: int
    q_head_stride: int
    k_head_stride: int
    device: torch.device
    x_dtype: torch.dtype
    weight_dtype: torch.dtype
    table_dtype: torch.dtype
    normed_dtype: torch.dtype
    """The dtype to which stock rounds between the norm and the rotation."""
    out_dtype: torch.dtype
    new_q: Callable[[], Tensor]
    new_k: Callable[[], Tensor]

    @classmethod
    def of(
        cls, q: Tensor, k: Tensor, weight: Tensor, cos: Tensor, eps: float, *, zero_centred: bool, backward: bool
    ) -> "NormRotaryLayout":
        """Returns the layout for `q`, `k`, the `weight` of either norm, `cos` and `eps`.

        The tokens and heads of `q` and `k` must be evenly spaced. `zero_centred` selects the op. With `backward`, the
        allocators make gradients instead of outputs.
        """
        q_tokens, k_tokens = Rows.of(q.select(-2, 0)), Rows.of(k.select(-2, 0))
        normed_dtype = q.dtype if zero_centred else torch.promote_types(q.dtype, weight.dtype)
        out_dtype = torch.promote_types(normed_dtype, cos.dtype)
        return cls(
            tokens=q_tokens.height,
            table_rows=cos.numel() // cos.shape[-1],
            width=q_tokens.width,
            half=cos.shape[-1] // 2,
            eps=float(eps),
            zero_centred=zero_centred,
            q_heads=q.shape[-2],
            k_heads=k.shape[-2],
            q_stride=q_tokens.stride,
            k_stride=k_tokens.stride,
            q_head_stride=Rows.of(q).stride,
            k_head_stride=Rows.of(k).stride,
            device=q.device,
            x_dtype=q.dtype,
            weight_dtype=weight.dtype,
            table_dtype=cos.dtype,
            normed_dtype=normed_dtype,
            out_dtype=out_dtype,
            new_q=allocator(q, q.dtype if backward else out_dtype),
            new_k=allocator(k, k.dtype if backward else out_dtype),
        )

    @staticmethod
    def has_even_tokens(x: Tensor) -> bool:
        """Returns whether the heads of `x`, which is q or k, lie side by side in tokens that are one stride apart."""
        return x.select(0, 0).is_contiguous() if x.dim() == 3 else x.is_contiguous()

    @staticmethod
    def why_not(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor) -> str | None:
        """Returns why `q`, `k`, `q_weight`, `k_weight`, `cos` and `sin` do not fit this layout, or None."""
        if q.dtype != k.dtype or q_weight.dtype != k_weight.dtype or cos.dtype != sin.dtype:
            return "q and k, their weights, or cos and sin differ in dtype"
        tokens, table = tuple(q.shape[:-2]), tuple(cos.shape[:-1])
        if q.dim() < 3 or k.shape[:-2] != tokens or sin.shape != cos.shape:
            return "q and k, or cos and sin, do not cover the same tokens"
        if table != tokens and table != (1, *tokens[1:]):
            return "cos and sin are neither given for each token nor shared by the whole batch"
        return None
