"""Each rank encodes its own frames, and the group gets one process's loss and gradients."""

import itertools

import family_models
import pytest
import torch
from family_models import OMNI
from hypothesis import given
from hypothesis import strategies as st
from ranks import jobs
from ranks.jobs import SharedSequence
from ranks.samples import skip_if_stock_fails

from accel.parallel import share_vision
from accel.parallel._shares import divide, patches, rows
from helpers import assert_close

BOTH = ("image image image video",)
# The patches of images and of video that each rank is left with.
SPLIT = [{"pixel_values": 24, "pixel_values_videos": 8}, {"pixel_values": 12, "pixel_values_videos": 16}]
ONE_IMAGE = [{"pixel_values": 0}, {"pixel_values": 24}]


def case(name, job, how, shares, on_demand=True):
    return pytest.param(job, how, shares, id=f"{name}, {how}", marks=[pytest.mark.on_demand] * on_demand)


@pytest.mark.parametrize(
    ("job", "how", "shares"),
    [
        case("images and video", SharedSequence(BOTH), "fsdp", SPLIT, on_demand=False),
        case("images and video", SharedSequence(BOTH), "ddp", SPLIT),
        case("images and video", SharedSequence(BOTH), "fsdp, small units", SPLIT),
        case("one image", SharedSequence(("image",)), "ddp", ONE_IMAGE, on_demand=False),
        case("one image", SharedSequence(("image",)), "fsdp", ONE_IMAGE),
        case("a call for each kind", SharedSequence(BOTH, patches={}), "fsdp", SPLIT),
        case("text", SharedSequence(("text",)), "ddp", [{}, {}]),
        case("frozen tower", SharedSequence(BOTH, trained="language_model"), "fsdp", SPLIT),
        case("checkpointing", SharedSequence(("image",), checkpointing=False), "fsdp", ONE_IMAGE),
        case("Omni", SharedSequence(("image audio",), OMNI), "fsdp", ONE_IMAGE),
        case("Omni with video", SharedSequence(BOTH, OMNI), "ddp", SPLIT),
    ],
)
def test_the_group_gets_one_process_s_gradients(ranks, job, how, shares):
    skip_if_stock_fails(job.model_type, *job.contents)
    first, second = ranks.run(jobs.train, job, how)
    expected = jobs.in_one_process(job)
    assert [first.patches, second.patches] == shares
    assert_close(torch.stack([first.loss, second.loss]), expected.losses)
    for rank in (first, second):
        assert_close(rank.gradients, expected.gradients, 1e-4)
        assert rank.without_gradient == []
    assert [name for name, _ in first.backward] == [name for name, _ in second.backward]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("other pixels", "the same images and videos on every rank, but ranks 0 and 1 differ"),
        ("text on one rank", "the same images and videos on every rank"),
        ("too few patches", "pixel_values has 31 patches, but image_grid_thw counts 32"),
        ("the whole batch", "the batch that share_vision yields"),
        ("nested", "already within share_vision"),
    ],
)
def test_a_mistake_raises_on_every_rank(ranks, mistake, message):
    for error, hooks_left in ranks.run(jobs.misuse_share_vision, mistake):
        assert message in error
        assert hooks_left == 0


def test_it_names_what_is_missing():
    with pytest.raises(TypeError, match="Linear holds neither"), share_vision(torch.nn.Linear(1, 1), {}):
        pass
    with pytest.raises(RuntimeError, match="needs a process group"), share_vision(family_models.build("qwen3_vl"), {}):
        pass


_sides = st.integers(1, 20).map(lambda side: 2 * side)


@given(st.lists(st.tuples(st.integers(1, 9), _sides, _sides), min_size=1, max_size=6), st.integers(1, 16))
def test_shares_are_whole_frames_in_order_and_even(grids, size):
    def frames(grids):
        return [(height, width) for count, height, width in grids for _ in range(count)]

    shares = divide(grids, size)
    assert frames(itertools.chain(*shares)) == frames(grids)
    edges = [rows(shares, rank) for rank in range(size)]
    assert [0, *(edge.stop for edge in edges)] == [*(edge.start for edge in edges), patches(grids)]
    assert max(map(patches, shares)) <= patches(grids) / size + max(height * width for _, height, width in grids)


def test_a_second_derivative(ranks):
    first, second = ranks.run(jobs.second_derivative, True)
    assert_close((first + second) / 2, jobs.second_derivative(False), 1e-4)
