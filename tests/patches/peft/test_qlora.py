"""4-bit bases, with the real bitsandbytes and transformers' own loading."""

import functools
import weakref

import family_models
import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import accel
from accel.patches.peft import lora
from helpers import assert_close, fallback_reasons
from lora_models import adapted, assert_no_worse, batch_for, like_stock, peft, step

pytest.importorskip("bitsandbytes")
pytestmark = pytest.mark.filterwarnings("ignore:.*use_reentrant")


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    family_models.build("qwen3").bfloat16().save_pretrained(folder)

    def load(dtype, compute_dtype=None, **options):
        options = {f"bnb_4bit_{name}": value for name, value in {"quant_type": "nf4", **options}.items()}
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=compute_dtype or dtype, **options)
        return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, dtype=dtype)

    return load


@pytest.mark.parametrize("options", [{}, {"use_double_quant": True}, {"quant_type": "fp4"}], ids=str)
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
    accel.patch_all(strict=True)
    results, nodes = step(model, torch.bfloat16)
    assert nodes.total() == (2 * 7 if prepared else 2 * 4)
    assert_no_worse(results, stock, truth)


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
    assert "bnb_4bit_compute_dtype" in fallback_reasons("lora")


def test_generation(quantized):
    model = adapted(quantized(torch.float32)).eval()
    prompt = {"input_ids": batch_for(model)["input_ids"]}
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    stock = model.generate(**prompt, **options)
    accel.patch_all(strict=True)
    assert_close(model.generate(**prompt, **options).logits, stock.logits, 1e-4)
