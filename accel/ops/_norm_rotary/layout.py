"""q and k as [tokens, heads, width] with any stride between tokens, and cos and sin as rows that repeat."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from accel.ops._rows import Rows, allocator


@dataclass(frozen=True)
class NormRotaryLayout:
    """`norm_rotary_qk`, either way. All but q and k are contiguous."""

    tokens: int
    table_rows: int
    """Token i takes row `i % table_rows` of cos and sin."""
    half: int
    """Of a head's width."""
    q_heads: int
    k_heads: int
    q_stride: int
    k_stride: int
    normed_dtype: torch.dtype
    """What stock rounds to between the norm and the rotation."""
    out_dtype: torch.dtype
    new_q: Callable[[], Tensor]
    new_k: Callable[[], Tensor]

    @classmethod
    def of(cls, q: Tensor, k: Tensor, weight: Tensor, cos: Tensor, *, backward: bool) -> "NormRotaryLayout":
        """For `q` and `k` with even tokens, either `weight`, and `cos`. In a `backward`, the new ones are gradients."""
        heads, width = q.shape[-2:]
        normed_dtype = torch.promote_types(q.dtype, weight.dtype)
        out_dtype = torch.promote_types(normed_dtype, cos.dtype)
        return cls(
            tokens=q.numel() // (heads * width),
            table_rows=cos.numel() // width,
            half=width // 2,
            q_heads=heads,
            k_heads=k.shape[-2],
            q_stride=Rows.of(q.flatten(-2)).stride,
            k_stride=Rows.of(k.flatten(-2)).stride,
            normed_dtype=normed_dtype,
            out_dtype=out_dtype,
            new_q=allocator(q, q.dtype if backward else out_dtype),
            new_k=allocator(k, k.dtype if backward else out_dtype),
        )

    @staticmethod
    def has_even_tokens(x: Tensor) -> bool:
        """Whether `x`, which is q or k, can be taken as it lies in memory."""
        return x.select(0, 0).is_contiguous() if x.dim() == 3 else x.is_contiguous()

    @staticmethod
    def why_not(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor) -> str | None:
        """Why the op's `q`, `k`, `q_weight`, `k_weight`, `cos` and `sin` have no such layout."""
        if q.dtype != k.dtype or q_weight.dtype != k_weight.dtype or cos.dtype != sin.dtype:
            return "the two of a pair differ in dtype"
        tokens, table = tuple(q.shape[:-2]), tuple(cos.shape[:-1])
        if q.dim() < 3 or k.shape[:-2] != tokens or sin.shape != cos.shape:
            return "q and k, or cos and sin, are not for the same tokens"
        if table != tokens and table != (1, *tokens[1:]):
            return "cos and sin are neither for each token nor shared by the batch"
        return None
