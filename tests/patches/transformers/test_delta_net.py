"""Qwen3.5, whose convolution and recurrent state could carry a token to where it does not belong."""

import family_models
import media
import pytest
import qwen3_5_models
import torch
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from media import sample

import accel
from accel._dispatch._accuracy import relative_error
from accel._models._building import transformers_release
from accel.batching import pack
from accel.patches.transformers.compact import layout
from accel.patches.transformers.packing import delta_net
from helpers import assert_close, fallbacks, kernel_calls
from shared_batches import GROUP, batch_of, like_stock, step

pytestmark = pytest.mark.skipif(transformers_release() < (5, 5), reason="this release has a cache of its own")
packs = pytest.mark.skipif(transformers_release() < (5, 20), reason="pack refuses this release")
compacts = pytest.mark.skipif((5, 13) <= transformers_release() < (5, 16), reason="a decorator hides the delta net")
MIX = [[("text", 3), ("image", 4, 6), ("text", 5)], [("text", 1)], [("video", 2, 2, 4), ("text", 4)], [("text", 70)]]


@pytest.fixture
def model():
    return family_models.with_long_memory()


def rows_of(lengths, rows=1):
    """Samples end to end, which only their position ids tell apart."""
    ids = torch.randint(200, (sum(lengths),), generator=torch.Generator().manual_seed(0))
    positions = torch.cat([torch.arange(length) for length in lengths])
    return {"input_ids": ids.view(rows, -1), "position_ids": positions.view(1, rows, -1).expand(4, -1, -1)}


def alone(batch, lengths):
    return [{"input_ids": ids[None]} for ids in batch["input_ids"].flatten().split(lengths)]


def run(model, *batches):
    """The logits end to end, and the gradients of their squares."""
    model.train().zero_grad()
    logits = torch.cat([model(**{"use_cache": False, **batch}).logits.flatten(0, 1) for batch in batches])
    logits.square().sum().backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None} | {"logits": logits.detach()}


def test_stock_lets_a_sample_see_the_one_before(model):
    batch = rows_of([9, 6])
    assert relative_error(run(model, batch)["logits"], run(model, *alone(batch, [9, 6]))["logits"]) > 0.05


def test_packed_samples_give_what_they_give_alone(model, caplog):
    @settings(max_examples=8)
    @given(st.lists(st.sampled_from([1, 2, 3, 5, 60, 61, 64, 65, 130]), min_size=2, max_size=4))
    @example([61, 1, 1, 64])
    def check(lengths):
        assume(max(lengths) > 1)  # or the gradients of q and k are rounding errors alone
        batch = rows_of(lengths)
        accel.unpatch_all()
        separate = run(model, *alone(batch, lengths))
        accel.patch_all(strict=True)
        assert_close(run(model, batch), separate, 2e-4)

    check()
    assert caplog.text.count("carries its state from each sample into the next") == 1


@pytest.mark.skipif(transformers_release() >= (5, 9), reason="this release hands the bounds to the kernels")
def test_samples_are_set_apart_where_the_kernels_would_not_get_their_bounds(model, monkeypatch):
    monkeypatch.setattr(delta_net, "_has_kernels_for_bounds", lambda device: True)
    batch = rows_of([9, 6])
    separate = run(model, *alone(batch, [9, 6]))
    bounds = {"cu_seq_lens_q": torch.tensor([0, 9, 15]).int(), "seq_idx": torch.tensor([[0] * 9 + [1] * 6]).int()}
    accel.patch_all(strict=True)
    assert_close(run(model, batch | bounds), separate, 2e-4)


def counted(*positions):
    return rows_of([len(positions)]) | {"position_ids": torch.tensor([positions])}


JUMPS = [(0, 1, 2, 7, 8, 9), (3, 4, 5, 5, 5, 6), (0, 1, 2, 3, 2, 3)]


@pytest.mark.parametrize("positions", JUMPS, ids=["forward", "in place", "part of the way back"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_jump_that_is_no_restart_gives_stocks_result(model, positions, attention, caplog):
    model.set_attn_implementation(attention)
    stock = run(model, counted(*positions))
    accel.patch_all(strict=True)
    assert_close(run(model, counted(*positions)), stock, 2e-4)
    assert "accel" not in caplog.text


def test_only_the_restarts_among_the_jumps_wipe_the_state(model):
    samples = [(4, 5, 9, 10), (0, 1, 2, 7, 8), (0, 3)]
    batch = counted(*(position for each in samples for position in each))
    apart = [ids | {"position_ids": torch.tensor([p])} for ids, p in zip(alone(batch, [4, 5, 2]), samples, strict=True)]
    separate = run(model, *apart)
    accel.patch_all(strict=True)
    assert_close(run(model, batch), separate, 2e-4)


def test_a_jump_starts_a_sample_if_the_bounds_say_so(model):
    batch = counted(*JUMPS[0])
    separate = run(model, *alone(batch, [3, 3]))
    accel.patch_all(strict=True)
    assert_close(run(model, batch | {"cu_seq_lens_q": torch.tensor([0, 3, 6], dtype=torch.int32)}), separate, 2e-4)


def test_no_gradient_reaches_a_neighbour(model):
    accel.patch_all(strict=True)
    batch = rows_of([9, 6, 4])
    embeds = model.get_input_embeddings()(batch.pop("input_ids")).detach().requires_grad_()
    model(inputs_embeds=embeds, **batch, use_cache=False).logits[0, 9:15].square().sum().backward()
    assert embeds.grad[0].any(-1).tolist() == [False] * 9 + [True] * 6 + [False] * 4


@pytest.mark.parametrize("reentrant", [False, True])
def test_several_rows_with_checkpointing(model, reentrant):
    batch = rows_of(lengths := [5, 7, 12], rows=2)
    separate = run(model, *alone(batch, lengths))
    accel.patch_all(strict=True)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(run(model, batch), separate, 2e-4)


@packs
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_pack_with_images_and_video(model, attention, caplog):
    model.set_attn_implementation(attention)
    samples = [sample(*parts, seed=seed) for seed, parts in enumerate(MIX)]
    separate = run(model, *map(media.for_stock, samples))
    accel.patch_all(strict=True)
    assert_close(run(model, pack(samples, model.config)), separate, 2e-4)
    assert "carries its state from each sample" not in caplog.text


@packs
@pytest.mark.parametrize("way", ["unpatched", "hooked", "with a cache"])
def test_a_pack_that_accel_cannot_keep_apart_raises(model, way):
    batch = pack([sample(("text", 4)), sample(("text", 5))], model.config) | {"use_cache": way == "with a cache"}
    if way != "unpatched":
        accel.patch_all(strict=True)
    if way == "hooked":
        model.get_decoder().layers[0].linear_attn.register_forward_pre_hook(lambda *_: None, with_kwargs=True)
    with pytest.raises(ValueError, match="packed sequences"):
        model(**batch)


@packs
def test_a_hook_that_cannot_see_the_mask_leaves_samples_apart(model):
    samples = [sample(("text", 4)), sample(("text", 5))]
    alone = model(input_ids=samples[1]["input_ids"].view(1, -1), use_cache=False).logits
    accel.patch_all(strict=True)
    model.get_decoder().layers[0].linear_attn.register_forward_pre_hook(lambda *_: None)
    assert_close(model(**pack(samples, model.config)).logits[:, 4:], alone, 1e-4)
    assert not fallbacks("packed_attention")


@pytest.mark.on_demand
def test_a_compiled_model_refuses_packed_samples_and_takes_others(model):
    accel.patch_all(strict=True)
    compiled = torch.compile(model, backend="eager")
    with torch.no_grad():
        for single in (rows_of([15]), counted(*range(9), *range(20, 26))):
            assert_close(compiled(**single, use_cache=False).logits, model(**single, use_cache=False).logits, 2e-4)
        with pytest.raises(RuntimeError, match=r"from each sample into the next\. Do not compile"):
            compiled(**rows_of([9, 6]), use_cache=False)


@pytest.mark.parametrize(
    ("batch", "warns"), [(rows_of([15]), False), (counted(*range(14), 20), False), (rows_of([9, 6]), True)]
)
@pytest.mark.parametrize("options", [{"use_cache": True}, {"use_cache": False, "attention_mask": torch.ones(1, 15)}])
def test_a_row_that_only_flash_attention_takes_for_packed_is_warned_of(model, caplog, batch, warns, options):
    text = model.get_decoder()
    text.layers, text.config._attn_implementation_internal = text.layers[:1], "flash_attention_2"  # a delta net alone
    accel.patch_all(strict=True)
    text(**batch, **options)
    assert ("Pass use_cache=False and no attention mask" in caplog.text) == warns


def test_pack_refuses_a_release_that_would_mix_samples_silently(model, monkeypatch):
    monkeypatch.setattr("accel.batching._pack.transformers_release", lambda: (5, 19))
    with pytest.raises(ValueError, match=r"could carry one sample into the next\. Use transformers 5\.20"):
        pack([sample(("text", 2))], model.config)


def test_bf16_on_each_backend_keeps_samples_apart(target, model):
    model.to(target.device, torch.bfloat16)
    batch = {name: t.to(target.device) for name, t in rows_of([9, 6]).items()}
    other = batch | {"input_ids": torch.cat([batch["input_ids"][:, :9].flip(1), batch["input_ids"][:, 9:]], 1)}
    accel.patch_all(strict=True)
    with torch.no_grad(), kernel_calls(target.backend) as calls:
        first, second = (model(**each, use_cache=False).logits[0, 9:] for each in (batch, other))
    assert torch.equal(first, second)
    assert calls


@pytest.mark.parametrize("left", [None, [2, 0, 1]])
@compacts
def test_compact(model, left):
    saved = like_stock(lambda: step(model, batch_of(GROUP, left)), 2e-4)
    assert saved.padding_tokens
    assert saved.shared_tokens


@compacts
@pytest.mark.on_demand
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_deeper_moe_with_grouped_heads_is_packed_and_compacted(attention):
    model, batch = qwen3_5_models.build("qwen3_5_moe", attention), rows_of([9, 6])
    separate = run(model, *alone(batch, [9, 6]))
    assert like_stock(lambda: step(model, batch_of(GROUP)), 2e-4).shared_tokens
    accel.patch_all(strict=True)
    assert_close(run(model, batch), separate, 2e-4)


@compacts
def test_compact_leaves_a_hole_to_stock(model, monkeypatch):
    monkeypatch.setattr(layout, "LEAST_SHARED", 0)
    batch = batch_of(GROUP)
    batch["attention_mask"][0, 1] = 0
    assert not like_stock(lambda: step(model, batch), 2e-4).padding_tokens
    assert fallbacks("compact") == {("unsupported", "a sequence")}
