"""The first lines of a status are true, and name the change that gains most."""

import dataclasses
import pickle
from types import MethodType

import family_models
import pytest
import torch

import accel
from generation import text_batch
from helpers import fallbacks
from shared_batches import GROUP, batch_of, step


@pytest.fixture
def model():
    return family_models.build("qwen3_vl")


def lines():
    """By label, with wrapped lines joined."""
    found, label = {}, ""
    for line in str(accel.status()).splitlines()[:-1]:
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
    assert said.keys() <= {"Model", "Fused", "Never ran", "Decoding", "Compact"}
    assert said["Model"] == "qwen3_vl in float32 on cpu"
    assert all(work in said["Fused"] for work in ("norms", "rotary", "SwiGLU", "the loss", "the cpu backend"))
    assert len(str(accel.status()).splitlines()) < 12 < len(accel.status().details().splitlines())
    assert pickle.loads(pickle.dumps(accel.status())) == accel.status()


def test_before_any_model_has_run():
    assert lines()["Model"] == "nothing is patched: patch_all() is not in effect"
    accel.patch_all()
    assert lines()["Model"] == "no patched model has run"


def test_an_applied_patch_that_never_ran(model):
    accel.patch_all(fused_loss=True)
    model(**text_batch())
    assert [row(name, model).has_run for name in ("text_mlp", "vision_add_norm", "fused_loss")] == [True, False, False]
    assert {"vision_add_norm", "fused_loss"} <= set(lines()["Never ran"].split(", "))
    step(model, batch_of([[1, "cat", 2, 3]]))
    assert not {"vision_add_norm", "fused_loss"} & set(lines()["Never ran"].split(", "))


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
    assert not row("fused_loss", model).reason.startswith("in part")
    assert row("linear", model).reason.startswith("in part: Qwen3VLForConditionalGeneration.forward has been replaced")
    assert (
        f"loss, fused_loss: Qwen3VLForConditionalGeneration.forward has been replaced by code from {__name__}"
        in (lines()["Not fused"])
    )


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
    assert f"an instance has its own, from {__name__}" in fallbacks("Qwen3VLTextModel._deepstack_process")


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
    assert "given no labels" in lines()["Not fused"]


def test_the_advice_moves_on_as_it_is_taken(model):
    batch, said = batch_of(GROUP), []
    for options in ({}, {"compact": True}, {"compact": True, "fused_loss": True}):
        accel.patch_all(**options)
        step(model, batch)
        said.append(accel.status().advice)
    assert said == [
        "In the latest batches 7% of the tokens were padding and 50% of the tokens repeated another row's beginning. "
        "compact=True skips them.",
        "The loss was taken from the full logits. fused_loss=True builds those of the labelled tokens alone.",
        "",
    ]


def test_no_advice_to_compact_a_family_that_cannot():
    accel.patch_all()
    family_models.build("llama")(**batch_of([[1, 2, 3, 4], [1]]))
    assert accel.status().advice == ""
