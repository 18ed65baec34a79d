"""Whatever PEFT can express gives stock's results, fused where it can be."""

import functools

import family_models
import pytest
import torch
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

import accel
from accel._dispatch._select import is_offered
from accel._models._building import transformers_release
from accel._models._families import FAMILIES
from helpers import assert_close, can_serve, fallbacks, kernel_calls, on_demand, run_python, slow_in_triton
from lora_models import TEXT, adapted, assert_no_worse, batch_for, like_stock, peft, step

BLOCKS = {"qkv": 2, "gate and up": 2, "gated": 2}  # in two layers
TOWER = 2 * (2 * 4 + 2 * 2)  # for images and for video: four layers in each block, and two in each merger


def layer_of(model, name="mlp.down_proj"):
    return model.get_decoder().layers[1].get_submodule(name)


@pytest.mark.parametrize(
    "dropout", [pytest.param(0.0, marks=slow_in_triton), pytest.param(0.2, marks=pytest.mark.cuda_ci)]
)
def test_every_linear_layer_on_each_backend(target, dropout):
    """fp32 adapters on a bf16 model, under autocast."""
    model = adapted(family_models.build("qwen3_vl").bfloat16(), lora_dropout=dropout).to(target.device)
    stock, _ = step(model, torch.bfloat16)
    truth, _ = step(adapted(family_models.build("qwen3_vl").bfloat16().float(), lora_dropout=dropout).to(target.device))
    accel.patch_all(strict=True)
    with kernel_calls(target.backend) as calls:
        results, nodes = step(model, torch.bfloat16)

    assert nodes == BLOCKS | {"single": 2 + TOWER}
    assert calls["lora_linear"] == nodes["single"]
    assert (calls["norm_rotary_qk"], calls["add_rms_norm"]) == (2, 2)
    masks = 2 * 7 + TOWER if dropout else 0
    assert calls["dropout_mask"] == masks * is_offered("dropout_mask", model.device)
    for op in ("lora_down", "lora_down_grad"):  # which the first-use checks of `lora_linear` call too
        assert calls[op] >= masks if masks and can_serve(op, model.device) else calls[op] == 0
    assert not fallbacks("lora")
    assert torch.equal(results["random"], stock["random"])
    assert {name: t.dtype for name, t in results.items()} == {name: t.dtype for name, t in stock.items()}
    assert_no_worse(results, stock, truth)


@pytest.mark.parametrize("family", [on_demand(f, unless=f.model_type in ("qwen2_5_vl", "llama")) for f in FAMILIES])
def test_each_family(family):
    # For some MoEs, PEFT takes the MLP's names for the stacked experts too, and refuses dropout on those.
    targets = r".*layers\.\d+\.self_attn\.\w_proj" if family.moe else TEXT
    model = adapted(family_models.build(family.model_type), target_modules=targets, lora_dropout=0.1)
    if family.audio:
        model.config.model_type = family.model_type
    nodes = like_stock(model)
    assert nodes["single"]
    attention_layers = 1 if family.recurrent else 2
    assert nodes["qkv"] == attention_layers * ("text_norm_rotary" in family.patches)


def freeze(model, *parts):
    for name, parameter in model.named_parameters():
        if any(part in name for part in parts):
            parameter.requires_grad_(False)
    return model


def unfreeze(model, part):
    for name, parameter in model.named_parameters():
        if part in name:
            parameter.requires_grad_(True)
    return model


def two_active(**options):
    model = adapted(adapted(**options), "other", r=8, target_modules=["q_proj", "down_proj", "qkv"], lora_dropout=0.3)
    model.base_model.set_adapter(["default", "other"])
    return model


def one_merged():
    model = adapted(target_modules=TEXT)
    layer_of(model, "self_attn.k_proj").merge()
    layer_of(model, "mlp.up_proj").enable_adapters(False)
    return model


FUSED = {
    "ranks and scales by layer": lambda: adapted(rank_pattern={"k_proj": 7}, alpha_pattern={"up_proj": 50}),
    "rsLoRA": lambda: adapted(use_rslora=True, lora_dropout=0.1),
    "trained biases": lambda: adapted(bias="all"),
    "a bias in the adapter": lambda: adapted(lora_bias=True, lora_dropout=0.1),
    "two active adapters": lambda: two_active(lora_dropout=0.1),
    "one merged and one disabled": one_merged,
    "frozen a": lambda: freeze(adapted(lora_dropout=0.1), "lora_A"),
    "frozen b, and whole layers": lambda: freeze(adapted(), "up_proj.lora_B", "k_proj", "layers.0.mlp", "visual"),
    "trained base weights": lambda: unfreeze(adapted(), "base_layer"),
}


@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
@pytest.mark.parametrize("case", FUSED)
def test_what_is_fused(case):
    nodes = like_stock(FUSED[case]())
    assert {kind: nodes[kind] for kind in BLOCKS} == BLOCKS
    assert not fallbacks("lora")


def test_adapters_on_q_and_v_alone():
    """In the first layer nothing before them is trained, so k needs no gradient."""
    assert like_stock(adapted(target_modules=["q_proj", "v_proj"], lora_dropout=0.1)) == {"qkv": 2}


def test_an_adapter_on_the_last_projection_alone():
    assert like_stock(adapted(target_modules=["down_proj"])) == {"gated": 2}


def test_fp32_weights_under_autocast():
    """Stock sums the gradients of an fp32 input in fp32, so the projections of one do not share a node."""
    model = adapted(target_modules=TEXT, lora_dropout=0.1)
    (truth, _), (stock, _) = step(model), step(model, torch.bfloat16)
    accel.patch_all(skip="linear", strict=True)
    results, nodes = step(model, torch.bfloat16)
    assert nodes == {"single": 2 * 6, "gated": 2}
    assert_no_worse(results, stock, truth)


def test_fp32_adapters_outside_autocast_stay_in_fp32():
    model = adapted(family_models.build("qwen3").bfloat16())
    stock, _ = step(model)
    accel.patch_all(only="lora")
    results, nodes = step(model)
    assert_close(results, stock, 0)
    assert not nodes
    assert fallbacks("lora") == {("dtype", "an adapter")}


def test_the_base_layers_get_the_cpus_bf16_matmul_even_so():
    model = adapted(family_models.build("qwen3").bfloat16())
    accel.patch_all(only="linear")
    with kernel_calls("cpu") as calls:
        step(model)
    assert calls["linear"] == 2 * 7 + 1


def test_dora_is_named():
    assert not like_stock(adapted(target_modules=TEXT, use_dora=True, lora_dropout=0.1))
    assert fallbacks("lora") == {("unsupported", "DoraLinearVariant")}


def test_another_tuner_is_named():
    config = peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"])
    assert not like_stock(peft.get_peft_model(family_models.build("qwen3"), config))
    assert fallbacks("lora") == {("unsupported", "peft.tuners.ia3.layer.Linear")}


@pytest.mark.parametrize("name", ["self_attn.k_proj", "mlp.gate_proj", "mlp.down_proj"])
@pytest.mark.parametrize("part", ["", ".base_layer", ".lora_A.default", ".lora_B.default", ".lora_dropout.default"])
def test_a_hook_on_any_part_runs(name, part):
    model = adapted(family_models.build("qwen3"), lora_dropout=0.1)
    layer_of(model, name + part).register_forward_hook(lambda module, args, output: 2 * output)
    nodes = like_stock(model)
    assert sum(nodes[kind] for kind in BLOCKS) == 5
    assert fallbacks("lora") == {("hooked", type(layer_of(model, name + part)).__name__)}


def test_disabled_merged_and_mixed_adapters_in_inference():
    model = adapted(adapted(family_models.build("qwen3")), "other").eval()
    batch = {"input_ids": batch_for(model)["input_ids"]}

    @torch.no_grad()
    def run():
        logits = [model(**batch).logits, model(**batch, adapter_names=["other", "__base__"]).logits]
        model.merge_adapter()
        logits.append(model(**batch).logits)
        with model.disable_adapter():  # which unmerges them
            return [*logits, model(**batch).logits]

    stock = run()
    accel.patch_all(strict=True)
    assert_close(run(), stock)
    assert ("unsupported", "the call") in fallbacks("lora")
    assert not any(getattr(module, "merged", False) for module in model.modules())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_masks_again(reentrant):
    model = adapted(lora_dropout=0.2)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    with kernel_calls("cpu") as calls:
        like_stock(model)
    assert calls["lora_linear"] > 2 + TOWER


def test_a_recomputation_stops_before_the_last_matmul():
    class Matmuls(TorchDispatchMode):
        by_down = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.by_down += "mm" in func.__name__ and args[-1].shape == (192, 128) and args[-1].stride() == (1, 192)
            return func(*args, **(kwargs or {}))

    model = adapted(family_models.build("qwen3"))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    counts = []
    for patch in (accel.unpatch_all, accel.patch_all):
        patch()
        with Matmuls() as seen:
            step(model)
        counts.append(seen.by_down)
    assert counts == [4, 2]


def test_selective_checkpointing_runs_stock():
    model = adapted(family_models.build("qwen3"))
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    assert not like_stock(model)
    assert fallbacks("lora") == {("unsupported", "selective checkpointing")}


def test_a_second_derivative():
    def penalty(model, batch):
        trained = [p for p in model.parameters() if p.requires_grad]
        return sum(g.square().sum() for g in torch.autograd.grad(model(**batch).loss, trained, create_graph=True))

    model = adapted(family_models.build("qwen3", "eager"), lora_dropout=0.1)
    assert like_stock(model, run=functools.partial(step, loss_of=penalty))


def test_the_mlp_saves_its_input_gate_and_up():
    mlp = adapted(family_models.build("qwen3"), lora_dropout=0.1).get_decoder().layers[0].mlp.train()
    x, saved = torch.randn(1, 50, 128, requires_grad=True), {}

    def pack(tensor):
        if tensor.numel() >= x.numel() and not isinstance(tensor, torch.nn.Parameter):
            saved[tensor.data_ptr()] = tensor.shape[-1], tensor.dtype
        return tensor

    accel.patch_all(strict=True)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        mlp(x)
    values, masks = [(128, torch.float32), *[(192, torch.float32)] * 2], [(n, torch.bool) for n in (128, 128, 192)]
    assert sorted(saved.values(), key=str) == sorted(values + masks, key=str)


def test_saved_adapters_are_unchanged(tmp_path):
    model = adapted()
    model.save_pretrained(tmp_path / "stock")
    accel.patch_all(strict=True)
    step(model)
    model.save_pretrained(tmp_path / "patched")
    files = [(tmp_path / name / "adapter_model.safetensors").read_bytes() for name in ("stock", "patched")]
    assert files[0] == files[1]


def test_the_compiler_gets_stocks_code():
    model = adapted(family_models.build("qwen3"))
    mlp, x = layer_of(model, "mlp"), torch.randn(2, 5, 128)
    stock = mlp(x)
    accel.patch_all(strict=True)
    assert_close(torch.compile(mlp, fullgraph=True, backend="aot_eager")(x), stock)


def test_adapters_that_transformers_injects():
    model = family_models.build("qwen3")
    model.add_adapter(peft.LoraConfig(target_modules=TEXT, init_lora_weights=False, lora_dropout=0.1))
    assert like_stock(model) == BLOCKS | {"single": 2}
    model.disable_adapters()
    model.enable_input_require_grads()
    assert not like_stock(model)


def test_adapters_on_embeddings_and_convolutions_run_beside_fused_ones():
    model = adapted(target_modules=["embed_tokens", "patch_embed.proj", "o_proj"], lora_dropout=0.1)
    assert like_stock(model, fused_loss=True) == {"single": 2}
    assert fallbacks("lora") == {("unsupported", f"peft.tuners.lora.layer.{name}") for name in ("Embedding", "_ConvNd")}


@pytest.mark.filterwarnings("ignore:Unsupported layer type")
def test_adapters_on_experts_run_beside_fused_ones():
    options = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    assert like_stock(adapted(family_models.build("qwen3_vl_moe"), **options)) == {"qkv": 2}
    assert fallbacks("lora") == {("unsupported", "peft.tuners.lora.layer.ParamWrapper")}
    assert not fallbacks("experts") or transformers_release() < (5, 0)  # its PEFT computes a weight at each read


@pytest.mark.on_demand
def test_patching_before_peft_is_imported():
    run_python("""
        import sys, accel
        accel.patch_all(strict=True)
        assert "peft" not in sys.modules
        from lora_models import adapted, step
        assert step(adapted())[1]["qkv"] == 2, accel.status()
    """)
