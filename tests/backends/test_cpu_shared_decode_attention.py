"""What the CPU's decode attention promises of shared prefixes and several tokens, beyond the right numbers."""

from functools import partial

import pytest
import torch
from decode_inputs import step, with_prefixes

import accel
from helpers import FUNCTIONS, kernel_calls

NAME = "shared_decode_attention"


def attend(args):
    with kernel_calls("cpu") as calls:
        out = FUNCTIONS[NAME](*args.values())
    assert calls == {NAME: 1}
    return out


def test_a_row_depends_neither_on_the_threads_nor_on_its_group(request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    args = with_prefixes(step([300, 0, 255, 9], 320, tokens=5, heads_per_key=3, dtype=torch.float32), [3, 1], [700, 90])
    args["prefix_padding_mask"][0, 100:400] = True
    of_groups = ("prefix_keys", "prefix_values", "prefix_lengths", "largest_group", "scale")
    alone = {name: arg if name in of_groups else arg[:1] for name, arg in args.items()}
    torch.set_num_threads(1)
    expected = attend(args)
    torch.set_num_threads(5)
    assert torch.equal(attend(args), expected)
    assert torch.equal(attend(alone | {"group_bounds": torch.tensor([0, 1, 1])}), expected[:1])


@pytest.mark.parametrize("length", [40, 256, 300, 512, 1000])
def test_it_rounds_as_a_forward_over_the_whole_row_does(length):
    """SDPA's blocks of keys are counted from the start of the prefix, and not from that of the row's own keys."""
    accel.patch_all(skip="attention")
    args = with_prefixes(step([600] * 3, 604, tokens=4, head_dim=64), [3], [length])
    out = attend(args)
    keys, values = (
        torch.cat([args[prefix][:, :, :length].expand(3, -1, -1, -1), args[own]], 2)
        for prefix, own in [("prefix_keys", "key_cache"), ("prefix_values", "value_cache")]
    )
    visible = torch.ones(1, 1, 4, length + 604, dtype=torch.bool).tril(length + 600)
    full = FUNCTIONS["attention"](args["q"].transpose(1, 2), keys, values, visible, args["scale"], False)
    assert (out != full.transpose(1, 2)).float().mean() < 0.02


def test_nothing_is_read_of_an_empty_group_or_beyond_a_length():
    args = with_prefixes(step([5, 9, 0], 16), [2, 0, 1], [300, 400, 0])
    expected = attend(args)
    for name in ("prefix_keys", "prefix_values"):
        args[name][0, :, 300:] = args[name][1:] = torch.nan
    assert torch.equal(attend(args), expected)


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("position", [0, 14, 0]),
        ("position", [0, 0, -1]),
        ("prefix_lengths", [-1, 9]),
        ("prefix_lengths", [9, 2**62]),
        ("group_bounds", [1, 2, 3]),
        ("group_bounds", [0, 4, 3]),
        ("group_bounds", [0, 2, 2]),
    ],
    ids=str,
)
def test_a_wrong_length_raises_and_writes_nothing(name, wrong):
    args = with_prefixes(step([5, 9, 0], 16, tokens=3), [2, 1], [30, 9]) | {name: torch.tensor(wrong)}
    before = args["key_cache"].clone(), args["value_cache"].clone()
    with pytest.raises(IndexError):
        attend(args)
    torch.testing.assert_close((args["key_cache"], args["value_cache"]), before, atol=0, rtol=0)
