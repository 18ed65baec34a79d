"""Cross entropy from logits. The fused linear cross entropy in `accel/_loss` calls it for each chunk of rows."""

import torch
from torch import _VF, Tensor

from accel._dispatch._route import dispatch, register_op
from accel._registry._op import Op, at_least_float32
from accel.ops._cross_entropy import samples


def cross_entropy(logits: Tensor, labels: Tensor, temperature: float = 1.0, entropy: bool = False) -> Tensor:
    """For each row, in fp32: minus the log-probability of its label, and then the `entropy` if that is asked for.

    A row with a negative label gives zeros and gets no gradient. The caller checks that no label is too large:
    a kernel stays within the row, but cannot raise.
    """
    result: Tensor = dispatch(CROSS_ENTROPY, logits, labels, temperature, entropy)
    return result


def _reference(logits: Tensor, labels: Tensor, temperature: float, entropy: bool) -> Tensor:
    wide = logits.to(at_least_float32(logits.dtype))
    logprobs = (wide if temperature == 1 else wide / temperature).log_softmax(1)
    result = -logprobs[torch.arange(logits.shape[0], device=logits.device), labels.clamp(min=0), None]
    if entropy:
        finite = logprobs.clamp(min=-1000)  # or a forbidden token would add 0 * inf
        result = _VF.cat([result, -(logprobs.exp() * finite).sum(1, keepdim=True)], 1)
    return result.masked_fill(labels.unsqueeze(1) < 0, 0)


def _validate(logits: Tensor, labels: Tensor, temperature: float, entropy: bool) -> None:
    if logits.dim() != 2 or labels.shape != logits.shape[:1]:
        raise ValueError(f"cross_entropy: logits is {list(logits.shape)} but labels is {list(labels.shape)}")
    if labels.dtype != torch.int64:
        raise TypeError(f"cross_entropy: labels must be int64, not {labels.dtype}")


CROSS_ENTROPY = register_op(
    Op(
        name="cross_entropy",
        reference=_reference,
        validate=_validate,
        differentiable=("logits",),
        indices=("labels",),
        probe=samples.probe,
        samples=samples.usual,
        bad_inputs=samples.bad,
        workloads=samples.workloads,
    )
)
