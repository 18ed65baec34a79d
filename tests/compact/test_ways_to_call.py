"""The inputs, wrappers and modes that users bring. Each gives stock's results, and saves what it should."""

import copy
from concurrent.futures import ThreadPoolExecutor

import family_models
import pytest
import torch
from family_models import OMNI
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper, offload_wrapper
from torch.nn.functional import pad

import accel
from accel._models._building import transformers_release
from accel._models.tiny_model import PAD
from generation import assert_same, cache_of, each_tuner, generate, passing, tuned
from helpers import assert_close, fallbacks, on_demand
from shared_batches import GROUP, PROMPT, batch_of, from_release_5, labels_of, like_stock, saving, step

TEXT = [[1, 2, 3, 4, 5], [1, 2, 3, 6]]


@pytest.fixture
def model():
    return family_models.build("qwen3_vl")


def tokens_saved(saved):
    return saved.padding_tokens, saved.shared_tokens


@pytest.mark.parametrize("shape", [None, (1, 5), (2, 5), (3, 1, 5), (3, 2, 5), (4, 1, 5), (4, 2, 5)], ids=str)
def test_position_ids(model, shape):
    batch, positions = batch_of(TEXT), shape and torch.arange(5).expand(shape)
    assert tokens_saved(like_stock(lambda: step(model, batch, position_ids=positions))) == (1, 3)
    saved = like_stock(lambda: model(batch["input_ids"], position_ids=positions, use_cache=False).logits)
    assert tokens_saved(saved) == (0, 3)


@pytest.mark.parametrize(
    ("rows", "left", "expected"),
    [([[], *TEXT], None, (6, 3)), ([[1, 2, 3]], [2], (1, 0)), ([[1, 2, 3], [1, 2, 3], [1, 2]], None, (1, 5))],
    ids=["all padding", "one row", "no token of its own"],
)
def test_unusual_rows(model, rows, left, expected):
    assert tokens_saved(like_stock(lambda: step(model, batch_of(rows, left)))) == expected


@pytest.mark.parametrize("model_type", ["qwen3_vl", OMNI])
def test_videos_of_several_frames_and_audio(model_type):
    from ranks.samples import sample

    model, row = family_models.build(model_type), sample(model_type, "video audio" if model_type == OMNI else "video")
    batch = {name: torch.cat([tensor, tensor]) for name, tensor in row.items()}

    def run():
        return {name: t for name, t in step(model, batch).items() if "k_proj.bias" not in name}  # which is rounding

    saved, length = like_stock(run), batch["input_ids"].shape[1]
    assert (saved.shared_tokens, saved.shared_patches) == (length - 5 * (model_type == OMNI), 24)
    assert like_stock(torch.no_grad()(lambda: model(**batch).logits)).shared_tokens


@pytest.mark.parametrize("masked", [False, True])
@from_release_5
def test_the_balancing_loss_and_the_router_logits(masked):
    model, batch = family_models.build("qwen3_vl_moe").train(), batch_of(TEXT)
    mask = batch["attention_mask"] if masked else None

    def run():
        output = model(batch["input_ids"], mask, labels=labels_of(batch), output_router_logits=True)
        if output.get("router_logits") is None:
            pytest.skip("this release does not return them")
        gates = [parameter for name, parameter in model.named_parameters() if name.endswith("mlp.gate.weight")]
        return output.aux_loss, torch.autograd.grad(output.aux_loss, gates), [t[:9] for t in output.router_logits]

    assert tokens_saved(like_stock(run)) == (masked, 3)


@pytest.mark.parametrize("frozen", ["visual", "language_model"])
def test_frozen_parts(model, frozen):
    getattr(model.model, frozen).requires_grad_(False)
    assert like_stock(lambda: step(model, batch_of(GROUP))).shared_tokens == 21


@pytest.mark.parametrize("autocast", [False, on_demand(True)])
def test_fp16_and_autocast(model, autocast):
    def run():
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            return step(model if autocast else model.half(), batch_of(GROUP))

    assert like_stock(run, 0.1 if autocast else 0.02).shared_tokens == 21


@pytest.mark.parametrize("at_padding", [False, True])
def test_shift_labels(model, at_padding):
    batch = batch_of(TEXT)
    shifted = pad(labels_of(batch)[:, 1:], (0, 1), value=7 if at_padding else -100)
    saved = like_stock(lambda: step(model, batch, shift_labels=shifted))
    assert tokens_saved(saved) == ((0, 0) if at_padding else (1, 3))


def test_logits_of_chosen_places(model):
    assert like_stock(lambda: model(**batch_of(TEXT), logits_to_keep=torch.tensor([1, 3])).logits).shared_tokens == 3


def test_neftune(model):
    neftune = pytest.importorskip("transformers.integrations.neftune")
    model.get_input_embeddings().neftune_noise_alpha = 5
    model.get_input_embeddings().register_forward_hook(neftune.neftune_post_forward_hook)
    assert tokens_saved(like_stock(lambda: step(model, batch_of(TEXT)))) == (1, 0)


@each_tuner
def test_trusted_tuners(model, tuner):
    model = tuned(model, tuner)
    saved = like_stock(lambda: step(model, batch_of(GROUP)))
    assert (*tokens_saved(saved), saved.shared_patches) == (3, 21, 32)
    assert not fallbacks("compact")


def test_prompt_tuning(model):
    peft = pytest.importorskip("peft")
    sizes = {"num_virtual_tokens": 2, "token_dim": 128, "num_layers": 2, "num_attention_heads": 2}
    model = peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", **sizes))
    batch = {name: batch_of(TEXT)[name] for name in ("input_ids", "attention_mask")}

    def run():
        loss = model(**batch, labels=labels_of(batch)).loss
        return loss, torch.autograd.grad(loss, list(model.prompt_encoder.parameters()))

    assert tokens_saved(like_stock(run)) == (1, 0)


def test_checkpointing_with_the_cache_left_on(model):
    model.train().gradient_checkpointing_enable()
    batch, keys = batch_of(TEXT), []

    def run():
        keys.append(model(**batch, use_cache=True).keys())
        return step(model, batch, use_cache=True)

    assert like_stock(run).shared_tokens == 2 * 3
    assert keys[0] == keys[1]


def test_unpatching_before_a_checkpoints_backward_is_an_error():
    model, batch = family_models.build("qwen3_vl", "eager").train(), batch_of(TEXT)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    accel.patch_all(compact=True, strict=True)
    loss = model(**batch, labels=labels_of(batch)).loss
    accel.unpatch_all()
    with pytest.raises(RuntimeError, match="turned off between"):
        loss.backward()


@pytest.mark.parametrize("wrapper", [checkpoint_wrapper, offload_wrapper])
def test_pytorchs_wrappers(model, wrapper):
    layers = model.model.language_model.layers
    for index, layer in enumerate(layers):
        layers[index] = wrapper(layer)
    assert like_stock(lambda: step(model, batch_of(GROUP))).shared_tokens == 21


def test_a_layer_on_disk(model, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    parts = [f"model.language_model.{name}" for name in ("embed_tokens", "layers.0", "norm", "rotary_emb")]
    places = dict.fromkeys([*parts, "model.visual", "lm_head"], "cpu") | {"model.language_model.layers.1": "disk"}
    model = accelerate.dispatch_model(model, places, main_device="cpu", offload_dir=tmp_path)
    assert like_stock(torch.no_grad()(lambda: model(**batch_of(GROUP)).logits[:, :12])).shared_tokens == 21


def test_flash_attention_as_the_implementation(model):
    """Which is not installed, and is not called."""
    batch = batch_of(TEXT)
    stock = step(model, batch)
    model.config.text_config._attn_implementation_internal = "flash_attention_2"
    accel.patch_all(compact=True, strict=True)
    assert_close(step(model, batch), stock, 1e-4)


def test_a_second_derivative_with_eager_attention():
    model, batch = family_models.build("qwen3_vl", "eager"), batch_of(GROUP, [2, 0, 1])
    weights = list(model.model.language_model.layers.parameters())

    def run():
        first = torch.autograd.grad(model(**batch, labels=labels_of(batch)).loss, weights, create_graph=True)
        return torch.autograd.grad(sum(t.square().sum() for t in first), weights)

    stock = run()
    accel.patch_all(compact=True, strict=True)
    assert_close(run(), stock, 1e-4)
    assert not fallbacks("compact")


def test_torch_func():
    model, batch = family_models.build("qwen3_vl", "eager"), batch_of(TEXT)
    batch["attention_mask"] = None

    def loss(weights):
        return torch.func.functional_call(model, weights, (), batch | {"labels": batch["input_ids"]}).loss

    assert tokens_saved(like_stock(lambda: torch.func.grad(loss)(dict(model.named_parameters())))) == (0, 0)
    assert fallbacks("compact") == {("compiling", "a torch.func transform")}


@pytest.mark.on_demand
@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiled(model, fullgraph):
    def run():
        torch.compiler.reset()
        model.compile(backend="eager", fullgraph=fullgraph)
        return step(model, batch_of(TEXT if fullgraph else GROUP))

    assert tokens_saved(like_stock(run)) == (0, 0)
    assert fallbacks("compact") == {("compiling", "torch.compile")}


@pytest.mark.parametrize(
    ("options", "shared"),
    [({"num_beams": 2}, 15), ({"cache_implementation": "static"}, 0), ({"prefill_chunk_size": 3}, 3)],
    ids=str,
)
def test_other_ways_to_generate(model, options, shared):
    batch = batch_of([TEXT[0]] * 2)
    stock = generate(model, batch, 3, **options)
    accel.patch_all(compact=True, strict=True)
    with saving() as saved:
        assert_same(generate(model, batch, 3, **options), stock)
    assert saved.shared_tokens == shared


@pytest.mark.parametrize(("model_type", "use_cache"), [("qwen3_vl", False), ("qwen3_vl", True), (OMNI, True)])
def test_generate_from_rows_padded_on_the_right(model_type, use_cache):
    model, batch = family_models.build(model_type), batch_of(TEXT)
    batch.pop("mm_token_type_ids", None)
    stock = generate(model, batch, 2, use_cache=use_cache)
    accel.patch_all(compact=True, strict=True)
    assert_same(generate(model, batch, 2, use_cache=use_cache), stock)
    assert fallbacks("compact") == {("unsupported", "a sequence")}
    assert like_stock(lambda: step(model, batch)).padding_tokens == 1


@pytest.mark.skipif(transformers_release() < (5, 4), reason="the loop has to bring cache_position")
def test_a_decoding_loop_of_the_callers_own_on_rows_padded_on_the_right(model):
    batch = batch_of(TEXT)

    @torch.no_grad()
    def next_logits():
        inputs = model.prepare_inputs_for_generation(batch["input_ids"], attention_mask=batch["attention_mask"])
        return model(**inputs).logits[:, -1]

    stock = next_logits()
    accel.patch_all(compact=True, strict=True)
    assert_close(next_logits(), stock)
    assert fallbacks("compact") == {("unsupported", "a sequence")}


def test_training_is_compacted_though_generate_is_anothers(model, monkeypatch):
    monkeypatch.setattr("transformers.GenerationMixin.generate", lambda self: None)
    accel.patch_all(compact=True)
    with saving() as saved:
        step(model, batch_of(TEXT))
    assert saved.padding_tokens == 1


def test_a_continued_cache(model):
    batch = batch_of([PROMPT, PROMPT[1:], PROMPT], [0, 1, 0])

    def run():
        first = generate(model, batch, 2)
        ids = pad(first.sequences, (0, 3), value=9)
        more = {"input_ids": ids, "attention_mask": (ids != PAD).long(), **passing(cache_of(first))}
        return generate(model, more, 2).logits

    assert tokens_saved(like_stock(run)) == (1, 10)
    assert fallbacks("compact") == {("unsupported", "the cache")}


def test_a_failed_forward_leaves_nothing_behind(model):
    batch = batch_of(GROUP)

    def run():
        with pytest.raises((ValueError, RuntimeError), match="do not match"):
            model(**batch | {"input_ids": batch["input_ids"] % 200}, labels=batch["input_ids"])
        return model.model(**batch).last_hidden_state[:, :12]

    assert like_stock(run).shared_tokens == 21


def test_two_threads(model):
    jobs = [(copy.deepcopy(model), batch_of(rows)) for rows in (GROUP, TEXT)]

    def run():
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(lambda job: step(*job), jobs))

    assert like_stock(run).shared_tokens == 21 + 3


def test_without_packed_attention_and_after_unpatching(model):
    batch = batch_of(GROUP)
    stock = model(**batch).logits
    assert like_stock(lambda: step(model, batch), skip="packed_attention").shared_tokens == 21
    accel.unpatch_all()
    assert torch.equal(model.eval()(**batch).logits, stock)
