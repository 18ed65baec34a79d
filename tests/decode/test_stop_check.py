"""The next step is launched before the host waits for the stop check, and nobody can tell."""

import functools
from types import MethodType

import family_models
import pytest
import torch
from transformers import DynamicCache, TextIteratorStreamer
from transformers.generation import utils

import accel
from generation import assert_same, at_token, cache_of, decoding, ending_after, generate, passing, states_of, text_batch
from helpers import assert_close, fallbacks

pytestmark = pytest.mark.rig("cuda")
LENGTH = 12
CAPTURED_AT = 6


@pytest.fixture
def model():
    return family_models.build("qwen3_vl").cuda()


@pytest.fixture
def events(monkeypatch):
    """The replays and the waits for a check, in their order."""
    seen = []

    def watch(kind, name):
        method = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda self: (seen.append(name), method(self))[1])

    watch(torch.cuda.CUDAGraph, "replay")
    watch(torch.cuda.Event, "synchronize")
    return seen


@pytest.fixture
def compare(patch_with_graphs):
    def run(model, options=dict, length=LENGTH):
        batch, results = text_batch("cuda"), []
        for prepare in (accel.unpatch_all, patch_with_graphs):
            prepare()
            output = generate(model, batch, 40, do_sample=True, **ending_after(batch, [3, length]), **options())
            results.append((output, torch.cuda.get_rng_state()))
        (stock, stocks_state), (output, state) = results
        assert torch.equal(state, stocks_state)
        if isinstance(stock, torch.Tensor):
            assert torch.equal(output, stock)
        else:
            assert_same(output, stock)
            assert_close(states_of(cache_of(output)), states_of(cache_of(stock)), 1e-4)

    return run


def test_each_wait_comes_after_the_next_launch(compare, model, events):
    compare(model)
    totals = accel.status().decoding
    assert (totals.eager_steps, totals.replayed_steps) == (CAPTURED_AT + 1, LENGTH - CAPTURED_AT - 2)
    assert events == ["replay"] + ["replay", "synchronize"] * (totals.replayed_steps + 1)
    assert not fallbacks("stop_check")


def test_a_replayed_token_has_no_other_sync(driver, patch_with_graphs, model):
    def syncs(length):
        with driver.counting("syncs") as counts:
            generate(model, batch, 40, **ending_after(batch, [3, length]))
        return counts["syncs"]

    batch = text_batch("cuda")
    patch_with_graphs()
    syncs(LENGTH)
    assert syncs(LENGTH + 1) - syncs(LENGTH) <= 1


def test_processors_are_called_as_often_as_in_stock(compare, model):
    calls = []
    compare(model, lambda: {"logits_processor": [lambda ids, scores: (calls.append(ids.shape[1]), scores)[1]]})
    assert calls[:LENGTH] == calls[LENGTH:]


def test_no_step_is_launched_beyond_max_new_tokens(compare, model, events):
    compare(model, length=40)
    assert events.count("replay") == 1 + accel.status().decoding.replayed_steps


@pytest.mark.parametrize("token", [LENGTH - 1, LENGTH])
def test_a_hook_that_comes_at_the_end_sees_no_extra_step(compare, model, token):
    calls, mlp = [], model.get_decoder().layers[0].mlp

    def options():
        mlp._forward_hooks.clear()
        calls.append(0)
        return at_token(token, lambda: mlp.register_forward_hook(lambda *_: calls.append(calls.pop() + 1)))

    compare(model, options)
    assert calls == [LENGTH - token] * 2


@pytest.mark.parametrize("part", ["", "model", "lm_head"])
def test_a_hook_around_the_text_model_sees_no_extra_forward(compare, model, events, part):
    calls = []
    model.get_submodule(part).register_forward_hook(lambda *_: calls.append(None))
    compare(model)
    assert (len(calls), "synchronize" in events) == (2 * LENGTH, False)
    assert {cause for cause, _ in fallbacks("stop_check")} == {"hooked"}


@pytest.mark.parametrize("name", ["prepare_inputs_for_generation", "_update_model_kwargs_for_generation"])
def test_a_wrapped_method_of_the_loop_sees_no_extra_call(compare, model, name):
    calls, method = [], getattr(model, name)
    setattr(model, name, functools.wraps(method)(lambda *args, **kwargs: (calls.append(0), method(*args, **kwargs))[1]))
    compare(model)
    assert (len(calls), fallbacks("stop_check")) == (2 * LENGTH, {("replaced", name)})


def test_a_model_as_trl_prepares_it(compare, model, events):
    utils, accelerate = pytest.importorskip("trl.trainer.utils"), pytest.importorskip("accelerate.utils")
    utils.add_fused_lm_head(model)
    in_fp32 = torch.autocast("cuda", enabled=False)(model.forward.__func__)
    model.forward = MethodType(accelerate.convert_outputs_to_fp32(in_fp32), model)
    compare(model)
    assert "synchronize" in events, fallbacks()


@pytest.mark.parametrize("is_returned", [False, True])
def test_a_recurrent_state_runs_ahead_only_if_nobody_gets_it(compare, events, is_returned):
    compare(family_models.build("qwen3_5").cuda(), lambda: {"return_dict_in_generate": is_returned})
    assert ("synchronize" in events) != is_returned


def test_a_recurrent_cache_of_the_callers_own(compare, events):
    model, caches = family_models.build("qwen3_5").cuda(), []

    def options():
        caches.append(DynamicCache(config=model.config))
        return {"return_dict_in_generate": False, **passing(caches[-1])}

    compare(model, options)
    assert_close(states_of(caches[1]), states_of(caches[0]), 1e-4)


class Numbers:
    def decode(self, ids, **options):
        return "".join(f"{each} " for each in ids)


class OwnStreamer(TextIteratorStreamer):
    pass


@pytest.mark.parametrize("kind", [TextIteratorStreamer, OwnStreamer])
def test_streaming(patch_with_graphs, model, events, kind):
    def run():
        streamer = kind(Numbers(), timeout=60)
        generate(model, batch, 40, streamer=streamer, **ending_after(batch, [LENGTH]))
        return list(streamer)

    batch = {name: t[:1] for name, t in text_batch("cuda").items()}
    stock = run()
    patch_with_graphs()
    with decoding() as totals:
        assert run() == stock
    has_stop_check = hasattr(utils, "StopCheck")
    assert ("synchronize" in events) == (kind is TextIteratorStreamer and has_stop_check)
    assert totals.eager_steps + totals.replayed_steps == LENGTH - 1


def test_it_can_be_skipped(patch_with_graphs, model, events):
    batch = text_batch("cuda")
    patch_with_graphs(skip=["cuda", "stop_check"])
    generate(model, batch, 40, **ending_after(batch, [3, LENGTH]))
    assert set(events) == {"replay"}
