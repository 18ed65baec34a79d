"""Split keys, in Triton's interpreter."""

from unittest import mock

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from accel._dispatch._accuracy import compare, maker, relative_error
from accel._registry._op import OPS
from helpers import FUNCTIONS, assert_close, fallbacks, kernel_calls, on_demand, served, with_own_buffers

pytestmark = pytest.mark.rig("triton")
OP = OPS["decode_attention"]
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def step(starts, position, capacity, *, kv_heads=1, group=4, head_dim=32, dtypes=(BF16,) * 3):
    make, rows, starts = maker("cpu", FP32), len(starts), torch.tensor(starts)
    heads = kv_heads * group, kv_heads, kv_heads
    q, k, v = (make(rows, n, head_dim).to(t) for n, t in zip(heads, dtypes, strict=True))
    caches = (make(rows, kv_heads, capacity, head_dim).to(t.dtype) for t in (k, v))
    mask = (torch.arange(capacity) < starts[:, None]) | (torch.arange(capacity) > position)
    return q, k, v, *caches, mask, starts, torch.tensor([position]), head_dim**-0.5


def in_splits(splits):
    """The kernel, with a plan of its own."""
    from accel.backends.cuda import decode_attention

    def run(*args):
        with mock.patch.object(decode_attention, "_count_splits", return_value=splits):
            return decode_attention.KERNEL.forward.bind(args)(*args)

    return run


def assert_only_weights_and_result_are_rounded(args, splits):
    """Stock is no yardstick for so few numbers: with wide caches, its own rounding may cancel that of the keys."""
    dtype = args[0].dtype
    truth = OP.reference(*(t.to(dtype).double() for t in args[:5]), *args[5:])
    out, *caches = with_own_buffers(OP, in_splits(splits))(*args)
    assert relative_error(out, truth) <= torch.finfo(dtype).eps / 2 + 1e-6
    assert_close(caches, with_own_buffers(OP, OP.reference)(*args)[1:], 0)


@st.composite
def steps(draw):
    capacity = draw(st.sampled_from([320, 64, 70, 192]))
    position = capacity - 1 - draw(st.integers(0, capacity - 1))
    args = step(
        draw(st.lists(st.integers(0, position), min_size=1, max_size=3)),
        position,
        capacity,
        kv_heads=draw(st.integers(1, 2)),
        group=draw(st.sampled_from([4, 1, 7, 19])),
        head_dim=draw(st.sampled_from([32, 8, 72, 256])),
        dtypes=draw(st.sampled_from([(BF16,) * 3, (FP16,) * 3, (FP32,) * 3, (BF16, FP32, BF16), (FP16, FP32, FP32)])),
    )
    for hidden, start in zip(args[5], args[6].tolist(), strict=True):
        places = st.integers(start, position)
        for first, last in draw(st.lists(st.tuples(places, places).map(sorted), max_size=2)):
            hidden[first : last + 1] = True
        hidden[draw(places)] = False
    return args


@pytest.mark.parametrize("examples", [12, on_demand(150)])
def test_any_starts_holes_position_and_splits(examples):
    @settings(max_examples=examples, phases=[Phase.generate])
    @given(steps(), st.sampled_from([3, 1, 2, 5]))
    def check(args, splits):
        assert_only_weights_and_result_are_rounded(args, splits)

    check()


@pytest.mark.parametrize("splits", [1, 4])
@pytest.mark.parametrize("hidden", [slice(0, 130), slice(60, 200), slice(1, 256)], ids=["first", "middle", "last"])
def test_whole_splits_may_be_hidden(hidden, splits):
    args = step([0], 255, 256)
    args[5][:, hidden] = True
    compare(OP, in_splits(splits), args, backward=False)


@pytest.mark.parametrize("splits", [1, 3])
def test_only_keys_from_the_start_to_the_new_one_are_read(splits):
    """Nor is the new one read from the cache, where another program may not have written it yet."""
    args = step([0, 70], 150, 256, group=19)
    expected = in_splits(splits)(*args)
    for cache in args[3:5]:
        cache[1, :, :70] = cache[:, :, 150:] = torch.nan
    args[5].fill_(False)
    assert torch.equal(in_splits(splits)(*args), expected)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("splits", [1, 3])
def test_the_weights_are_rounded_as_in_sdpas_fused_kernels(dtype, splits):
    """Within one tile of keys, where it makes no difference how a kernel steps through them."""
    q, _, _, keys, values, *_, scale = args = step([5], 60, 192, kv_heads=2, group=16, dtypes=(dtype,) * 3)
    out = in_splits(splits)(*args)
    scores = q.float().unflatten(1, (2, 16)) @ keys[:, :, 5:61].float().mT * scale
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    expected = weights.to(dtype).float() @ values[:, :, 5:61].float() / weights.sum(-1, keepdim=True)
    assert (out != expected.flatten(1, 2).to(dtype)).float().mean() < 0.02, "about 0.4 with weights in fp32"


def test_scores_far_from_zero():
    q, *rest, _ = step([0], 200, 256, dtypes=(FP32,) * 3)
    for t in (rest[0], rest[2]):
        t.add_(10)
    for sign in (1, -1):  # exp overflows for every key, or is zero
        args = sign * q.abs(), *rest, 1.0
        assert relative_error(in_splits(4)(*args), OP.reference(*args)) < 1e-4


@pytest.mark.parametrize(("start", "position"), [(-5, 64), (80, 10), (0, -1)])
def test_wrong_lengths_stay_inside_the_caches(start, position):
    """The interpreter refuses any other address."""
    args = step([start], position, 64)
    args[5].fill_(False)
    assert in_splits(2)(*args).isfinite().all()


def test_offsets_beyond_32_bits():
    q, k, v, *small, mask, starts, position, scale = args = step([0, 3, 5], 40, 64, head_dim=256)
    capacity = 2**22  # the last row's cache begins at element 2**31. Only the pages that are used take memory.
    large = [torch.empty(3, 1, capacity, 256, dtype=BF16) for _ in small]
    for cache, source in zip(large, small, strict=True):
        cache[:, :, :64] = source
    long_mask = torch.nn.functional.pad(mask, (0, capacity - 64), value=True)
    assert torch.equal(in_splits(2)(q, k, v, *large, long_mask, starts, position, scale), in_splits(2)(*args))
    assert all(torch.equal(cache[:, :, :64], source) for cache, source in zip(large, small, strict=True))


@pytest.mark.parametrize(("rows", "capacity", "count"), [(1, 128, 2), (1, 64, 1), on_demand(133, 128, 1)])
def test_one_split_needs_no_join(rows, capacity, count):
    from rigs.triton_interpreter import launches

    FUNCTIONS[OP.name](*step([0], 0, 64))  # the first-use check launches too
    launches.clear()
    with served(OP, "cuda", times=1):
        FUNCTIONS[OP.name](*step([0] * rows, 0, capacity))
    assert launches.total() == count


def test_heads_too_wide_fall_back():
    with kernel_calls("cuda") as calls:
        compare(OP, FUNCTIONS[OP.name], step([0], 9, 64, head_dim=264), backward=False)
    assert not calls
    assert fallbacks(OP.name) == {("unsupported", "the cuda kernel")}
