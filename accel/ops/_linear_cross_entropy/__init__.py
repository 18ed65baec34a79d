"""The LM head's matmul and its cross entropy as one op, for a chunk of rows of the loss in `accel/_loss`."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch._C._nn import linear

from accel._dispatch._route import dispatch, register_op
from accel._registry._op import Op, at_least_float32
from accel.ops._linear_cross_entropy import samples


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, grad_output: Tensor | None, grad_logits: Tensor | None
) -> Tensor:
    """The fp32 losses, as [rows, 1], of the logits `hidden @ weight.T`. Every label is in the vocabulary.

    Given the losses' gradient in `grad_output`, it writes the logits' gradient to `grad_logits`.
    """
    losses: Tensor = dispatch(LINEAR_CROSS_ENTROPY, hidden, weight, labels, grad_output, grad_logits)
    return losses


def _reference(
    hidden: Tensor, weight: Tensor, labels: Tensor, grad_output: Tensor | None, grad_logits: Tensor | None
) -> Tensor:
    logprobs = linear(hidden, weight).to(at_least_float32(hidden.dtype)).log_softmax(1)
    if grad_output is not None and grad_logits is not None:
        is_label = labels[:, None] == torch.arange(len(weight), device=labels.device)
        grad_logits.copy_((logprobs.exp() - is_label.to(logprobs.dtype)) * grad_output)
    return -logprobs.gather(1, labels[:, None])


def _composition(
    cross_entropy: Callable[..., Tensor],
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    grad_output: Tensor | None,
    grad_logits: Tensor | None,
) -> Tensor:
    logits = linear(hidden, weight)
    if grad_output is None or grad_logits is None:
        return cross_entropy(logits, labels, 1.0, False)
    with torch.enable_grad():
        losses = cross_entropy(logits.requires_grad_(), labels, 1.0, False)
    grad_logits.copy_(torch.autograd.grad(losses, logits, grad_output)[0])
    return losses.detach()


def _validate(
    hidden: Tensor, weight: Tensor, labels: Tensor, grad_output: Tensor | None, grad_logits: Tensor | None
) -> None:
    if hidden.dim() != 2 or weight.shape[1:] != hidden.shape[1:] or labels.shape != hidden.shape[:1]:
        shapes = f"hidden is {list(hidden.shape)}, weight is {list(weight.shape)}, labels is {list(labels.shape)}"
        raise ValueError(f"linear_cross_entropy: the shapes do not fit together: {shapes}")
    if labels.dtype != torch.int64:
        raise TypeError(f"linear_cross_entropy: labels must be int64, not {labels.dtype}")
    given = [list(t.shape) for t in (grad_output, grad_logits) if t is not None]
    expected = [[len(hidden), 1], [len(hidden), len(weight)]]
    if given and given != expected:
        raise ValueError(f"linear_cross_entropy: grad_output and grad_logits must be {expected}, or both None")


LINEAR_CROSS_ENTROPY = register_op(
    Op(
        name="linear_cross_entropy",
        reference=_reference,
        validate=_validate,
        differentiable=(),
        indices=("labels",),
        writes=("grad_logits",),
        optional=True,
        built_from=("cross_entropy",),
        composition=_composition,
        probe=samples.probe,
        samples=samples.usual,
        bad_inputs=samples.bad,
    )
)
