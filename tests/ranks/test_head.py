"""The fused loss and `token_logprobs` give one process's gradients under DDP and FSDP2."""

import pytest
import torch
from ranks import jobs
from ranks.jobs import Head

from helpers import assert_close

CASES = {
    "ddp": ("ddp", {}),
    "in the root unit": ("fsdp", {}),
    "a unit of its own": ("fsdp, head", {}),
    "a unit of its own, in chunks": ("fsdp, head", {"chunk_bytes": 4096}),
    "a unit of its own, a rank with no label": ("fsdp, head", {"unlabelled": 1}),
    "in chunks, resharded": ("fsdp, resharded", {"chunk_bytes": 4096}),
    "a rank with no label, ddp": ("ddp", {"unlabelled": 1}),
    "a rank with no label, fsdp": ("fsdp", {"unlabelled": 1}),
    "the head alone": ("fsdp", {"trained": "lm_head"}),
    "experts": ("fsdp", {"model_type": "qwen3_vl_moe"}),
}


@pytest.mark.parametrize("logprobs", [False, True], ids=["fused loss", "log-probs"])
@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.on_demand] * (case != "in the root unit")) for case in CASES]
)
def test_ranks_get_one_process_s_gradients(ranks, case, logprobs):
    how, options = CASES[case]
    job = Head(("image text", "text"), logprobs=logprobs, **options)
    first, second = ranks.run(jobs.train, job, how)
    expected = jobs.in_one_process(job)
    assert_close(torch.stack([first.loss, second.loss]), expected.losses, 1e-4)
    builds_the_logits = "head" in how and not logprobs
    for rank in (first, second):
        assert_close(rank.gradients, expected.gradients, 1e-4)
        assert rank.without_gradient == []
        assert rank.loss_fallbacks == ({("sharded", "FSDPLinear")} if builds_the_logits else set())
    assert (first.forward, first.backward) == (second.forward, second.backward)
    in_chunks = "chunk_bytes" in options and not builds_the_logits
    assert first.calls["cross_entropy"] > 1 if in_chunks else first.calls["cross_entropy"] == 1
