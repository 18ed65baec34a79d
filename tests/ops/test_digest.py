"""The digests of lists and of rows: what they must notice, and what they must not."""

import random
import struct

import pytest
import torch

import accel
from accel._dispatch._accuracy import maker
from accel.ops import _digest
from accel.ops._digest import DIGEST, digest_each, digest_rows, reference
from accel.ops._digest.keys import keys_for
from accel.ops._digest.layout import BLOCK, PIECE
from accel.ops.layouts import DigestOfSpans
from helpers import fallbacks, kernel_calls, kernels_for, on_demand, run_python, slow_in_triton

HOST = torch.device("cpu")


def random_bytes(*shape, seed=0):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


def by_definition(tensor):
    """In Python's integers."""
    data = bytes(tensor.cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).tolist())
    inner, outer = keys_for(len(data), HOST)

    def dots(data, key):
        words = [word for (word,) in struct.iter_unpack("i", data + bytes(-len(data) % 4))]
        return struct.pack("2Q", *(sum(map(int.__mul__, words, row)) % 2**64 for row in key.tolist()))

    sums = [dots(data[start : start + BLOCK], inner) for start in range(0, len(data), BLOCK)]
    return list(struct.unpack("2q", dots(b"".join(sums), outer[: len(sums)].transpose(0, 1).flatten(1))))


@pytest.mark.cuda_ci
def test_a_list_is_digested_by_the_definition_in_one_call(target):
    memory = random_bytes(PIECE + 2 * BLOCK).to(target.device)
    spans = [(0, 0), (0, 1), (1, 7), (4, 772), (5, 0), (16, BLOCK), (2, BLOCK + 6), (0, PIECE + BLOCK + 16), (9, 0)]
    tensors = [memory[start : start + size] for start, size in spans]
    tensors += [memory[8:72].view(dtype) for dtype in (torch.bfloat16, torch.float32, torch.int64)]
    tensors += [memory[:33] > 99, memory[8:16].view(torch.float32)[1], torch.nn.Parameter(tensors[-2])]
    with kernel_calls(target.backend) as calls:
        digests = digest_each(tensors)
    assert digests.device == memory.device
    assert digests.tolist() == [by_definition(tensor.detach()) for tensor in tensors]
    assert calls["digest"] == len(kernels_for(DIGEST, target.device))
    assert not (calls and fallbacks())


@slow_in_triton
def test_only_the_values_and_their_order_count(target, monkeypatch):
    monkeypatch.setattr(_digest, "_CHUNK", BLOCK + 100)
    x = maker(target.device, torch.bfloat16)(3, 71, 67)
    views = [
        x.transpose(0, 2),
        x.transpose(1, 2),
        x[:, 1:, ::2],
        x[0, 0].expand(90, 67),
        x.flatten()[1::2],
        x[:1, 0, 0],
    ]
    assert digest_each(views).tolist() == [by_definition(view) for view in views]
    for matrix in (x[0].T, x[0, :5, 1:], x.flatten(1)[:, ::2], x.view(-1, 3).T, x[0, 0].expand(2, 67), x[0, :2, :0]):
        assert digest_rows(matrix).tolist() == digest_each(matrix.contiguous().unbind()).tolist()


def test_equal_rows_agree_wherever_they_stand(target):
    order = [3, 0, 3, 1, 2, 0]
    pixels = random_bytes(4, 772)
    digests = digest_rows(pixels[order].to(target.device)[1:])
    assert digests.tolist() == [by_definition(pixels[row]) for row in order[1:]]
    assert digest_rows(pixels[:0].to(target.device)).shape == (0, 2)


def test_the_rarer_dtypes():
    z = torch.complex(*maker("cpu", torch.float32)(2, 5, 3))
    tensors = [z, z.conj(), z.real.to(torch.float8_e4m3fn), z.real.to(torch.float8_e5m2).T, z.real.double()]
    assert digest_each(tensors).tolist() == [by_definition(tensor.resolve_conj()) for tensor in tensors]
    assert digest_each([]).shape == (0, 2)


def changed_copies(x, draw):
    """Of a matrix that holds a zero at its start."""

    def negated(*places):
        copy = x.clone()
        copy.view(-1)[list(places)] *= -1
        return copy

    def swapped(parts):
        order = list(range(len(parts)))
        first, second = draw.sample(order, 2)
        order[first], order[second] = second, first
        return parts[order]

    per_block = BLOCK // x.itemsize
    place = draw.randrange(1, per_block - 8) | 1  # in bf16, that has the top bit of a word
    last = x.clone().view(torch.uint8)
    last[-1, -1] ^= 1 << draw.randrange(8)
    yield from (negated(0), negated(place), -x, last)
    yield from (negated(place, place + step) for step in (1, 2, 4, per_block))
    yield from (swapped(x), swapped(x.view(-1, per_block)), swapped(x.view(-1, 16 // x.itemsize)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("seed", [on_demand(seed, unless=seed == 0) for seed in range(20)])
def test_each_small_change_shows_in_both_sums(target, dtype, seed):
    x = maker("cpu", dtype, seed)(6, BLOCK // 2 // dtype.itemsize)
    x[0, 0] = 0.0
    digests = digest_each([copy.to(target.device) for copy in (x, *changed_copies(x, random.Random(seed)))])
    assert [len(set(column)) for column in digests.T.tolist()] == [len(digests)] * 2


def test_a_digest_does_not_depend_on_the_rest_of_the_list():
    """The long tensor needs a longer key, and is shared among threads."""
    short, long = random_bytes(BLOCK + 1), random_bytes(1030 * BLOCK + 5)
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        together = digest_each([short, long, short])
    finally:
        torch.set_num_threads(threads)
    assert together[0].tolist() == together[2].tolist() == by_definition(short)
    assert torch.equal(together[1:2], DIGEST.reference(long[None], *keys_for(len(long), HOST)))


def test_the_reference_gives_the_same():
    tensors = [random_bytes(size) for size in (0, 5, PIECE + 9)]
    expected = digest_each(tensors)
    accel.patch_all(only="swiglu")
    with kernel_calls("cpu") as calls:
        assert torch.equal(digest_each(tensors), expected)
    assert not calls


def test_a_kernel_that_is_off_by_one_never_gets_a_list(add_plugin):
    from accel.backends.cpu.digest import digest_forward

    def off_by_one(spans, inner, outer, out, pieces):
        digest_forward(spans, inner, outer, out, pieces)
        out ^= 1

    add_plugin(accel.Backend("new", "cpu", lambda: [accel.Kernel("digest", DigestOfSpans(off_by_one))]))
    x = random_bytes(99)
    assert digest_each([x]).tolist() == [by_definition(x)]
    assert fallbacks("digest") == {("failed", "the new kernel")}


def test_what_cannot_be_read_raises():
    freed = torch.ones(64)
    view = freed[8:]
    freed.untyped_storage().resize_(0)
    for other in (view, torch.ones(3, device="meta"), torch.ones(3).to_sparse()):
        with pytest.raises(ValueError, match="digest_each"):
            digest_each([torch.ones(3), other])


@pytest.mark.rig("ascend")
def test_a_device_whose_sums_round_is_refused(monkeypatch):
    from rigs.ascend_device import HOST_KERNELS

    reference.require_exact.cache_clear()
    monkeypatch.setitem(
        HOST_KERNELS, torch.ops.aten.sum.dim_IntList, lambda x, *args, **_: x.double().sum(*args).long()
    )
    with pytest.raises(accel.plugin.Unavailable):
        digest_each([torch.ones(3, device="npu")])


@pytest.mark.rig("cuda")
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_the_host_does_not_wait():
    x = torch.ones(9, 64, device="cuda")
    for mode in ("default", "error"):  # the first use checks the kernel and sends the keys
        torch.cuda.set_sync_debug_mode(mode)
        try:
            digest_each([x, x.T, x[0]]), digest_rows(x)
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.on_demand
def test_each_process_has_its_own_key_and_leaves_the_random_state_alone():
    code = """
        import random, torch
        torch.manual_seed(0), random.seed(0)
        from accel.ops._digest import digest_each
        print(digest_each([torch.ones(3)]).tolist())
        print(torch.rand(1).item(), random.random())
    """
    (first, draws), (second, _) = (run_python(code)[0].splitlines() for _ in range(2))
    assert first != second
    assert draws == f"{torch.rand(1, generator=torch.Generator().manual_seed(0)).item()} {random.Random(0).random()}"


@pytest.mark.on_demand
def test_offsets_beyond_32_bits():
    """Fresh pages are zeros, and take no memory until they are written."""
    x, tail = torch.empty(2**32 + BLOCK + 5, dtype=torch.uint8), random_bytes(1, BLOCK + 5)
    x[:BLOCK], x[2**32 :] = 0, tail[0]
    inner, outer = keys_for(len(x), HOST)
    assert torch.equal(digest_each([x]), DIGEST.reference(tail, inner, outer[2**32 // BLOCK :]))
