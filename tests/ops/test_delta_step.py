"""What a delta net's step promises about its slots. test_numerics.py compares each kernel with the reference."""

import pytest
import torch

from accel._dispatch._accuracy import maker
from accel._registry._op import OPS
from helpers import FUNCTIONS, assert_close, can_serve, kernel_calls

each_op = pytest.mark.parametrize("name", ["conv_step", "delta_rule_step"])


def drafted(name, device, dtype=torch.float32):
    """The arguments that have tokens, the weights, the states, and `last`."""
    sample = "drafted tokens" if name == "conv_step" else "states in the dtype of the model"
    *inputs, states, last = OPS[name].samples(maker(device, dtype))[sample]
    return [t for t in inputs if t.dim() > 2], [t for t in inputs if t.dim() <= 2], states, last


@each_op
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_several_tokens_give_what_single_steps_give_in_place(target, name, dtype):
    by_token, weights, states, last = drafted(name, target.device, dtype)
    tokens, before = by_token[0].shape[1], states.clone()
    own = torch.stack([row[slot] for row, slot in zip(states, last.tolist(), strict=True)])[:, None]
    with kernel_calls(target.backend) as calls:
        out = FUNCTIONS[name](*by_token, *weights, states, last)
        for token in range(tokens):
            single = FUNCTIONS[name](*(t[:, token : token + 1] for t in by_token), *weights, own, None)
            assert_close((out[:, token], states[:, token]), (single[:, 0], own[:, 0]), 1e-5)
    assert torch.equal(states[:, tokens:], before[:, tokens:])
    assert calls[name] == (1 + tokens) * can_serve(name, target.device)


@each_op
@pytest.mark.parametrize("slot", [-1, 8])
def test_the_cpu_refuses_a_slot_that_is_not_there(name, slot):
    by_token, weights, states, last = drafted(name, "cpu")
    with pytest.raises(IndexError):
        FUNCTIONS[name](*by_token, *weights, states, torch.full_like(last, slot))
