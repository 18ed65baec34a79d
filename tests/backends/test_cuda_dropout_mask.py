"""The Philox kernel, against PyTorch's own dropout on `cuda:0`."""

import dataclasses
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from accel._dispatch import _select
from accel.ops._dropout_mask import dropout_mask
from helpers import fallbacks, on_demand

pytestmark = pytest.mark.rig("cuda")
GPU = torch.device("cuda", 0)


@pytest.fixture
def module(monkeypatch):
    """With no kernel checked yet."""
    from accel.backends.cuda import dropout_mask

    monkeypatch.setattr(_select, "candidates", {})
    return dropout_mask


def philox_kernel():
    return _select.candidates["dropout_mask", GPU, "cuda"][0]


def blank(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device=GPU)


def by_stock(x, p, in_float32):
    return functional.dropout(torch.ones_like(x, dtype=torch.float32 if in_float32 else None), p) != 0


def assert_draws_like_stock(draw, calls, seed=0, offset=0):
    """The masks, and the generator's offset after each."""

    def results(draw):
        generator = torch.cuda.default_generators[0]
        generator.manual_seed(seed).set_offset(offset)
        return [(draw(*call), generator.get_offset()) for call in calls]

    torch.testing.assert_close(results(draw), results(by_stock), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("rounds", "more", "seed", "offset"),
    [
        (0, 4, 1, 4),
        (0, 260, 0, 0),  # a grid of two blocks
        on_demand(1, 0, 42, 8),
        (1, 4, 2**64 - 1, 2**34 - 4),  # the counter's low word overflows on the way
    ],
)
def test_masks_and_offsets_are_pytorchs(module, rounds, more, seed, offset):
    call = blank(2, (rounds * 4 * module.philox_of(GPU).threads + more) // 2), 0.05, True
    assert_draws_like_stock(module.dropout_mask_by_philox.bind(call), [call] * (1 if rounds else 2), seed, offset)


def test_the_first_use_check_leaves_no_trace(module):
    assert_draws_like_stock(dropout_mask, [(blank(rows, 64), 0.5, True) for rows in (3, 100)], seed=2**63 + 7)
    assert (philox_kernel().calls, len(philox_kernel().passed)) == (2, 2)


def test_another_grid_is_caught_at_the_first_size_that_it_would_change(module, monkeypatch):
    smaller = dataclasses.replace(module.philox_of(GPU), threads=1024)  # whose one round is 64 rows
    monkeypatch.setattr(module, "philox_of", lambda device: smaller)
    dropout_mask(blank(64, 64), 0.1, True)
    assert (philox_kernel().calls, philox_kernel().failure) == (1, None)
    assert_draws_like_stock(dropout_mask, [(blank(65, 64), 0.1, True)])
    assert "differ from those that PyTorch draws" in philox_kernel().failure


@pytest.mark.parametrize(("width", "in_float32"), [(34, True), (32, False)], ids=["an odd count", "16 bits"])
def test_pytorch_draws_what_the_kernel_cannot(module, width, in_float32):
    assert_draws_like_stock(dropout_mask, [(blank(7, width), 0.3, in_float32)])
    assert [kernel.calls for kernel in _select.candidates["dropout_mask", GPU, "cuda"]] == [0, 1]
    assert not fallbacks()


def test_each_replay_draws_anew(module):
    call, graph = (blank(7, 32), 0.3, True), torch.cuda.CUDAGraph()
    dropout_mask(*call)
    with torch.cuda.graph(graph):
        mask = dropout_mask(*call)
    assert_draws_like_stock(lambda *_: graph.replay() or mask.clone(), [call] * 2)


@pytest.mark.parametrize("draw", [by_stock, dropout_mask], ids=["PyTorch", "accel"])
def test_another_thread_may_draw_between_any_two_lines(module, draw):
    call, masks = (blank(4, 64), 0.5, True), []
    dropout_mask(*call)  # the first-use check
    torch.manual_seed(0)

    def before_each_line(frame, event, _):
        if frame.f_code.co_name != "dropout_mask_by_philox":
            return None
        masks.append(other.submit(draw, *call))
        wait(masks, timeout=0.2)  # it may have to wait for this thread
        return before_each_line

    with ThreadPoolExecutor(1) as other:
        tracer = sys.gettrace()
        sys.settrace(before_each_line)
        try:
            own = dropout_mask(*call)
        finally:
            sys.settrace(tracer)
    drawn, state = [own, *(each.result() for each in masks)], torch.cuda.get_rng_state()
    assert len(drawn) > 4

    torch.manual_seed(0)
    assert sorted(mask.tolist() for mask in drawn) == sorted(by_stock(*call).tolist() for _ in drawn)
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert not fallbacks()


def test_pytorch_draws_if_its_generator_cannot_reserve_numbers(module, monkeypatch):
    older = dataclasses.replace(module.philox_of(GPU), generator=SimpleNamespace())
    monkeypatch.setattr(module, "philox_of", lambda device: older)
    assert_draws_like_stock(dropout_mask, [(blank(7, 32), 0.3, True)])
    assert [kernel.calls for kernel in _select.candidates["dropout_mask", GPU, "cuda"]] == [0, 1]
    assert fallbacks() == {("unsupported", "the cuda kernel")}
