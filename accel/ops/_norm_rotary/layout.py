"""q and k as [tokens, heads, width] with any step between tokens, and cos and sin as rows that repeat."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from accel._dispatch._plan import Launch, Planned
from accel._registry._hooks import Kernel
from accel.ops._rows import allocator, row_step


@dataclass(frozen=True)
class Geometry:
    """Of each pair, the first is q's and the second k's. All but q and k are contiguous."""

    tokens: int
    table_rows: int
    half: int
    heads: tuple[int, int]
    steps: tuple[int, int]
    input: torch.dtype
    weight: torch.dtype
    table: torch.dtype

    @property
    def normed(self) -> torch.dtype:
        return torch.promote_types(self.input, self.weight)

    @property
    def output(self) -> torch.dtype:
        return torch.promote_types(self.normed, self.table)


def _geometry(q: Tensor, k: Tensor, weight: Tensor, cos: Tensor) -> Geometry:
    heads, width = q.shape[-2:]
    steps = row_step(q.flatten(-2)), row_step(k.flatten(-2))
    sizes = q.numel() // (heads * width), cos.numel() // width, width // 2
    return Geometry(*sizes, (heads, k.shape[-2]), steps, q.dtype, weight.dtype, cos.dtype)


def _has_even_tokens(x: Tensor) -> bool:
    return x.select(0, 0).is_contiguous() if x.dim() == 3 else x.is_contiguous()


def refuses(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, *_: float
) -> str | None:
    if q.dtype != k.dtype or q_weight.dtype != k_weight.dtype or cos.dtype != sin.dtype:
        return "the two of a pair differ in dtype"
    tokens, table = tuple(q.shape[:-2]), tuple(cos.shape[:-1])
    if q.dim() < 3 or k.shape[:-2] != tokens or sin.shape != cos.shape:
        return "q and k, or cos and sin, are not for the same tokens"
    if table != tokens and table != (1, *tokens[1:]):
        return "cos and sin are neither for each token nor shared by the batch"
    return None


def kernel(
    forward: Callable[[Geometry], Launch],
    backward: Callable[[Geometry, torch.device, bool], Launch],
    limits: Callable[..., str | None] = lambda *_: None,
) -> Kernel:
    """The launches take the op's tensors, the two outputs, and eps.

    The backward's also takes the two incoming gradients, first. If its plan is told that the gradients of the
    weights are wanted, it returns them.
    """

    def plan_forward(*args: Tensor) -> Launch:
        q, k, weight, _, cos = args[:5]
        geometry = _geometry(q, k, weight, cos)
        run, new_q, new_k = forward(geometry), allocator(q, geometry.output), allocator(k, geometry.output)

        def launch(*args: Tensor) -> tuple[Tensor, Tensor]:
            outputs = new_q(), new_k()
            run(*args[:6], *outputs, args[6])
            return outputs

        return launch

    def plan_backward(*args: Tensor, needs: Sequence[bool]) -> Launch:
        q, k, weight, _, cos = args[2:7]
        run = backward(_geometry(q, k, weight, cos), q.device, any(needs[2:]))
        new_dq, new_dk = allocator(q, q.dtype), allocator(k, k.dtype)

        def launch(*args: Tensor) -> tuple[Tensor | None, ...]:
            gradients = new_dq(), new_dk()
            return *gradients, *(run(*args[:8], *gradients, args[8]) or (None, None))

        return launch

    return Kernel(
        "norm_rotary_qk",
        Planned(plan_forward, Tensor.is_contiguous, {0: _has_even_tokens, 1: _has_even_tokens}),
        Planned(plan_backward, Tensor.is_contiguous, {2: _has_even_tokens, 3: _has_even_tokens}),
        refuses=lambda q, k, *rest: refuses(q, k, *rest) or limits(q, k),
    )
