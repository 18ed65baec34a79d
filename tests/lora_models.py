"""Tiny models with adapters, and a training step of them."""

import collections
import contextlib

import family_models
import pytest
import torch

import accel
from accel._dispatch._accuracy import Error, relative_error
from helpers import assert_close

peft = pytest.importorskip("peft")

TEXT = r".*layers\.\d+\.\w+\.\w+_proj"


def adapted(model=None, name="default", **options):
    """By default, on every linear layer of Qwen3-VL but the head. No adapter starts at zero."""
    model = family_models.build("qwen3_vl") if model is None else model
    torch.manual_seed(len(name))
    config = peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", "init_lora_weights": False, **options})
    if isinstance(model, peft.PeftModel):
        model.add_adapter(name, config)
    else:
        model = peft.get_peft_model(model, config, name)
    for key, parameter in model.named_parameters():
        if f"lora_B.{name}." in key:
            parameter.data /= 10  # or they would outweigh the model, and one rounding decide a step's error
    return model


def batch_for(model):
    batch = family_models.batch(model.config.model_type, model.device)
    real = batch["attention_mask"].bool()
    return batch | {"labels": batch["input_ids"].masked_fill(~(real & real.roll(1, 1)), -100), "use_cache": False}


def autocast(model, dtype):
    return torch.autocast(model.device.type, dtype) if dtype else contextlib.nullcontext()


def step(model, dtype=None, loss_of=lambda model, batch: model(**batch).loss):
    """The loss, every gradient, and the next random numbers. Also, how many outputs each fused node has."""
    torch.manual_seed(0)
    model.train().zero_grad()
    with autocast(model, dtype):
        loss = loss_of(model, batch_for(model))
    nodes = fused_nodes(loss)
    loss.backward()
    results = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return results | {"loss": loss.detach(), "random": torch.rand(4, device=model.device)}, nodes


def fused_nodes(tensor):
    """Counts them by kind: "qkv", "gate and up", "gated" and "single"."""
    kinds, seen, waiting = collections.Counter(), set(), [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        seen.add(node)
        waiting += [each for each, _ in node.next_functions]
        if node.name() == "accel_loraBackward":
            kinds["gated" if node.sources == 2 else {1: "single", 2: "gate and up", 3: "qkv"}[len(node.layout)]] += 1
    return kinds


def like_stock(model, tolerance=1e-4, run=step, **options):
    """Requires stock's results of a step, and returns its fused nodes."""
    accel.unpatch_all()
    stock, _ = run(model)
    accel.patch_all(strict=True, **options)
    results, nodes = run(model)
    assert_close(results, stock, tolerance)
    return nodes


def assert_no_worse(results, stock, truth):
    """Of the adapters' gradients, all in one. In bf16, a small one is right or wrong by luck."""
    ours, theirs, true = (
        torch.cat([t.flatten().cpu() for name, t in sorted(each.items()) if "lora_" in name])
        for each in (results, stock, truth)
    )
    assert relative_error(theirs, true) < 0.1, "stock and the truth do not share their masks"
    Error("gradients", relative_error(ours, true), relative_error(theirs, true)).require_no_worse()
