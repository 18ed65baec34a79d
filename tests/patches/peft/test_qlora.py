"""4-bit bases, with the real bitsandbytes and transformers' own loading."""

import functools
import weakref

import family_models
import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import accel
from accel._dispatch._accuracy import Error, relative_error
from accel.patches.peft import lora
from helpers import assert_close, fallbacks
from lora_models import adapted, assert_no_worse, batch_for, fused_nodes, like_stock, peft, step

pytest.importorskip("bitsandbytes")
pytestmark = pytest.mark.filterwarnings("ignore:.*use_reentrant")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    family_models.build("qwen3").bfloat16().save_pretrained(folder)
    return folder


@pytest.fixture
def quantized(folder):
    def load(dtype, compute_dtype=None, **options):
        options = {f"bnb_4bit_{name}": value for name, value in {"quant_type": "nf4", **options}.items()}
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=compute_dtype or dtype, **options)
        return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, dtype=dtype)

    return load


@pytest.mark.parametrize(
    "options", [{}, {"use_double_quant": True}, {"quant_type": "fp4"}, {"quant_storage": "bfloat16"}], ids=str
)
def test_in_fp32(quantized, options):
    nodes = like_stock(adapted(quantized(torch.float32, **options), lora_dropout=0.1))
    assert nodes == {"qkv": 2, "gate and up": 2, "gated": 2, "single": 2}


@pytest.mark.parametrize("prepared", [False, True], ids=["as TRL has it", "with fp32 norms and checkpointing"])
def test_in_bf16_under_autocast(quantized, prepared):
    truth, _ = step(adapted(quantized(torch.float32), lora_dropout=0.1))
    model = quantized(torch.bfloat16)
    if prepared:
        model = peft.prepare_model_for_kbit_training(model, gradient_checkpointing_kwargs={"use_reentrant": False})
    model = adapted(model, lora_dropout=0.1)
    stock, _ = step(model, torch.bfloat16)
    accel.patch_all(skip=["linear"] * prepared, strict=True)
    results, nodes = step(model, torch.bfloat16)
    assert nodes.total() == (2 * 7 if prepared else 2 * 4)
    assert_no_worse(results, stock, truth)


@pytest.mark.parametrize("skip", [[], ["linear"]], ids=["the CPU's matmul", "PyTorch's"])
def test_an_fp32_input_is_rounded_no_more_than_by_stock(quantized, skip):
    layer = adapted(quantized(torch.bfloat16)).get_decoder().layers[0].mlp.up_proj.train()
    x, grad_output = (torch.randn(64, width).bfloat16().float() for width in (128, 192))
    weight = lora._dequantize(layer.base_layer, torch.float32) + layer.get_delta_weight("default")

    def errors(is_fused):
        with torch.autocast("cpu", torch.bfloat16):
            output = layer(x.requires_grad_())
        assert bool(fused_nodes(output)) == is_fused
        (grad_x,) = torch.autograd.grad(output, x, grad_output)
        return relative_error(output, x @ weight.T), relative_error(grad_x, grad_output @ weight)

    stock = errors(False)
    accel.patch_all(skip=skip, strict=True)
    for ours, theirs in zip(errors(bool(skip)), stock, strict=True):
        Error("a result", ours, theirs).require_no_worse()


def test_no_expanded_weight_is_kept(quantized, monkeypatch):
    model, expanded = adapted(quantized(torch.float32)).train(), []
    accel.patch_all(strict=True)
    dequantize = lora._dequantize

    def watched(*args):
        weight = dequantize(*args)
        assert not any(earlier() for earlier in expanded)
        expanded.append(weakref.ref(weight.untyped_storage()))
        return weight

    monkeypatch.setattr(lora, "_dequantize", watched)
    loss = model(**batch_for(model)).loss
    assert len(expanded) == 2 * 7
    loss.backward()
    assert len(expanded) == 2 * 2 * 7 - 3  # the first q, k and v have an input without a gradient


def test_another_compute_dtype_runs_stock(quantized):
    model = adapted(quantized(torch.bfloat16, torch.float32))
    assert not like_stock(model, 0, functools.partial(step, dtype=torch.bfloat16), only="lora")
    assert fallbacks("lora") == {("dtype", "bnb_4bit_compute_dtype")}


def test_generation(quantized):
    model = adapted(quantized(torch.float32)).eval()
    prompt = {"input_ids": batch_for(model)["input_ids"]}
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    stock = model.generate(**prompt, **options)
    accel.patch_all(strict=True)
    in_bf16 = any(getattr(layer, "support_avx512bf16_for_cpu", False) for layer in model.modules())
    assert_close(model.generate(**prompt, **options).logits, stock.logits, 1e-2 if in_bf16 else 1e-4)


def test_fp16_activations_under_bf16_autocast(quantized, request):
    layer = adapted(quantized(torch.float16, torch.bfloat16)).get_decoder().layers[0].mlp.up_proj.train()
    x = torch.randn(2, 20, 128).half()
    torch.set_autocast_enabled("cuda", True)  # the only one that PEFT asks about
    request.addfinalizer(lambda: torch.set_autocast_enabled("cuda", False))
    with torch.autocast("cpu", torch.bfloat16):
        stock = layer(x)
        accel.patch_all(skip="linear", strict=True)
        assert_close(layer(x), stock, 0)
    assert stock.dtype == torch.float32
    assert fallbacks("lora") == {("dtype", "the input")}


@pytest.mark.parametrize("is_trained", [False, True])
def test_an_fp32_bias(quantized, is_trained):
    """bitsandbytes casts it for good in its first call, and with it the gradient."""

    def run():
        layer = adapted(quantized(torch.bfloat16)).get_decoder().layers[0].mlp.up_proj.train()
        layer.base_layer.bias = torch.nn.Parameter(torch.randn(192), is_trained)
        with torch.autocast("cpu", torch.bfloat16):
            total = sum(layer(x).square().sum() for x in torch.randn(2, 20, 128).bfloat16())
        total.backward()
        return [p.grad for p in layer.parameters() if p.requires_grad], fused_nodes(total)

    stock, _ = run()
    accel.patch_all(strict=True)
    results, nodes = run()
    assert_close(results, stock, 2e-2)
    assert nodes == {"single": 1 if is_trained else 2}


@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
def test_an_8bit_base_runs_stock_and_is_named(folder):
    config = BitsAndBytesConfig(load_in_8bit=True)
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, dtype=torch.float32)
    assert not like_stock(adapted(model, lora_dropout=0.1), 1e-4, only=["lora", "text_mlp"])
    assert fallbacks("lora") == {("quantised", "peft.tuners.lora.bnb.Linear8bitLt")}
