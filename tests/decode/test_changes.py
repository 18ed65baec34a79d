"""What the caller changes in the middle of `generate` takes effect as in stock, in eager steps and under a graph."""

import copy
import inspect
import sys

import family_models
import pytest
import torch
from transformers import DynamicCache

import accel
from generation import TOKENS, assert_same, at_token, decoding, generate, passing, states_of, text_batch
from helpers import assert_close, fallbacks, slow_in_triton

CHANGES = {}


def change(function):
    CHANGES[function.__name__] = function
    return function


@change
def new_layer(model, cache, monkeypatch):
    cache.layers[1] = copy.deepcopy(cache.layers[1])
    cache.layers[1].values *= 3


@change
def new_list_of_layers(model, cache, monkeypatch):
    cache.layers = copy.deepcopy(cache.layers)


@change
def new_memory(model, cache, monkeypatch):
    cache.layers[1].values.data = 3 * cache.layers[1].values


@change
def new_strides(model, cache, monkeypatch):
    values = cache.layers[1].values
    values.data = values[:1].expand_as(values)


@change
def new_text_model(model, cache, monkeypatch):
    model.model.language_model = other = copy.deepcopy(model.model.language_model)
    other.layers[1].mlp.down_proj.weight.data *= 3


@change
def second_model_looks_ahead(model, cache, monkeypatch):
    other = copy.deepcopy(model)
    other.get_decoder().layers[0].mlp.down_proj.weight.data *= 3
    ids = torch.tensor([[5], [6]], device=model.device)
    seen = other.model(input_ids=ids, position_ids=ids, **passing(cache)).last_hidden_state
    cache.crop(-1)
    model.get_decoder().norm.weight.data += seen[0, 0]  # so that it shows


@change
def new_method(model, cache, monkeypatch):
    kind = type(model.get_decoder().layers[0].mlp)
    monkeypatch.setattr(kind, "forward", lambda self, x, stock=kind.forward: 3 * stock(self, x))


@change
def weights_pruned_by_views(model, cache, monkeypatch):
    mlp = model.get_decoder().layers[0].mlp
    for layer, axis in [(mlp.gate_proj, 0), (mlp.up_proj, 0), (mlp.down_proj, 1)]:
        layer.weight.data = layer.weight.data.narrow(axis, 0, 32)


@change
def new_class(model, cache, monkeypatch):
    model.get_decoder().layers[0].mlp.act_fn.__class__ = torch.nn.Tanh


@change
def new_global_function(model, cache, monkeypatch):
    monkeypatch.setattr(sys.modules[type(model).__module__], "rotate_half", torch.neg)


@change
def new_attention_function(model, cache, monkeypatch):
    functions = sys.modules[type(model).__module__].ALL_ATTENTION_FUNCTIONS
    stock = functions["sdpa"]
    monkeypatch.setitem(functions._global_mapping, "sdpa", lambda m, q, *rest, **more: stock(m, -q, *rest, **more))


@change
def new_update(model, cache, monkeypatch):
    update = cache.update
    cache.update = lambda k, v, *rest, **more: update(k, 3 * v, *rest, **more)


@change
def hook_that_edits_the_cache_within_a_step(model, cache, monkeypatch):
    def edit(module, args, output):
        for layer in cache.layers:  # the first has the new token by now, and the second has not
            layer.values = layer.values * (1 + layer.keys.shape[2] % 2)

    model.get_decoder().layers[0].mlp.register_forward_hook(edit)


@change
def hook_that_calls_the_model_within_a_step(model, cache, monkeypatch):
    def think(module, args, output):
        if output.shape[:2] == (2, 1):
            ids = torch.tensor([[5, 6]], device=model.device)
            return output + model.get_decoder()(input_ids=ids, use_cache=True).last_hidden_state[:, -1:]
        return None

    model.get_decoder().layers[0].mlp.register_forward_hook(think)


@slow_in_triton
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_two_tokens(target, patch_with_graphs, name):
    def run():
        model, cache = family_models.build("qwen3_vl").to(target.device), DynamicCache()
        with pytest.MonkeyPatch.context() as patch:
            options = at_token(7, lambda: CHANGES[name](model, cache, patch))
            return generate(model, text_batch(target.device), **passing(cache), **options), states_of(cache)

    stock, stock_states = run()
    patch_with_graphs()
    with decoding() as totals:
        output, states = run()
    assert_same(output, stock)
    assert_close(states, stock_states, 1e-4)
    assert totals.eager_steps + totals.replayed_steps >= 6
    assert totals.replayed_steps or target.is_interpreted


def test_the_cache_is_the_callers_once_the_stream_has_ended():
    class Cropping:
        def put(self, ids):
            pass

        def end(self):
            assert all(t.is_contiguous() for t in states_of(cache))
            cache.crop(-3)
            self.states = states_of(cache)

    accel.patch_all(strict=True)
    cache, streamer = DynamicCache(), Cropping()
    with decoding() as totals:
        generate(family_models.build("qwen3"), text_batch(), streamer=streamer, **passing(cache))
    assert list(map(id, states_of(cache))) == list(map(id, streamer.states))
    assert totals.eager_steps + totals.replayed_steps == TOKENS - 1


@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_vl"])
def test_gradients_through_the_steps(model_type):
    model = family_models.build(model_type)

    def run():
        options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        output = inspect.unwrap(type(model).generate)(model, **text_batch(), **options)
        return torch.autograd.grad(torch.stack(output.logits).amax(-1).sum(), list(model.get_decoder().parameters()))

    stock = run()
    accel.patch_all(strict=True)
    assert_close(run(), stock, 1e-4)
    assert fallbacks("generate") == {("unsupported", "gradients")}


def test_gradients_in_some_steps_and_inference_mode_in_others():
    def run():
        model, found = family_models.build("qwen3"), []
        modes = iter([torch.no_grad, torch.no_grad, torch.enable_grad, torch.inference_mode, *[torch.no_grad] * 2])

        def in_the_next_mode(module, args, kwargs):
            module.mode = next(modes)()
            module.mode.__enter__()

        def leave_it(module, args, output):
            if output.logits.requires_grad:
                found.extend(torch.autograd.grad(output.logits.max(), model.model.embed_tokens.weight))
            module.mode.__exit__(None, None, None)

        model.register_forward_pre_hook(in_the_next_mode, with_kwargs=True)
        model.register_forward_hook(leave_it)
        return generate(model, text_batch(), 6).logits, found

    stock = run()
    accel.patch_all(strict=True)
    with decoding() as totals:
        assert_close(run(), stock, 1e-4)
    assert totals.eager_steps == 4
