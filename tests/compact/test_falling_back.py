"""Where sharing or leaving out padding would change a result, `compact` falls back, and `status()` says why."""

import copy

import family_models
import pytest
import torch

import accel
from accel._models.tiny_model import STOP
from generation import cache_of, passing
from helpers import fallbacks
from shared_batches import GROUP, batch_of, labels_of, like_stock, saving, step

TEXT = [[1, 2, 3, 4, 5], [1, 2, 3, 6]]


@pytest.fixture
def model():
    return family_models.build("qwen3_vl")


def tokens_saved(saved):
    return saved.padding_tokens, saved.shared_tokens


def test_dropout_gives_each_row_its_own_noise(model):
    from lora_models import adapted

    model, batch = adapted(model, lora_dropout=0.5), batch_of(GROUP)
    accel.patch_all(compact=True, strict=True)
    with saving() as saved:
        logits = model.train()(**batch).logits
    assert (*tokens_saved(saved), saved.shared_patches) == (3, 0, 0)
    assert not torch.allclose(logits[0, :10], logits[1, :10])
    assert fallbacks("compact") == {("unsupported", "dropout")}
    assert like_stock(lambda: model.eval()(**batch).logits[:, :12]).shared_tokens


@pytest.mark.parametrize(("model_type", "left"), [("qwen3_vl", None), ("qwen3_vl", [0, 1]), (family_models.OMNI, None)])
def test_labelled_padding(model_type, left):
    model = family_models.build(model_type, "eager" if left else "sdpa")  # which has no cheap result before a row
    batch = batch_of([[1, 2, 3, 4, 5], [1, 2, 3]], left)
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100) if left else batch["input_ids"]
    assert tokens_saved(like_stock(lambda: step(model, batch, labels=labels))) == (0, 0)
    assert fallbacks("compact") == {("unsupported", "a label")}
    assert tokens_saved(like_stock(lambda: accel.token_logprobs(model, labels=labels, **batch).logprobs)) == (0, 0)
    assert fallbacks("compact") == {("unsupported", "a label")}


def test_labels_for_the_last_places(model):
    batch = batch_of([TEXT[0], TEXT[1][:3]], [0, 2])
    assert like_stock(lambda: model(**batch, labels=labels_of(batch)[:, -3:], logits_to_keep=3).loss).padding_tokens


def test_gradients_of_the_callers_embeddings(model):
    batch = batch_of(TEXT)

    def run():
        embeds = model.get_input_embeddings()(batch["input_ids"]).detach().requires_grad_()
        loss = model(inputs_embeds=embeds, attention_mask=batch["attention_mask"], labels=labels_of(batch)).loss
        return torch.autograd.grad(loss, embeds)

    assert tokens_saved(like_stock(run)) == (1, 0)
    assert fallbacks("compact") == {("unsupported", "inputs_embeds")}


def test_gradients_that_a_hook_takes_from_the_embeddings(model):
    seen = []
    model.get_input_embeddings().register_forward_hook(lambda module, args, output: seen.append(output))
    batch = batch_of(TEXT)
    saved = like_stock(lambda: torch.autograd.grad(model(**batch, labels=labels_of(batch)).loss, seen[-1]))
    assert tokens_saved(saved) == (1, 0)


def test_gradients_of_the_pixels(model):
    batch = batch_of(GROUP)
    pixels = batch["pixel_values"].requires_grad_()
    saved = like_stock(lambda: torch.autograd.grad(model(**batch, labels=labels_of(batch)).loss, pixels))
    assert (saved.shared_tokens, saved.shared_patches) == (2 * 3, 0)  # up to the image
    assert fallbacks("compact") == {("unsupported", "each image")}


@pytest.mark.parametrize("path", ["", "layers.0", "layers.1.mlp.up_proj", "norm"])
def test_a_hook_sees_the_batchs_shape(model, path):
    shapes = []

    def hook(module, args, output):
        shapes.append((output if torch.is_tensor(output) else output[0]).shape[:2])

    model.model.language_model.get_submodule(path).register_forward_hook(hook)
    assert tokens_saved(like_stock(lambda: step(model, batch_of(TEXT)))) == (0, 0)
    assert shapes == [(2, 5)] * 2
    assert fallbacks("compact") == {("hooked", path or "Qwen3VLTextModel")}


def test_a_hook_on_the_tower_sees_every_image(model):
    model.model.visual.blocks[0].register_forward_pre_hook(lambda module, args: None)
    assert like_stock(lambda: step(model, batch_of(GROUP))).shared_patches == 0
    assert fallbacks("compact") == {("hooked", "blocks.0")}


def test_a_module_that_mixes_tokens(model):
    class Centred(torch.nn.SiLU):
        def forward(self, x):
            return super().forward(x - x.mean(1, keepdim=True))

    model.model.language_model.layers[0].mlp.act_fn = Centred()
    assert tokens_saved(like_stock(lambda: step(model, batch_of(TEXT)))) == (0, 0)
    assert fallbacks("compact") == {("unsupported", f"{__name__}.Centred")}


def test_a_torch_module_that_is_not_trusted(model):
    model.model.language_model.layers[0].mlp.act_fn = torch.nn.Softmax(1)  # over the tokens
    assert tokens_saved(like_stock(lambda: step(model, batch_of(TEXT)))) == (0, 0)
    assert fallbacks("compact") == {("unsupported", "torch.nn.modules.activation.Softmax")}


def test_a_tuner_that_is_not_trusted(model):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(model, peft.VeraConfig(r=4, target_modules=["q_proj"], init_weights=False))
    assert tokens_saved(like_stock(lambda: step(model, batch_of(TEXT)))) == (0, 0)
    assert fallbacks("compact") == {("unsupported", "peft.tuners.vera.layer.Linear")}


def centred(x):
    return x - x.mean(tuple(range(x.dim() - 1)), keepdim=True)


def quantise_dynamically(model, monkeypatch):
    torch.ao.quantization.quantize_dynamic(model.model.language_model, {torch.nn.Linear}, inplace=True)
    return "unsupported", "torch.ao.nn.quantized.dynamic.modules.linear.Linear"


def replace_a_functional(model, monkeypatch):
    linear = torch.nn.functional.linear
    mixing = lambda x, weight, bias=None: linear(centred(x) if x.shape[-1] == 192 else x, weight, bias)  # noqa: E731
    monkeypatch.setattr(torch.nn.functional, "linear", mixing)
    return "replaced", "linear"


def set_a_function_as_the_activation(model, monkeypatch):
    mlp = model.model.language_model.layers[0].mlp
    del mlp.act_fn
    mlp.act_fn = centred
    return "replaced", "act_fn"


def use_a_weight_of_another_class(model, monkeypatch):
    class Centring(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function is torch.nn.functional.linear:
                return function(centred(args[0]), args[1].as_subclass(torch.Tensor))
            return super().__torch_function__(function, types, args, kwargs)

    layer = model.model.language_model.layers[0].mlp.down_proj
    layer.weight = torch.nn.Parameter(layer.weight.detach().as_subclass(Centring))
    return "quantised", "Linear.weight"


def round_what_is_cached(model, monkeypatch):
    from transformers import DynamicLayer

    update = DynamicLayer.update
    monkeypatch.setattr(DynamicLayer, "update", lambda self, k, *rest, **more: update(self, centred(k), *rest, **more))
    return "replaced", "DynamicLayer.update"


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize(
    "change",
    [
        quantise_dynamically,
        replace_a_functional,
        set_a_function_as_the_activation,
        use_a_weight_of_another_class,
        round_what_is_cached,
    ],
)
def test_other_ways_to_mix_tokens(model, monkeypatch, change):
    fallback = change(model, monkeypatch)
    assert tokens_saved(like_stock(torch.no_grad()(lambda: model(**batch_of(TEXT)).logits))) == (0, 0)
    assert fallbacks("compact") == {fallback}


def test_a_variant_of_lora_that_takes_a_mean_over_the_batch(model):
    peft = pytest.importorskip("peft", "0.22")
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, velora_config=peft.VeloraConfig())
    model = peft.get_peft_model(model, config)
    assert tokens_saved(like_stock(lambda: step(copy.deepcopy(model), batch_of(TEXT)))) == (0, 0)
    assert fallbacks("compact") == {("unsupported", "VeloraLinearVariant")}


def test_a_cache_that_was_cropped_to_nothing(model):
    @torch.no_grad()
    def run():
        cache = cache_of(model(**batch_of([[1, 2], [3, 4]]), use_cache=True))
        cache.crop(-2)
        return model(**batch_of(TEXT), **passing(cache)).logits

    assert tokens_saved(like_stock(run)) == (0, 0)
    assert fallbacks("compact") == {("unsupported", "the cache")}


def test_continuous_batching(model):
    transformers = pytest.importorskip("transformers", "5.20")
    configs = {
        "generation_config": transformers.GenerationConfig(max_new_tokens=3, do_sample=False, eos_token_id=STOP),
        "continuous_batching_config": transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=64),
    }

    def run():
        answers = model.generate_batch(TEXT, progress_bar=False, **configs)
        return torch.tensor([answer.generated_tokens for answer in answers.values()])

    assert tokens_saved(like_stock(run)) == (0, 0)


@pytest.mark.parametrize(
    ("subject", "options"),
    [
        ("the attention mask", {"attention_mask": torch.tensor([[1, 1, 2, 2, 2], [1, 1, 1, 2, 0]])}),
        ("the attention mask", {"attention_mask": torch.ones(2, 1, 5, 5, dtype=torch.bool)}),
        ("output_attentions", {"output_attentions": True}),
    ],
)
def test_inputs(subject, options):
    model = family_models.build("qwen3_vl", "eager")
    batch = batch_of(TEXT) | {"position_ids": torch.arange(5).expand(3, 2, 5)} | options
    assert tokens_saved(like_stock(lambda: model(**batch).logits)) == (0, 0)
    assert fallbacks("compact") == {("unsupported", subject)}


def test_a_few_common_tokens_are_not_worth_sharing(model):
    assert tokens_saved(like_stock(lambda: step(model, batch_of([[1, *[2] * 30], [1, *[3] * 29]])))) == (1, 0)


def test_other_families_are_named():
    family_models.model_class("qwen4")
    own = [
        p
        for p in accel.patch_all(compact=True, strict=True).patches
        if p.name == "compact" and p.module.endswith("qwen4")
    ]
    assert [(p.state, p.cause) for p in own] == [("skipped", "absent")]
