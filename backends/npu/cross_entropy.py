"""The operator answers in its input's dtype and returns every log-probability, so it gets fp32 blocks of rows."""

from collections.abc import Sequence

import torch_npu
from torch import _VF, Tensor

from accel.backends.npu import limits
from accel.plugin import Gradients, Kernel, Needs, saves


def _blocks(logits: Tensor) -> list[slice]:
    rows, vocab_size = logits.shape
    height = min(max(2**24 // vocab_size, rows // 16, 1), limits.CROSS_ENTROPY_ROWS)
    return [slice(first, first + height) for first in range(0, rows, height)]


def _targets(logits: Tensor, labels: Tensor) -> Tensor:
    return labels.clamp(0, logits.shape[1] - 1)  # a negative ignore_index ignores nothing


def _loss_and_logprobs(logits: Tensor, targets: Tensor, temperature: float) -> Sequence[Tensor]:
    wide = logits.float().contiguous()
    results: Sequence[Tensor] = torch_npu.npu_cross_entropy_loss(
        wide if temperature == 1 else wide / temperature, targets, reduction="none"
    )
    return results[:2]


def _entropy_terms(logprobs: Tensor) -> Tensor:
    """p log p, which is 0 for a forbidden token."""
    return logprobs.exp().mul_(logprobs.clamp(min=-200))


@saves("logits", "labels", "temperature", "entropy")
def cross_entropy_forward(logits: Tensor, labels: Tensor, temperature: float, entropy: bool) -> Tensor:
    def results(rows: slice) -> Tensor:
        loss, logprobs = _loss_and_logprobs(logits[rows], targets[rows], temperature)
        return _VF.stack([loss, -_entropy_terms(logprobs).sum(1)], 1) if entropy else loss.unsqueeze(1)

    targets = _targets(logits, labels)
    return _VF.cat(list(map(results, _blocks(logits)))).masked_fill_(labels.unsqueeze(1) < 0, 0)


def cross_entropy_backward(
    grad_output: Tensor, logits: Tensor, labels: Tensor, temperature: float, entropy: bool, *, needs: Needs
) -> Gradients:
    def gradient(rows: slice) -> Tensor:
        logprobs = _loss_and_logprobs(logits[rows], targets[rows], temperature)[1]
        result: Tensor = torch_npu.npu_cross_entropy_loss_backward(
            grad_output[0, rows], logprobs, targets[rows], reduction="none"
        )
        if entropy:
            terms, probs = _entropy_terms(logprobs), logprobs.exp_()
            # The probabilities sum to 1 only roughly, and the entropy would multiply that error.
            terms -= probs.mul_(terms.sum(1, keepdim=True) / probs.sum(1, keepdim=True))
            result -= terms.mul_(grad_output[1, rows, None])
        return result

    targets, grad_logits = _targets(logits, labels), logits.new_empty(logits.shape)
    grad_output = (grad_output.T.masked_fill(labels < 0, 0) / temperature).contiguous()
    for rows in _blocks(logits):
        grad_logits[rows] = gradient(rows)
    return grad_logits, None, None, None


KERNEL = Kernel("cross_entropy", cross_entropy_forward, cross_entropy_backward, refuses=limits.cross_entropy)
