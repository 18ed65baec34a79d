"""Shapes, the loss, every real token's output and every gradient are stock's, and the work is that of a tree."""

import math
from unittest import mock

import family_models
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import accel
from accel._dispatch._accuracy import Error, relative_error
from accel._models._building import transformers_release
from accel._models._families import BY_TYPE, FAMILIES
from accel._models.tiny_model import PAD
from accel.patches.transformers.compact import images, layout, prefixes, tower
from generation import assert_same, cache_of, decoding, generate, states_of
from helpers import can_serve, fallbacks, kernel_calls
from shared_batches import (
    GROUP,
    MEDIA,
    PROMPT,
    as_text,
    batch_of,
    from_release_5,
    labels_of,
    like_stock,
    positions_of,
    saving,
    step,
)

SHARED = 2 * 10 + 1  # in GROUP: the prompt twice, and the first token of an answer


@pytest.fixture(scope="module")
def model():
    return family_models.build("qwen3_vl")


@st.composite
def trees(draw):
    """Each row goes on from some way into an earlier one."""
    rows, item = [], st.sampled_from([1, 2, 3, *MEDIA])
    for _ in range(draw(st.integers(1, 5))):
        earlier = draw(st.sampled_from(rows)) if rows else [1, 2]
        rows.append(earlier[: draw(st.integers(2, len(earlier)))] + draw(st.lists(item, max_size=3)))
    rows = draw(st.permutations([row if draw(st.integers(0, 4)) else [3, *row] for row in rows]))
    left, shifts = ([draw(st.sampled_from([0, 0, 1, 3])) for _ in rows] for _ in range(2))
    return rows, left, draw(st.sampled_from([None, shifts]))


def patches_of(name):
    return math.prod(MEDIA[name][1])


def distinct_tokens(rows, shifts):
    """Those of the tree. An image's first token is alike for all, and the rest tell them apart."""
    nodes = set()
    for row, shift in zip(rows, shifts, strict=True):
        path = (shift,)
        for item in row:
            for token in ["start", *[item] * (patches_of(item) // 4), "end"] if item in MEDIA else [item]:
                nodes.add(path := (*path, token))
    return len(nodes)


@settings(max_examples=30)
@given(trees())
def test_random_trees_of_prefixes_paddings_images_and_positions(model, tree):
    rows, left, shifts = tree
    assume(max(map(len, rows)) > 2)  # or each scored query sees one key, and the gradients of both are only rounding
    batch = batch_of(rows, left)
    names = "input_ids", "mm_token_type_ids", "image_grid_thw", "video_grid_thw", "attention_mask"
    positions = model.model.get_rope_index(**{name: batch[name] for name in names if name in batch})[0]
    batch["position_ids"] = positions + torch.tensor(shifts or [0] * len(rows))[:, None]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layout, "LEAST_SHARED", 0)
        saved = like_stock(lambda: step(model, batch))
    leads, computed = sum(map(bool, left)), saved.tokens - saved.padding_tokens - saved.shared_tokens
    assert saved.padding_tokens == (batch["input_ids"] == PAD).sum() - leads
    assert computed == distinct_tokens(rows, shifts or [0] * len(rows)) + leads
    media = {item for row in rows for item in row if item in MEDIA}
    assert saved.patches - saved.shared_patches == sum(map(patches_of, media))


@pytest.mark.parametrize("left", [None, [2, 0, 1]])
@pytest.mark.parametrize("model_type", [f.model_type for f in FAMILIES if "compact" in f.patches])
def test_each_family(model_type, left):
    has_images = bool(BY_TYPE[model_type].vision)
    model, batch = family_models.build(model_type), batch_of(GROUP if has_images else as_text(GROUP), left)
    if not has_images:  # or the padding would count
        batch["position_ids"] = positions_of(model, batch)
    if model_type == family_models.OMNI or not has_images:
        batch.pop("mm_token_type_ids", None)
    options = {"output_router_logits": True} if "moe" in model_type and transformers_release() >= (5, 0) else {}
    saved = like_stock(lambda: step(model, batch, **options))
    assert (saved.shared_tokens, saved.shared_patches) == (SHARED, 2 * 16 * has_images)
    assert not fallbacks("compact")


@pytest.mark.cuda_ci
@pytest.mark.parametrize("rows", [GROUP, [[1, 2, 3], [4, "cat", 5]]], ids=["shared", "padded"])
def test_bf16_on_each_backend(target, rows):
    def gradients(model, device):
        results = step(model, batch_of(rows, device=device))
        return torch.cat([t.flatten().cpu() for name, t in sorted(results.items()) if name.endswith("weight")])

    truth = gradients(family_models.build("qwen3_vl").bfloat16().float(), "cpu")
    model = family_models.build("qwen3_vl").to(target.device, torch.bfloat16)
    stock = gradients(model, target.device)
    accel.patch_all(compact=True, strict=True, skip="vision_attention")
    with kernel_calls(target.backend) as calls:
        ours = gradients(model, target.device)
    op = "prefix_attention" if rows is GROUP else "varlen_attention"
    assert calls[op] == 2 * can_serve(op, model.device)
    Error("gradients", relative_error(ours, truth), relative_error(stock, truth)).require_no_worse()


def test_a_false_match_of_digests_shares_nothing_wrong(model, monkeypatch):
    monkeypatch.setattr(prefixes, "digest", lambda rows: rows.new_zeros(len(rows), dtype=torch.int64))
    monkeypatch.setattr(images, "digest", prefixes.digest)
    saved = like_stock(lambda: step(model, batch_of([[1, "cat", 5], [1, "dog", 6], [1, "dog", 7]])))
    assert (saved.shared_tokens, saved.shared_patches) == (2 + 7, 16)  # each is compared with the one before


def test_equal_features_of_unequal_images_keep_their_own_gradients():
    model = family_models.build("qwen3_vl")
    for merger in (model.model.visual.merger, *model.model.visual.deepstack_merger_list):
        torch.nn.init.zeros_(merger.linear_fc2.weight)
    assert like_stock(lambda: step(model, batch_of([[1, 2, "cat", 5], [1, 2, "dog", 6]]))).shared_tokens == 3


def test_equal_embeddings_of_unequal_tokens_keep_their_own_gradients():
    model = family_models.build("qwen3_vl")
    table = model.get_input_embeddings().weight.data
    table[8] = table[7]
    assert like_stock(lambda: step(model, batch_of([[1, 2, 7, 5], [1, 2, 8, 6]]))).shared_tokens == 2


def test_deepstack_features_alone_tell_tokens_apart(model):
    text, visual = model.model.language_model, torch.tensor([[False, True, True, False]] * 2)
    levels = [torch.ones(4, 128), torch.ones(4, 128).index_fill(0, torch.tensor([3]), 2)]
    tokens = prefixes.Tokens(torch.ones_like(visual), [text.embed_tokens(torch.ones(2, 4).long())], visual, levels)
    assert prefixes.find_prefixes(tokens)[1].tolist() == [0, 2]


def test_a_mask_with_holes(model):
    batch = batch_of([[1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 7, 8]])
    batch["attention_mask"][0, 3] = batch["attention_mask"][1, 4] = 0
    saved = like_stock(lambda: step(model, batch))
    assert (saved.padding_tokens, saved.shared_tokens) == (2, 3)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@from_release_5
def test_scoring_with_hidden_states_and_a_cache(attention):
    model, batch = family_models.build("qwen3_vl", attention), batch_of(GROUP, [2, 0, 1])
    real, outputs = batch["attention_mask"].bool(), []

    @torch.inference_mode()
    def run():
        outputs.append(output := model(**batch, output_hidden_states=True))
        cached = [t.transpose(1, 2) for t in states_of(cache_of(output))]
        return [t[real] for t in (output.logits, *output.hidden_states, *cached)]

    assert like_stock(run).shared_tokens == SHARED
    stock, ours = outputs
    assert (ours.keys(), ours.logits.shape) == (stock.keys(), stock.logits.shape)


@from_release_5
def test_given_embeddings_are_shared_by_value_without_gradients(model):
    batch = batch_of([[1, 2, 3, 4], [1, 2, 3, 5], [1, 2, 3, 6]])
    embeds = model.get_input_embeddings()(batch["input_ids"]).detach()
    embeds[2, 1, 0] += 1e-3
    assert like_stock(torch.no_grad()(lambda: model(inputs_embeds=embeds).logits)).shared_tokens == 3 + 1


@pytest.mark.parametrize("options", [{"fused_loss": True}, {"mixed_batches": True}, {"only": "compact"}], ids=str)
def test_with_other_options(model, options):
    batch = batch_of([[*row, "clip", 9] for row in GROUP])
    saved = like_stock(lambda: step(model, batch), **options)
    assert (saved.shared_tokens, saved.shared_patches) == (SHARED, 4 * 16)


def test_token_logprobs(model):
    batch = batch_of(GROUP, [2, 0, 1])

    def run():
        model.zero_grad()
        found = accel.token_logprobs(model, labels=labels_of(batch), entropy=True, **batch)
        (found.logprobs + found.entropy).sum().backward()
        return [found.logprobs, found.entropy, *(p.grad for p in model.parameters())]

    assert like_stock(run).shared_tokens == SHARED


@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_with_checkpointing(reentrant):
    from lora_models import TEXT, adapted

    model = adapted(target_modules=TEXT)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    assert like_stock(lambda: step(model, batch_of(GROUP), use_cache=None)).shared_tokens == SHARED


@pytest.mark.parametrize("copies", [1, 3])
def test_generate_prefills_each_prompt_once(model, copies):
    batch = batch_of([PROMPT, [5, "dog", 6], PROMPT], [0, 2, 0])
    options = {"do_sample": True, "num_return_sequences": copies}
    stock = generate(model.eval(), batch, 4, **options)
    accel.patch_all(compact=True, strict=True)
    with saving() as saved, decoding() as steps:
        output = generate(model, batch, 4, **options)
    assert_same(output, stock)
    assert saved.tokens - saved.padding_tokens - saved.shared_tokens == 10 + 8
    assert saved.patches - saved.shared_patches == 2 * 16
    assert steps.eager_steps == 3


def test_planning_makes_nothing_that_grows_with_the_square_of_the_rows():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            self.size = max(self.size, *(t.numel() for t in tree_leaves(result)))
            return result

    ids = torch.randint(5, (3000, 4, 1), generator=torch.Generator().manual_seed(0))
    real, rows = torch.ones(3000, 4, dtype=torch.bool), list(map(tuple, ids[..., 0].tolist()))
    with Largest() as largest:
        _, shared = prefixes.find_prefixes(prefixes.Tokens(real, [ids], ~real, []))
        candidates = images._within(ids.float())
    assert largest.size <= ids.numel()
    assert ids.numel() - shared.sum() == len({row[:length] for row in rows for length in range(1, 5)})
    assert torch.equal(ids[candidates], ids)


def test_the_mask_is_right_for_whoever_builds_it():
    real = torch.ones(2, 3, dtype=torch.bool)
    tree = layout.Layout.of(real, ~real, [0, 0], [0, 2], torch.device("cpu"))
    assert tree.dense_mask().int().tolist() == [[1, 0, 0, 0], [1, 1, 0, 0], [1, 1, 1, 0], [1, 1, 0, 1]]


BOTH_MEDIA = [["cat", "clip", 5], ["dog", "film", 6], ["cat", "film", 7]]


@pytest.mark.parametrize("mixed_batches", [False, True])
def test_images_and_videos_are_compared_in_one_go(model, mixed_batches):
    batch = batch_of(BOTH_MEDIA)
    with mock.patch.object(tower, "first_equals", wraps=tower.first_equals) as compare:
        assert like_stock(lambda: step(model, batch), mixed_batches=mixed_batches).shared_patches == 2 * 16
    assert [sum(len(each.grids) for each in call.args) for call in compare.call_args_list] == [6]


@pytest.mark.parametrize("in_place", [False, True])
def test_videos_that_change_on_their_way_to_the_tower_are_compared_anew(model, monkeypatch, in_place):
    encode = model.model.get_video_features

    def with_a_darker_end(pixels, *args, **options):
        pixels = pixels if in_place else pixels.clone()
        pixels.data[-1] *= 0.5
        return encode(pixels, *args, **options)

    monkeypatch.setattr(model.model, "get_video_features", with_a_darker_end)
    assert like_stock(lambda: step(model, batch_of(BOTH_MEDIA))).shared_patches == 16


def test_a_forward_that_raises_leaves_no_comparison_behind(model):
    batch = batch_of(BOTH_MEDIA)
    videos, grids = batch["pixel_values_videos"], batch["video_grid_thw"]
    merger = model.model.visual.merger

    def after_a_failure():
        videos.data[-16:] = videos[16:32]
        with mock.patch.object(merger, "forward", side_effect=MemoryError), pytest.raises(MemoryError):
            model(**batch)
        videos.data[-16:] *= 0.5
        return tree_leaves(model.model.get_video_features(videos, grids))[-1].detach()

    assert not like_stock(after_a_failure).shared_patches


@pytest.mark.parametrize("rows", [GROUP, BOTH_MEDIA], ids=["images", "videos too"])
def test_planning_waits_for_the_device_twice(target, rows):
    if target.device == "cpu":
        pytest.skip("the host's own tensors cannot be told from the device's")
    model = family_models.build("qwen3_vl").to(target.device)
    batch = batch_of(rows, device=target.device)
    # A count launches nothing, so its plan has made-up lengths, and a kernel for few rows would fail its first check.
    accel.patch_all(strict=True, skip="linear_swiglu")
    without = family_models.host_syncs(model, batch)
    accel.patch_all(compact=True, strict=True, skip="linear_swiglu")
    family_models.host_syncs(model, batch)  # the plan may use another kernel for the first time
    assert family_models.host_syncs(model, batch) <= without + 2


def test_status_has_the_shares(model):
    accel.patch_all(compact=True)
    step(model, batch_of(GROUP))
    status = accel.status()
    totals = status.compact
    assert totals.tokens_saved == (totals.padding_tokens + totals.shared_tokens) / totals.tokens > 0
    assert totals.patches_saved == totals.shared_patches / totals.patches > 0
    assert f"{totals.tokens_saved:.0%}" in str(status)
    assert f"{totals.patches_saved:.0%}" in str(status)
