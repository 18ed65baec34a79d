"""The forms of decode attention and its shared prefixes, against attention written out for each token."""

import pytest
import torch
from decode_inputs import steps
from hypothesis import Phase, given, settings

import accel
from accel._dispatch._accuracy import compare, maker
from accel._registry._op import OPS
from helpers import (
    FUNCTIONS,
    assert_close,
    fallbacks,
    kernel_calls,
    on_demand,
    require_kernels,
    served,
    slow_in_triton,
    with_own_buffers,
)

PLAIN, SHARED = OPS["decode_attention"], OPS["shared_decode_attention"]
each_op = pytest.mark.parametrize("op", [PLAIN, SHARED], ids=lambda op: op.name)


def token_by_token(q, k, v, key_cache, value_cache, mask, starts, position, *rest):
    *prefix, scale = rest
    out = torch.empty(q.shape, dtype=q.dtype)
    for row, first in enumerate(position.expand(len(q)).tolist()):
        for token, query in enumerate(q[row].view(-1, *q.shape[-2:])):
            end, seen = first + token + 1, []
            for which, (cache, new) in enumerate([(key_cache, k), (value_cache, v)]):
                cache[row, :, end - 1] = new[row].view(-1, *k.shape[-2:])[token]
                parts = [cache[row, :, :end][:, ~mask[row, :end]]]
                if prefix:
                    group = int((prefix[4] <= row).nonzero().max())
                    parts.insert(0, prefix[which][group][:, ~prefix[2][row]])
                seen.append(torch.cat(parts, 1).repeat_interleave(q.shape[-2] // k.shape[-2], 0))
            weights = (query[:, None] @ seen[0].mT * scale).softmax(-1)
            out[row].view(-1, *query.shape)[token] = (weights @ seen[1])[:, 0]
    return out


@each_op
def test_the_reference(op):
    for args in op.samples(maker("cpu", torch.float64)).values():
        assert_close(with_own_buffers(op, op.reference)(*args), with_own_buffers(op, token_by_token)(*args), 1e-12)


@each_op
def test_the_reference_reads_no_value_on_the_host(op):
    for args in op.samples(maker("meta", torch.float32)).values():
        assert op.reference(*args).shape == args[0].shape


@each_op
@pytest.mark.parametrize("long", [False, True])
def test_a_probe_has_the_traits_that_it_is_for(op, long):
    for form in [(by_row, tokens) for by_row in (False, True) for tokens in (0, 1, 3)]:
        args = op.probe(maker("cpu", torch.float64), 16, 2, long, *form)
        op.validate(*args)
        assert op.traits(*args) == (2, long, *form)
        assert_close(with_own_buffers(op, op.reference)(*args), with_own_buffers(op, token_by_token)(*args), 1e-12)


@each_op
@pytest.mark.parametrize("examples", [4, on_demand(40)])
@slow_in_triton
def test_any_form_groups_and_lengths(target, op, examples):
    require_kernels(op, target.device)

    @settings(max_examples=examples, phases=[Phase.generate], deadline=None)
    @given(steps(shared=op is SHARED))
    def check(step):
        args = tuple(arg.to(target.device) if isinstance(arg, torch.Tensor) else arg for arg in step.values())
        with served(op, target.backend, target.device, times=1):
            compare(op, FUNCTIONS[op.name], args, backward=False)

    check()


def at_one_position(q, k, v, key_cache, value_cache, mask, starts, position, scale):
    return PLAIN.reference(q, k, v, key_cache, value_cache, mask, starts, position[:1], scale)


def without_an_axis_of_tokens(q, k, v, *rest):
    rows, heads, head_dim = q.shape
    return PLAIN.reference(q, k, v, *rest).view(rows, heads, head_dim)


def without_a_causal_mask(q, k, v, key_cache, value_cache, mask, *rest):
    out = PLAIN.reference(q, k, v, key_cache, value_cache, mask, *rest)
    if q.dim() == 3 or q.shape[1] == 1:
        return out
    visible = ~mask[:, None, None]
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(q.transpose(1, 2), key_cache, value_cache, visible, scale=rest[-1], enable_gqa=True).transpose(1, 2)


@pytest.mark.parametrize(
    ("forward", "known", "unknown"),
    [
        (at_one_position, "left-padded rows", "a position for each row"),
        (without_an_axis_of_tokens, "left-padded rows", "an axis of one token"),
        (without_a_causal_mask, "an axis of one token", "several tokens"),
    ],
)
def test_a_kernel_that_passed_with_one_form_is_not_trusted_with_another(add_plugin, forward, known, unknown):
    add_plugin(accel.Backend("new", "cpu", lambda: [accel.Kernel(PLAIN.name, forward)]))
    samples = PLAIN.samples(maker("cpu", torch.float32))
    for name, count in [(known, 1), (unknown, 0)]:
        with kernel_calls("new") as calls:
            compare(PLAIN, FUNCTIONS[PLAIN.name], samples[name], backward=False)
        assert calls.total() == count
    assert fallbacks() == {("failed", "the new kernel")}
