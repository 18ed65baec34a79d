"""Fused LoRA gives stock's gradients under DDP and FSDP2."""

import pytest
from ranks import jobs

from helpers import assert_close, on_demand
from lora_models import assert_no_worse

CONTENTS = ("image text", "text image")
FUSED = {"qkv": 2, "gate and up": 2, "gated": 2, "single": 2 + 2}  # in two layers and two blocks of the tower


@pytest.mark.parametrize(
    ("how", "checkpointing"),
    [("ddp", None), ("fsdp", False), on_demand("ddp", False), on_demand("fsdp, resharded", None)],
)
def test_ranks_get_one_process_s_gradients(ranks, how, checkpointing):
    job = jobs.Adapted(CONTENTS, checkpointing=checkpointing)
    expected = jobs.in_one_process(job)
    for rank in ranks.run(jobs.train_adapters, job, how, True):
        assert_close(rank.gradients, expected.gradients, 1e-4)
        assert rank.nodes == FUSED
        assert not rank.loss_fallbacks


@pytest.mark.parametrize("checkpointing", [False, on_demand(None)])
def test_mixed_precision(ranks, checkpointing):
    job = jobs.Adapted(CONTENTS, checkpointing=checkpointing)
    stock, fused = (ranks.run(jobs.train_adapters, job, "fsdp, bf16", patched)[0] for patched in (False, True))
    assert fused.nodes == FUSED
    assert_no_worse(fused.gradients, stock.gradients, jobs.in_one_process(job).gradients)


def test_adapters_that_are_sharded_on_their_own_run_stock(ranks):
    job = jobs.Adapted(CONTENTS)
    expected = jobs.in_one_process(job)
    for rank in ranks.run(jobs.train_adapters, job, "fsdp, adapters", True):
        assert_close(rank.gradients, expected.gradients, 1e-4)
        assert not rank.nodes
        assert rank.lora_fallbacks == {("sharded", "FSDPLinear")}
