"""Qwen3.5's delta nets in plain and speculative steps."""

import sys

import family_models
import pytest
import torch
from speculating import LOOKUP, like_plain, scripted

import accel
from accel._graph import graphs_for
from accel._models._building import transformers_release
from generation import assert_same, at_token, cache_of, decoding, generate, passing, states_of, text_batch
from helpers import assert_close, can_serve, fallbacks, kernel_calls, on_demand, slow_in_triton

pytestmark = pytest.mark.skipif(
    transformers_release() < (5, 5) or (5, 13) <= transformers_release() < (5, 16),
    reason="this release has a cache of its own, or a decorator that hides the delta net's code",
)
OPS = "conv_step", "delta_rule_step"


def now_and_then(row, index):
    return index % (3 + 2 * row) == 2


def nets_of(model):
    return [module for module in model.modules() if hasattr(module, "conv1d")]


def build(model_type="qwen3_5"):
    model = family_models.build(model_type)
    for net in nets_of(model):
        net.conv1d.weight.data.mul_(30)  # so that the states show in the logits
    return model


def counts_of(cache):
    return [int(getattr(layer, "cumulative_length_linear", 0)) for layer in cache.layers]


@pytest.mark.parametrize("model_type", ["qwen3_5", on_demand("qwen3_5_moe")])
def test_plain_steps_leave_stocks_states(model_type):
    model = build(model_type)
    stock = generate(model, text_batch())
    accel.patch_all(strict=True)
    with decoding() as totals, kernel_calls("cpu") as calls:
        output = generate(model, text_batch())
    assert_same(output, stock)
    assert_close(states_of(cache_of(output))[:2], states_of(cache_of(stock))[:2], 1e-4)
    assert counts_of(cache_of(output)) == counts_of(cache_of(stock))
    assert [calls[name] for name in OPS] == [len(nets_of(model)) * (totals.eager_steps + totals.captures)] * 2
    assert totals.replayed_steps


@slow_in_triton
@pytest.mark.parametrize("model_type", ["qwen3_5", on_demand("qwen3_5_moe")])
def test_drafts_on_each_device_from_a_graph(target, model_type, monkeypatch):
    model = build(model_type).to(target.device)
    with kernel_calls(target.backend) as calls:
        totals, output, plain = like_plain(model, text_batch(target.device), scripted(monkeypatch, now_and_then))
    assert totals.accepted_tokens == 18
    assert_close(states_of(cache_of(output))[:2], states_of(cache_of(plain))[:2], 1e-4)
    assert counts_of(cache_of(output)) == counts_of(cache_of(plain))
    assert all(bool(calls[name]) == can_serve(name, target.device) for name in OPS)
    assert accel.status().decoding.replayed_steps or not graphs_for(model.device.type), fallbacks()


def test_adapters_on_the_projections_and_autocast(monkeypatch):
    model = pytest.importorskip("lora_models").adapted(build()).eval()
    assert hasattr(nets_of(model)[0].in_proj_a, "lora_A")
    totals, *_ = like_plain(model, text_batch(), scripted(monkeypatch, now_and_then))
    assert totals.accepted_tokens == 18
    accel.unpatch_all()
    with torch.autocast("cpu", torch.bfloat16), kernel_calls("cpu") as calls:
        plain = generate(model, text_batch(), 3)
        accel.patch_all(strict=True)
        output = generate(model, text_batch(), 3, **scripted(monkeypatch)(plain))
    assert_close(output.logits, plain.logits, 0.03)
    assert all(calls[name] for name in OPS)


def test_a_hook_on_the_convolution_leaves_the_call_to_stock():
    model = build()
    nets_of(model)[0].conv1d.register_forward_hook(lambda *call: call[2] * 2)
    accel.patch_all(strict=True)
    with pytest.raises(ValueError, match=r"batch_size = 1|stateful"):
        generate(model, text_batch(), prompt_lookup_num_tokens=3)
    assert fallbacks("speculation") == {("hooked", "layers.0.linear_attn.conv1d")}


def replace_the_norm_of_keys(net, monkeypatch):
    monkeypatch.setattr(sys.modules[type(net).__module__], "l2norm", lambda x, **_: x / 9)


def replace_the_rule(net, monkeypatch):
    owner, name = sys.modules[type(net).__module__], "torch_recurrent_gated_delta_rule"
    owner, name = (net, name[6:]) if hasattr(net, name[6:]) else (owner, name)
    stock = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda q, *args, **options: stock(-q, *args, **options))


def replace_the_caches_update(net, monkeypatch):
    kind = sys.modules["transformers.cache_utils"].LinearAttentionLayer
    stock = kind.update_recurrent_state
    monkeypatch.setattr(kind, "update_recurrent_state", lambda self, new, *args: stock(self, new / 2, *args))


def add_a_bias(net, monkeypatch):
    net.conv1d.bias = torch.nn.Parameter(torch.ones(net.conv_dim))


def change_the_activation(net, monkeypatch):
    net.activation = "relu"


def hook_the_net(net, monkeypatch):
    net.register_forward_hook(lambda *call: call[2] * 2)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (replace_the_norm_of_keys, "replaced"),
        (replace_the_rule, "replaced"),
        (replace_the_caches_update, "replaced"),
        (add_a_bias, "unsupported"),
        (change_the_activation, "unsupported"),
        (hook_the_net, "hooked"),
    ],
)
def test_a_changed_net_decodes_as_in_stock_and_leaves_drafts_to_stock(change, cause, monkeypatch):
    model = build()
    accel.patch_all(strict=True)
    change(nets_of(model)[0], monkeypatch)
    output = generate(model, text_batch(), 4)
    assert {each for each, _ in fallbacks("delta_rule_step")} == {cause} - {"hooked"}
    with pytest.raises(ValueError, match=r"batch_size = 1|stateful"):
        generate(model, text_batch(), **LOOKUP)
    assert {each for each, _ in fallbacks("speculation")} == {cause}
    accel.unpatch_all()
    assert_same(output, generate(model, text_batch(), 4))


def skip_the_net(net, monkeypatch):
    net.forward = lambda hidden_states, **_: hidden_states


def run_the_net_twice(net, monkeypatch):
    stock = net.forward
    net.forward = lambda **inputs: stock(**inputs) + stock(**inputs)


@pytest.mark.parametrize("change", [replace_the_rule, skip_the_net, run_the_net_twice])
def test_a_change_in_the_middle_of_speculation_raises(change, monkeypatch):
    model = build()
    accel.patch_all(strict=True)
    with pytest.raises(RuntimeError, match="speculative decoding cannot continue"):
        generate(model, text_batch(), 24, **at_token(2, lambda: change(nets_of(model)[0], monkeypatch)), **LOOKUP)


def test_states_that_were_given_other_strides():
    model, ids = build(), text_batch()["input_ids"]

    def two_turns():
        first = generate(model, {"input_ids": ids}, 2)
        states = states_of(cache_of(first))[1]
        states.data = states.mT.contiguous().mT
        return generate(model, {"input_ids": first.sequences}, 3, **passing(cache_of(first)))

    stock = two_turns()
    accel.patch_all(strict=True)
    assert_same(two_turns(), stock)
    assert fallbacks("delta_rule_step") == {("unsupported", "the states of a linear attention layer")}
