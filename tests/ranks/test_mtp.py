"""Qwen3.5's MTP head is kept and trained under DDP and FSDP2."""

import mtp_models
import pytest
from mtp_models import assert_equal, plain_gradients, samples, saved, with_stacks
from ranks import mtp_jobs

from helpers import assert_close, on_demand


@pytest.mark.parametrize(
    ("model_type", "how", "options"),
    [
        ("qwen3_5_moe", "fsdp, head, embeddings", {}),
        on_demand("qwen3_5", "fsdp, resharded", {}),
        on_demand("qwen3_5", "fsdp", {"alone": True, "weight": 1}),
        on_demand("qwen3_5", "ddp", {}),
        on_demand("qwen3_5", "ddp", {"alone": True, "weight": 1}),
    ],
)
def test_ranks_get_the_plain_gradients(ranks, tmp_path, model_type, how, options):
    head, (first, second, third) = mtp_models.release(tmp_path, model_type), samples()
    expected = plain_gradients(tmp_path, [first, third, second, second], count=mtp_jobs.LABELS, **options)
    del expected["loss"]
    for gradients, synced, fallbacks in ranks.run(mtp_jobs.gradients, tmp_path, how, **options):
        assert_close(gradients, expected, 1e-4)
        assert_equal(synced, with_stacks(head))
        assert not fallbacks


@pytest.mark.on_demand
def test_adapters_under_fsdp2(ranks, tmp_path):
    pytest.importorskip("peft")
    mtp_models.release(tmp_path)
    expected = mtp_jobs.gradients(tmp_path, None, lora=True)
    assert any("mtp" in name for name in expected[0])
    for found in ranks.run(mtp_jobs.gradients, tmp_path, "fsdp", lora=True):
        assert_close(found[:2], expected[:2], 1e-4)


@pytest.mark.on_demand
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("options", [None, {}, {"alone": True, "weight": 1}], ids=["kept", "beside", "alone"])
def test_trainer_under_fsdp2(ranks, tmp_path, options, tied):
    source = tmp_path / "source"
    head = mtp_models.release(source, tied=tied)
    assert ranks.run(mtp_jobs.with_trainer, source, tmp_path, options) == [(True, set())] * 2
    after = saved(tmp_path / "checkpoint-1")
    if options is None:
        assert_equal(after, head)
        return
    steps = [plain_gradients(source, [sample], **options) for sample in samples()[:2]]
    before, after = saved(source, ""), saved(tmp_path / "checkpoint-1", "")
    names = [name for name in steps[0] if name.startswith("mtp") or "embed_tokens" in name]
    changes = {name: (before[name] - after[name]) / 0.1 for name in names}
    assert_close(changes, {name: (steps[0][name] + steps[1][name]) / 2 for name in names}, 1e-2)
