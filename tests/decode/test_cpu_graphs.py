"""On the CPU a step is replayed, or goes on eagerly without a warning."""

import contextlib

import family_models
import pytest
import torch

import accel
from generation import REPLAYED, TOKENS, assert_same, at_token, decoding, follow, generate, text_batch, with_lora
from helpers import assert_close, fallbacks, on_demand


@pytest.fixture(autouse=True)
def no_warning(caplog):
    yield
    assert not [each.message for each in caplog.get_records("call") if each.name.startswith("accel")]


def totals_like_stock(model, skip=(), **options):
    stock = generate(model, text_batch(), **options)
    seed = torch.get_rng_state()
    accel.patch_all(strict=True, skip=skip)
    with decoding() as totals:
        assert_same(generate(model, text_batch(), **options), stock)
    assert torch.equal(torch.get_rng_state(), seed)
    return totals


@pytest.mark.parametrize("mode", [on_demand(contextlib.nullcontext), torch.inference_mode])
@pytest.mark.parametrize("model_type", ["llama", on_demand("qwen3_vl"), on_demand("qwen3_5")])
def test_sampling_from_a_graph(model_type, mode):
    model = family_models.build(model_type)
    with mode():
        assert totals_like_stock(model, do_sample=True).replayed_steps == REPLAYED, fallbacks()


def test_adapters_with_dropout_take_stocks_random_numbers():
    model = with_lora(family_models.build("qwen3"), lora_dropout=0.2).train()
    assert totals_like_stock(model, do_sample=True).replayed_steps == REPLAYED, fallbacks()


def test_the_references_are_replayed_too():
    assert totals_like_stock(family_models.build("qwen3"), skip="cpu").replayed_steps == REPLAYED, fallbacks()


def test_autocast_gives_the_eager_steps_logits():
    model = family_models.build("qwen3")
    accel.patch_all(strict=True, skip="decode_graph")
    with torch.autocast("cpu"):
        eager = generate(model, text_batch())
        accel.unpatch_all()
        accel.patch_all(strict=True)
        with decoding() as totals:
            assert_close(generate(model, text_batch(), **follow(eager)).logits, eager.logits, 1e-6)
    assert totals.replayed_steps == REPLAYED, fallbacks()


def test_a_layer_that_reads_values_is_not_replayed():
    class Reading(torch.nn.Module):
        def forward(self, x):
            return x / max(x.abs().flatten().tolist())

    accel.plugin.trust(Reading, under=["replay"])
    model = family_models.build("qwen3")
    model.model.norm = Reading()
    assert totals_like_stock(model).eager_steps == TOKENS - 1
    assert fallbacks("decode_graph") == {("unsupported", "tolist() or numpy()")}


def test_another_backends_kernels_are_not_recorded(add_plugin):
    add_plugin(accel.Backend("other", "cpu", list))
    assert totals_like_stock(family_models.build("qwen3")).eager_steps == TOKENS - 1
    assert fallbacks("decode_graph") == {("unsupported", "other")}


def test_weights_that_move_to_shared_memory_are_not_read_where_they_were():
    model = family_models.build("qwen3")
    stock = generate(model, text_batch())
    accel.patch_all(strict=True)
    with decoding() as totals:
        assert_same(generate(model, text_batch(), **at_token(7, model.share_memory)), stock)
    assert 0 < totals.replayed_steps < REPLAYED
