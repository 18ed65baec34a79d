"""A fusion may go around a submodule only if nothing but stock's code would have run there."""

import family_models
import pytest
import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import accel
from accel._dispatch._select import is_offered
from helpers import assert_close, fallbacks, kernel_calls, on_demand

LAYER, BLOCK = "model.language_model.layers.0", "model.visual.blocks.0"
BYPASSED = {
    "qwen3_vl": [
        f"{LAYER}.post_attention_layernorm",
        f"{LAYER}.self_attn.q_norm",
        "model.language_model.layers.1.self_attn.k_norm",
        f"{LAYER}.self_attn.v_proj",
        f"{LAYER}.mlp.gate_proj",
        "model.language_model.layers.1.mlp.up_proj",
        "model.visual.patch_embed.proj",
        f"{BLOCK}.norm2",
        f"{BLOCK}.attn.qkv",
        "lm_head",
    ],
    "qwen2_5_vl": [f"{BLOCK}.norm2", f"{BLOCK}.mlp.act_fn", "model.visual.merger.mlp"],
}


def hook(module, seen):
    module.register_forward_hook(lambda module, args, output: seen(output))


def wrap_forward(module, seen):
    forward = module.forward
    module.forward = lambda x: seen(forward(x))


def subclass(module, seen):
    forward = module.forward
    module.__class__ = type("Adapted", (type(module),), {"forward": lambda self, x: seen(forward(x))})


def logits(model, batch):
    with torch.no_grad():
        return model(**batch).logits[batch["attention_mask"].bool()]


@family_models.on_demand_on_rigs
@pytest.mark.parametrize("meddle", [hook, wrap_forward, subclass])
@pytest.mark.parametrize("model_type", BYPASSED)
def test_submodules_that_are_not_bare_are_called(target, model_type, meddle):
    model = family_models.build(model_type).to(target.device, torch.bfloat16)
    batch, called = family_models.batch(model_type, target.device), []
    for name in BYPASSED[model_type]:
        meddle(model.get_submodule(name), lambda output, name=name: called.append(name) or 1.25 * output)
    stock, by_stock = logits(model, batch), sorted(called)
    called.clear()
    accel.patch_all(strict=True)
    with kernel_calls(target.backend) as calls:
        assert_close(logits(model, batch), stock, 3e-2)
    assert sorted(called) == by_stock
    assert calls["add_rms_norm"], "the bare ones are still fused"


def test_a_replaced_step_of_the_zero_centred_norm_is_called():
    norm, x = family_models.build("qwen3_5").model.language_model.norm, torch.randn(3, 128)
    accel.patch_all(strict=True)
    norm._norm = torch.tanh
    assert torch.equal(norm(x), x.tanh() * (1 + norm.weight))


@pytest.mark.parametrize("choice", ["registered", *map(on_demand, ["eager", "in SDPA's place", "dropout"])])
def test_the_attention_that_the_user_chose_runs(target, monkeypatch, choice):
    if (choice, target.backend) == ("dropout", "npu"):
        pytest.skip("the rig does not model stock's dropout")
    seen = []

    def theirs(module, q, *args, **options):
        seen.append(q.dtype)
        return sdpa_attention_forward(module, 2 * q, *args, **options)

    model = family_models.build("qwen3_vl").to(target.device, torch.bfloat16)
    batch = family_models.batch("qwen3_vl", target.device)
    if choice == "dropout":
        for block in model.model.visual.train().blocks:
            block.attn.attention_dropout = 1.0
    elif choice == "in SDPA's place":
        monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", theirs)
    else:
        monkeypatch.setitem(AttentionInterface._global_mapping, "registered", theirs)
        model.set_attn_implementation(choice)
    stock, by_stock = logits(model, batch), seen[:]
    seen.clear()
    accel.patch_all(strict=True)
    with kernel_calls(target.backend) as calls:
        assert_close(logits(model, batch), stock, 3e-2)
    assert not calls["varlen_attention"]
    assert seen == by_stock
    assert bool(seen) == (choice in ("registered", "in SDPA's place"))


def test_linear_serves_bf16_alone_and_leaves_other_layers_be(target):
    if not is_offered("linear", torch.device(target.device)):
        pytest.skip("PyTorch's own is used")
    model, batch = family_models.build("qwen3"), family_models.batch("qwen3")
    layer, x = torch.nn.Linear(64, 64).bfloat16(), torch.randn(4, 64).bfloat16()
    accel.patch_all(only="linear", strict=True)
    with kernel_calls("cpu") as calls:
        logits(model, batch)
        layer(x)
        with torch.autocast("cpu", torch.float16):
            logits(model, batch)
    assert not calls
    with kernel_calls("cpu") as calls, torch.autocast("cpu", torch.bfloat16):
        patched = logits(model, batch)
    assert calls == {"linear": 15}, "seven in each layer, and the head"
    accel.unpatch_all()
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(patched, logits(model, batch), 2e-2)


def test_linear_leaves_a_replaced_forward_of_all_linear_layers_in_charge(monkeypatch):
    model, batch = family_models.build("qwen3").bfloat16(), family_models.batch("qwen3")
    accel.patch_all(strict=True)
    monkeypatch.setattr(torch.nn.Linear, "forward", lambda self, x: x.new_ones(*x.shape[:-1], self.out_features))
    assert logits(model, batch).eq(1).all()


@pytest.mark.parametrize("hooked", [False, True], ids=["bare", "hooked"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_towers_sum_and_norm_stay_fused_under_autocast(target, dtype, hooked):
    """Autocast widens a layer norm on some devices, which a hook on the MLP would see."""
    model, seen = family_models.build("qwen3_vl").to(target.device, dtype), []
    batch = family_models.without_video(family_models.batch("qwen3_vl", target.device))
    if hooked:
        for block in model.model.visual.blocks:
            block.mlp.register_forward_pre_hook(lambda module, args: seen.append(args[0].dtype))
    with torch.autocast(model.device.type, torch.bfloat16):
        stock, by_stock = logits(model, batch), seen[:]
        seen.clear()
        accel.patch_all(only="vision_add_norm", strict=True)
        with kernel_calls(target.backend) as calls:
            assert_close(logits(model, batch), stock, 1e-2)
    assert seen == by_stock
    if target.backend == "npu" and (hooked or dtype == torch.float32):
        assert calls or fallbacks("add_layer_norm") == {("unsupported", "the npu kernel")}
    else:
        assert calls == {"add_layer_norm": 2}
