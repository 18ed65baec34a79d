"""Fused linear cross entropy: from hidden states and the head's weight, with logits for a chunk of rows at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import _VF, Tensor
from torch.compiler import is_dynamo_compiling

from accel._dispatch._composite import differentiable_backward, sample_by_sample, saving_as_it_is
from accel._dispatch._conditions import is_capturing
from accel._dispatch._route import has_kernel
from accel._dispatch._select import is_offered
from accel._loss._factors import Factors
from accel._registry._kernel import Gradients
from accel._registry._op import at_least_float32
from accel.ops._cross_entropy import CROSS_ENTROPY, cross_entropy
from accel.ops._linear.matmul import add_matmul, project
from accel.ops._linear_cross_entropy import linear_cross_entropy

CHUNK_BYTES = 384 << 20  # of logits, and as much again for their gradient
_REFERENCE_BYTES = 16  # for each logit, where no kernel spares the fp32 copies
_TILE_ROWS = 128
# A sum's gradient is taken before its scale is known. This keeps it within fp16's range, and is exact in any dtype.
_HEADROOM = 2.0**14
_PLAIN = 1.0, False  # the options: a temperature of 1, and no entropy
Observer = Callable[[Tensor, Tensor], None]


def checked_labels(labels: Tensor, vocab_size: int, ignore_index: int) -> Tensor:
    """The labels, flat and with -1 for the ignored. Raises if one is not in the vocabulary."""
    ignored = labels == ignore_index
    stray = ~ignored & ((labels < 0) | (labels >= vocab_size))
    if is_dynamo_compiling() or labels.is_meta or is_capturing(labels.device):
        torch._assert_async(~stray.any(), "a label is outside the vocabulary")
    elif stray.any():
        raise IndexError(
            f"the label {labels[stray][0]} is outside the vocabulary of {vocab_size} tokens, "
            f"and is not the ignore index {ignore_index}"
        )
    return labels.masked_fill(ignored, -1).flatten()


def losses_of(logits: Tensor, labels: Tensor, temperature: float = 1.0, entropy: bool = False) -> Tensor:
    """`cross_entropy` of logits that others hold too, and may change before the backward reads them."""
    if torch.is_grad_enabled() and logits.requires_grad:
        logits = logits.clone(memory_format=torch.contiguous_format)
    return cross_entropy(logits.reshape(-1, logits.shape[-1]), labels, temperature, entropy)


def token_losses(
    factors: Factors, labels: Tensor, temperature: float = 1.0, entropy: bool = False, observe: Observer | None = None
) -> Tensor:
    """`cross_entropy` of the logits for each of the labels, of which -100 gives zeros.

    `observe` is shown each chunk's detached logits and its labels, once and in order, for a trainer's statistics.
    """
    rows, factors, picked = _labelled(factors, labels, -100)
    if len(_chunks(factors)) == 1:
        found = _of_a_chunk(factors, picked, (temperature, entropy), observe)
    else:
        found = _InChunks.apply(*factors, picked, temperature, entropy, observe)
    return found.new_zeros(labels.numel(), 1 + entropy).index_copy(0, rows, found).view(*labels.shape, 1 + entropy)


def summed_loss(factors: Factors, labels: Tensor, ignore_index: int = -100) -> tuple[Tensor, int]:
    """The sum of `token_losses`, for which no logit is computed twice, and the number of labels in it."""
    rows, factors, labels = _labelled(factors, labels, ignore_index)
    if len(_chunks(factors)) == 1:
        return _of_a_chunk(factors, labels, _PLAIN, None).sum(), len(rows)
    if _needs_gradient(factors):
        return _SumInChunks.apply(*factors, labels), len(rows)
    return _InChunks.apply(*factors, labels, *_PLAIN, None).sum(), len(rows)


def _needs_gradient(factors: Factors) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in factors)


def _may_fuse_the_matmul(factors: Factors, options: tuple[float, bool]) -> bool:
    return factors.low is None and options == _PLAIN and is_offered("linear_cross_entropy", factors.hidden.device)


def _of_a_chunk(factors: Factors, labels: Tensor, options: tuple[float, bool], observe: Observer | None) -> Tensor:
    if not (observe or _needs_gradient(factors)) and _may_fuse_the_matmul(factors, options):
        args = factors.hidden, factors.weight, labels, None, None
        if has_kernel("linear_cross_entropy", args):
            return linear_cross_entropy(*args)
    logits = factors.logits()
    if observe:
        observe(logits.detach(), labels)
    return cross_entropy(logits, labels, *options)


def _with_all_logits(
    tensors: Sequence[Any], labels: Tensor, options: tuple[float, bool], grad_output: Tensor, needs: Sequence[bool]
) -> Gradients:
    """The gradients of the factors under `create_graph=True`. Their graph keeps all the logits, as stock's does."""

    def losses(*factors: Any) -> Tensor:
        return CROSS_ENTROPY.reference(Factors(*factors).logits(), labels, *options)  # type: ignore[no-any-return]

    return differentiable_backward("lm_head", losses, tuple(tensors), needs, grad_output)


def _of_a_chunk_with_gradient(
    factors: Factors, labels: Tensor, options: tuple[float, bool], grad_output: Tensor
) -> tuple[Tensor, Tensor]:
    """The losses, and the gradient of the logits."""
    if _may_fuse_the_matmul(factors, options):
        hidden, weight, *_ = factors
        args = hidden, weight, labels, grad_output, hidden.new_empty(len(hidden), len(weight))
        if has_kernel("linear_cross_entropy", args):
            return linear_cross_entropy(*args), args[-1]
        del args
    logits = factors.logits().requires_grad_()
    with torch.enable_grad():
        losses = cross_entropy(logits, labels, *options)
    return losses.detach(), torch.autograd.grad(losses, logits, grad_output)[0]


def _labelled(factors: Factors, labels: Tensor, ignore_index: int) -> tuple[Tensor, Factors, Tensor]:
    """The labelled rows' numbers, their factors and their labels. The host waits once."""
    hidden = factors.hidden
    if hidden.shape[:-1].numel() != labels.numel():
        raise ValueError(f"the hidden states are {list(hidden.shape)}, but the labels are {list(labels.shape)}")
    labels = labels.to(hidden.device).flatten()
    count = int((checked_labels(labels.cpu(), len(factors.weight), ignore_index) >= 0).sum())
    # Found again on the device, since sending them there would be a second wait.
    rows = (labels == ignore_index).float().sort(stable=True).indices[:count]
    return rows, factors.gathered(rows), labels.index_select(0, rows)


def _chunks(factors: Factors) -> list[slice]:
    """As few as fit the budget, of equal heights in whole tiles. There is one even for no rows."""
    hidden, weight, low, _ = factors
    like_a_chunk = weight.new_empty(2, len(weight)), weight.new_empty(2, dtype=torch.int64), 1.0, False
    each = weight.element_size() if has_kernel("cross_entropy", like_a_chunk) else _REFERENCE_BYTES
    if low is not None and low.dtype != weight.dtype:  # the logits' gradient is widened for the adapters
        each += low.element_size()
    most = max(1, CHUNK_BYTES // (len(weight) * each))
    tile, rows = min(most, _TILE_ROWS), max(1, len(hidden))
    count = -(-rows // (most // tile * tile))
    height = -(-rows // (count * tile)) * tile
    return [slice(first, first + height) for first in range(0, rows, height)]


def _with_gradients(
    factors: Factors,
    labels: Tensor,
    options: tuple[float, bool],
    grad_output: Tensor,
    needs: Sequence[bool],
    *,
    final: bool,
) -> tuple[Tensor, list[Tensor | None]]:
    """The losses, and fp32 gradients of the factors. If `final`, they will not be scaled."""
    gradients = [
        t.new_empty(t.shape, dtype=at_least_float32(t.dtype)) if needed and t is not None else None
        for t, needed in zip(factors, needs, strict=False)
    ]

    def of_a_pair(rows: slice, grad_logits: Tensor, x: Any, weight: Any, grad_x: Any, grad_weight: Any) -> None:
        if grad_x is not None and final:
            grad_x[rows] = project(grad_logits, weight.T)
        elif grad_x is not None:
            add_matmul(grad_x[rows], grad_logits, weight, beta=0)
        if grad_weight is not None:
            add_matmul(grad_weight, grad_logits.T, x[rows], beta=int(rows.start > 0))

    def one_chunk(rows: slice) -> Tensor:
        losses, grad_logits = _of_a_chunk_with_gradient(factors.at(rows), labels[rows], options, grad_output[rows])
        of_a_pair(rows, grad_logits, factors.hidden, factors.weight, *gradients[:2])
        if factors.low is not None:
            of_a_pair(rows, grad_logits.to(factors.low.dtype), factors.low, factors.b, *gradients[2:])
        return losses

    with torch.autocast(labels.device.type, enabled=False), saving_as_it_is():
        return _VF.cat(list(map(one_chunk, _chunks(factors)))), gradients


class _InChunks(torch.autograd.Function):
    """Takes the factors, and then the other arguments of `token_losses`. The backward computes the logits again."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        *tensors, labels, temperature, entropy, observe = args
        ctx.save_for_backward(*tensors, labels)
        factors, ctx.options = Factors(*tensors), (temperature, entropy)
        return _VF.cat([_of_a_chunk(factors.at(r), labels[r], ctx.options, observe) for r in _chunks(factors)])

    @staticmethod
    @sample_by_sample
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, labels = ctx.saved_tensors
        if torch.is_grad_enabled():
            return *_with_all_logits(tensors, labels, ctx.options, grad_output, ctx.needs_input_grad), *[None] * 4
        factors, (temperature, entropy) = Factors(*tensors), ctx.options
        # Trainers mostly just log the entropy. Finding that out takes a host-device sync, which a fused matmul repays.
        if entropy and _may_fuse_the_matmul(factors, (temperature, False)) and not grad_output[:, 1].any():
            entropy, grad_output = False, grad_output[:, :1]
        found = _with_gradients(factors, labels, (temperature, entropy), grad_output, ctx.needs_input_grad, final=True)
        return *found[1], None, None, None, None


class _SumInChunks(torch.autograd.Function):
    """Takes the factors and the labels.

    All rows share one incoming gradient, so the forward can take the rest while it has the logits.
    """

    @staticmethod
    def forward(ctx: Any, *tensors: Any) -> Tensor:
        ctx.save_for_backward(*tensors)
        losses, ctx.gradients = _of_the_sum(tensors, ctx.needs_input_grad)
        return losses.sum()

    @staticmethod
    @sample_by_sample
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        if torch.is_grad_enabled():
            vars(ctx).pop("gradients", None)
            by_row = grad_output.expand(len(tensors[-1]), 1)
            return *_with_all_logits(tensors[:-1], tensors[-1], _PLAIN, by_row, ctx.needs_input_grad), None
        # They are scaled in place and handed over, so a second backward has to take them anew.
        gradients = vars(ctx).pop("gradients", None) or _of_the_sum(tensors, ctx.needs_input_grad)[1]
        return *(t if t is None else t.mul_(grad_output / _HEADROOM) for t in gradients), None


def _of_the_sum(tensors: Sequence[Any], needs: Sequence[bool]) -> tuple[Tensor, list[Tensor | None]]:
    factors, labels = Factors(*tensors[:-1]), tensors[-1]
    grad_output = labels.new_full((len(labels), 1), _HEADROOM, dtype=at_least_float32(factors.hidden.dtype))
    return _with_gradients(factors, labels, _PLAIN, grad_output, needs, final=False)
