"""A prompt is prefilled only from where it parts from earlier prompts and answers."""

import family_models
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reusing import ANSWER, COVERED, ask, chat, like_stock, prompts, reusing, rows_through

import accel
from accel._models import tiny_model
from accel._models._families import BY_TYPE
from generation import TOKENS, at_token, cache_of, generate, passing, states_of
from helpers import can_serve, fallbacks, kernel_calls, slow_in_triton
from shared_batches import as_text, batch_of

TURNS = [[1, 2, "cat", 3, 4], [5, "dog", 6], [7, 8, "clip", 9]]
LENGTHS = [10, 8, 9]
STORY = list(range(20, 40))


def build(model_type):
    if model_type != "qwen3_5":
        return family_models.build(model_type)
    model = family_models.with_long_memory()
    accel.patch_all(reuse=True)
    if any(patch.name == "reuse" and "qwen3_5" in patch.module and patch.cause for patch in accel.status().patches):
        pytest.skip("this release cannot resume a delta net")
    return model


@pytest.mark.parametrize("model_type", COVERED)
def test_a_chat_prefills_only_what_is_new(model_type):
    family, model = BY_TYPE[model_type], build(model_type)
    turns = [[*turn[:2], "flag", 8, 8, 9] if family.audio and "clip" in turn else turn for turn in TURNS]
    turns = turns if family.vision else [[token % 200 for token in turn] for turn in as_text(turns)]
    totals = like_stock(lambda: chat(model, *turns))
    assert not fallbacks("reuse")
    # An answer's last token has not been through the model.
    assert totals.tokens_prefilled == sum(LENGTHS) + 2
    assert totals.images_encoded == (3 if family.vision else 0)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_the_layers_see_only_the_new_tokens(attention):
    model = family_models.build("qwen3_vl", attention)
    like_stock(lambda: chat(model, *TURNS))
    accel.patch_all(reuse=True, only="generate")
    accel.reuse.clear()
    with rows_through(model.get_decoder().layers[0].self_attn.o_proj.weight) as counts:
        chat(model, *TURNS, tokens=1)
    assert counts == [LENGTHS[0], LENGTHS[1] + 1, LENGTHS[2] + 1]


@slow_in_triton
@pytest.mark.cuda_ci
def test_on_each_device_with_replayed_steps(target):
    model = family_models.build("qwen3_vl").to(target.device)
    totals = like_stock(lambda: chat(model, *TURNS[:2], tokens=TOKENS), target.device)
    assert totals.tokens_prefilled == sum(LENGTHS[:2]) + 1
    assert not fallbacks("reuse")


@slow_in_triton
def test_the_new_tokens_attend_without_a_mask(target):
    model = family_models.build("qwen3_vl").to(target.device, torch.bfloat16)
    accel.patch_all(reuse=True)
    first = ask(model, [*STORY, 1], tokens=1)
    with kernel_calls(target.backend) as calls, reusing() as grown:
        ask(model, [*STORY, 2, 3], tokens=1)
        again = ask(model, [*STORY, 1], tokens=1)
    assert grown.token_hits == 2 * len(STORY)
    assert calls["prefix_attention"] == 4 * can_serve("prefix_attention", target.device)
    torch.testing.assert_close(again[1], first[1], atol=0.03, rtol=0.03)


@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen3_5"])
def test_questions_about_one_image(model_type):
    model = build(model_type)
    totals = like_stock(lambda: [ask(model, [1, "cat", *question]) for question in ([5, 6], [7, 8, 9], [10])])
    # A delta net's first state is kept before the token that ends the image, and its second where the prompts parted.
    assert totals.token_hits == (6 + 7 if model_type == "qwen3_5" else 2 * 7)


def test_another_image_under_the_same_ids():
    model = family_models.build("qwen3_vl")
    assert like_stock(lambda: [ask(model, [*STORY, image, 3]) for image in ("cat", "dog")]).token_hits == len(STORY) + 1


def test_deepstack_features_count_though_the_embeddings_are_equal():
    model = family_models.build("qwen3_vl")
    bias = model.model.visual.deepstack_merger_list[0].linear_fc2.bias

    def program():
        bias.data.zero_()
        first = ask(model, [1, 2, "cat", 3, 4])
        bias.data.fill_(1)
        return first, ask(model, [1, 2, "cat", 3, 4])

    assert like_stock(program).token_hits == 3


def test_other_positions_under_the_same_ids():
    model = family_models.build("qwen3")
    positions = torch.arange(len(STORY))[None]
    shifted = positions + 5 * (positions >= 8)
    assert like_stock(lambda: [ask(model, STORY, position_ids=each) for each in (positions, shifted)]).token_hits == 8


def test_a_delta_net_keeps_a_state_where_two_prompts_have_parted():
    model = build("qwen3_5")
    assert like_stock(lambda: [ask(model, [*STORY, last, 9]) for last in (1, 2, 3, 3)]).token_hits == 2 * len(STORY)


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen3_5", "qwen3"])
def test_a_tool_loop_on_a_padded_batch(model_type, compact):
    model = build(model_type)
    image = ["cat"] if BY_TYPE[model_type].vision else [9]

    def program():
        rows = [[*STORY, *image, 1], [*STORY, *image, 1], [*STORY[3:], 2]]
        answers, logits = ask(model, *rows, do_sample=True)
        return logits, ask(model, *([*row, *answer, 5, 6] for row, answer in zip(rows, answers, strict=True)))

    totals = like_stock(program, compact=compact)
    assert not fallbacks("reuse")
    first_prompts = 2 * (len(STORY) + (7 if image == ["cat"] else 2)) + len(STORY) - 2
    assert totals.token_hits == first_prompts + 3 * (ANSWER - 1)


@pytest.mark.parametrize("compact", [False, True])
def test_answers_that_end_early_are_kept_without_their_padding(compact):
    model = family_models.build("qwen3")
    rows = [[*STORY, 1], [*STORY, 2], [*STORY, 3]]
    answers, _ = ask(model, *rows, tokens=8, do_sample=True)
    ends = {"eos_token_id": [answers[0][2], answers[1][4]], "min_new_tokens": 0, "do_sample": True}

    def program():
        answers, _ = ask(model, *rows, tokens=8, **ends)
        said = [[t for t in row + answer if t != tiny_model.PAD] for row, answer in zip(rows, answers, strict=True)]
        assert [len(each) - len(rows[0]) for each in said] == [3, 5, 8]
        return [ask(model, [*each, 7], tokens=1) for each in said]

    assert like_stock(program, compact=compact).token_hits == 3 * len(rows[0]) + 3 + 5 + 7


def test_a_short_common_beginning_does_not_cost_a_group_its_compact_prefill():
    model = family_models.build("qwen3")

    def program():
        return ask(model, STORY[:4]), ask(model, *[STORY] * 4)

    assert like_stock(program, compact=True).token_hits == 0
    assert accel.status().compact.shared_tokens


@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen3_5"])
def test_the_returned_cache_is_whole_and_the_callers(model_type):
    from transformers import DynamicCache

    model = build(model_type)
    batch = prompts(model, [[*STORY, "cat", 1, 2]])

    def program():
        results = []
        for options in ({}, {}, passing(DynamicCache(config=model.get_decoder().config))):
            cache = cache_of(generate(model, batch, 3, **options))
            results.append([[each.clone() for each in states_of(cache)], int(cache.get_seq_length(1))])
            for each in states_of(cache):
                each.zero_()
        return results

    assert like_stock(program).token_hits > 2 * len(STORY)


def test_an_answer_is_not_kept_if_other_code_ran_between_its_steps():
    model = family_models.build("qwen3")
    weight = model.get_decoder().layers[0].self_attn.v_proj.weight

    def program():
        answers, _ = ask(model, STORY, **at_token(1, weight.data.neg_))
        weight.data.neg_()
        return ask(model, [*STORY, *answers[0], 1])

    assert like_stock(program).token_hits == len(STORY)
    assert {cause for cause, _ in fallbacks("reuse")} == {"hooked"}


def test_a_streamer_leaves_the_answer_kept():
    from transformers import TextIteratorStreamer

    from accel._models.tiny_inputs import byte_level_processor

    model, tokenizer = family_models.build("qwen3"), byte_level_processor().tokenizer
    totals = like_stock(lambda: chat(model, STORY, [1], streamer=TextIteratorStreamer(tokenizer)))
    assert totals.token_hits == len(STORY) + ANSWER - 1


@pytest.mark.parametrize(
    ("options", "fallback"),
    [
        ({"prefill_chunk_size": 7}, ("unsupported", "prefill_chunk_size")),
        ({"num_beams": 2}, ("unsupported", "beam search")),
        ({"output_hidden_states": True}, ("unsupported", "output_hidden_states")),
        ({"cache_implementation": "static", "disable_compile": True}, ("unsupported", "the cache")),
        ({"attention_mask": (torch.arange(len(STORY)) != 5).long()[None]}, ("unsupported", "the attention mask")),
        ({"logits_to_keep": torch.tensor([0])}, ("unsupported", "logits_to_keep")),
    ],
    ids=lambda value: str(value)[:24],
)
def test_calls_that_fall_back(options, fallback):
    model = family_models.build("qwen3")

    def program():
        ask(model, STORY)
        output = generate(model, prompts(model, [STORY]) | options, 2)
        return output.sequences, output.logits, output.hidden_states

    assert like_stock(program).token_hits == 0
    assert fallbacks("reuse") == {fallback}


def test_a_hook_around_the_text_model_sees_every_position():
    model = family_models.build("qwen3_vl")

    def program():
        seen = []
        ask(model, STORY)
        with model.model.register_forward_hook(lambda _, args, output: seen.append(output.last_hidden_state)):
            ask(model, STORY)
        return seen

    assert like_stock(program).token_hits == 0


def test_a_delta_net_keeps_no_state_that_padding_may_have_reached():
    model = build("qwen3_5")
    model.get_input_embeddings().weight.data[tiny_model.PAD] = 1

    def program():
        first = generate(model, batch_of([STORY], [2]), 2)
        return first.logits, ask(model, [*STORY, 1, 2])

    assert like_stock(program).token_hits == 0


@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_vl"])
def test_a_batch_whose_every_row_is_padded(model_type):
    model = family_models.build(model_type)
    batch = {name: batch_of([STORY, STORY[:9]], [8, 19])[name] for name in ("input_ids", "attention_mask")}
    assert like_stock(lambda: [generate(model, batch, 2).logits for _ in range(2)]).token_hits == 19 + 8


def test_a_model_that_has_lost_a_layer():
    model = family_models.build("qwen3")
    del model.model.layers[1]
    assert like_stock(lambda: chat(model, STORY, [1])).token_hits == 0
    assert fallbacks("reuse") == {("unsupported", "the cache")}


pieces = st.lists(st.sampled_from([[1, 2, 3], [4], ["cat"], ["dog"], STORY[:6]]), min_size=1, max_size=3)
rows = pieces.map(lambda parts: [item for part in parts for item in part] + [7])


@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen3_5"])
def test_any_calls_under_any_budget(model_type):
    model = build(model_type)

    @settings(max_examples=8, deadline=None, derandomize=True)
    @given(st.lists(st.lists(rows, min_size=1, max_size=3), min_size=2, max_size=4), st.booleans(), st.booleans())
    def check(calls, compact, is_tight):
        accel.reuse.set_budget(host_gib=5e-5 if is_tight else 1)
        like_stock(lambda: [ask(model, *batch, tokens=2) for batch in calls * 2], compact=compact)

    check()
