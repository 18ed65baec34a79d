"""The mask that dropout would draw, without the dropout."""

import torch
from torch import Tensor
from torch.nn import functional

from accel._dispatch._draws import generator_of_check
from accel._dispatch._route import dispatch, register_op
from accel._dispatch._select import is_offered
from accel._registry._op import Op
from accel.ops._dropout_mask import samples


def dropout_mask(x: Tensor, p: float, in_float32: bool) -> Tensor:
    """True where dropout of the contiguous `x`, or of an fp32 copy, would keep a value. On CUDA the two differ.

    The random generator is left as that dropout would leave it. Only x's shape, dtype and device count.
    """
    args = x.detach(), p, in_float32
    mask: Tensor = dispatch(DROPOUT_MASK, *args) if is_offered("dropout_mask", x.device) else _reference(*args)
    return mask


def _reference(x: Tensor, p: float, in_float32: bool) -> Tensor:
    ones = x.new_ones(x.shape, dtype=torch.float32 if in_float32 else x.dtype)
    if x.device.type in ("cpu", "cuda") and (generator := generator_of_check()):
        # `dropout` takes no generator. These are what it comes to on each device.
        kept = (
            ones.bernoulli_(1 - p, generator=generator) if x.is_cpu else torch._fused_dropout(ones, 1 - p, generator)[0]
        )
        return kept != 0
    return functional.dropout(ones, p) != 0


def _validate(x: Tensor, p: float, in_float32: bool) -> None:
    if not 0 < p < 1:
        raise ValueError(f"dropout_mask: p must be between 0 and 1, and is {p}")


DROPOUT_MASK = register_op(
    Op(
        name="dropout_mask",
        reference=_reference,
        validate=_validate,
        differentiable=(),
        random=True,
        optional=True,
        traits=samples.traits,
        probe=samples.probe,
        samples=samples.usual,
        bad_inputs=samples.bad,
        workloads=samples.workloads,
    )
)
