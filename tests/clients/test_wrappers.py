"""Libraries that wrap, move or rewrite a model."""

import pytest
import torch
import transformers

import accel
from accel._models import tiny_model
from accel._models._released import MODEL_TYPES
from helpers import assert_close, kernel_calls

PROJECTIONS = ["q_proj", "k_proj", "gate_proj", "up_proj", "down_proj", "qkv", "linear_fc1"]
ADAPTERS = {
    "dora": ("LoraConfig", {"target_modules": PROJECTIONS, "use_dora": True}),
    "lora on the head and the patches": (
        "LoraConfig",
        {"target_modules": ["lm_head", "patch_embed.proj", "pos_embed"]},
    ),
    "whole copies": (
        "LoraConfig",
        {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "q_norm", "post_attention_layernorm", "norm2"]},
    ),
    "ia3": ("IA3Config", {"target_modules": ["k_proj", "up_proj", "down_proj"], "feedforward_modules": ["down_proj"]}),
    "norms": ("LNTuningConfig", {"target_modules": ["k_norm", "post_attention_layernorm", "norm2"]}),
}


def step(model):
    """Without the logits, which a fused loss leaves out."""
    batch = tiny_model.batch()
    model.train().zero_grad()
    loss = model(**batch, labels=batch["input_ids"].masked_fill(torch.arange(18) < 9, -100)).loss
    loss.backward()
    return {"loss": loss.detach()} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@torch.no_grad()
def last_logits(model):
    return model.eval()(**tiny_model.batch()).logits[:, -1]


@pytest.mark.parametrize("kind", ADAPTERS)
def test_peft_trains_disables_and_merges(like_stock, kind):
    peft, (name, options) = pytest.importorskip("peft"), ADAPTERS[kind]

    def run():
        torch.manual_seed(0)
        model = peft.get_peft_model(tiny_model.build(), getattr(peft, name)(**options))
        for parameter in filter(lambda p: p.requires_grad, model.parameters()):
            parameter.data += 0.1 * torch.randn_like(parameter)  # a new adapter changes nothing
        results = step(model) | {"adapted": last_logits(model)}
        with model.disable_adapter():
            results["disabled"] = last_logits(model)
        assert not torch.allclose(results["adapted"], results["disabled"], atol=1e-3)
        return results | {"merged": last_logits(model.merge_and_unload())}

    like_stock(run, fused_loss=True)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_device_map_with_parts_on_the_disk(like_stock, checkpoint, tmp_path, model_type):
    pytest.importorskip("accelerate")
    folder, text = checkpoint(model_type), "model.language_model"
    places = {f"{text}.{name}": "cpu" for name in ("embed_tokens", "layers.0", "rotary_emb")}
    places |= dict.fromkeys(["model.visual", f"{text}.layers.1", f"{text}.norm", "lm_head"], "disk")

    def run():
        load = transformers.AutoModelForImageTextToText.from_pretrained
        model, batch = load(folder, device_map=places, offload_folder=tmp_path / "offload"), tiny_model.batch()
        assert model.lm_head.weight.is_meta
        loss = model.train()(**batch, labels=batch["input_ids"].masked_fill(torch.arange(18) < 9, -100)).loss
        return loss.detach(), last_logits(model), model.generate(**batch, max_new_tokens=3)

    like_stock(run, fused_loss=True)


@pytest.mark.on_demand
@pytest.mark.parametrize(
    ("model_type", "backend", "fused_loss"), [("qwen3_vl", "inductor", False), ("qwen3_vl_moe", "aot_eager", True)]
)
def test_a_compiled_model_that_first_saw_text_alone(model_type, backend, fused_loss):
    model = tiny_model.build(model_type)
    stock = step(model)
    accel.patch_all(strict=True, fused_loss=fused_loss)
    torch.compiler.reset()
    model.compile(backend=backend)
    model(input_ids=torch.arange(36).view(2, 18))
    with kernel_calls("cpu") as calls:
        assert_close(step(model), stock, 1e-4)
    assert calls["rms_norm"]


@pytest.mark.on_demand
def test_a_dflash_step_of_model_optimizer(like_stock):
    speculative = pytest.importorskip("modelopt.torch.speculative")
    draft = {"num_hidden_layers": 2, "target_layer_ids": [0, 2], "head_dim": 32}
    options = {"dflash_block_size": 3, "dflash_num_anchors": 4, "dflash_mask_token_id": 0}
    options |= {"dflash_use_torch_compile": False, "dflash_architecture_config": draft}

    def run():
        torch.manual_seed(0)
        results = step(speculative.convert(tiny_model.build(layers=4), [("dflash", options)]))
        assert results["dflash_module.fc.weight"].any()
        return results

    assert like_stock(run, fused_loss=True)["add_layer_norm"], "the vision tower ran"
