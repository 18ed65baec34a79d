"""The advice names each change that would gain, and promises only what that change then delivers."""

import gc
import re
import weakref

import family_models
import pytest
import torch
from torch import nn

import accel
from generation import text_batch
from helpers import assert_close
from shared_batches import GROUP, batch_of, step


@pytest.fixture
def model():
    return family_models.build("qwen3_vl")


def options_advised():
    return re.findall(r"(\w+)=True", accel.status().advice)


def shares_promised():
    return [int(share) for share in re.findall(r"(\d+)%", accel.status().advice)]


def test_it_moves_on_as_it_is_taken(model):
    batch, said = batch_of(GROUP), []
    for options in ({}, {"compact": True}, {"compact": True, "fused_loss": True}):
        accel.patch_all(**options)
        step(model, batch)
        said.append(options_advised())
    assert said == [["compact", "fused_loss"], ["fused_loss"], []]


def with_other_images(batch):
    return batch | {"pixel_values": torch.randn_like(batch["pixel_values"])}


def with_a_label_after_padding(batch):
    return batch | {"labels": torch.ones_like(batch["input_ids"])}


def hook_a_layer(model):
    model.get_decoder().layers[0].register_forward_hook(lambda *_: None)


def add_dropout(model):
    mlp = model.get_decoder().layers[0].mlp
    mlp.up_proj = nn.Sequential(mlp.up_proj, nn.Dropout(0.1))


def keep(anything):
    return anything


@pytest.mark.parametrize(
    ("change_batch", "change_model"),
    [
        (keep, keep),
        (with_other_images, keep),
        (with_a_label_after_padding, keep),
        (keep, hook_a_layer),
        (keep, add_dropout),
    ],
)
@pytest.mark.parametrize("rows", [GROUP, [[1, "cat", 2, 3, 4, 5, 6, 7, 8, 9, 10, 11], [1, "cat", 2], [1, 2, 3]]])
def test_compact_saves_what_was_promised(model, rows, change_batch, change_model):
    batch = batch_of(rows)
    batch = change_batch(
        batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"].cumsum(1) < 2, -100)}
    )
    change_model(model.train())
    accel.patch_all(fused_loss=True)
    model(**batch)
    promised = shares_promised()
    accel.patch_all(fused_loss=True, compact=True)
    model(**batch)
    saved = accel.status().compact
    delivered = [round(100 * count / saved.tokens) for count in (saved.padding_tokens, saved.shared_tokens) if count]
    assert promised == (delivered if saved.tokens_saved >= 0.1 else [])


def test_it_holds_no_pixels_and_no_model_and_then_states_its_condition():
    model, batch = family_models.build("qwen3_vl"), batch_of([["cat", 1, 2, 3]] * 4)
    accel.patch_all()
    model(**batch)
    certain, shares = accel.status().advice, shares_promised()
    del model, batch
    gc.collect()
    assert (options_advised(), shares_promised()) == (["compact"], shares)
    assert accel.status().advice != certain


def test_packed_rows_with_nothing_in_common_are_no_fault(model):
    ids, bounds = torch.arange(12)[None], torch.tensor([0, 5, 12], dtype=torch.int32)
    positions = torch.cat([torch.arange(5), torch.arange(7)]).expand(4, 1, -1)
    packed = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": 7, "max_length_k": 7}
    accel.patch_all(compact=True)
    model(input_ids=ids, position_ids=positions, use_cache=False, **packed)
    assert (list(accel.status().fallbacks), accel.status().advice) == ([], "")


def test_none_to_compact_a_family_that_cannot():
    accel.patch_all()
    family_models.build("qwen4")(**batch_of([[1, 2, 3, 4], [1]]))
    assert accel.status().advice == ""


@pytest.mark.parametrize("obstacle", [None, "evaluation", "a hooked head", "skip"])
def test_fused_loss_is_advised_only_where_it_would_run(obstacle):
    model, ids = family_models.build("qwen3").train(obstacle != "evaluation"), text_batch()["input_ids"]
    if obstacle == "a hooked head":
        model.lm_head.register_forward_hook(lambda *_: None)
    accel.patch_all(skip=["fused_loss"] if obstacle == "skip" else [])
    model(ids, labels=ids)
    assert options_advised() == ([] if obstacle else ["fused_loss"])


@pytest.mark.parametrize("is_training", [False, True])
def test_reuse_is_not_advised_for_prompts_that_new_weights_would_outdate(is_training):
    model, ids = family_models.build("qwen3").train(is_training), torch.arange(300)[None] % 100
    accel.patch_all()
    for _ in range(2):
        model.generate(ids, max_new_tokens=1)
    assert options_advised() == ([] if is_training else ["reuse"])


def test_a_hook_is_blamed_only_if_there_is_one(model):
    accel.patch_all()
    with model.get_decoder().layers[0].mlp.act_fn.register_forward_hook(lambda *_: None):
        model(text_batch()["input_ids"][:1])
    (fallback,) = accel.status().fallbacks
    assert (fallback.cause, fallback.reason in accel.status().advice) == ("hooked", True)


def test_watching_does_not_stop_a_model_whose_tower_is_deleted(model):
    stock = model(**text_batch()).logits
    del model.model.visual
    accel.patch_all()
    assert_close(model(**text_batch()).logits, stock)
    assert accel.status().advice == ""


def test_a_mask_of_four_dimensions_is_not_kept(model):
    ids, mask = torch.arange(1, 9)[None], torch.ones(1, 1, 8, 8, dtype=torch.bool).tril()
    accel.patch_all()
    model(input_ids=ids, attention_mask=mask, position_ids=ids)
    mask = weakref.ref(mask)
    assert mask() is None


def test_none_for_what_held_only_while_the_batches_ran(model):
    accel.patch_all()
    with model.get_decoder().layers[0].register_forward_hook(lambda *_: None):
        model(**batch_of(GROUP))
    assert options_advised() == []


def test_none_where_compact_could_not_be_applied(model, monkeypatch):
    accel.patch_all(skip=["varlen_attention", "prefix_attention"])
    model(**batch_of(GROUP))
    assert options_advised() == []
    accel.patch_all()
    assert options_advised() == ["compact"]
    monkeypatch.setattr(type(model), "forward", lambda self: None)
    assert options_advised() == []


def test_advice_that_raises_leaves_the_rest(add_plugin, caplog):
    add_plugin(accel.Patch("mine", "absent_module", id, advice=lambda status: 1 / 0))
    assert accel.status().advice == ""
    assert "ZeroDivisionError" in caplog.text
