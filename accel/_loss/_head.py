"""Fused linear cross entropy: from hidden states and the head's weight, with logits for a chunk of rows at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from accel._dispatch._composite import refuse_second_derivative, sample_by_sample
from accel._dispatch._context import is_capturing
from accel._dispatch._route import has_kernel
from accel._registry._op import at_least_float32, autocast
from accel.ops._cross_entropy import cross_entropy
from accel.ops._linear.matmul import add_matmul, project

CHUNK_BYTES = 384 << 20  # of logits, and as much again for their gradient
_REFERENCE_BYTES = 16  # for each logit, where no kernel spares the fp32 copies
_TILE_ROWS = 128
# A sum's gradient is taken before its scale is known. This keeps it within fp16's range, and is exact in any dtype.
_HEADROOM = 2.0**14
_IN_CHUNKS = "a loss taken in chunks", "Use the model's logits"


def checked_labels(labels: Tensor, vocab_size: int, ignore_index: int) -> Tensor:
    """The labels, flat and with -1 for the ignored. Raises if one is not in the vocabulary."""
    ignored = labels == ignore_index
    stray = ~ignored & ((labels < 0) | (labels >= vocab_size))
    if is_dynamo_compiling() or labels.is_meta or is_capturing(labels.device):
        torch._assert_async(~stray.any(), "a label is outside the vocabulary")
    elif stray.any():
        raise IndexError(
            f"the label {labels[stray][0]} is outside the vocabulary of {vocab_size}, and is not {ignore_index}"
        )
    return labels.masked_fill(ignored, -1).flatten()


def losses_of(logits: Tensor, labels: Tensor, temperature: float = 1.0, entropy: bool = False) -> Tensor:
    """`cross_entropy` of logits that others hold too, and may change before the backward reads them."""
    if torch.is_grad_enabled() and logits.requires_grad:
        logits = logits.clone(memory_format=torch.contiguous_format)
    return cross_entropy(logits.reshape(-1, logits.shape[-1]), labels, temperature, entropy)


def token_losses(
    hidden: Tensor, weight: Tensor, labels: Tensor, temperature: float = 1.0, entropy: bool = False
) -> Tensor:
    """`cross_entropy` of `hidden @ weight.T` for each of the labels, of which -100 gives zeros."""
    rows, hidden, weight, picked = _labelled(hidden, weight, labels, -100)
    run = _all_at_once if len(_chunks(hidden, weight)) == 1 else _InChunks.apply
    found: Tensor = run(hidden, weight, picked, temperature, entropy)
    return found.new_zeros(labels.numel(), 1 + entropy).index_copy(0, rows, found).view(*labels.shape, 1 + entropy)


def summed_loss(hidden: Tensor, weight: Tensor, labels: Tensor, ignore_index: int = -100) -> tuple[Tensor, int]:
    """The sum of `token_losses`, for which no logit is computed twice, and the number of labels in it."""
    rows, hidden, weight, labels = _labelled(hidden, weight, labels, ignore_index)
    if len(_chunks(hidden, weight)) == 1:
        return _all_at_once(hidden, weight, labels, 1.0, False).sum(), len(rows)
    if torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad):
        return _SumInChunks.apply(hidden, weight, labels), len(rows)
    return _InChunks.apply(hidden, weight, labels, 1.0, False).sum(), len(rows)


def _labelled(hidden: Tensor, weight: Tensor, labels: Tensor, ignore_index: int) -> tuple[Tensor, ...]:
    """The labelled rows' numbers, their hidden states, the weight and their labels. The host waits once."""
    if hidden.shape[:-1].numel() != labels.numel():
        raise ValueError(f"the hidden states are {list(hidden.shape)}, but the labels are {list(labels.shape)}")
    labels = labels.to(hidden.device).flatten()
    count = int((checked_labels(labels.cpu(), len(weight), ignore_index) >= 0).sum())
    # Found again on the device, since sending them there would be a second wait.
    rows = (labels == ignore_index).float().sort(stable=True).indices[:count]
    return rows, *autocast(hidden.flatten(0, -2).index_select(0, rows), weight), labels.index_select(0, rows)


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    """As few as fit the budget, of equal heights in whole tiles. There is one even for no rows."""
    like_a_chunk = weight.new_empty(2, len(weight)), weight.new_empty(2, dtype=torch.int64), 1.0, False
    each = weight.element_size() if has_kernel("cross_entropy", like_a_chunk) else _REFERENCE_BYTES
    most = max(1, CHUNK_BYTES // (len(weight) * each))
    tile, rows = min(most, _TILE_ROWS), max(1, len(hidden))
    count = -(-rows // (most // tile * tile))
    height = -(-rows // (count * tile)) * tile
    return [slice(first, first + height) for first in range(0, rows, height)]


def _all_at_once(hidden: Tensor, weight: Tensor, labels: Tensor, temperature: float, entropy: bool) -> Tensor:
    return cross_entropy(project(hidden, weight), labels, temperature, entropy)


def _with_gradients(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    options: tuple[float, bool],
    grad_output: Tensor,
    needs: Sequence[bool],
    *,
    final: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The losses, and fp32 gradients of the hidden states and the weight. If `final`, they will not be scaled."""
    grad_hidden, grad_weight = (
        t.new_empty(t.shape, dtype=at_least_float32(t.dtype)) if needed else None
        for t, needed in zip((hidden, weight), needs, strict=False)
    )

    def one_chunk(rows: slice) -> Tensor:
        logits = project(hidden[rows], weight).requires_grad_()
        with torch.enable_grad():
            losses = cross_entropy(logits, labels[rows], *options)
        (grad_logits,) = torch.autograd.grad(losses, logits, grad_output[rows])
        if grad_hidden is not None and final:
            grad_hidden[rows] = project(grad_logits, weight.T)
        elif grad_hidden is not None:
            add_matmul(grad_hidden[rows], grad_logits, weight, beta=0)
        if grad_weight is not None:
            add_matmul(grad_weight, grad_logits.T, hidden[rows], beta=int(rows.start > 0))
        return losses.detach()

    # The caller's hooks would offload or checkpoint each chunk's logits, which are gone a moment later.
    as_it_is = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with torch.autocast(hidden.device.type, enabled=False), as_it_is:
        return torch.cat(list(map(one_chunk, _chunks(hidden, weight)))), grad_hidden, grad_weight


class _InChunks(torch.autograd.Function):
    """The backward computes the logits again."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, temperature: float, entropy: bool) -> Tensor:
        ctx.save_for_backward(hidden, weight, labels)
        ctx.options = temperature, entropy
        return torch.cat([_all_at_once(hidden[r], weight, labels[r], *ctx.options) for r in _chunks(hidden, weight)])

    @staticmethod
    @sample_by_sample
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative(*_IN_CHUNKS)
        hidden, weight, labels = ctx.saved_tensors
        found = _with_gradients(hidden, weight, labels, ctx.options, grad_output, ctx.needs_input_grad, final=True)
        return *found[1:], None, None, None


class _SumInChunks(torch.autograd.Function):
    """All rows share one incoming gradient, so the forward can take the rest while it has the logits."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, weight, labels)
        losses, *ctx.gradients = _of_the_sum(hidden, weight, labels, ctx.needs_input_grad)
        return losses.sum()

    @staticmethod
    @sample_by_sample
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative(*_IN_CHUNKS)
        hidden, weight, labels = ctx.saved_tensors
        # They are scaled in place and handed over, so a second backward has to take them anew.
        gradients = vars(ctx).pop("gradients", None) or _of_the_sum(hidden, weight, labels, ctx.needs_input_grad)[1:]
        return *(t if t is None else t.mul_(grad_output / _HEADROOM) for t in gradients), None


def _of_the_sum(
    hidden: Tensor, weight: Tensor, labels: Tensor, needs: Sequence[bool]
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    grad_output = hidden.new_full((len(hidden), 1), _HEADROOM, dtype=at_least_float32(hidden.dtype))
    return _with_gradients(hidden, weight, labels, (1.0, False), grad_output, needs, final=False)
