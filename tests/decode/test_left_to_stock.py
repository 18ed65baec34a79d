"""What a step cannot serve runs stock, and `status()` says why."""

import sys

import family_models
import pytest
import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import accel
from generation import assert_same, at_token, decoding, generate, passing, text_batch
from helpers import assert_close, fallbacks


@pytest.fixture
def model():
    return family_models.build("qwen3")


def assert_left_to_stock(model, fallback, options=dict, batch=None):
    batch = batch or text_batch()
    stock = generate(model, batch, 4, min_new_tokens=None, **options())
    accel.patch_all(skip="speculation")
    with decoding() as totals:
        output = generate(model, batch, 4, min_new_tokens=None, **options())
    assert_same(output, stock)
    assert totals.eager_steps == 0
    assert fallbacks("generate") == {fallback}
    return stock, output


class Halving(DynamicCache):
    def update(self, k, v, *args, **kwargs):
        return super().update(k, v / 2, *args, **kwargs)


@pytest.mark.parametrize(
    ("subject", "options"),
    [
        ("beam search", lambda: {"num_beams": 2}),
        ("assisted decoding", lambda: {"prompt_lookup_num_tokens": 2}),
        ("assisted decoding", lambda: {"assistant_model": family_models.build("llama")}),
        ("use_cache", lambda: {"use_cache": False}),
        ("the cache", lambda: {"cache_implementation": "static"}),
        ("the cache", lambda: passing(Halving())),
    ],
)
def test_options(model, subject, options):
    assert_left_to_stock(model, ("unsupported", subject), options, {"input_ids": text_batch()["input_ids"][:1]})


@pytest.mark.parametrize("states", ["attentions", "hidden_states"])
def test_inner_states(states):
    model = family_models.build("qwen3", "eager")
    stock, output = assert_left_to_stock(model, ("unsupported", f"output_{states}"), lambda: {f"output_{states}": True})
    assert_close(output[states][1:], stock[states][1:], 1e-4)


def test_synced_gpus(model):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        assert_left_to_stock(model, ("sharded", "synced_gpus"), lambda: {"synced_gpus": True})
    finally:
        torch.distributed.destroy_process_group()


def test_a_layer_on_disk(model, tmp_path):
    import accelerate

    places = dict.fromkeys(["lm_head", "model.embed_tokens", "model.rotary_emb", "model.norm", "model.layers.0"], "cpu")
    accelerate.dispatch_model(model, places | {"model.layers.1": "disk"}, main_device="cpu", offload_dir=tmp_path)
    assert_left_to_stock(model, ("sharded", "Qwen3DecoderLayer"))


@pytest.mark.parametrize("path", ["model", "model.layers.1", "model.layers.1.self_attn"])
def test_a_hook_that_could_see_the_mask(model, path):
    model.get_submodule(path).register_forward_pre_hook(lambda *_: None)
    assert_left_to_stock(model, ("hooked", type(model.get_submodule(path)).__name__))


def test_a_sliding_window():
    config = family_models.config("qwen3")
    config.sliding_window, config.layer_types = 4, ["full_attention", "sliding_attention"]
    model = family_models.randomised(lambda: family_models.model_class("qwen3")(config))
    assert_left_to_stock(model, ("unsupported", "the cache"))
    accel.unpatch_all()
    assert_left_to_stock(model, ("unsupported", "attention"), lambda: passing(DynamicCache()))


def test_attention_dropout(model):
    model.model.layers[1].self_attn.attention_dropout = 0.5
    assert_left_to_stock(model.train(), ("unsupported", "attention"))


def halving_values(update):
    return lambda self, k, v, *args, **kwargs: update(self, k, v / 2, *args, **kwargs)


@pytest.mark.parametrize(
    ("kind", "subject"), [(DynamicCache, "the cache's update"), (DynamicLayer, "DynamicLayer.update")]
)
def test_a_replaced_update(model, monkeypatch, kind, subject):
    monkeypatch.setattr(kind, "update", halving_values(kind.update))
    assert_left_to_stock(model, ("replaced", subject))


def test_a_replaced_attention_function(model, monkeypatch):
    sdpa = ALL_ATTENTION_FUNCTIONS["sdpa"]
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._local_mapping, "sdpa", halving_values(sdpa))
    assert_left_to_stock(model, ("replaced", "the attention implementation 'sdpa'"))


def test_a_replaced_mask_builder(model, monkeypatch):
    monkeypatch.setitem(ALL_MASK_ATTENTION_FUNCTIONS._local_mapping, "sdpa", lambda **_: None)
    assert_left_to_stock(model, ("replaced", "the attention implementation 'sdpa'"))


def test_a_replaced_callee(model, monkeypatch):
    monkeypatch.setattr(sys.modules[type(model).__module__], "create_causal_mask", lambda **_: None)
    assert_left_to_stock(model, ("replaced", "create_causal_mask"))


def test_a_rotary_from_another_library(model, monkeypatch):
    modeling = sys.modules[type(model).__module__]
    rotary = modeling.apply_rotary_pos_emb
    monkeypatch.setattr(modeling, "apply_rotary_pos_emb", lambda q, k, *tables: rotary(q, k / 2, *tables))
    assert_left_to_stock(model, ("replaced", "apply_rotary_pos_emb"))


def test_unpatching_in_the_middle_of_a_call(model):
    stock = generate(model, text_batch())
    accel.patch_all()
    assert_same(generate(model, text_batch(), **at_token(4, accel.unpatch_all)), stock)


def test_unpatching_in_the_middle_of_a_step(model):
    """As another thread could. The later layers then get the stand-in mask, so the step has to be made again."""
    stock, calls = generate(model, text_batch()), []

    def unpatch_in_the_fourth_call(*_):
        calls.append(None)
        if len(calls) == 4:
            accel.unpatch_all()

    model.model.layers[0].mlp.register_forward_hook(unpatch_in_the_fourth_call)
    accel.patch_all()
    assert_same(generate(model, text_batch()), stock)
    assert fallbacks("generate") == {("replaced", "a layer")}


def test_a_prefill_in_chunks_may_end_with_one_token(model):
    batch = text_batch()
    stock = generate(model, batch, prefill_chunk_size=17)
    accel.patch_all(strict=True)
    assert_same(generate(model, batch, prefill_chunk_size=17), stock)
