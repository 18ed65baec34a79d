"""Qwen3.5, where a step that is taken twice would move the recurrent state twice."""

import family_models
import pytest
import torch

import accel
from accel._models._building import transformers_release
from generation import (
    REPLAYED,
    assert_same,
    at_token,
    cache_of,
    decoding,
    generate,
    passing,
    states_of,
    text_batch,
)
from helpers import assert_close, fallbacks
from shared_batches import GROUP, batch_of

pytestmark = pytest.mark.skipif(
    transformers_release() < (5, 5) or (5, 13) <= transformers_release() < (5, 16),
    reason="this release has a cache of its own, or a decorator that hides the delta net's code",
)


@pytest.fixture
def model():
    return family_models.with_long_memory()


def test_a_compact_prefill_leaves_stocks_recurrent_state(model):
    batch = batch_of(GROUP, [1, 2, 0])
    stock = generate(model, batch)
    accel.patch_all(compact=True, strict=True)
    with decoding() as totals:
        output = generate(model, batch)
    assert_same(output, stock)
    assert_close(states_of(cache_of(output))[:2], states_of(cache_of(stock))[:2], 1e-4)
    assert (totals.replayed_steps, bool(accel.status().compact.shared_tokens)) == (REPLAYED, True)


@pytest.mark.rig("cuda")
def test_the_check_of_a_graph_leaves_the_recurrent_state_alone(model, patch_with_graphs):
    model.cuda()
    stock = generate(model, text_batch("cuda"))
    patch_with_graphs()
    with decoding() as totals:
        output = generate(model, text_batch("cuda"))
    assert totals.replayed_steps == REPLAYED, fallbacks()
    assert_same(output, stock)
    assert_close(states_of(cache_of(output))[:2], states_of(cache_of(stock))[:2], 1e-4)


@pytest.mark.rig("cuda")
def test_a_model_that_changes_under_a_graph_takes_no_step_twice(model, patch_with_graphs):
    model.cuda()

    def run():
        hooks = []
        mlp = model.get_decoder().layers[0].mlp
        change = at_token(7, lambda: hooks.append(mlp.register_forward_hook(lambda *call: call[2] * 2)))
        output = generate(model, text_batch("cuda"), **change)
        hooks[0].remove()
        return output

    stock = run()
    patch_with_graphs()
    with decoding() as totals:
        assert_same(run(), stock)
    assert 0 < totals.replayed_steps < REPLAYED


@pytest.mark.rig("cuda")
def test_a_cache_that_is_reordered_and_then_used_again(model, patch_with_graphs):
    model.cuda()

    def run():
        first = generate(model, {"input_ids": text_batch("cuda")["input_ids"]}, 3)
        cache = cache_of(first)
        swap = at_token(7, lambda: cache.reorder_cache(torch.tensor([1, 0], device="cuda")))
        return generate(model, {"input_ids": first.sequences}, **passing(cache), **swap)

    stock = run()
    patch_with_graphs()
    with decoding() as totals:
        assert_same(run(), stock)
    assert totals.replayed_steps
