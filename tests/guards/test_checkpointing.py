"""A recomputation takes the path that its forward took, whatever hooks came or went between."""

import contextlib

import family_models
import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import accel
from accel._registry._op import OPS
from accel.batching import pack
from helpers import assert_close, kernel_calls, require_kernels

IDS = torch.arange(2, 14)[None]


def hooked(name):
    return lambda model: model.get_submodule(f"model.language_model.layers.0.{name}").register_forward_hook(ignore)


def ignore(*_):
    return None


def unhooked(model):
    return contextlib.nullcontext()


def flop_counter(model):
    return FlopCounterMode(display=False)


def gradients(model, forwards, backward=unhooked, **options):
    """Of the sum of one loss for each context in `forwards`."""
    model.train().zero_grad()
    model.gradient_checkpointing_enable({"use_reentrant": False, **options})
    ids, loss = IDS.to(model.device), 0
    for context in forwards:
        with context(model):
            loss += model(input_ids=ids, labels=ids, use_cache=False).loss
    with backward(model):
        loss.backward(retain_graph=not options)
    if not options:
        loss.backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("when", ["forward", "backward", "one forward of two"])
@pytest.mark.parametrize(
    "hook",
    [flop_counter, *map(hooked, ["mlp.act_fn", "self_attn.q_norm", "post_attention_layernorm"])],
    ids=["FLOP counter", "activation", "q norm", "layer norm"],
)
def test_hooks_that_come_and_go(hook, when):
    model = family_models.build("qwen3_vl")
    contexts = {"forward": [[hook]], "backward": [[unhooked], hook], "one forward of two": [[hook, unhooked]]}[when]
    stock = gradients(model, contexts[0])
    accel.patch_all(strict=True)
    with kernel_calls("cpu") as calls:
        assert_close(gradients(model, *contexts), stock, 1e-4)
    assert calls["swiglu"] or (hook, when) == (flop_counter, "forward")


@pytest.mark.parametrize("hooked_call", [0, 1])
def test_one_module_by_two_paths_in_one_checkpoint(hooked_call):
    mlp, x = family_models.build("qwen3").model.layers[0].mlp, torch.randn(3, 128, requires_grad=True)

    def twice(x):
        for call in range(2):
            with mlp.act_fn.register_forward_hook(ignore) if call == hooked_call else contextlib.nullcontext():
                x = mlp(x)
        return x.sum()

    stock = torch.autograd.grad(twice(x), x)
    accel.patch_all(strict=True)
    assert_close(torch.autograd.grad(checkpoint(twice, x, use_reentrant=False), x), stock)


@pytest.mark.cuda_ci
def test_two_packed_batches_in_one_checkpoint(target):
    require_kernels(OPS["varlen_attention"], target.device)
    model = family_models.build("qwen3_vl").to(target.device, torch.bfloat16)
    batches = [pack([{"input_ids": IDS[0, :n]}, {"input_ids": IDS[0, n:]}], model.config) for n in (7, 5)]

    def gradient():
        given = [{name: t.to(target.device) if torch.is_tensor(t) else t for name, t in b.items()} for b in batches]
        loss = checkpoint(
            lambda: sum(model(**batch).logits.float().square().sum() for batch in given), use_reentrant=False
        )
        return torch.autograd.grad(loss, model.model.language_model.layers[0].self_attn.v_proj.weight)

    stock = gradient()
    accel.patch_all(only="packed_attention", strict=True)
    with kernel_calls(target.backend) as calls:
        assert_close(gradient(), stock, 3e-2)
    assert calls["varlen_attention"]


def test_a_checkpoint_within_another():
    mlp, x = family_models.build("qwen3").model.layers[0].mlp, torch.randn(3, 128, requires_grad=True)

    def gradient():
        with mlp.act_fn.register_forward_hook(ignore):
            y = checkpoint(lambda x: mlp(checkpoint(mlp, x.sin(), use_reentrant=False)), x, use_reentrant=False)
        return torch.autograd.grad(y.sum(), x)

    stock = gradient()
    accel.patch_all(strict=True)
    assert_close(gradient(), stock)


@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen3_vl_moe"])
def test_selective_checkpointing_of_matmuls(target, model_type):
    def policy(context, operator, *args, **options):
        is_matmul = operator.overloadpacket is torch.ops.aten.mm
        return CheckpointPolicy.MUST_SAVE if is_matmul else CheckpointPolicy.PREFER_RECOMPUTE

    model = family_models.build(model_type).to(target.device)
    stock = gradients(model, [unhooked])
    accel.patch_all(strict=True)
    with kernel_calls(target.backend) as calls:
        patched = gradients(model, [unhooked], context_fn=lambda: create_selective_checkpoint_contexts(policy))
    assert_close({name: 2 * gradient for name, gradient in patched.items()}, stock, 1e-4)
    assert calls.keys() & {"experts", "swiglu", "linear_swiglu"}
