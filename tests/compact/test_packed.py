"""The samples of a packed row share their prompts and images, and stay apart exactly where they do in stock."""

import contextlib

import family_models
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import accel
from accel._models._building import transformers_release
from accel._models._families import BY_TYPE, FAMILIES
from accel.batching import pack
from helpers import assert_close, can_serve, fallbacks, kernel_calls
from rigs import flash_attn
from shared_batches import (
    GROUP,
    MEDIA,
    as_text,
    batch_of,
    flash_bounds,
    from_release_5,
    like_stock,
    packed_batch,
    saving,
    step,
)

SHARED = 2 * 10 + 1  # in GROUP: the prompt twice, and the first token of an answer
UNCLEAR = {("unsupported", "the packed samples")}
ATTENDING = [f.model_type for f in FAMILIES if "compact" in f.patches and not (f.recurrent or f.audio)]


@pytest.fixture(scope="module")
def model():
    return family_models.build("qwen3_vl")


def implementation(model, name):
    return flash_attn.as_the_implementation(model) if name == "flash" else contextlib.nullcontext()


def group_for(model_type):
    return GROUP if BY_TYPE[model_type].vision else as_text(GROUP)


@pytest.mark.parametrize("attention", ["sdpa", "flash"])
@pytest.mark.parametrize("model_type", ATTENDING)
def test_each_family(model_type, attention):
    model = family_models.build(model_type)
    batch = packed_batch(model, group_for(model_type))
    with implementation(model, attention):
        saved = like_stock(lambda: step(model, batch))
    assert (saved.shared_tokens, saved.shared_patches) == (SHARED, 32 * bool(BY_TYPE[model_type].vision))
    assert not fallbacks("compact")


samples = st.lists(st.sampled_from([1, 1, 2, *MEDIA]), min_size=1, max_size=4)


@given(st.lists(samples, min_size=2, max_size=5))
def test_random_samples(model, rows):
    rows = [*rows, [7, 8, 9]]  # without different tokens, the gradients of q and k would be only noise
    batch = packed_batch(model, rows)
    saved = like_stock(lambda: step(model, batch))
    # Two images of one size have the same ids, and tell their samples apart only from the first of their tokens on.
    tokens = [[(id, item) for item in row for id in as_text([[item]])[0]] for row in rows]
    tokens = [[(id, item if id == MEDIA.get(item, [None])[0] else None) for id, item in row] for row in tokens]
    distinct = {tuple(row[: end + 1]) for row in tokens for end in range(len(row))}
    repeated = saved.tokens - len(distinct)
    assert saved.shared_tokens == (repeated if repeated >= 0.03 * saved.tokens else 0)


@pytest.mark.cuda_ci
def test_bf16_on_each_backend(target):
    model = family_models.build("qwen3_vl").to(target.device, torch.bfloat16)
    batch = packed_batch(model, GROUP, target.device) | {"use_cache": False}
    with kernel_calls(target.backend) as calls, torch.no_grad():
        assert like_stock(lambda: model(**batch).logits, 3e-2).shared_tokens == SHARED
    assert calls["prefix_attention"] == family_models.attention_layers(model) * can_serve(
        "prefix_attention", target.device
    )


def test_several_packed_rows(model):
    ids, positions = torch.tensor([[1, 2, 3, 4], [1, 2, 3, 5]]), torch.tensor([0, 1, 0, 1]).expand(4, 2, 4)
    assert like_stock(lambda: step(model, {"input_ids": ids, "position_ids": positions})).shared_tokens == 3


@pytest.mark.parametrize("attention", ["sdpa", "flash"])
def test_with_a_collators_bounds(attention):
    model = family_models.build("qwen3")
    batch = packed_batch(model, as_text(GROUP))
    with implementation(model, attention):
        assert like_stock(lambda: step(model, batch | flash_bounds(batch))).shared_tokens == SHARED


def test_flash_attention_goes_by_the_bounds_and_sdpa_by_the_positions():
    model = family_models.build("qwen3")
    batch = packed_batch(model, [[1, 2, 3], [1, 2, 4], [1, 2, 3], [1, 2, 4]])
    batch |= flash_bounds(packed_batch(model, [[0] * 6] * 2))
    with implementation(model, "flash"):
        assert like_stock(lambda: step(model, batch)).shared_tokens == 6
    assert like_stock(lambda: step(model, batch)).shared_tokens == 0
    assert fallbacks("compact") == UNCLEAR


@pytest.mark.parametrize(
    ("attention", "positions"),
    [
        *[(name, [[0, 1, 5, 6, 0, 1, 5, 6]]) for name in ("sdpa", "flash")],
        *[(name, [[0, 1, 2, 3, 1, 2, 3, 4]]) for name in ("sdpa", "flash")],
        ("flash", [[0, 1, 0, 1], [0, 1, 0, 1]]),
    ],
    ids=str,
)
def test_positions_that_the_implementations_read_differently(attention, positions):
    model, positions = family_models.build("qwen3"), torch.tensor(positions)
    batch = {"input_ids": torch.tensor([1, 2, 3, 4, 1, 2, 3, 5]).view_as(positions), "position_ids": positions}
    with implementation(model, attention):
        assert like_stock(lambda: step(model, batch)).shared_tokens == 0
    assert fallbacks("compact") == UNCLEAR


@pytest.mark.parametrize("attention", ["sdpa", "flash"])
@pytest.mark.parametrize(("model_type", "shared"), [("qwen3_vl", 3), ("qwen2_5_vl", 0), ("qwen2_vl", 0)])
def test_position_ids_of_one_axis_tell_samples_apart_only_in_some_families(model_type, shared, attention):
    model = family_models.build(model_type)
    batch = {"input_ids": torch.tensor([[1, 2, 3, 4, 1, 2, 3, 5]]), "position_ids": torch.arange(4).repeat(1, 2)}
    with implementation(model, attention):
        assert like_stock(lambda: step(model, batch)).shared_tokens == shared


def test_the_error_for_seq_idx_beside_a_mask_is_kept(model):
    batch = batch_of([[1, 2, 3, 4], [1, 2, 3, 5]]) | {"seq_idx": torch.tensor([[0, 0, 1, 1]] * 2)}
    accel.patch_all(compact=True)
    with pytest.raises(ValueError, match="attend to each other"):
        model(**batch, use_cache=False)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("attention", ["sdpa", "flash"])
def test_beside_a_cache_only_flash_attention_keeps_samples_apart(attention, training):
    model = family_models.build("qwen3").train(training)
    batch = packed_batch(model, as_text(GROUP))
    with implementation(model, attention):
        saved = like_stock(lambda: model(**batch, use_cache=True).logits)
    assert saved.shared_tokens == SHARED * (attention == "flash")


@from_release_5
def test_hidden_states_and_their_gradients():
    model = family_models.build("qwen3")
    batch = packed_batch(model, as_text(GROUP))

    def run():
        output = model(**batch, use_cache=False, output_hidden_states=True)
        return *output.hidden_states, *torch.autograd.grad(output.logits.square().sum(), output.hidden_states[:2])

    assert like_stock(run).shared_tokens == SHARED


def packed_by_accel(model, rows):
    return pack([batch_of([row]) for row in rows], model.config)


@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen3_5", "qwen3_5_moe"])
def test_pack_gives_each_sample_the_result_that_it_has_alone(model_type):
    model = family_models.with_long_memory() if model_type == "qwen3_5" else family_models.build(model_type)
    if BY_TYPE[model_type].recurrent and transformers_release() < (5, 20):
        pytest.skip("pack refuses this release")

    def with_gradients(logits):
        return logits, torch.autograd.grad(logits.square().sum(), model.get_input_embeddings().weight)

    alone = with_gradients(torch.cat([model(**batch_of([row]), use_cache=False).logits for row in GROUP], 1))
    accel.patch_all(compact=True, strict=True)
    with saving() as saved:
        assert_close(with_gradients(model(**packed_by_accel(model, GROUP)).logits), alone, 1e-4)
    assert saved.shared_tokens == SHARED


def test_a_delta_net_needs_the_bounds_too():
    model = family_models.build("qwen3_5")
    accel.patch_all(compact=True)
    with saving() as saved:
        model(**packed_batch(model, GROUP), use_cache=False)
    assert (saved.shared_tokens, fallbacks("compact")) == (0, UNCLEAR)


def test_a_packed_group_takes_the_matmuls_of_a_padded_one(model):
    rows = [[*range(1, 90), "cat", *range(100 + row, 110 + row)] for row in range(8)]

    def flops(batch):
        with FlopCounterMode(display=False) as counter:
            step(model, batch)
        by_operator = counter.get_flop_counts()["Global"]
        return by_operator[torch.ops.aten.mm] + by_operator[torch.ops.aten.addmm]

    stock = flops(packed_batch(model, rows))
    accel.patch_all(compact=True, only="compact")
    assert flops(packed_batch(model, rows)) == flops(batch_of(rows)) < 0.35 * stock


def test_the_advice_counts_what_a_packed_row_of_text_would_save():
    model = family_models.build("qwen3")
    accel.reset_status()
    accel.patch_all()
    step(model, packed_batch(model, [[1, 2, 3, 4, 5], [1, 2, 3, 4, 6]]))
    assert "40%" in accel.status().advice
