"""Steps replayed from a graph give stock's tokens, or are not replayed."""

import family_models
import pytest
import torch
from transformers import DynamicCache

import accel
from accel import _graph
from accel._dispatch._accuracy import full_fp32
from accel._models import tiny_model
from accel.patches.transformers.generate import decoder
from generation import (
    REPLAYED,
    TOKENS,
    assert_same,
    at_token,
    decoding,
    each_tuner,
    ending_after,
    follow,
    generate,
    passing,
    text_batch,
    tuned,
    with_lora,
)
from helpers import fallbacks

pytestmark = pytest.mark.rig("cuda")


@pytest.fixture
def model():
    return family_models.build("qwen3_vl").cuda()


@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen2_vl", "llama"])
def test_sampling_with_one_seed_gives_stocks_tokens(like_stock, model_type):
    model, batch = family_models.build(model_type).cuda(), family_models.batch(model_type, "cuda")
    if model_type == "qwen3_vl":  # stock 4.57 fails to repeat a video
        batch = family_models.without_video(batch)
    with full_fp32(model.device):
        assert like_stock(model, batch, do_sample=True, num_return_sequences=2).replayed_steps == REPLAYED


def test_a_replayed_token_has_few_launches_and_one_sync(driver, patch_with_graphs, model):
    def events(tokens):
        with driver.counting("captures", "replays", "syncs", "launches", "captured launches") as counts:
            generate(model, batch, tokens, eos_token_id=tiny_model.PAD)
        return counts

    batch = text_batch("cuda")
    patch_with_graphs()
    events(TOKENS)
    short, long = events(TOKENS), events(TOKENS + 1)
    assert (short["captures"], short["replays"]) == (1, REPLAYED + 1)  # with the check
    assert (long["replays"] - short["replays"], long["syncs"] - short["syncs"]) == (1, 1)
    assert long["launches"] - short["launches"] < short["captured launches"] / 2


def test_inference_mode(like_stock, model):
    with torch.inference_mode():
        assert like_stock(model).replayed_steps == REPLAYED


def test_beside_a_graph_that_was_captured_in_inference_mode(like_stock, model):
    other = torch.cuda.CUDAGraph()
    with torch.inference_mode(), torch.cuda.graph(other):
        torch.rand(1, device="cuda")
    assert like_stock(model).replayed_steps == REPLAYED, fallbacks()


def test_the_cache_grows_under_a_new_graph(like_stock, model, monkeypatch):
    monkeypatch.setattr(decoder, "_LEAST_ROOM", 16)
    totals = like_stock(model, tokens=64)
    assert (totals.captures, totals.eager_steps, totals.replayed_steps) == (2, 5, 58)


def test_a_short_answer_is_not_captured(like_stock, model):
    totals = like_stock(model, tokens=6)
    assert (totals.eager_steps, totals.captures) == (5, 0)


@pytest.mark.parametrize(("length", "captures"), [(6, 0), (7, 1)])
def test_an_answer_that_may_be_short_is_captured_later(like_stock, model, length, captures):
    assert like_stock(model, tokens=40, **ending_after(text_batch("cuda"), [2, length])).captures == captures


def test_a_step_is_screened_once_for_each_model_and_layout(patch_with_graphs, model, monkeypatch):
    def is_screened(batch):
        screens.clear()
        with decoding() as totals:
            generate(model, batch)
        assert totals.replayed_steps == REPLAYED
        return bool(screens)

    screens, screen, batch = [], _graph._StayOnDevice, text_batch("cuda")
    monkeypatch.setattr(_graph, "_StayOnDevice", lambda device: (screens.append(device), screen(device))[1])
    patch_with_graphs()
    assert is_screened(batch)
    update(model)
    assert not is_screened({name: t[:, 2:] for name, t in batch.items()})
    assert is_screened({name: t[:1] for name, t in batch.items()})
    assert not is_screened(batch)
    model.train()
    assert is_screened(batch)


def test_captures_share_one_pool_and_leave_the_allocators_cache_alone(patch_with_graphs, model, monkeypatch):
    monkeypatch.setattr(torch.cuda, "empty_cache", pytest.fail)
    patch_with_graphs()
    reserved = []
    for _ in range(4):
        generate(model, text_batch("cuda"))
        reserved.append(torch.cuda.memory_reserved())
    assert accel.status().decoding.captures == 4
    assert len(set(reserved[1:])) == 1


def test_a_cache_that_changes_at_each_step_is_captured_once(patch_with_graphs, model):
    def run():
        cache = DynamicCache()

        def swap_rows(ids, scores):
            cache.batch_select_indices(torch.tensor([1, 0], device="cuda"))
            return scores

        return generate(model, text_batch("cuda"), 20, logits_processor=[swap_rows], **passing(cache))

    stock = run()
    patch_with_graphs()
    with decoding() as totals:
        assert_same(run(), stock)
    assert totals.captures == 1
    assert fallbacks("decode_graph") == {("unsupported", "the cache or the shape of an input")}


def test_graphs_can_be_skipped(patch_with_graphs, model):
    patch_with_graphs(skip=["cuda", "decode_graph"])
    with decoding() as totals:
        generate(model, text_batch("cuda"))
    assert (totals.eager_steps, totals.captures) == (TOKENS - 1, 0)


def test_fp32_adapters_under_autocast_as_accelerate_wraps_a_model(patch_with_graphs, model):
    """Each forward frees the casts that autocast has kept, and keys are fp32 where values are bf16."""
    model = with_lora(model)
    base = model.get_base_model()
    base.forward = torch.autocast("cuda", torch.bfloat16)(base.forward)
    stock = generate(model, text_batch("cuda"))
    patch_with_graphs()
    with decoding() as totals:
        assert_same(generate(model, text_batch("cuda"), **follow(stock)), stock, 2e-2)
    assert totals.replayed_steps == REPLAYED, fallbacks()


def test_a_rollout_in_training_mode_draws_stocks_dropout(like_stock, model):
    model = with_lora(model, lora_dropout=0.3).train()
    model.enable_input_require_grads()
    assert like_stock(model, do_sample=True).replayed_steps == REPLAYED, fallbacks()


@each_tuner
def test_trusted_tuners(like_stock, model, tuner):
    assert like_stock(tuned(model, tuner)).replayed_steps == REPLAYED, fallbacks()


def test_trainable_tokens(like_stock, model):
    assert like_stock(with_lora(model, trainable_token_indices=[1, 2])).replayed_steps == REPLAYED, fallbacks()


def test_an_adapter_with_a_replaced_method_is_not_captured(like_stock, model, monkeypatch):
    model = with_lora(model)
    monkeypatch.setattr(type(mlp_of(model).down_proj), "_cast_input_dtype", lambda self, x, dtype: 2 * x)
    assert like_stock(model).captures == 0
    assert fallbacks("decode_graph") == {("replaced", "Linear._cast_input_dtype")}


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize("config", ["PromptTuningConfig", "PrefixTuningConfig"])
def test_learnt_prompts(like_stock, config):
    """The first drops the position ids, and the second brings a cache of its own."""
    peft = pytest.importorskip("peft")
    config = getattr(peft, config)(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = peft.get_peft_model(family_models.build("qwen3").cuda(), config).eval()
    assert like_stock(model).replayed_steps == REPLAYED, fallbacks()


def test_hidden_states_asked_for_once_do_not_end_graphs(like_stock, model):
    assert like_stock(model, output_hidden_states=True).eager_steps == 0
    assert like_stock(model).replayed_steps == REPLAYED


def mlp_of(model):
    return model.get_decoder().layers[1].mlp


def update(model):
    mlp_of(model).down_proj.weight.data *= 3


def replace(model):
    mlp_of(model).down_proj.weight = torch.nn.Parameter(mlp_of(model).down_proj.weight * 3)


def move(model):
    weight = mlp_of(model).down_proj.weight
    weight.data = weight.data * 3


def hook(model):
    mlp_of(model).register_forward_hook(lambda module, args, output: 3 * output)


def rescale(model):
    mlp_of(model).down_proj.scale_layer(3)


def switch(model):
    model.set_adapter("other")


def disable(model):
    model.base_model.disable_adapter_layers()


def merge(model):
    model.merge_adapter()


def changeable(change):
    model = family_models.build("qwen3_vl").cuda()
    return model if change in (update, replace, move, hook) else with_lora(with_lora(model), "other")


each_change = pytest.mark.parametrize("change", [update, replace, move, hook, rescale, switch, disable, merge])


@each_change
def test_a_change_between_calls(like_stock, change):
    model = changeable(change)
    assert like_stock(model).replayed_steps == REPLAYED
    change(model)
    assert like_stock(model).replayed_steps == (0 if change is hook else REPLAYED)
    assert fallbacks("decode_graph") == ({("hooked", "layers.1.mlp")} if change is hook else set())


@pytest.mark.parametrize("token", [3, 7], ids=["before the check", "while replaying"])
@each_change
def test_a_change_in_the_middle_of_a_call(patch_with_graphs, change, token):
    def run():
        model = changeable(change)
        return generate(model, text_batch("cuda"), **at_token(token, lambda: change(model)))

    stock = run()
    patch_with_graphs()
    with decoding() as totals:
        assert_same(run(), stock)
    assert (totals.replayed_steps == REPLAYED) == (change is update)
    assert fallbacks("decode_graph") == (set() if change is update else {("replaced", "the model")})


def test_a_module_of_the_users_own_is_not_captured(like_stock, model):
    class Fading(torch.nn.SiLU):
        def forward(self, x):
            self.calls = getattr(self, "calls", 0) + 1
            return super().forward(x) / (1 + self.calls % TOKENS // 8)

    mlp_of(model).act_fn = Fading()
    assert like_stock(model).captures == 0
    assert fallbacks("decode_graph") == {("unsupported", f"{__name__}.Fading")}


def test_advice_on_what_keeps_generate_from_a_graph(like_stock, model):
    hook(model)
    like_stock(model)
    status = accel.status()
    (fallback,) = (each for each in status.fallbacks if each.name == "decode_graph")
    assert fallback.reason in status.advice


def test_an_offloaded_model_is_not_captured(like_stock):
    import accelerate

    totals = like_stock(accelerate.cpu_offload(family_models.build("qwen3"), "cuda"))
    assert (totals.eager_steps, totals.captures) == (TOKENS - 1, 0)
    assert fallbacks("decode_graph") == {("sharded", "embed_tokens")}
