"""Where stock lets a tensor be changed in place before the backward, a patched model gives stock's gradients."""

import contextlib

import family_models
import pytest
import torch
from family_models import BY_TYPE
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import accel
from accel._guards import _edits
from accel._models._families import find_family
from helpers import assert_close, kernel_calls, on_demand
from lora_models import adapted


def frozen(model):
    """Gradients pass through every layer, and no matmul needs its input."""
    model.requires_grad_(False).get_input_embeddings().requires_grad_()
    return model


SETUPS = {
    "trained": lambda model: model,
    "frozen": frozen,
    "LoRA": lambda model: adapted(model, lora_dropout=0.1),
    "LoRA on v and up": lambda model: adapted(model, target_modules=["v_proj", "up_proj", "lm_head"]),
}


def build(model_type, setup, dtype=torch.bfloat16, device="cpu"):
    return SETUPS[setup](family_models.build(model_type).to(device, dtype)).train()


def forward(model, **options):
    torch.manual_seed(0)
    batch = family_models.batch(find_family(model.config.model_type).model_type, model.device)
    if "input_features" in batch:
        batch["input_features"] = batch["input_features"].to(model.dtype)
    with torch.autocast(model.device.type, torch.bfloat16, enabled=model.dtype == torch.bfloat16):
        return model(**batch, labels=batch["input_ids"], use_cache=False, **options)


def gradients(model, loss):
    found = torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad], allow_unused=True)
    return torch.cat([each.flatten().float() for each in found if each is not None])


def floats_in(*values):
    return [each for each in tree_leaves(values) if isinstance(each, Tensor) and each.is_floating_point()]


@contextlib.contextmanager
def watching(model, paths):
    """Yields the inputs and outputs of those modules, as hooks would keep them."""
    seen = {}

    def watch(path):
        def keep(module, args, kwargs, output):
            seen.update({(path, index): each for index, each in enumerate(floats_in(args, kwargs, output))})

        return model.get_submodule(path).register_forward_hook(keep, with_kwargs=True)

    with contextlib.ExitStack() as hooks:
        for path in paths:
            hooks.enter_context(watch(path))
        yield seen


def kept_for_the_backward(model, paths):
    """Of the tensors that hooks on those modules see, the ones whose memory the backward reads."""
    saved = []
    note = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.detach()), lambda _: None)
    with watching(model, paths) as seen, note:
        forward(model)
    memory = {each.untyped_storage().data_ptr() for each in saved}
    return {key for key, each in seen.items() if each.untyped_storage().data_ptr() in memory}


@pytest.mark.parametrize(
    ("model_type", "setup", "dtype"),
    [
        ("qwen3_vl", "LoRA", torch.bfloat16),
        ("qwen3_5_moe", "trained", torch.bfloat16),
        ("qwen3", "frozen", torch.bfloat16),
        ("qwen3", "LoRA on v and up", torch.float32),
        *(
            on_demand(model_type, setup, dtype)
            for model_type in BY_TYPE
            for setup, dtype in [("trained", torch.bfloat16), ("frozen", torch.bfloat16)]
        ),
    ],
    ids=str,
)
def test_a_fusion_keeps_nothing_that_a_hook_can_reach_and_stock_lets_go(model_type, setup, dtype):
    """Each kind of module is hooked in turn, so a new fusion is covered without a word here."""
    model, kinds = build(model_type, setup, dtype), {}
    for path, module in model.named_modules():
        if ".lora_" not in path and type(module).forward is not nn.Module.forward:
            kinds.setdefault(path.rstrip("0123456789").rpartition(".")[2] or path[:-1], []).append(path)
    by_stock = kept_for_the_backward(model, [path for paths in kinds.values() for path in paths])
    accel.patch_all(strict=True)
    assert {key for paths in kinds.values() for key in kept_for_the_backward(model, paths) - by_stock} == set()


def like_stock(run, tolerance):
    stock = run()
    accel.patch_all(strict=True)
    with kernel_calls("cpu") as calls:
        assert_close(run(), stock, tolerance)
    return calls


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("part", ["", "input_layernorm", "mlp", "mlp.up_proj", "self_attn.o_proj"])
def test_a_residual_that_is_added_in_place(part, checkpointed):
    model = build("qwen3", "LoRA").bfloat16()
    module = model.get_decoder().layers[0].get_submodule(part)
    tables = model.get_decoder().rotary_emb(torch.ones(1).bfloat16(), torch.arange(5)[None])

    def block(x):
        x = 2 * x
        x += (module(x) if part else module(x, attention_mask=None, position_embeddings=tables))[..., :128]
        return x.square()  # so that a checkpoint recomputes the sum too

    def run():
        torch.manual_seed(0)
        x = torch.randn(1, 5, 128).bfloat16().requires_grad_()
        out = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False) if checkpointed else block(x)
        return torch.autograd.grad(out.sum(), [x, *(p for p in module.parameters() if p.requires_grad)])

    assert like_stock(run, 4e-2).total()


def test_an_adapted_layer_in_a_model_of_no_family():
    layer = adapted(nn.Sequential(nn.Linear(8, 8)), target_modules=["0"], lora_dropout=0.1).train()

    def run():
        torch.manual_seed(0)
        x = torch.randn(4, 8)
        x += layer(x)
        return gradients(layer, x.square().sum())

    assert like_stock(run, 1e-5)["lora_linear"] == 1


@pytest.mark.parametrize("asked_by", ["keyword", "config"])
def test_the_hidden_states_that_a_model_returns(asked_by):
    model = build("qwen3_vl", "frozen")
    model.config.get_text_config().output_hidden_states = asked_by == "config"

    def run():
        output = forward(model, **{"output_hidden_states": True} if asked_by == "keyword" else {})
        for states in output.hidden_states or ():
            states.detach().zero_()
        return gradients(model, output.loss)

    assert like_stock(run, 4e-2)["rms_norm"]


def test_the_tensors_that_a_text_model_is_given():
    model = build("qwen3_vl", "trained").model.language_model

    def run():
        torch.manual_seed(0)
        leaves = [torch.randn(shape).bfloat16().requires_grad_() for shape in [(1, 6, 128), (2, 128)]]
        embeds, features = (2 * leaf for leaf in leaves)
        places = torch.arange(6)[None] < 2
        output = model(inputs_embeds=embeds, visual_pos_masks=places, deepstack_visual_embeds=[features])
        embeds.zero_(), features.zero_()
        return torch.autograd.grad(output.last_hidden_state[..., 0].sum(), leaves)

    assert like_stock(run, 4e-2)["rms_norm"]


@pytest.mark.parametrize(
    ("model_type", "setup", "reentrant"),
    [
        ("qwen3_vl", "trained", None),
        ("qwen3_vl", "LoRA", False),
        ("qwen3_vl_moe", "trained", True),
        ("qwen3_5", "LoRA", None),
        *(on_demand(model_type, "trained", None) for model_type in BY_TYPE),
    ],
)
def test_nothing_is_copied_where_only_the_stock_model_calls(monkeypatch, model_type, setup, reentrant):
    model, answers = build(model_type, setup), []
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    ask = _edits.as_in_forward
    monkeypatch.setattr(_edits, "as_in_forward", lambda *args: answers.append(ask(*args)) or answers[-1])
    accel.patch_all(strict=True)
    forward(model).loss.backward()
    assert answers
    assert sum(answers) == (2 if model_type == "qwen2_5_vl" else 0)  # its merger's input, for images and for videos
