"""Hooks, `retain_grad` and `autograd.grad` on what a compact forward returns give each row's gradient, as in stock."""

import gc
import weakref
from unittest import mock

import family_models
import pytest
import torch

import accel
from accel.patches.transformers.compact import returned
from generation import cache_of, states_of, with_lora
from helpers import assert_close, causes, fallbacks
from shared_batches import GROUP, batch_of, from_release_5, labels_of, like_stock

pytestmark = from_release_5


def images_of(output):
    return output.get("image_outputs") or pytest.skip("this release does not return them")


KINDS = {
    "hidden states": lambda output: output.hidden_states,
    "router logits": lambda output: output.get("router_logits") or pytest.skip("this release does not return them"),
    "cache": lambda output: states_of(cache_of(output)),
    "features": lambda output: images_of(output).pooler_output,
    "deepstack": lambda output: images_of(output).deepstack_features[0],
    "patches": lambda output: [images_of(output).last_hidden_state, *images_of(output).hidden_states],
}


@pytest.fixture
def model():
    config = family_models.config("qwen3_vl_moe")
    config.text_config.mlp_only_layers = []  # so that there are two routers
    return family_models.randomised(lambda: family_models.model_class("qwen3_vl_moe")(config))


def forward(model, device="cpu", **options):
    batch = batch_of(GROUP, [2, 0, 1], device)
    model.train().zero_grad()
    asked = {"output_hidden_states": True, "output_router_logits": True, "use_cache": True} | options
    return model(**batch, labels=labels_of(batch), **asked)


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def retained(output, tensors):
    for tensor in tensors:
        tensor.retain_grad()
    output.loss.backward()
    return [tensor.grad for tensor in tensors]


def asked_for(output, tensors):
    return torch.autograd.grad(output.loss, tensors)


def reversed_in_place(output, tensors):
    tensors[0].retain_grad()
    tensors[1].register_hook(lambda grad: grad.mul_(-3))
    output.loss.backward()
    return tensors[0].grad


def in_the_loss_too(output, tensors):
    at_a_real_token = tensors[1].flatten()[tensors[1].numel() // 2]
    return torch.autograd.grad(output.loss + at_a_real_token, tensors)


@pytest.mark.parametrize("way", [retained, asked_for, reversed_in_place, in_the_loss_too])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_in_each_way(model, kind, way):
    def run():
        output = forward(model)
        return way(output, list(KINDS[kind](output))), gradients(model)

    saved = like_stock(run)
    assert (saved.shared_tokens, saved.shared_patches) == (21, 32)


def test_on_each_backend(target):
    model = family_models.build("qwen3_vl").to(target.device)

    def run():
        output = forward(model, target.device)
        return asked_for(output, [output.hidden_states[1], *KINDS["features"](output)])

    assert like_stock(run, 5e-3).shared_tokens == 21


@pytest.mark.parametrize("model_type", ["qwen3_5", family_models.OMNI])
def test_other_families(model_type):
    model = family_models.build(model_type)

    def run():
        output = forward(model, output_router_logits=False)
        return retained(output, [*output.hidden_states, *KINDS["features"](output)]), gradients(model)

    assert like_stock(run).shared_tokens == 21


def test_a_hook_that_stops_the_gradient_leaves_no_rounding_behind(model):
    model = model.bfloat16()
    accel.patch_all(compact=True, strict=True)
    output = forward(model, output_router_logits=False)
    output.hidden_states[0].retain_grad()
    output.hidden_states[1].register_hook(torch.zeros_like)
    output.loss.backward()
    assert not any(p.grad.any() for p in model.get_decoder().layers[0].parameters())


@pytest.mark.parametrize("is_on_the_node", [False, True])
def test_a_hook_outlives_its_tensor(model, is_on_the_node):
    def run():
        output = forward(model)
        if is_on_the_node:
            output.hidden_states[1].grad_fn.register_prehook(lambda grads: (-grads[0],))
        else:
            output.hidden_states[1].register_hook(torch.neg)
        loss = output.loss
        del output
        loss.backward()
        return gradients(model)

    like_stock(run)


def test_under_autocast_and_checkpointing(model):
    model.gradient_checkpointing_enable({"use_reentrant": False})

    def run():
        with torch.autocast("cpu", torch.float16):
            output = forward(model, use_cache=False, output_router_logits=False)
        return retained(output, output.hidden_states)

    assert like_stock(run, 5e-2).shared_tokens == 21


def test_a_penalty_on_the_gradient():
    model = family_models.build("qwen3_vl", "eager")

    def run():
        output = forward(model)
        (grad,) = torch.autograd.grad(output.loss, output.hidden_states[1], create_graph=True)
        grad.square().sum().backward()
        return gradients(model)

    assert like_stock(run, 1e-3).shared_tokens == 21


def test_an_ordinary_backward_repeats_nothing(model):
    accel.patch_all(compact=True, strict=True)
    with mock.patch.object(returned._Backward, "_repeat", side_effect=AssertionError):
        output = forward(model)
        torch.autograd.grad(output.loss, list(model.parameters()), retain_graph=True)
        output.loss.backward()


def test_deepspeeds_hook_on_every_output_is_no_watcher(model):
    """Trust goes by the names of the module and the class."""
    namespace = {"__name__": "deepspeed.runtime.utils"}
    exec("class OutputBackwardHookManager:\n    def hook(self, grad): return grad", namespace)
    accel.patch_all(compact=True, strict=True)
    for hook, expected in [(namespace["OutputBackwardHookManager"]().hook, set()), (torch.clone, {"hooked"})]:
        output = forward(model)
        for kind in KINDS.values():
            kind(output)[0].register_hook(hook)
        output.loss.backward()
        assert causes("compact") == expected


@pytest.mark.parametrize("kind", ["deepstack", "cache"])
def test_a_loss_on_one_tensor_reaches_only_what_that_was_computed_from(model, kind):
    def run():
        output, reached = forward(model), []
        hooks = [p.register_hook(lambda _, name=name: reached.append(name)) for name, p in model.named_parameters()]
        KINDS["cache"](output)[0].register_hook(lambda _: reached.append("keys"))
        KINDS[kind](output)[1][..., 2:4, :].square().sum().backward()
        for hook in hooks:
            hook.remove()
        return reached, gradients(model)

    stock_reached, stock = run()
    accel.patch_all(compact=True, strict=True, only="compact")
    reached, ours = run()
    assert sorted(reached) == sorted(stock_reached)
    assert_close(ours, stock, 1e-4)


def test_a_backward_layer_by_layer(model):
    def run():
        output = forward(model, output_router_logits=False)
        (grad,) = torch.autograd.grad(output.loss, output.hidden_states[1])
        return torch.autograd.grad(output.hidden_states[1], output.hidden_states[0], grad)

    assert like_stock(run).shared_tokens == 21


@pytest.mark.parametrize("keeps_the_output", [False, True])
def test_the_inputs_are_not_kept_for_nothing(model, keeps_the_output):
    accel.patch_all(compact=True, strict=True)
    inputs, begin = [], returned.Returned.__init__

    def note_inputs(self, model, repeat, options, tensors, device):
        inputs.extend(weakref.ref(t) for t in tensors if t.requires_grad)
        begin(self, model, repeat, options, tensors, device)

    gc.disable()
    try:
        with mock.patch.object(returned.Returned, "__init__", note_inputs):
            kept = forward(model) if keeps_the_output else forward(model).loss
        if keeps_the_output:
            kept.loss.backward()
        assert inputs
        assert not any(each() is not None for each in inputs)
    finally:
        gc.enable()


def test_features_that_pass_through_the_callers_code(model):
    offsets, encode = torch.zeros(3, 128, requires_grad=True), model.model.get_image_features

    def with_offsets(*args, **options):
        output = encode(*args, **options)
        output.pooler_output = tuple(map(torch.add, output.pooler_output, offsets))
        return output

    model.model.get_image_features = with_offsets
    saved = like_stock(lambda: torch.autograd.grad(forward(model).loss, offsets))
    assert (saved.shared_tokens, saved.shared_patches) == (2 * 3, 32)  # up to the image
    assert fallbacks("compact") == {("replaced", "get_image_features")}


def test_hidden_states_are_left_to_stock_where_the_forward_cannot_be_repeated(model):
    model = with_lora(model, lora_dropout=0.5)
    model.enable_input_require_grads()

    def run():
        torch.manual_seed(0)
        output = forward(model)
        return retained(output, output.hidden_states)

    assert like_stock(run).padding_tokens == 0
    assert fallbacks("compact") == {("unsupported", "dropout")}
    output = forward(model, output_hidden_states=False)
    with pytest.raises(RuntimeError, match="dropout"):
        retained(output, KINDS["router logits"](output))


@pytest.mark.parametrize("change", ["setting", "weight", "mask"])
def test_a_change_since_the_forward_is_an_error(model, change):
    accel.patch_all(compact=True, strict=True)
    batch, attention = batch_of(GROUP), model.get_decoder().layers[0].self_attn
    states = model(**batch, output_hidden_states=True).hidden_states
    if change == "setting":
        attention.scaling *= 1.01
    elif change == "weight":
        attention.o_proj.weight = torch.nn.Parameter(attention.o_proj.weight * 1.01)
    else:
        batch["attention_mask"].fill_(1)
    with pytest.raises(RuntimeError, match="changed since the forward"):
        torch.autograd.grad(states[1][:, 0].sum(), states[0])


def test_after_the_option_is_turned_off(model):
    def run():
        output = forward(model)
        accel.patch_all()
        return asked_for(output, KINDS["features"](output))

    assert like_stock(run).shared_tokens == 21
