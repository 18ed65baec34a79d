"""What the programs of shared prefixes and of several tokens read, in Triton's interpreter."""

import pytest
import torch
from decode_inputs import step, with_prefixes

from accel._dispatch._accuracy import compare
from accel._registry._op import OPS

pytestmark = pytest.mark.rig("triton")


def attend(*args):
    from accel.backends.cuda.decode_attention import SHARED_KERNEL

    return SHARED_KERNEL.forward(*args)


def test_a_prefix_is_read_once_for_its_group_and_not_at_all_for_none(monkeypatch):
    from rigs import triton_interpreter

    def counting(pointers, mask, access):
        addresses = checked(pointers, mask, access)
        index = (torch.from_numpy(addresses.astype("int64")) - keys.data_ptr()) // keys.itemsize
        reads.view(-1).add_(index[(index >= 0) & (index < keys.numel())].bincount(minlength=keys.numel()))
        return addresses

    args = with_prefixes(step([3] * 9, 16, kv_heads=1, heads_per_key=8), [8, 0, 1], [150, 99, 70])
    keys, checked = args["prefix_keys"], triton_interpreter.active_addresses
    reads, expected = torch.zeros(2, *keys.shape, dtype=torch.int64)
    monkeypatch.setattr(triton_interpreter, "active_addresses", counting)
    attend(*args.values())
    expected[0, :, :150] = expected[2, :, :70] = 1
    assert torch.equal(reads, expected)


def test_more_queries_and_tokens_than_a_tile_holds():
    args = with_prefixes(step([70, 0], 96, tokens=17, kv_heads=1, heads_per_key=4), [2], [40])
    compare(OPS["shared_decode_attention"], attend, tuple(args.values()), backward=False)


def test_the_new_tokens_are_not_read_from_the_cache():
    """Another program may not have written them yet."""
    args = with_prefixes(step([70], 128, tokens=3, kv_heads=1), [1], [9])
    expected = attend(*args.values())
    args["key_cache"][:, :, 70:] = args["value_cache"][:, :, 70:] = torch.nan
    assert torch.equal(attend(*args.values()), expected)


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("position", [-(2**40), 15]),
        ("prefix_lengths", [-1, 2**40]),
        ("group_bounds", [-5, 1, 2**40]),
        ("group_bounds", [2, 1, 0]),
    ],
    ids=str,
)
def test_wrong_lengths_stay_inside_the_tensors(name, wrong):
    """The interpreter refuses any other address."""
    args = with_prefixes(step([5, 9], 16, tokens=2, kv_heads=1), [1, 1], [30, 9]) | {name: torch.tensor(wrong)}
    assert attend(*args.values()).shape == args["q"].shape
