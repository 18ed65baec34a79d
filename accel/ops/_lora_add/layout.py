"""The arguments of the three ops, by projection, and their kernels from a backend's one plan."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel._dispatch._plan import planned
from accel._registry._kernel import Kernel


class AdaptedProjection(NamedTuple):
    """One projection and its LoRA adapter, among the arguments of `lora_add`, `lora_add_swiglu` or `lora_add_qkv`.

    Args:
        base: The output of the base layer, of shape `[..., outputs]`.
        a: The first weight of the adapter, of shape `[rank, width]`, or None if there is no adapter.
        b: The second weight of the adapter, of shape `[outputs, rank]`, or None.
        scale: The factor on the output of the adapter.
    """

    base: Tensor
    a: Tensor | None
    b: Tensor | None
    scale: float

    @property
    def rank(self) -> int:
        """The rank of the adapter, or zero if there is none."""
        return 0 if self.a is None else len(self.a)


def projections(after_x: Sequence[Any]) -> list[AdaptedProjection]:
    count = len(after_x) // 4
    return [AdaptedProjection(*after_x[index : 4 * count : count]) for index in range(count)]


Run = Callable[..., Any]


def _one(run: Run, x: Any, base: Any, a: Any, b: Any, scale: float, autocast: bool) -> Any:
    return run(x, (base,), (a,), (b,))[0]


def _pair(
    run: Run,
    x: Any,
    gate: Any,
    up: Any,
    gate_a: Any,
    up_a: Any,
    gate_b: Any,
    up_b: Any,
    gate_scale: float,
    up_scale: float,
    autocast: bool,
) -> Any:
    return run(x, (gate, up), (gate_a, up_a), (gate_b, up_b))[0]


def _three(
    run: Run,
    x: Any,
    q_base: Any,
    k_base: Any,
    v_base: Any,
    q_a: Any,
    k_a: Any,
    v_a: Any,
    q_b: Any,
    k_b: Any,
    v_b: Any,
    q_scale: float,
    k_scale: float,
    v_scale: float,
    autocast: bool,
) -> Any:
    return tuple(run(x, (q_base, k_base, v_base), (q_a, k_a, v_a), (q_b, k_b, v_b)))


def _matmul_dtypes(x: Tensor, given: list[AdaptedProjection], autocast: bool) -> set[torch.dtype]:
    return {x.dtype if autocast else each.a.dtype for each in given if each.a is not None}


def _refuses(x: Tensor, *rest: Any) -> str | None:
    is_alike = len(_matmul_dtypes(x, projections(rest), rest[-1])) == 1
    return None if is_alike else "it needs at least one adapter, and the same dtype in all matmuls"


def lora_add_kernels(plan: Callable[[Tensor, list[AdaptedProjection], torch.dtype], Run]) -> list[Kernel]:
    """Returns the kernels of `lora_add`, `lora_add_swiglu` and `lora_add_qkv`, built from one plan.

    Args:
        plan: A function that takes x, the list of projections and the dtype of the matmuls, and returns the launch for
            that layout. The launch takes x and three tuples of contiguous tensors: the base outputs, the `a` weights
            and the `b` weights. It returns a list of the sums, or for two projections a list that holds their SwiGLU.
    """

    def plan_for(x: Tensor, **rest: Any) -> Run:
        given = projections(list(rest.values()))
        return plan(x, given, _matmul_dtypes(x, given, rest["autocast"]).pop())

    def kernel(op: str, function: Run) -> Kernel:
        forward: Any = planned(plan_for)(function)
        forward.__name__ = f"{op}_forward"
        return Kernel(op, forward, refuses=_refuses)

    return [kernel("lora_add", _one), kernel("lora_add_swiglu", _pair), kernel("lora_add_qkv", _three)]
