"""q and k as [tokens, heads, width] with a stride for each of the first two, and cos and sin as rows that repeat."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from accel.ops._rows import Rows, allocator


@dataclass(frozen=True)
class NormRotaryLayout:
    """`norm_rotary_qk` or its zero-centred form, either way. All but q and k are contiguous."""

    tokens: int
    table_rows: int
    """Token i takes row `i % table_rows` of cos and sin."""
    width: int
    """A head's."""
    half: int
    """Of the part that turns, which is all of a head unless `zero_centred`."""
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
    """What stock rounds to between the norm and the rotation."""
    out_dtype: torch.dtype
    new_q: Callable[[], Tensor]
    new_k: Callable[[], Tensor]

    @classmethod
    def of(
        cls, q: Tensor, k: Tensor, weight: Tensor, cos: Tensor, eps: float, *, zero_centred: bool, backward: bool
    ) -> "NormRotaryLayout":
        """For `q` and `k` with even tokens and heads, either `weight`, `cos` and `eps`.

        `zero_centred` says which op it is. In a `backward`, the new ones are gradients.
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
        """Whether the heads of `x`, which is q or k, lie side by side in tokens that are one stride apart."""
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
