"""The attention ops in float64 with one dense mask, which autograd can differentiate any number of times."""

import torch

from accel._registry._op import OPS
from helpers import FUNCTIONS, assert_close


def _attend(q, k, v, visible, scale):
    k, v = (t.repeat_interleave(q.shape[-3] // t.shape[-3], -3) for t in (k, v))
    return (q @ k.mT * scale).masked_fill(~visible, -torch.inf).softmax(-1) @ v


def _visible(queries, keys, causal):
    return torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries if causal else keys)


def _within_each(q, k, v, q_lengths, k_lengths, scale, causal):
    visible = torch.block_diag(*(_visible(*sizes, causal) for sizes in zip(q_lengths, k_lengths, strict=True)))
    return _attend(*(t.transpose(0, 1) for t in (q, k, v)), visible, scale).transpose(0, 1)


def plainly(name, q, k, v, *rest):
    q, k, v = (t.cpu().double() for t in (q, k, v))
    if name == "attention":
        mask, scale, causal = rest
        return _attend(q, k, v, _visible(q.shape[2], k.shape[2], causal) if mask is None else mask.cpu(), scale)
    if name == "varlen_attention":
        _, lengths, scale, causal = rest
        return _within_each(q, k, v, lengths, lengths, scale, causal)
    return _within_each(q, k, v, *rest[2:], True)


def two_derivatives(run, args):
    """Of a loss whose own gradient depends on the result, for those of q, k and v that need them."""
    leaves = [t for t in args[:3] if t.requires_grad]
    first = torch.autograd.grad(run(*args).float().pow(3).sum(), leaves, create_graph=True)
    return *first, *torch.autograd.grad(sum(t.float().pow(2).sum() for t in first), leaves)


def assert_second_derivative_is_right(name, args, tolerance, run=None, frozen=()):
    args = [arg.detach() if i in frozen else arg for i, arg in enumerate(OPS[name].needing_gradients(args))]
    expected = two_derivatives(lambda *args: plainly(name, *args), args)
    assert_close(two_derivatives(run or FUNCTIONS[name], args), expected, tolerance)
