"""Ranks whose batches hold different media meet in the same collectives, and get one process's gradients."""

import family_models
import pytest
import torch
import transformers
from family_models import OMNI
from ranks import jobs
from ranks.jobs import Head, Job
from ranks.samples import sample, skip_if_stock_fails

import accel
from helpers import assert_close

MOE = "qwen3_vl_moe"
UNEVEN = {
    "text only": Job(("image text", "text")),
    "image and video against image": Job(("image video", "image")),
    "audio on one rank": Job(("audio", "image"), OMNI),
    "idle experts": Job(("image", ""), MOE, idle_experts=True),
    "frozen tower": Job(("image video", "text"), trained="language_model"),
    "checkpointing": Job(("image video", "text"), checkpointing=False),
}
RARER = {
    "text on both": Job(("text", "text text")),
    "video against text": Job(("text", "video")),
    "everything against text": Job(("image video audio", "text"), OMNI),
    "idle experts in Omni": Job(("audio", ""), OMNI, idle_experts=True),
    "tower alone": Job(("image", "text"), trained="visual"),
    "DeepStack mergers alone": Job(("image", "text"), trained="deepstack_merger"),
    "reentrant checkpointing": Job(("image video", "text"), checkpointing=True),
    "no other patch": Job(("image video", "text"), patches={"mixed_batches": True, "only": "mixed_batches"}),
}
ALWAYS = {("text only", "ddp"), *((name, "fsdp") for name in UNEVEN)}
CASES = [
    pytest.param(job, how, id=f"{name}, {how}", marks=[pytest.mark.on_demand] * ((name, how) not in ALWAYS))
    for name, job in (UNEVEN | RARER).items()
    for how in ("ddp", "fsdp", "fsdp, small units")
]


@pytest.mark.parametrize(("job", "how"), CASES)
def test_uneven_ranks_get_one_process_s_gradients(ranks, job, how):
    skip_if_stock_fails(job.model_type, *job.contents)
    first, second = ranks.run(jobs.train, job, how)
    expected = jobs.in_one_process(job)
    assert_close(torch.stack([first.loss, second.loss]), expected.losses)
    for rank in (first, second):
        assert_close(rank.gradients, expected.gradients, 1e-4)
        assert rank.without_gradient == []
        assert "only" in job.patches or rank.calls["rms_norm"]
    assert (first.forward, first.backward) == (second.forward, second.backward)
    assert first.backward
    if how != "ddp":
        assert any("visual.blocks.1" in name for name, _ in first.forward)


def test_the_experts_in_that_case_are_idle():
    found = jobs.in_one_process(Job(("",), MOE, idle_experts=True)).gradients
    assert {bool(each.any()) for each in found["model.language_model.layers.1.mlp.experts.down_proj"]} == {True, False}


@pytest.mark.parametrize("name", ["checkpointing", pytest.param("audio on one rank", marks=pytest.mark.on_demand)])
def test_evaluation_under_fsdp(ranks, name):
    job = UNEVEN[name]
    losses, (first, second) = zip(*ranks.run(jobs.evaluate, job), strict=True)
    assert_close(torch.stack(losses), jobs.in_one_process(job).losses)
    assert first == second != []


@pytest.mark.on_demand
def test_mixed_precision(ranks):
    job = Head(("image video", "text"), checkpointing=False)
    first, second = ranks.run(jobs.train, job, "fsdp, small units, bf16")
    assert_close(first.gradients, jobs.in_one_process(job).gradients, 0.05)
    assert first.backward == second.backward


@pytest.mark.on_demand
def test_without_the_option_ddp_fails(ranks):
    with pytest.raises(pytest.fail.Exception, match="Expected to have finished reduction"):
        ranks.run(jobs.train, Job(("text", "text"), patches={}), "ddp")


def test_a_family_that_is_not_covered_raises_at_each_forward_of_several_ranks(ranks):
    job = Job(("image",), "qwen2_5_vl")
    for errors in ranks.run(jobs.errors_of_forwards, job):
        assert errors == [errors[0]] * 3
        assert "mixed_batches=True cannot keep the ranks in step" in errors[0]
        assert "qwen2_5_vl" in errors[0]
    assert jobs.errors_of_forwards(job) == [None] * 3, "one process has nobody to keep step with"


def test_only_a_model_that_could_hang_raises(monkeypatch):
    class Rewarding(transformers.PreTrainedModel):
        _supports_sdpa = True

        def forward(self, **batch):
            return self.body(**batch)

    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)
    around_a_covered_body = Rewarding(family_models.config("qwen3_vl"))
    around_a_covered_body.body = family_models.build("qwen3_vl").model
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"model_type": "qwen3", "vocab_size": 16, "num_key_value_heads": 1}
    unknown = transformers.InternVLModel(transformers.InternVLConfig(text_config=text, vision_config=sizes))
    accel.patch_all(mixed_batches=True)
    ids = torch.arange(1, 9)[None]
    around_a_covered_body(input_ids=ids)
    with torch.no_grad():
        unknown(ids)
    with pytest.raises(RuntimeError, match="does not cover InternVLModel"):
        unknown(ids)


def tower_calls(model, batch):
    calls = []
    tower = next(module for name, module in model.named_modules() if name.endswith("visual"))
    with tower.register_forward_hook(lambda *_: calls.append(1)):
        model(**batch)
    return len(calls)


def test_only_training_changes_in_one_process():
    model = family_models.build("qwen3_vl")
    batches = [sample("qwen3_vl", contents) for contents in ("text", "video", "image video")]
    accel.patch_all(only="mixed_batches", mixed_batches=True, strict=True)
    assert [tower_calls(model.train(), batch) for batch in batches] == [1, 1, 1]
    assert [tower_calls(model.eval(), batch) for batch in batches] == [0, 1, 2]
    accel.unpatch_all()
    assert [tower_calls(model.train(), batch) for batch in batches] == [0, 1, 2]


def test_a_blank_that_overflows_leaves_the_loss_alone():
    model, batch = family_models.build("qwen3_vl").train(), sample("qwen3_vl", "text")
    torch.nn.init.constant_(model.model.visual.merger.linear_fc2.bias, torch.inf)
    expected = model(**batch).loss
    accel.patch_all(only="mixed_batches", mixed_batches=True, strict=True)
    assert torch.equal(model(**batch).loss, expected)


def test_the_towers_outputs_stay_apart():
    model, batch = family_models.build("qwen3_vl").train(), sample("qwen3_vl", "image image video")
    stock = model(**batch, output_hidden_states=True)
    if "video_outputs" not in stock:
        pytest.skip("this release does not return them")
    accel.patch_all(only="mixed_batches", mixed_batches=True, strict=True)
    patched = model(**batch, output_hidden_states=True)
    for kind in ("image_outputs", "video_outputs"):
        assert_close([patched[kind][name] for name in stock[kind]], stock[kind].values())


@pytest.mark.on_demand
@pytest.mark.parametrize("contents", ["text", "image video"])
def test_compiled(contents):
    model, batch = family_models.build("qwen3_vl").train(), sample("qwen3_vl", contents) | {"use_cache": False}
    model(**batch).loss.backward()
    expected = jobs.gradients(model)
    model.zero_grad()
    accel.patch_all(only="mixed_batches", mixed_batches=True, strict=True)
    calls = []
    model.model.visual.register_forward_hook(lambda *_: calls.append(1))
    torch.compile(model, backend="eager")(**batch).loss.backward()
    assert len(calls) == 1
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert_close(jobs.gradients(model), expected, 1e-4)
