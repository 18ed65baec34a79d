"""What a caller finds at padded positions, and what becomes of a loss that reads them behind accel's back."""

import family_models
import pytest
import torch
from torch.nn.functional import cross_entropy

import accel
from accel._models._families import FAMILIES
from generation import cache_of, states_of
from helpers import can_serve, fallbacks, kernel_calls
from shared_batches import GROUP, batch_of, from_release_5, like_stock

ROWS, LEFT = [[1, 2, 3, 4, 5, 6], [1, 2, 3], [7, 8]], [0, 3, 2]


def own_loss(model, batch, labels):
    """As a trainer takes it that keeps the labels from the model."""
    model.train().zero_grad()
    loss = cross_entropy(model(**batch, use_cache=False).logits[:, :-1].mT, labels[:, 1:])
    loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None} | {"loss": loss.detach()}


def usual_labels(batch):
    """Each row's first token is predicted from the padding before it."""
    return batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)


def with_a_real_pad_embedding(model_type, attention="sdpa"):
    model = family_models.build(model_type, attention)
    table = model.get_input_embeddings().weight.data
    table[model.get_input_embeddings().padding_idx] = table[9]
    return model


@from_release_5
def test_padding_has_the_values_of_a_token_of_its_own_row():
    model, batch = family_models.build("qwen3_vl_moe", "eager"), batch_of(ROWS, LEFT)
    accel.patch_all(compact=True, strict=True)
    with torch.no_grad():
        output = model.model(**batch, output_hidden_states=True, output_router_logits=True, use_cache=True)
    routed = [t.unflatten(0, (3, 6)) for t in output.get("router_logits", ())]
    for tensor in (*output.hidden_states, *routed, *(t.transpose(1, 2) for t in states_of(cache_of(output)))):
        assert torch.equal(tensor[1], tensor[1, [3, 3, 3, 3, 4, 5]])
        assert torch.equal(tensor[2], tensor[2, [2, 2, 2, 3, 3, 3]])
        assert tensor.flatten(2).norm(dim=2).all()


def test_normalising_and_then_masking():
    model, batch = with_a_real_pad_embedding("qwen3_vl"), batch_of(ROWS, LEFT)

    def run():
        states = model.model(**batch).last_hidden_state
        states = states / states.norm(dim=-1, keepdim=True) * batch["attention_mask"][..., None]
        return states, torch.autograd.grad(states[..., :9].sum(), list(model.get_decoder().parameters()))

    assert like_stock(run).padding_tokens == 5


@pytest.mark.parametrize("model_type", [f.model_type for f in FAMILIES if "compact" in f.patches])
def test_the_position_before_a_left_padded_row_is_stocks(model_type):
    model, batch = with_a_real_pad_embedding(model_type), batch_of(ROWS, LEFT)
    batch.pop("mm_token_type_ids", None)
    assert like_stock(lambda: own_loss(model, batch, usual_labels(batch))).padding_tokens == 5
    assert like_stock(lambda: model(**batch, labels=usual_labels(batch)).loss).padding_tokens == 5
    assert not fallbacks("compact")


def test_more_leads_than_fit_in_one_sequence():
    model, batch = with_a_real_pad_embedding("qwen3_vl"), batch_of([[n, 5, 6] for n in range(130)], [2] * 130)
    assert like_stock(lambda: own_loss(model, batch, usual_labels(batch))).padding_tokens == 130


def test_that_position_on_each_backend(target):
    model = with_a_real_pad_embedding("qwen3_vl").to(target.device, torch.bfloat16)
    batch = batch_of(GROUP, [3, 0, 2], target.device)
    if target.backend == "npu":  # whose SDPA is not known to give zeros there
        accel.patch_all(compact=True, strict=True)
        with pytest.raises(RuntimeError, match="padded position"):
            own_loss(model, batch, usual_labels(batch))
        return
    with kernel_calls(target.backend) as calls:
        like_stock(torch.no_grad()(lambda: model(**batch).logits[[0, 2], [2, 1]]), 2e-2)
    assert calls["prefix_attention"] == 2 * can_serve("prefix_attention", model.device)


@pytest.mark.parametrize(("attention", "is_masked"), [("sdpa", False), ("eager", True)])
def test_a_gradient_at_other_padding_is_an_error(attention, is_masked):
    model, batch = family_models.build("qwen3_vl", attention), batch_of(ROWS, LEFT)
    accel.patch_all(compact=True, strict=True)
    with pytest.raises(RuntimeError, match="padded position"):
        own_loss(model, batch, usual_labels(batch) if is_masked else batch["input_ids"])


def test_an_overflow_reaches_the_weights_for_a_loss_scaler_to_find():
    model, batch = family_models.build("qwen3_vl"), batch_of(ROWS, LEFT)
    accel.patch_all(compact=True, strict=True)
    ((model(**batch).logits * batch["attention_mask"][..., None]).sum() * torch.inf).backward()
    assert not model.get_decoder().norm.weight.grad.isfinite().any()


def test_the_callers_tensor_can_be_changed_in_place():
    model, batch = family_models.build("qwen3_vl"), batch_of(GROUP)

    def run():
        output = model.model(**batch)
        output.last_hidden_state[batch["attention_mask"] == 0] = 0
        return torch.autograd.grad(output.last_hidden_state[..., :9].sum(), list(model.get_decoder().parameters()))

    assert like_stock(run).padding_tokens == 3


def test_a_head_that_learns_on_a_frozen_model():
    model, batch = family_models.build("qwen3_vl"), batch_of(ROWS, LEFT)
    model.model.requires_grad_(False)
    assert like_stock(lambda: own_loss(model, batch, batch["input_ids"])).padding_tokens == 0
    assert fallbacks("compact") == {("unsupported", "the text model")}
    assert like_stock(torch.no_grad()(lambda: model(**batch).logits[0])).padding_tokens == 5


def test_batched_gradients():
    model, batch = family_models.build("qwen3_vl", "eager"), batch_of(ROWS, LEFT)
    weight = model.get_decoder().layers[0].mlp.up_proj.weight

    def jacobian(position):
        logits = model(**batch).logits[2, position, :2]
        return torch.autograd.grad(logits, weight, torch.eye(2), is_grads_batched=True)

    assert like_stock(lambda: jacobian(3)).padding_tokens == 7
    with pytest.raises(RuntimeError, match="padded position"):
        jacobian(5)
