"""CANN's pair of operators for a vocabulary-parallel loss, on the whole vocabulary.

They read 16-bit logits and answer in fp32, so they have stock's accuracy without an fp32 copy of the logits.
"""

import torch
import torch_npu
from torch import Tensor

from accel.backends.npu import limits
from accel.plugin import Kernel

_BLOCKS = 4  # of rows, so that the fp32 softmax is half as large as the logits


def online_max_sum(
    hidden: Tensor, weight: Tensor, labels: Tensor, grad_output: Tensor | None, grad_logits: Tensor | None
) -> Tensor:
    largest, sum_exp, *_, logits = torch_npu.npu_fused_linear_online_max_sum(
        hidden, weight, labels, 0, len(weight) - 1, return_logits=True
    )
    # The operator picks the labels' logits too, but its kernel and its manual disagree on whether the last word counts.
    predicted = logits.view(-1).index_select(0, _flat_indices(logits, labels)).float() - largest
    if grad_output is not None and grad_logits is not None:
        by_row = grad_logits, logits, labels, grad_output[:, 0].float(), largest, sum_exp
        for block in zip(*(tensor.chunk(_BLOCKS) for tensor in by_row), strict=True):
            _write_gradient(*block)
    losses: Tensor = sum_exp.log() - predicted
    return losses.unsqueeze(1)


def _write_gradient(
    grad_logits: Tensor, logits: Tensor, labels: Tensor, scale: Tensor, largest: Tensor, sum_exp: Tensor
) -> None:
    """`scale * (softmax - one_hot)`, rounded once. The scale goes into the divisor, which spares a pass."""
    _, gradient = torch_npu.npu_fused_cross_entropy_loss_with_max_sum(
        largest, sum_exp / scale, largest, vocab_parallel_logits=logits
    )  # the third argument is only for the loss, which is not used
    gradient.view(-1).index_add_(0, _flat_indices(logits, labels), -scale)
    grad_logits.copy_(gradient)


def _flat_indices(logits: Tensor, labels: Tensor) -> Tensor:
    return torch.arange(0, logits.numel(), logits.shape[1], device=labels.device) + labels


KERNEL = Kernel("linear_cross_entropy", online_max_sum, refuses=limits.linear_cross_entropy)
