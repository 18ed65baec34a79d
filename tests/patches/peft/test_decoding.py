"""Adapters in a decoding step: stock's results, from one op for each group of projections."""

import collections

import family_models
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import accel
from accel._dispatch._accuracy import Error, relative_error
from generation import REPLAYED, TOKENS, assert_same, decoding, follow, generate
from helpers import assert_close, fallbacks, kernel_calls, lacks_tensor_cores, on_demand, slow_in_triton
from lora_models import TEXT, adapted, autocast

BF16 = torch.bfloat16
LAYERS, STEPS = 2, 2
ALL_SEVEN = {"lora_add_qkv": 1, "lora_add_swiglu": 1, "lora_add": 2}


def prompts(rows=3, device="cpu"):
    ids = torch.randint(200, (rows, 2), generator=torch.Generator().manual_seed(0)).to(device)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def qwen3(dtype=torch.float32, device="cpu", adapter_dtype=None, **options):
    """Its weights are those of bf16 in any dtype."""
    model = adapted(family_models.build("qwen3"), **options).eval().bfloat16().to(device, dtype)
    for name, weight in model.named_parameters():
        if "lora_" in name:
            weight.data = weight.data.to(adapter_dtype or torch.float32)
    return model


def sums_in(calls, steps=STEPS):
    """By op, for one layer in one step."""
    return {name: count / (LAYERS * steps) for name, count in calls.items() if name.startswith("lora_add")}


def like_stock(model, tolerance=1e-4, **options):
    stock = generate(model, prompts(), STEPS + 1, **options)
    accel.patch_all(strict=True)
    with kernel_calls("cpu") as calls:
        assert_same(generate(model, prompts(), STEPS + 1, **options), stock, tolerance)
    return sums_in(calls)


@slow_in_triton
@pytest.mark.parametrize(
    ("dtype", "adapter_dtype", "cast_to"),
    [(BF16, None, None), (BF16, None, BF16), on_demand(BF16, BF16, None), on_demand(torch.float32, None, BF16)],
    ids=["fp32 adapters", "under autocast", "bf16 adapters", "an fp32 model under autocast"],
)
def test_is_no_worse_than_stock(target, dtype, adapter_dtype, cast_to):
    truth = generate(qwen3(), prompts(8), STEPS + 1)
    truth.sequences = truth.sequences.to(target.device)
    model, batch = qwen3(dtype, target.device, adapter_dtype), prompts(8, target.device)
    with autocast(model, cast_to):
        stock = generate(model, batch, STEPS + 1, **follow(truth))
        accel.patch_all(strict=True)
        with kernel_calls(target.backend) as calls:
            output = generate(model, batch, STEPS + 1, **follow(truth))
    assert sums_in(calls) == ({} if target.backend == "npu" else ALL_SEVEN), fallbacks()
    exact, ours, theirs = (torch.cat(each.logits[1:]).cpu() for each in (truth, output, stock))
    Error("logits", relative_error(ours, exact), relative_error(theirs, exact)).require_no_worse()


@pytest.mark.parametrize(
    ("options", "sums"),
    [
        ({"target_modules": ["q_proj", "v_proj"]}, {"lora_add_qkv": 1}),
        ({"target_modules": ["up_proj", "o_proj"]}, {"lora_add_swiglu": 1, "lora_add": 1}),
        ({"target_modules": ["down_proj"]}, {"lora_add": 1}),
        ({"rank_pattern": {"k_proj": 20, "up_proj": 1}, "alpha_pattern": {"v_proj": 3}, "use_rslora": True}, ALL_SEVEN),
        ({"lora_dropout": 0.3}, ALL_SEVEN),
        ({"lora_bias": True}, {}),
        ({"use_dora": True}, {}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_settings(options, sums):
    assert like_stock(qwen3(**options)) == sums


@pytest.mark.parametrize("model_type", ["qwen2", on_demand("qwen3_5"), on_demand("qwen3_vl_moe")])
def test_other_families(model_type):
    assert like_stock(adapted(family_models.build(model_type), target_modules=TEXT).eval())


def test_active_dropout_keeps_stocks_draws():
    assert not like_stock(qwen3(lora_dropout=0.3).train(), do_sample=True)


def test_several_active_adapters():
    model = adapted(qwen3(), "other", target_modules=["v_proj"]).eval()
    model.base_model.set_adapter(["default", "other"])
    assert like_stock(model) == {"lora_add_swiglu": 1, "lora_add": 2}


@pytest.mark.parametrize("change", ["merge_adapter", "disable_adapter_layers"])
def test_adapters_that_add_nothing(change):
    model = qwen3()
    getattr(model.base_model, change)()
    assert not like_stock(model)


def test_beam_search():
    assert like_stock(qwen3(), num_beams=2) == ALL_SEVEN


@pytest.mark.parametrize(
    "part", ["", "base_layer", "lora_A.default", *map(on_demand, ["lora_B.default", "lora_dropout.default"])]
)
def test_a_hook_on_a_part_runs(part):
    model = qwen3()
    layer = model.get_decoder().layers[0].self_attn.k_proj
    layer.get_submodule(part).register_forward_hook(lambda module, args, output: 3 * output)
    assert like_stock(model)["lora_add_qkv"] == 1 / LAYERS


def test_an_input_that_stock_refuses_is_refused():
    layer = qwen3(BF16).get_decoder().layers[0].mlp.up_proj
    layer.cast_input_dtype_enabled = False
    accel.patch_all(strict=True)
    with torch.no_grad(), pytest.raises(RuntimeError, match="dtype"):
        layer(torch.ones(2, 1, 128, dtype=BF16))


@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
@pytest.mark.parametrize("bits", [4, on_demand(8)])
def test_a_quantised_base_is_called(tmp_path, bits):
    pytest.importorskip("bitsandbytes")
    family_models.build("qwen3").save_pretrained(tmp_path)
    config = BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
    model = adapted(AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)).eval()
    assert like_stock(model, 1e-4 if bits == 4 else 2e-2) == ALL_SEVEN

    layer, x = model.get_decoder().layers[0].mlp.up_proj, torch.randn(40, 1, 128)
    with torch.no_grad(), autocast(model, BF16):
        output = layer(x)
        accel.unpatch_all()
        assert_close(output, layer(x), 1e-3)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.overloadpacket.__name__] += not func.is_view
        return func(*args, **(kwargs or {}))


def test_without_a_kernel_an_adapter_is_two_matmuls_and_a_sum(target):
    """As on Ascend. Its weights are cast for the first step, and not again."""

    def operators(model):
        totals = []
        for tokens in (2, 2, 3):
            with autocast(model, BF16), Operators() as seen:
                generate(model, prompts(3, target.device), tokens)
            totals.append(seen.counts)
        return totals[2] - totals[1]

    accel.patch_all(skip=["lora_add", "lora_add_swiglu", "lora_add_qkv"])
    plain, ours = operators(family_models.build("qwen3").to(target.device, BF16)), operators(qwen3(BF16, target.device))
    assert ours["_to_copy"] == plain["_to_copy"]
    assert ours["add"] - plain["add"] == 7 * LAYERS
    assert ours["mul"] == plain["mul"]


def launches_in_a_layer(driver, build, rows, cast_to):
    def captured(layers):
        model = build()
        text = model.get_decoder()
        text.layers, text.config.num_hidden_layers = text.layers[:layers], layers
        text.config.layer_types = text.config.layer_types[:layers]
        with autocast(model, cast_to), driver.counting("captured launches") as counts, decoding() as totals:
            generate(model, prompts(rows, "cuda"), min_new_tokens=TOKENS)
        assert (totals.captures, totals.replayed_steps) == (1, REPLAYED), fallbacks()
        return counts["captured launches"]

    captured(1)  # after which nothing is left to set up
    return captured(2) - captured(1)


@pytest.mark.rig("cuda")
@pytest.mark.parametrize(
    ("rows", "adapter_dtype", "cast_to", "launches"),
    [on_demand(32, None, None, 18), (1, BF16, None, 18), on_demand(8, None, BF16, 18), on_demand(64, None, BF16, 20)],
    ids=str,
)
def test_launches_in_a_replayed_layer(driver, rows, adapter_dtype, cast_to, launches):
    """Beyond 32 rows, q, k and v are three of PyTorch's matmuls, as they are without adapters."""
    if lacks_tensor_cores("cuda"):
        pytest.skip("the kernels for decoding need tensor cores")
    accel.patch_all(strict=True)
    assert launches_in_a_layer(driver, lambda: qwen3(BF16, "cuda", adapter_dtype), rows, cast_to) <= launches


@pytest.mark.rig("cuda")
@pytest.mark.on_demand
def test_a_replay_reads_the_adapters_anew():
    def run(**options):
        model = qwen3(BF16, "cuda")

        def write(ids, scores):
            model.get_decoder().layers[0].mlp.up_proj.lora_B.default.weight.data.mul_(1.5)
            return scores

        with autocast(model, BF16):
            torch.set_autocast_cache_enabled(False)
            return generate(
                model,
                prompts(2, "cuda"),
                min_new_tokens=TOKENS,
                logits_processor=[write, *options.get("logits_processor", ())],
            )

    stock = run()
    accel.patch_all(strict=True)
    with decoding() as totals:
        assert_same(run(**follow(stock)), stock, 3e-2)
    assert totals.replayed_steps == REPLAYED, fallbacks()
