"""The forms of decode attention and its shared prefixes, against attention written out for each token."""

import pytest
import torch

from accel._dispatch._accuracy import maker
from accel._registry._op import OPS
from helpers import assert_close, with_own_buffers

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
