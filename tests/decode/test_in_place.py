"""The cache is written in place, and is an ordinary one before, during and after a call."""

import copy
import pickle

import family_models
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import DynamicCache

import accel
from accel._models._families import FAMILIES
from accel.patches.transformers.generate import cache as in_place
from accel.patches.transformers.generate import decoder
from generation import (
    REPLAYED,
    TOKENS,
    assert_same,
    at_token,
    cache_of,
    decoding,
    generate,
    passing,
    states_of,
    text_batch,
)
from helpers import assert_close, fallbacks, kernel_calls


@pytest.fixture(scope="module")
def model():
    return family_models.build("qwen3_vl")


def stock_and_ours(run):
    accel.unpatch_all()
    stock = run()
    accel.patch_all(strict=True)
    return stock, run()


def continued(output, batch, new=3):
    """The batch, its answer, and `new` more tokens."""
    ids = torch.cat([output.sequences, torch.full((2, new), 5)], 1)
    mask = torch.ones_like(ids)
    mask[:, : batch["attention_mask"].shape[1]] = batch["attention_mask"]
    return {"input_ids": ids, "attention_mask": mask}


@pytest.mark.parametrize("model_type", [f.model_type for f in FAMILIES if "generate" in f.patches])
def test_each_family(model_type):
    model, batch = family_models.build(model_type), family_models.batch(model_type)
    stock = generate(model, batch, 4)
    accel.patch_all(only="generate", strict=True)
    with kernel_calls("cpu") as calls:
        output = generate(model, batch, 4)
    assert calls["decode_attention"] == family_models.attention_layers(model) * 3
    assert_same(output, stock)
    assert_close(states_of(cache_of(output)), states_of(cache_of(stock)))


@pytest.mark.parametrize("attention", ["eager", "flash_attention_2"])
def test_other_attention_implementations(model, attention, monkeypatch):
    """FlashAttention does not run here, so SDPA makes the prefill and is what it is held to."""
    config = model.get_decoder().config
    stock = generate(model, text_batch())
    accel.patch_all(strict=True)
    switch = at_token(1, lambda: monkeypatch.setattr(config, "_attn_implementation_internal", attention))
    with decoding() as totals:
        assert_same(generate(model, text_batch(), **switch), stock)
    assert totals.replayed_steps == REPLAYED


@settings(max_examples=10)
@given(st.lists(st.lists(st.booleans(), min_size=9, max_size=9), min_size=1, max_size=3))
def test_any_mask(model, rows):
    """Stock's first logits are those of padding if a row ends with it, and no use. So each ends with a token."""
    mask = torch.tensor([[*row, True] for row in rows]).long()
    batch = {"input_ids": torch.arange(mask.numel()).view_as(mask), "attention_mask": mask}
    stock, output = stock_and_ours(lambda: generate(model, batch, 3))
    assert_same(output, stock)
    assert accel.status().decoding.eager_steps == 2


def test_a_prompt_of_embeddings(model):
    embeds = model.get_input_embeddings()(text_batch()["input_ids"]).detach()
    stock, output = stock_and_ours(lambda: generate(model, {"inputs_embeds": embeds}))
    assert_same(output, stock)
    assert accel.status().decoding.replayed_steps == REPLAYED


def test_the_returned_cache_is_an_ordinary_one(model):
    stock, output = stock_and_ours(lambda: generate(model, text_batch()))
    cache, expected = cache_of(output), states_of(cache_of(stock))
    generate(model, {"input_ids": text_batch()["input_ids"].flip(1)})

    assert [vars(each).keys() for each in (cache, *cache.layers)] == [
        vars(each).keys() for each in (cache_of(stock), *cache_of(stock).layers)
    ]
    for each in (cache, copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))):
        assert type(each) is DynamicCache
        assert_close(states_of(each), expected)
    assert all(t.is_contiguous() and t.untyped_storage().nbytes() == t.nbytes for t in states_of(cache))


@pytest.mark.parametrize("new", [0, 3])
def test_a_cache_that_is_passed_in_is_cropped_and_continued(model, new):
    def run():
        cache = DynamicCache()
        first = generate(model, text_batch(), **passing(cache))
        cache.crop(-2)
        before = [(states, states.clone()) for states in states_of(cache)]
        first.sequences = first.sequences[:, :-2]
        second = generate(model, continued(first, text_batch(), new), **passing(cache))
        assert cache_of(second) is cache
        assert all(torch.equal(*pair) for pair in before), "whoever shares the old tensors still has them"
        return second

    stock, output = stock_and_ours(run)
    assert accel.status().decoding.replayed_steps == 2 * REPLAYED
    assert_same(output, stock)
    assert_close(states_of(cache_of(output)), states_of(cache_of(stock)))


def test_a_cache_that_is_changed_during_the_call(model):
    def run():
        cache = DynamicCache()
        swap = at_token(4, lambda: cache.batch_select_indices(torch.tensor([0, 0])))
        return generate(model, {"input_ids": text_batch()["input_ids"]}, **passing(cache), **swap)

    stock, output = stock_and_ours(run)
    assert_same(output, stock)


def test_an_interrupted_call_leaves_the_cache_as_stock_does(model):
    def interrupt():
        raise KeyboardInterrupt

    def run():
        cache = DynamicCache()
        with pytest.raises(KeyboardInterrupt):
            generate(model, text_batch(), **passing(cache), **at_token(5, interrupt))
        return states_of(cache)

    stock, states = stock_and_ours(run)
    assert_close(states, stock)
    assert all(t.is_contiguous() for t in states)


def test_a_processor_that_calls_the_model_itself(model):
    def run():
        own = DynamicCache()

        def contrast(ids, scores):
            positions = torch.full((2, 1), own.get_seq_length())
            return scores - model(ids[:, -1:], position_ids=positions, **passing(own)).logits[:, -1] / 2

        return generate(model, text_batch(), logits_processor=[contrast])

    stock, output = stock_and_ours(run)
    assert_same(output, stock)
    assert accel.status().decoding.replayed_steps == REPLAYED


def test_memory_follows_the_tokens_made(model, monkeypatch):
    monkeypatch.setattr(decoder, "_LEAST_ROOM", 4)
    monkeypatch.setattr(in_place, "_ALIGNMENT", 2)
    batch, capacities = text_batch(), []

    def run():
        cache = DynamicCache()

        def enough(ids, scores):
            keys = cache.layers[0].keys
            capacities.append(keys.untyped_storage().nbytes() // keys[:, :, 0].nbytes)
            return torch.full((2,), ids.shape[1] == 18 + 20)

        capacities.clear()
        return generate(model, batch, 4000, stopping_criteria=[enough], **passing(cache))

    stock, output = stock_and_ours(run)
    assert_same(output, stock)
    assert sorted(set(capacities)) == [18, 22, 28, 38]


def test_without_memory_for_room_stock_goes_on(model, monkeypatch):
    made = []

    def with_room(states, capacity, with_room=in_place._with_room):
        if len(made) == 2:  # the first layer's
            raise torch.OutOfMemoryError
        made.append(with_room(states, capacity))
        return made[-1]

    monkeypatch.setattr(in_place, "_with_room", with_room)
    stock, output = stock_and_ours(lambda: generate(model, text_batch()))
    assert_same(output, stock)
    assert fallbacks("generate") == {("failed", "the device")}


def test_a_step_copies_no_cache_and_builds_no_mask(model):
    class Largest(TorchDispatchMode):
        elements = None

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if self.elements is not None and not func.is_view:
                self.elements += [t.numel() for t in tree_leaves(result) if torch.is_tensor(t) and t.dim() == 4]
            return result

    def run():
        with Largest() as seen:

            def watch(ids, scores):
                seen.elements = {302: [], 303: seen.elements}.get(ids.shape[1])
                found[:] = seen.elements or found
                return scores

            found = []
            generate(model, {"input_ids": ids, "attention_mask": (ids > 0).long()}, 5, logits_processor=[watch])
        return max(found)

    ids = (torch.arange(600).view(2, 300) - 3).clamp(0, 200)
    stock, ours = stock_and_ours(run)
    assert stock >= 2 * 2 * 303 * 128  # a layer's keys, which some releases repeat for each head
    assert ours < 2 * 303  # a mask


def test_each_layer_runs_the_first_norm_of_the_next(model):
    accel.patch_all(strict=True)
    with kernel_calls("cpu") as prefill:
        generate(model, text_batch(), 1)
    with kernel_calls("cpu") as both:
        generate(model, text_batch(), 2)
    step = both - prefill
    assert (step["rms_norm"], step["add_rms_norm"]) == (2, 3)  # the first layer's and the model's; all others


def test_a_hooked_norm_is_still_called():
    model = family_models.build("qwen3")
    model.model.layers[1].input_layernorm.register_forward_hook(lambda module, args, output: 2 * output)
    stock, output = stock_and_ours(lambda: generate(model, text_batch()))
    assert_same(output, stock)
    assert accel.status().decoding.eager_steps == TOKENS - 1
