"""Whatever is drafted, the answers are those of plain decoding."""

import itertools

import family_models
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from speculating import LOOKUP, Scripted, like_plain, scripted

import accel
from accel._models import tiny_model
from accel._models._building import transformers_release
from accel._models._families import BY_TYPE, FAMILIES
from accel.patches.transformers.speculation import ragged
from generation import cache_of, ending_after, generate, passing, states_of, text_batch, with_lora
from helpers import assert_close, can_serve, fallbacks, kernel_calls, slow_in_triton

COVERED = [family.model_type for family in FAMILIES if "generate" in family.patches]


def now_and_then(row, index):
    return index % (3 + 2 * row) == 2


def build(model_type):
    return family_models.with_long_memory() if model_type == "qwen3_5" else family_models.build(model_type)


@pytest.mark.parametrize("model_type", COVERED)
def test_each_row_accepts_its_own_number(model_type, monkeypatch):
    made = []
    drafting = scripted(monkeypatch, now_and_then, made=made)
    totals, *_ = like_plain(build(model_type), family_models.batch(model_type), drafting)
    assert not fallbacks("speculation")
    # After the first token, one row makes 2, 3, 3, 3, 3 and 1 in a round, and the other 2, 4, 1, 4, 1 and 3.
    assert (totals.rounds + totals.plain_rounds, totals.accepted_tokens) == (12, 18)
    assert accel.status().decoding.replayed_steps or (BY_TYPE[model_type].moe and transformers_release() < (5, 0))


@slow_in_triton
@pytest.mark.cuda_ci
def test_on_each_device_from_a_graph(target, monkeypatch):
    model, batch = tiny_model.build().to(target.device), tiny_model.batch(target.device)
    totals, *_ = like_plain(model, batch, scripted(monkeypatch, now_and_then))
    assert totals.accepted_tokens == 18
    assert accel.status().decoding.replayed_steps or target.is_interpreted


@slow_in_triton
def test_the_devices_kernel_checks_the_drafts_in_bf16(target, monkeypatch):
    model, batch = tiny_model.build().to(target.device, torch.bfloat16), text_batch(target.device)
    options = {"sequence_bias": [[[5], 50.0]]}  # since two tokens can tie
    plain = generate(model, batch, 5, **options)
    accel.patch_all(strict=True)
    with kernel_calls(target.backend) as calls:
        output = generate(model, batch, 5, **options, **scripted(monkeypatch)(plain))
    assert calls["decode_attention"] == 2 * can_serve("decode_attention", target.device)  # one round of two layers
    assert_close(output.logits, plain.logits, 0.03)


def test_a_cache_that_outgrows_its_buffers(monkeypatch):
    monkeypatch.setattr(ragged, "_LEAST_ROOM", 4)
    like_plain(build("qwen3"), text_batch(), scripted(monkeypatch, now_and_then), tokens=120)
    assert accel.status().decoding.captures > 1


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.5},
        {"no_repeat_ngram_size": 2},
        {"sequence_bias": [[[5], 3.0], [[5, 5], -9.0]], "begin_suppress_tokens": [5]},
        {"forced_eos_token_id": 7, "renormalize_logits": True},
        {"do_sample": True, "top_k": 1, "temperature": 0.7, "top_p": 0.8, "repetition_penalty": 1.3},
    ],
    ids=lambda options: next(iter(options)),
)
def test_logits_processors_see_each_rows_own_history(options, monkeypatch):
    totals, *_ = like_plain(build("qwen3"), text_batch(), scripted(monkeypatch, now_and_then), **options)
    assert totals.accepted_tokens == 18


def test_any_other_processor_is_called_as_in_plain_decoding(monkeypatch):
    """So it may keep a state, and go by the number of the row. Even the random draws are then the same."""
    seen = []

    def processor(input_ids, scores):
        seen.append(input_ids.tolist())
        return scores.roll(len(seen) % 16, 1) * torch.tensor([[1], [2]])

    options = {"logits_processor": [processor], "do_sample": True, "suppress_tokens": None}
    totals, *_ = like_plain(build("qwen3"), text_batch(), scripted(monkeypatch, now_and_then), **options)
    assert seen[:16] == seen[16:]
    assert totals.accepted_tokens


class Streamer:
    def __init__(self):
        self.calls = []

    def put(self, tokens):
        self.calls.append(tokens.tolist())

    def end(self):
        self.calls.append("end")


@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_5"])
def test_stopping_and_streaming_are_exact_in_the_middle_of_a_draft(model_type, monkeypatch):
    model = build(model_type)
    answers = generate(model, text_batch(), 12, repetition_penalty=9.0).sequences[:, -12:].tolist()

    @settings(max_examples=12, deadline=None, derandomize=True)
    @given(
        st.integers(1, 2),
        st.integers(1, 12),
        st.sampled_from(["length", "eos", "criterion", "criterion without eos"]),
        st.lists(st.integers(1, 11), min_size=2, max_size=2),
        st.randoms(use_true_random=False),
    )
    def check(rows, tokens, kind, lengths, draws):
        batch, streamer, seen = {name: t[:rows] for name, t in text_batch().items()}, Streamer(), []
        options = {"min_new_tokens": 0, "repetition_penalty": 9.0, "streamer": streamer}
        if kind == "eos":
            options["eos_token_id"] = [row[length] for row, length in zip(answers, lengths, strict=True)]
        elif kind != "length":
            options |= ending_after(batch, lengths[:rows]) | ({"eos_token_id": None} if "without" in kind else {})
            never = lambda ids, scores: seen.append((ids.tolist(), len(scores))) or torch.zeros(rows, dtype=bool)  # noqa: E731
            options["stopping_criteria"].append(never)
        like_plain(model, batch, scripted(monkeypatch, lambda *_: draws.random() < 0.3, most=4), tokens, **options)
        for calls in (streamer.calls, seen):
            assert calls[: len(calls) // 2] == calls[len(calls) // 2 :]

    check()


@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen3_5"])
@pytest.mark.parametrize("rows", [1, 2])
def test_the_returned_cache_ends_with_the_answer(model_type, rows, monkeypatch):
    batch = {name: t[:rows] for name, t in text_batch().items()}
    options = ending_after(batch, [7] * rows)
    _, output, plain = like_plain(build(model_type), batch, scripted(monkeypatch, now_and_then), **options)
    real = slice(5, None)  # after the second row's padding
    for states, expected in zip(*(states_of(cache_of(each)) for each in (output, plain)), strict=True):
        assert states.is_contiguous() or not expected.is_contiguous()
        is_by_token = states.shape[2] == plain.sequences.shape[1] - 1
        assert_close(*(t[:, :, real] if is_by_token else t for t in (states, expected)), 1e-4)
    assert cache_of(output).get_seq_length() == cache_of(plain).get_seq_length()


@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_5"])
@pytest.mark.parametrize("length", [1, 3])
def test_the_cache_has_the_last_token_of_a_row_that_ends_early(model_type, length, monkeypatch):
    """That row ends with the prefill, or in the last round on a token that was not drafted."""
    model, batch = build(model_type), text_batch()
    drafting = scripted(monkeypatch, lambda row, index: (row, index) == (0, 2))
    _, output, plain = like_plain(model, batch, drafting, 4, **ending_after(batch, [length, length + 1]))
    for states, expected in zip(*(states_of(cache_of(each)) for each in (output, plain)), strict=True):
        assert_close(states[0], expected[0], 1e-4)


@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_5"])
def test_after_ctrl_c_the_passed_cache_is_the_prompts(model_type):
    from transformers import DynamicCache

    model, batch = build(model_type), {"input_ids": torch.tensor([[1, 2, 3] * 4])}
    expected, cache = cache_of(generate(model, batch, 1)), DynamicCache(config=model.get_decoder().config)

    class Interrupted(Streamer):
        def put(self, tokens):
            super().put(tokens)
            if len(self.calls) == 9:
                raise KeyboardInterrupt

    accel.patch_all(strict=True)
    with pytest.raises(KeyboardInterrupt):
        generate(model, batch, streamer=Interrupted(), **passing(cache), **LOOKUP)
    assert_close(states_of(cache), states_of(expected), 1e-4)


def test_a_wrong_draft_may_lead_where_no_token_is_allowed():
    model, batch = build("qwen3"), {"input_ids": torch.tensor([[5, 5, 9, 9, 5]])}
    options = {"do_sample": True, "suppress_tokens": [each for each in range(tiny_model.VIDEO + 1) if each != 5]}
    accel.patch_all(strict=True)
    output = generate(model, batch, 4, bad_words_ids=[[9, 5]], **options, **LOOKUP)
    assert output.sequences[0, 5:].tolist() == [5] * 4
    assert accel.status().speculation.accepted_tokens < accel.status().speculation.drafted_tokens
    with pytest.raises(RuntimeError, match="no token to sample"):
        generate(model, batch, 4, bad_words_ids=[[5, 5, 5]], **options, **LOOKUP)


@pytest.mark.parametrize("case", ["compiled", "hook", "right padding"])
def test_models_and_batches_that_are_left_to_stock(case):
    model, batch = build("qwen3"), {"input_ids": torch.tensor([[1, 2, 3] * 3])}
    if case == "compiled":
        model._compiled_call_impl = model._call_impl  # as `model.compile()` sets it, without the wait
    if case == "hook":
        model.model.layers[0].mlp.register_forward_hook(lambda *_: None)
    if case == "right padding":
        batch["attention_mask"] = (torch.arange(9) < 7).long()[None]
    stock = generate(model, batch, 4, **LOOKUP)
    accel.patch_all(strict=True)
    assert generate(model, batch, 4, **LOOKUP).sequences.tolist() == stock.sequences.tolist()
    assert fallbacks("speculation")


@pytest.mark.parametrize("drafter", ["lookup", "assistant"])
def test_a_second_turn_from_a_passed_cache(drafter):
    model, batch = build("qwen3"), {"input_ids": torch.tensor([[1, 2, 3] * 4])}

    def two_turns(**options):
        first = generate(model, batch, **options)
        ids = torch.cat([first.sequences, batch["input_ids"]], 1)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        return generate(model, inputs, **passing(cache_of(first)), **options).sequences.tolist()

    plain = two_turns()
    accel.patch_all(strict=True)
    assert two_turns(**(LOOKUP if drafter == "lookup" else {"assistant_model": build("llama")})) == plain
    assert not fallbacks("speculation")
    assert accel.status().speculation.rounds


def test_adapters_under_autocast(monkeypatch):
    model = with_lora(build("qwen3_vl"))
    like_plain(model, tiny_model.batch(), scripted(monkeypatch, now_and_then))
    with torch.autocast("cpu", torch.bfloat16):
        plain = generate(model, tiny_model.batch(), 8)
        output = generate(model, tiny_model.batch(), 8, **scripted(monkeypatch)(plain))
    assert_close(output.logits[:3], plain.logits[:3], 0.03)


def test_beside_the_options(monkeypatch):
    options = dict.fromkeys(["compact", "reuse", "mixed_batches"], True)
    model, drafting = build("qwen3_vl"), scripted(monkeypatch, now_and_then)
    _, output, plain = like_plain(model, tiny_model.batch(), drafting, patch=options)
    again = generate(model, tiny_model.batch(), 16, **drafting(plain))
    assert again.sequences.tolist() == output.sequences.tolist()
    assert accel.status().reuse.token_hits


def test_drafts_that_fail_become_short_and_rare(monkeypatch):
    made = []
    drafting = scripted(monkeypatch, lambda row, index: index < 100, most=7, made=made)
    like_plain(build("qwen3"), text_batch(), drafting, tokens=160)
    assert made[0].counts[:9] == [7, 2, 2, 2, 2, 2, 2, 2, 7]
    assert "Speculation" in str(accel.status())


def test_a_free_drafter_ends_the_pause_once_its_guesses_come_true(monkeypatch):
    made = []
    monkeypatch.setattr(Scripted, "is_free", True)
    drafting = scripted(monkeypatch, lambda row, index: index < 40, most=7, made=made)
    totals, *_ = like_plain(build("qwen3"), text_batch(), drafting, tokens=59)
    assert made[0].counts[-3:] == [1, 7, 7]
    assert totals.accepted_tokens == 2 * 14


@pytest.mark.parametrize("drafter", ["bad", "good"])
def test_samples_have_the_distribution_of_plain_decoding(drafter):
    """Of three tokens from a vocabulary of three, against the exact probabilities."""
    model, rows, allowed = build("qwen3"), 1500, [3, 4, 5]
    assistant = build("qwen3")
    assistant.lm_head.weight.data[allowed] *= 5 if drafter == "good" else -5
    assistant.lm_head.weight.data[[each for each in range(tiny_model.VIDEO + 1) if each not in allowed]] = 0
    model.lm_head.weight.data *= 5
    answers = torch.tensor(list(itertools.product(range(3), repeat=3)))
    prompt = torch.tensor([[1, 2]])
    with torch.no_grad():
        logits = model(torch.cat([prompt.expand(27, -1), answers + 3], 1)).logits[:, 1:-1, allowed]
    expected = rows * logits.log_softmax(-1).gather(2, answers[..., None]).sum((1, 2)).exp()

    accel.patch_all(strict=True)
    options = {"suppress_tokens": [each for each in range(tiny_model.VIDEO + 1) if each not in allowed], "top_k": 0}
    options |= {"do_sample": True, "num_return_sequences": rows, "assistant_model": assistant}
    samples = generate(model, {"input_ids": prompt}, 3, **options).sequences[:, 2:] - 3
    counts = torch.bincount(samples @ torch.tensor([9, 3, 1]), minlength=27)
    assert ((counts - expected) ** 2 / expected).sum() < 54.1  # chi-squared's 99.9% at 26 degrees of freedom
    totals = accel.status().speculation
    assert (totals.accepted_tokens > 0.4 * totals.rounds) == (drafter == "good")


def test_what_is_not_covered_runs_stock_or_raises_as_stock_does():
    options, fallback = {"output_hidden_states": True}, ("unsupported", "output_hidden_states")
    model, batch = build("qwen3"), {"input_ids": torch.tensor([[1, 2, 3] * 3])}
    stock = generate(model, batch, **LOOKUP, **options)
    accel.patch_all(strict=True)
    assert generate(model, batch, **LOOKUP, **options).sequences.tolist() == stock.sequences.tolist()
    assert fallbacks("speculation") == {fallback}
    with pytest.raises(ValueError, match="batch_size = 1"):
        generate(model, text_batch(), **LOOKUP, **options)
    with pytest.raises(ValueError, match="num_return_sequences has to be 1"):
        generate(model, batch, do_sample=True, num_return_sequences=2, **LOOKUP, **options)


def test_a_hook_that_comes_in_the_middle_raises():
    model = build("qwen3")

    def hook_a_layer(input_ids, scores):
        if input_ids.shape[1] == 28:
            model.model.layers[0].register_forward_hook(lambda *_: None)
        return scores

    accel.patch_all(strict=True)
    with pytest.raises(RuntimeError, match="speculative decoding cannot continue"):
        generate(model, text_batch(), 24, logits_processor=[hook_a_layer], **LOOKUP)
