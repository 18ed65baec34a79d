"""A hit on one rank and a miss on the other: nothing hangs, and the losses and gradients are stock's."""

import pytest
from ranks import reuse_jobs
from ranks.launcher import Ranks
from ranks.reuse_jobs import ONE_HAS_NONE, SHARED, Job

from helpers import assert_close
from shared_batches import from_release_5

BY_BLOCK = "FSDP2 by block"
WHOLE = ["DDP", "FSDP2", "FSDP2, whole encoder", "FSDP1, whole encoder"]
SHARDED = [BY_BLOCK, f"{BY_BLOCK}, small units"]
FALLING_BACK = ["FSDP1 by block", "FSDP1"]
ENCODED = [[1, 0, 1], [1, 1, 0]]  # by rank and step
OTHER_RANK = {("sharded", "another rank")}
CASES = {  # with what is encoded
    "plain": ({}, ENCODED),
    "mixed batches": ({"images": ONE_HAS_NONE}, ENCODED),
    "input gradients": ({"input_gradients": True}, ENCODED),
    "checkpointing": ({"input_gradients": True, "reentrant": False}, ENCODED),
    "reentrant, mixed": ({"input_gradients": True, "reentrant": True, "images": ONE_HAS_NONE}, ENCODED),
    "share_vision": ({"input_gradients": True, "images": SHARED}, [[1, 0, 0], [1, 1, 0]]),
    **{
        event: ({"input_gradients": True, "event": event}, [[1, 0, 1], [1, 0, 1]])
        for event in ("no budget", "a hook", "a function mode")
    },
    "a hook, mixed": ({"input_gradients": True, "event": "a hook", "images": ONE_HAS_NONE}, [[1, 0, 1], [1, 0, 0]]),
}
ALWAYS = {("mixed batches", BY_BLOCK), ("a hook", BY_BLOCK), ("checkpointing", "DDP")}


def like_stock(ranks, job, program=reuse_jobs.train, tolerance=1e-4):
    found = ranks.run(program, job)
    for rank in found:
        assert_close(rank.results, rank.stock, tolerance)
    return found


def encoded(found):
    return [rank.encoded for rank in found]


@pytest.mark.parametrize(
    ("case", "how"),
    [
        pytest.param(case, how, marks=[pytest.mark.on_demand] * ((case, how) not in ALWAYS))
        for case in CASES
        for how in (*WHOLE, *SHARDED, *FALLING_BACK)
        if (case, how) != ("reentrant, mixed", "FSDP1")  # on which stock's backward fails
    ],
)
def test_training(ranks, case, how):
    settings, expected = CASES[case]
    first, second = found = like_stock(ranks, Job(how, **settings))
    if how in FALLING_BACK:
        assert all(rank.causes and not rank.hits for rank in found)
        return
    assert encoded(found) == expected
    assert bool(second.causes) == ("event" in settings)
    assert first.causes == (OTHER_RANK if "event" in settings and how in SHARDED else set())


def test_a_write_to_one_ranks_shard_makes_both_miss(ranks):
    assert encoded(like_stock(ranks, Job(BY_BLOCK, event="a write"))) == [[1, 1, 1], [1, 1, 0]]


@pytest.mark.on_demand
@pytest.mark.parametrize("setting", ["bf16", "offloaded", "left gathered", "prefetching", "checkpoint wrappers"])
@pytest.mark.parametrize("event", [None, "a write"])
def test_fsdp2s_settings(ranks, setting, event):
    job = Job(f"{BY_BLOCK}, {setting}", input_gradients=True, event=event)
    found = like_stock(ranks, job, tolerance=5e-2 if setting == "bf16" else 1e-4)
    assert encoded(found) == ([[1, 1, 1], [1, 1, 0]] if event else ENCODED)
    assert not any(rank.causes for rank in found)


@pytest.mark.on_demand
@pytest.mark.parametrize("model_type", ["qwen3_vl_moe", "qwen3_5", "qwen2_5_vl", "qwen2_vl"])
def test_other_families(ranks, model_type):
    assert encoded(like_stock(ranks, Job(BY_BLOCK, model_type=model_type))) == ENCODED


@pytest.mark.on_demand
def test_replicas_of_hsdp_decide_apart(tmp_path):
    four = Ranks(4, tmp_path)
    try:
        refusing = like_stock(four, Job(f"{BY_BLOCK}, HSDP", input_gradients=True, event="a hook"))
        writing = like_stock(four, Job(f"{BY_BLOCK}, HSDP", event="a write"))
    finally:
        four.stop()
    assert encoded(refusing) == [[1, 0, 1], [1, 0, 1], *ENCODED]
    assert encoded(writing) == [[1, 1, 1], [1, 1, 0], *ENCODED]


@pytest.mark.on_demand
def test_weights_that_are_sharded_in_one_call_and_gathered_in_the_next(ranks):
    job = Job(f"{BY_BLOCK}, left gathered", scores_first=True)
    assert encoded(like_stock(ranks, job)) == [[2, 0, 2], [2, 2, 0]]


@from_release_5
@pytest.mark.on_demand
def test_a_backward_through_weights_that_were_left_gathered(ranks):
    job = Job(f"{BY_BLOCK}, left gathered", scores_first=True, input_gradients=True, event="no budget")
    assert all(("sharded", "the backward") in rank.causes for rank in like_stock(ranks, job))


@pytest.mark.on_demand
def test_no_collective_where_stock_has_none(ranks):
    found = like_stock(ranks, Job(f"{BY_BLOCK}, left gathered"), reuse_jobs.score_unequally_often)
    assert encoded(found) == [[1, 1, 1], [1]]
    assert found[0].hits == 1


@pytest.mark.on_demand
def test_one_small_collective_is_added(ranks):
    stock, reusing = (ranks.run(reuse_jobs.collectives_of_a_step, Job(BY_BLOCK), reuse) for reuse in (False, True))
    assert reusing[0] == reusing[1]
    assert [each for each in reusing[0] if each[0] != "c10d::allgather_"] == stock[0]
    assert len(reusing[0]) == len(stock[0]) + 1


@pytest.mark.on_demand
def test_a_unit_of_several_modules_falls_back(ranks):
    for rank in like_stock(ranks, Job(f"{BY_BLOCK}, grouped")):
        assert rank.causes == {("sharded", "a unit of the vision encoder")}


@pytest.mark.parametrize("how", ["FSDP1, flat", pytest.param(BY_BLOCK, marks=pytest.mark.on_demand)])
def test_an_encoder_that_is_trained_gets_its_gradients(ranks, how):
    """With flat parameters, FSDP1 leaves the encoder none of its own."""
    for rank in like_stock(ranks, Job(how, frozen=False)):
        assert rank.causes == {("unsupported", "the vision encoder")}


@pytest.mark.on_demand
@pytest.mark.parametrize("event", [None, "a hook", "no budget"])
@pytest.mark.parametrize("how", ["DDP", "FSDP2", "FSDP2, whole encoder", *SHARDED])
def test_generate(ranks, how, event):
    first, _ = like_stock(ranks, Job(how, event=event), reuse_jobs.generate)
    assert first.hits
