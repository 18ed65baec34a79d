"""A frozen vision encoder's features under DeepSpeed. ZeRO-2 reuses them on each rank, and ZeRO-3 falls back."""

import functools
import importlib.util
from dataclasses import replace

import pytest
from zero import jobs, reuse_jobs
from zero.jobs import Job

from helpers import assert_close

pytestmark = [
    pytest.mark.on_demand,
    pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="DeepSpeed is not installed"),
]
each_stage = pytest.mark.parametrize("stage", [2, 3], ids="ZeRO-{}".format)
# In the second step only rank 1 hits, and in the third only rank 0.
PLAIN = Job(options=("reuse",), frozen="visual", contents=("group", "padded", "padded", "full"))
MIXED = replace(PLAIN, options=("reuse", "mixed_batches"), contents=("group", "full text", "full text", "group"))
LORA = {"lora": r".*layers\..*_proj"}  # with `enable_input_require_grads`
CASES = {  # with the images that ZeRO-2 encodes, by rank and step
    "plain": (PLAIN, {}, [[1, 2, 0], [2, 0, 1]]),
    "mixed batches": (MIXED, {}, [[1, 1, 0], [1, 0, 1]]),
    "checkpointing": (replace(PLAIN, reentrant=False, **LORA), {}, [[1, 2, 0], [2, 0, 1]]),
    "reentrant, mixed": (replace(MIXED, reentrant=True, **LORA), {}, [[1, 1, 0], [1, 0, 1]]),
    "no budget": (replace(PLAIN, **LORA), {"event": "no budget"}, [[1, 2, 0], [2, 0, 2]]),
    "a hook": (replace(PLAIN, **LORA), {"event": "a hook"}, [[1, 2, 0], [2, 0, 1]]),
    "share_vision": (replace(PLAIN, contents=("full",), **LORA), {"shares_vision": True}, [[1, 0, 0], [1, 0, 0]]),
}


@functools.cache
def under_ddp(ranks, job, event):
    return ranks.run(reuse_jobs.train, job, event)[0]


@each_stage
@pytest.mark.parametrize("case", CASES)
def test_training(ranks, stage, case):
    job, settings, encoded = CASES[case]
    expected = under_ddp(ranks, job.under_ddp(), settings.get("event"))
    first, second = found = ranks.run(reuse_jobs.train, replace(job, stage=stage), **settings)
    assert first.order == second.order
    for rank in found:
        assert_close(rank.losses, expected.losses, 1e-4)
        assert_close(rank.updates, expected.updates, 2e-3)
    if stage == 2:
        assert [rank.encoded for rank in found] == encoded
    else:
        assert not any(rank.hits for rank in found)
        assert {cause for name, cause, _ in first.fallbacks if name == "reuse"} == {"sharded"}


@each_stage
def test_generate(ranks, stage):
    job = replace(PLAIN, stage=stage)
    stock, found = (ranks.run(jobs.generate, each) for each in (replace(job, options=None), job))
    for rank, expected in zip(found, stock, strict=True):
        assert rank.tokens.equal(expected.tokens)
        assert_close(rank.logits, expected.logits, 1e-3)
