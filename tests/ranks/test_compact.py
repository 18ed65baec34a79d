"""Each rank compacts its own batch, or leaves it alone, and they still meet and get one process's gradients."""

import pytest
import torch
from family_models import OMNI
from ranks import jobs
from ranks.jobs import Compact, CompactAdapted

from helpers import assert_close, on_demand

# Counted from the rows: tokens of padding, shared tokens and shared patches.
SAVED = {
    "group": (3, 21, 32),
    "padded": (5, 0, 0),
    "full": (0, 0, 0),
    "one row": (0, 0, 0),
    "same image": (0, 0, 16),
    "labelled padding": (0, 0, 0),
    "text group": (1, 3, 0),
    "full text": (0, 0, 0),
    "both media": (1, 14, 32),
}
MIXED = {"compact": True, "mixed_batches": True}
JOBS = {
    "shared against padded": Compact(("group", "padded")),
    "shared against nothing": Compact(("group", "full")),
    "shared against falling back": Compact(("group", "labelled padding")),
    "an image against one row": Compact(("same image", "one row")),
    "checkpointing": Compact(("group", "full"), checkpointing=False),
    "reentrant checkpointing": Compact(("group", "padded"), checkpointing=True),
    "fused loss": Compact(("group", "full"), patches={"compact": True, "fused_loss": True}),
    "balancing loss": Compact(("group", "full"), "qwen3_vl_moe"),
    "Omni": Compact(("group", "full text"), OMNI, patches=MIXED),
    "LoRA": CompactAdapted(("group", "full"), checkpointing=False),
    "images against text": Compact(("group", "text group"), patches=MIXED),
    "both media against plain text": Compact(("both media", "full text"), checkpointing=False, patches=MIXED),
    "text on both": Compact(("text group", "full text"), patches=MIXED),
    "frozen tower": Compact(("both media", "text group"), trained="language_model", patches=MIXED),
    "tower alone": Compact(("group", "text group"), trained="visual", patches=MIXED),
    "DeepStack mergers alone": Compact(("group", "text group"), trained="deepstack_merger", patches=MIXED),
    "LoRA against text": CompactAdapted(("group", "text group"), patches=MIXED),
}
SMALLEST_UNITS = "fsdp, small units, text model, embeddings"
ALWAYS = {("shared against nothing", "ddp"), ("both media against plain text", "fsdp")}
CASES = [
    on_demand(job, how, unless=(name, how) in ALWAYS, id=f"{name}, {how}")
    for name, job in JOBS.items()
    # With the text model as a unit, stock loses its router logits.
    for how in ("ddp", "fsdp", "fsdp, small units" if "moe" in job.model_type else SMALLEST_UNITS)
]


def check(ranks, job, how, tolerance):
    first, second = ranks.run(jobs.train, job, how)
    expected = jobs.in_one_process(job)
    assert_close(torch.stack([first.loss, second.loss]), expected.losses, tolerance)
    for rank, name in zip((first, second), job.contents, strict=True):
        assert_close(rank.gradients, expected.gradients, tolerance)
        assert rank.without_gradient == []
        saved = rank.saved.padding_tokens, rank.saved.shared_tokens, rank.saved.shared_patches
        assert saved == SAVED[name], rank.fallbacks
    assert (first.forward, first.backward) == (second.forward, second.backward)
    assert first.backward


@pytest.mark.parametrize(("job", "how"), CASES)
def test_ranks_get_one_process_s_gradients(ranks, job, how):
    check(ranks, job, how, 1e-4)


@pytest.mark.on_demand
@pytest.mark.parametrize("how", ["fsdp, bf16", f"{SMALLEST_UNITS}, bf16"])
def test_mixed_precision(ranks, how):
    check(ranks, JOBS["both media against plain text"], how, 0.05)


@pytest.mark.on_demand
@pytest.mark.parametrize("name", ["shared against nothing", "images against text"])
def test_evaluation_under_fsdp(ranks, name):
    losses, (first, second) = zip(*ranks.run(jobs.evaluate, JOBS[name]), strict=True)
    assert_close(torch.stack(losses), jobs.in_one_process(JOBS[name]).losses)
    assert first == second != []
