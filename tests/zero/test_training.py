"""Real DeepSpeed on two ranks, through transformers' Trainer. Losses and updates must be those of stock under DDP."""

import functools
import importlib.util
from dataclasses import replace

import pytest
import torch
from zero import jobs
from zero.jobs import ALL, KERNELS, STEPS, Job

from accel._dispatch._accuracy import relative_error
from helpers import assert_close

pytestmark = [
    pytest.mark.on_demand,
    pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="DeepSpeed is not installed"),
]
each_stage = pytest.mark.parametrize("stage", [2, 3], ids="ZeRO-{}".format)
# Counted from the rows: tokens of padding, shared tokens and shared patches.
SAVED = {"group": (3, 21, 32), "padded": (5, 0, 0), "both media": (1, 14, 32), "text group": (1, 3, 0)}
HEAD = 263 * 128  # weights
MOE, MOE_BLOCK = "qwen3_vl_moe", "Qwen3VLMoeTextSparseMoeBlock"
ONE_HAS_NO_IMAGE = "group", "full text"
TEXT_LAYERS = r".*layers\..*_proj"
NOT_CHECKPOINTED = "lora", "sharded", "a layer outside gradient checkpointing"


@functools.cache
def under_ddp(ranks, job):
    return ranks.run(jobs.train, job)[0]


def like_stock(ranks, job):
    """Returns the first rank's results."""
    expected = under_ddp(ranks, job.under_ddp())
    first, second = ranks.run(jobs.train, job)
    assert first.order == second.order
    for rank in (first, second):
        assert_close(rank.losses, expected.losses, 1e-4)
        assert_close(rank.updates, expected.updates, 2e-3)
        assert job.options is None or set(rank.calls) >= KERNELS
    return first


def batches_of(job):
    return [job.batch(index) for index in range(STEPS * job.accumulation)]


def labels_in(job):
    return sum(int((batch["labels"][:, 1:] >= 0).sum()) for batch in batches_of(job))


def assert_whole_gain(job, rank, fallbacks=()):
    assert rank.fallbacks == set(fallbacks)
    assert rank.head_rows == (labels_in(job) if "fused_loss" in job.options else 0)
    names = (job.contents * STEPS * job.accumulation)[: STEPS * job.accumulation]
    saved = tuple(map(sum, zip(*(SAVED.get(name, (0, 0, 0)) for name in names), strict=True)))
    found = rank.saved.padding_tokens, rank.saved.shared_tokens, rank.saved.shared_patches
    assert found == (saved if "compact" in job.options else (0, 0, 0))


def test_the_reference_is_stocks_result_under_zero_3(ranks):
    assert not like_stock(ranks, Job(options=None)).calls


@each_stage
@pytest.mark.parametrize("options", [(), *((name,) for name in ALL), ALL], ids=lambda names: "+".join(names) or "none")
def test_each_option(ranks, stage, options):
    """Only one rank can share a prompt."""
    job = Job(stage, options)
    rank = like_stock(ranks, job)
    assert_whole_gain(job, rank)
    assert rank.kept < 2 * HEAD  # so no layer's matrices stay gathered until the backward


SETTINGS = {
    "no image on one rank": {"contents": ("both media", "full text")},
    "no image, checkpointing": {"contents": ("both media", "full text"), "reentrant": False},
    "no image, reentrant checkpointing": {"contents": ("both media", "full text"), "reentrant": True},
    "frozen vision encoder": {"contents": ONE_HAS_NO_IMAGE, "frozen": "visual", "reentrant": False},
    "tied head, accumulation, usual limits": {"tied": True, "accumulation": 2, "usual_limits": True},
    "packed": {"contents": ("packed image text video", "packed text text")},
    "experts": {"model_type": MOE, "contents": ONE_HAS_NO_IMAGE},
    "experts as leaf modules": {"model_type": MOE, "contents": ONE_HAS_NO_IMAGE, "leaves": (MOE_BLOCK,)},
    "experts as leaf modules, checkpointing": {
        **{"model_type": MOE, "contents": ONE_HAS_NO_IMAGE},
        **{"leaves": (MOE_BLOCK,), "reentrant": False},
    },
}


@pytest.mark.parametrize(
    ("name", "stage"), [(name, stage) for name in SETTINGS for stage in (2, 3) if stage == 3 or "leaf" not in name]
)
def test_settings(ranks, name, stage):
    job = Job(stage, **SETTINGS[name])
    rank = like_stock(ranks, job)
    if name == "packed":
        assert (rank.fallbacks, rank.head_rows) == (set(), labels_in(job))
    else:
        assert_whole_gain(job, rank)
    assert bool(rank.calls["experts"]) == (job.model_type == MOE)


@each_stage
@pytest.mark.parametrize("reentrant", [None, False, True], ids=["plain", "checkpointing", "reentrant checkpointing"])
def test_lora(ranks, stage, reentrant):
    """The mergers' adapters are never inside a checkpoint. The reentrant kind skips those of the vision blocks."""
    targets = r".*(_proj|merger.*linear_fc.)" if reentrant else "all-linear"
    job = Job(stage, contents=ONE_HAS_NO_IMAGE, lora=targets, reentrant=reentrant)
    rank = like_stock(ranks, job)
    assert_whole_gain(job, rank, [NOT_CHECKPOINTED] * (stage == 3))
    assert bool(rank.calls["lora_linear"]) == (stage == 2 or reentrant is not None)
    assert rank.kept < 2 * HEAD


def test_lora_in_leaf_modules_needs_no_checkpointing(ranks):
    job = Job(contents=ONE_HAS_NO_IMAGE, lora=TEXT_LAYERS, leaves=("Qwen3VLTextDecoderLayer",))
    rank = like_stock(ranks, job)
    assert_whole_gain(job, rank)
    assert rank.calls["lora_linear"]
    assert rank.kept < 2 * HEAD


HEADS = {
    "plain": {},
    "with adapters": {"lora": r".*\.[qv]_proj|lm_head", "reentrant": False},
    "in modules_to_save": {"lora": r".*\.[qv]_proj", "saved_modules": ("lm_head",), "reentrant": False},
}


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("loss", ["the model's", "log-probs"])
def test_one_rank_takes_several_chunks_and_the_other_has_no_label(ranks, head, loss):
    job = Job(contents=("group", "unlabelled padded", "padded"), chunk_bytes=16 * 263 * 4, loss=loss, **HEADS[head])
    rank = like_stock(ranks, job)
    assert rank.calls["cross_entropy"] > STEPS
    assert rank.head_rows >= labels_in(job)
    assert {name for name, *_ in rank.fallbacks} <= {"lora"}


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_trls_head(ranks, tied):
    pytest.importorskip("trl", minversion="1.20")
    job = Job(loss="TRL's", tied=tied)
    assert_whole_gain(job, like_stock(ranks, job))


@each_stage
@pytest.mark.parametrize("lora", [None, "all-linear"], ids=["all weights", "LoRA"])
def test_bf16_is_as_close_to_fp32_as_stock_is(ranks, stage, lora):
    job = Job(stage, bf16=True, lora=lora, adapter_dtype=lora and torch.bfloat16, reentrant=False)
    truth, (stock, _) = under_ddp(ranks, job.under_ddp()), ranks.run(jobs.train, replace(job, options=None))
    first, second = ranks.run(jobs.train, job)
    assert first.order == second.order
    assert_close(first.losses, stock.losses, 0.02)
    ours, theirs, true = (torch.cat([t.flatten() for t in each.updates.values()]) for each in (first, stock, truth))
    assert relative_error(ours, true) < 1.2 * relative_error(theirs, true) < 0.5
    assert set(first.calls) >= KERNELS | ({"lora_linear"} if lora else set())
    assert first.head_rows == labels_in(job)
    assert first.saved.shared_tokens


def test_adapters_in_fp32_fall_back_and_gather_no_more_than_stock(ranks):
    """With zero.Init, DeepSpeed leaves them in the dtype that PEFT chose."""
    job = Job(bf16=True, lora=TEXT_LAYERS, reentrant=False)
    rank, stock = (ranks.run(jobs.train, each)[0] for each in (job, replace(job, options=None)))
    assert_close(rank.losses, stock.losses, 0.02)
    assert ("lora", "dtype", "an adapter") in rank.fallbacks
    ours, theirs = ([event for event in each.order if event[1].endswith("base_layer")] for each in (rank, stock))
    assert ours == theirs != []


@pytest.mark.parametrize("lora", [None, "all-linear"], ids=["all weights", "LoRA"])
def test_generate_under_zero_3(ranks, lora):
    job = Job(contents=("same image", "one row"), lora=lora)
    for rank, stock in zip(
        *(ranks.run(jobs.generate, each) for each in (job, replace(job, options=None))), strict=True
    ):
        assert torch.equal(rank.tokens, stock.tokens)
        assert_close(rank.logits, stock.logits, 1e-3)
        assert set(rank.calls) >= KERNELS - {"cross_entropy"}
        of_the_cpu = {("linear", "sharded", "Linear")}  # whose matmul for decoding needs whole weights
        assert rank.fallbacks - of_the_cpu == {("generate", "sharded", "synced_gpus")}
