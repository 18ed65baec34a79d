"""The first lines of a status are true, and name the change that gains most."""

import dataclasses
import gc
import pickle
import weakref
from types import MethodType

import family_models
import pytest
import torch
import transformers

import accel
from accel._report._record import note_run
from generation import text_batch
from helpers import causes, fallbacks
from shared_batches import GROUP, batch_of, step


@pytest.fixture
def model():
    return family_models.build("qwen3_vl")


def lines():
    """By label, with wrapped lines joined."""
    found, label = {}, ""
    for line in str(accel.status()).partition("\nprint(")[0].splitlines():
        label = line[:14].strip() or label
        found[label] = f"{found.get(label, '')} {line[14:].strip()}".strip()
    return found


def row(name, model):
    (found,) = (p for p in accel.status().patches if (p.name, p.module) == (name, type(model).__module__))
    return found


def test_a_training_step_in_a_few_lines(model):
    accel.patch_all(fused_loss=True)
    step(model, batch_of([[1, "cat", 2, 3]]))
    said = lines()
    assert said.keys() == {"Model", "Fused"}
    assert said["Model"] == "qwen3_vl in float32 on cpu"
    assert all(work in said["Fused"] for work in ("norms", "rotary", "SwiGLU", "the loss", "the cpu backend"))
    assert len(str(accel.status()).splitlines()) < 12 < len(accel.status().details().splitlines())
    assert pickle.loads(pickle.dumps(accel.status())) == accel.status()


def test_before_any_model_has_run():
    assert lines()["Model"] == "nothing is patched: patch_all() is not in effect"
    accel.patch_all()
    assert lines()["Model"] == "no patched model has run"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen3_vl_moe", "qwen2_5_vl", "llama"])
def test_a_healthy_run_shows_nothing_that_reads_as_a_fault(model_type, dtype):
    model, batch = family_models.build(model_type).to(dtype), family_models.batch(model_type)
    batch = {name: value.to(dtype) if value.is_floating_point() else value for name, value in batch.items()}
    accel.patch_all(fused_loss=True)
    model.train()(**batch, labels=batch["input_ids"]).loss.backward()
    model.eval().generate(**batch, min_new_tokens=3, max_new_tokens=3)
    assert lines().keys() - {"Advice"} == {"Model", "Fused", "Decoding"}, accel.status()


def test_each_fallback_shows_its_cause_and_where_that_is_explained(model):
    page = "Troubleshooting"
    accel.patch_all(skip="text_rotary")
    model(**text_batch())
    assert "text_rotary (switched off): skip= names text_rotary" in lines()["Unchanged"]
    assert page not in str(accel.status()), "nothing is wrong so far"
    model.model.language_model.layers[0].mlp.act_fn.register_forward_hook(lambda *_: None)
    model(**text_batch())
    assert "text_mlp (hooked): SiLUActivation has a forward hook" in lines()["Not fused"]
    assert page in str(accel.status()).splitlines()[-1]


def test_names_share_a_line_only_if_cause_and_reason_are_the_same():
    for name, cause in [("a", "dtype"), ("b", "sharded"), ("c", "dtype")]:
        accel.plugin.note_refusal(name, accel.plugin.Refusal(cause, "the input", "is odd"))
    assert lines()["Not fused"] == "a, c (dtype): the input is odd b (sharded): the input is odd"


def test_a_broken_plugin_is_shown_as_failed(add_plugin):
    add_plugin(accel.Backend("cpu", "cpu", list), name="mine")
    assert lines()["Not fused"].startswith("mine (failed): ")


def test_an_applied_patch_that_has_not_run(model):
    accel.patch_all(fused_loss=True)
    model(**text_batch())
    assert [row(name, model).has_run for name in ("text_mlp", "vision_add_norm", "fused_loss")] == [True, False, False]
    assert lines()["Not used yet"] == "fused_loss", "only an option that was asked for is worth a line"
    step(model, batch_of([[1, "cat", 2, 3]]))
    assert "Not used yet" not in lines()


def test_the_library_that_took_the_loss_speaks_for_it(model):
    accel.patch_all(fused_loss=True)
    model(**text_batch())
    status = accel.status()
    assert "fused_loss" in str(status)
    by_a_trainer = dataclasses.replace(row("fused_loss", model), module="a_trainer", has_run=True)
    assert "fused_loss" not in str(dataclasses.replace(status, patches=(*status.patches, by_a_trainer)))


def test_a_compiled_model_counts_as_run():
    model = family_models.build("qwen3")
    accel.patch_all()
    torch.compile(model, fullgraph=True, backend="eager")(text_batch()["input_ids"], use_cache=False)
    assert row("text_mlp", model).has_run
    assert lines()["Model"] == "qwen3, compiled"


def test_replaced_forwards_leave_each_patch_one_state(model, monkeypatch):
    accel.patch_all(fused_loss=True)
    model(**text_batch())
    monkeypatch.setattr(type(model), "forward", lambda self: None)
    assert (row("fused_loss", model).state, row("linear", model).state) == ("skipped", "skipped")
    assert (row("fused_loss", model).cause, row("linear", model).cause) == ("replaced", "replaced")
    assert row("linear", model).reason == f"in part: {row('fused_loss', model).reason}"
    assert row("fused_loss", model).reason in lines()["Not fused"]


@pytest.mark.parametrize("before_its_first_call", [True, False])
def test_a_method_replaced_on_an_instance(model, before_its_first_call):
    accel.patch_all()
    text = model.model.language_model
    if not before_its_first_call:
        model(**text_batch())
    text._deepstack_process = MethodType(lambda self, hidden, *_: hidden, text)
    if before_its_first_call:
        model(**text_batch())
        del model, text
    assert causes("Qwen3VLTextModel._deepstack_process") == {"replaced"}


def test_a_wrapper_that_calls_the_method_is_no_replacement(model):
    accel.patch_all()
    mlp = model.model.language_model.layers[0].mlp
    mlp.forward = torch.autocast("cpu", enabled=False)(mlp.forward)
    model(**text_batch())
    assert not fallbacks()


def test_fused_loss_without_labels(model):
    accel.patch_all(fused_loss=True)
    batch = text_batch()
    accel.token_logprobs(model.train(), labels=batch["input_ids"], **batch)
    assert not fallbacks("fused_loss")
    model(**batch)
    assert fallbacks("fused_loss") == {("unsupported", "the model")}


def test_a_float64_model_is_told_about_its_dtype(model):
    accel.patch_all()
    model.double()(text_batch()["input_ids"][:1])
    assert (causes(), accel.status().advice) == ({"dtype"}, "")


def test_a_fallback_inside_compiled_code_is_listed():
    model = family_models.build("qwen3")
    model.model.layers[0].mlp.act_fn.register_forward_hook(lambda *_: None)
    accel.patch_all()
    torch.compile(model, fullgraph=True, backend="eager")(text_batch()["input_ids"], use_cache=False)
    assert fallbacks("text_mlp") == {("hooked", "SiLUActivation")}


@pytest.mark.parametrize("reset", [accel.reset_status, accel.unpatch_all])
def test_a_reset_forgets_all_and_lets_go_of_all_tensors(model, reset):
    batch = batch_of(GROUP)
    accel.patch_all()
    step(model, batch)
    model.eval().double().generate(**text_batch(), min_new_tokens=3, max_new_tokens=3)
    held = [weakref.ref(tensor) for tensor in batch.values()]
    del batch
    reset()
    gc.collect()
    assert [each() for each in held] == [None] * len(held)
    status = accel.status()
    assert (status.models, status.fallbacks, status.advice, status.decoding.eager_steps) == ((), (), "", 0)
    assert not any(kernel.calls for kernel in status.kernels)
    assert not any(patch.has_run for patch in status.patches)
    assert lines().keys() == {"Model"}


def test_what_still_holds_after_a_reset_is_listed_again(model):
    accel.patch_all()
    x = torch.ones(8, dtype=torch.float64)
    for _ in range(2):
        accel.reset_status()
        model(**text_batch())
        accel.ops.swiglu(x, x)
        assert (fallbacks(), len(accel.status().models)) == ({("dtype", "the input")}, 1)
        assert row("text_mlp", model).has_run


TEXT = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 32}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "pad_token_id": 0}


def test_an_unknown_model_around_a_known_text_model():
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.InternVLConfig(text_config={"model_type": "qwen3", **TEXT}, vision_config=vision)
    accel.patch_all(fused_loss=True)
    transformers.InternVLForConditionalGeneration(config).eval().generate(torch.arange(1, 9)[None], max_new_tokens=3)
    status, name = accel.status(), "InternVLForConditionalGeneration"
    assert [model.within for model in status.models] == [name]
    assert {(f.name, f.subject) for f in status.fallbacks} == {(n, name) for n in ("generate", "loss", "fused_loss")}
    assert lines()["Model"].startswith(name)
    assert "norms" in lines()["Fused"]


def test_a_wholly_unknown_model():
    accel.patch_all()
    transformers.MistralForCausalLM(transformers.MistralConfig(**TEXT))(torch.arange(1, 9)[None])
    assert (accel.status().models, fallbacks()) == ((), {("unsupported", "MistralForCausalLM")})


def test_a_known_model_under_another_head_or_in_a_subclass_is_not_unknown():
    class Mine(transformers.Qwen3ForCausalLM):
        def forward(self, input_ids):
            return super().forward(input_ids)

    accel.patch_all()
    for kind in (Mine, transformers.Qwen3ForSequenceClassification):
        kind(transformers.Qwen3Config(**TEXT))(torch.arange(1, 9)[None])
    assert (fallbacks(), lines()["Model"]) == (set(), "qwen3 in float32 on cpu")


def test_a_familys_other_head_is_told_what_it_did_not_get():
    config = family_models.config("qwen3_5").text_config
    accel.patch_all()
    transformers.Qwen3_5ForCausalLM(config)(torch.arange(1, 9)[None])
    assert fallbacks("generate") == {("unsupported", "Qwen3_5ForCausalLM")}


def test_a_model_that_is_cast_is_seen_again(model):
    accel.patch_all()
    for dtype in (torch.float32, torch.bfloat16):
        model.to(dtype)(**text_batch())
    assert [each.dtype for each in accel.status().models] == ["float32", "bfloat16"]


def test_a_patch_without_a_splice_can_say_that_it_ran(add_plugin):
    add_plugin(accel.Patch("mine", __name__, lambda module: None))
    assert accel.patch_all().patches[0].has_run is None
    note_run("mine", __name__)
    assert accel.status().patches[0].has_run
