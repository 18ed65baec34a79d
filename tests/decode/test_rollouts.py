"""Under `compact`, finished rows leave the step and a group holds its prompt once. The caller sees stock's results."""

import contextlib
import copy
import gc
import pickle
import string
import weakref
from concurrent.futures import ThreadPoolExecutor

import family_models
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import DynamicCache

import accel
from accel._context import current
from accel._dispatch._accuracy import full_fp32
from accel._graph import graphs_for
from accel._models import tiny_inputs
from accel._models._families import FAMILIES
from accel.patches.transformers.caches import attending
from accel.patches.transformers.generate.call import Generation
from accel.patches.transformers.generate.folded import Folded
from accel.patches.transformers.generate.prompts import find_groups
from accel.plugin import is_offered
from generation import at_token, cache_of, decoding, ending_after, generate, passing, states_of, with_lora
from helpers import assert_close, fallbacks, kernel_calls, on_demand, slow_in_triton
from shared_batches import batch_of

CAT, DOG = [1, 2, "cat", 3, 4], [1, 2, "dog", 5]
LENGTHS = [3, 9, 1, 6, 9, 4]
TOKENS = max(LENGTHS)


def left_padded(rows, device="cpu"):
    lengths = batch_of(rows)["attention_mask"].sum(1)
    return batch_of(rows, (lengths.max() - lengths).tolist(), device)


def two_groups(device="cpu"):
    return left_padded([CAT, DOG, CAT, CAT, DOG, DOG], device)


@pytest.fixture(scope="module")
def model():
    return family_models.build("qwen3_vl")


def roll_out(model, batch, lengths=LENGTHS, **options):
    output = generate(model, batch, max(lengths) + 2, do_sample=True, **{**ending_after(batch, lengths), **options})
    return output, torch.get_rng_state()


def stock_and_ours(run, **options):
    accel.unpatch_all()
    stock = run()
    accel.patch_all(compact=True, strict=True, **options)
    return stock, run()


def real_in(batch, lengths, width):
    """The positions of prompts and answers, among the first `width`."""
    answers = torch.arange(width - batch["input_ids"].shape[1]) < torch.tensor(lengths)[:, None]
    return torch.cat([batch["attention_mask"].cpu().bool(), answers], 1)


def assert_same_keys(cache, stock, batch, lengths):
    for ours, theirs in zip(attending(cache.layers), attending(stock.layers), strict=True):
        assert type(ours) is type(theirs)
        real = real_in(batch, lengths, theirs.keys.shape[2])
        for mine, expected in [(ours.keys, theirs.keys), (ours.values, theirs.values)]:
            assert mine.shape == expected.shape
            assert mine.isfinite().all()
            assert_close(mine.cpu().transpose(1, 2)[real], expected.cpu().transpose(1, 2)[real], 1e-4)


def assert_same_answers(ours, stock, batch, lengths=LENGTHS):
    (output, state), (expected, expected_state) = ours, stock
    assert torch.equal(output.sequences, expected.sequences)
    assert torch.equal(state, expected_state)
    real = torch.arange(len(expected.logits))[:, None] < torch.tensor(lengths)
    assert_close(torch.stack(output.logits).cpu()[real], torch.stack(expected.logits).cpu()[real], 1e-4)
    assert_same_keys(cache_of(output), cache_of(expected), batch, lengths)


@pytest.mark.parametrize(
    "model_type",
    [
        f.model_type if f.model_type in ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3") else on_demand(f.model_type)
        for f in FAMILIES
        if {"generate", "compact"} <= set(f.patches)
    ],
)
def test_each_family(model_type):
    model = family_models.build(model_type)
    batch = left_padded([[1, 2, 3, 4, 5], [1, 2, 6]] * 3)
    batch = {name: batch[name] for name in ("input_ids", "attention_mask")}
    options = {"return_dict_in_generate": False}
    with kernel_calls("cpu") as calls:
        stock, ours = stock_and_ours(lambda: roll_out(model, batch, **options), skip="decode_graph")
    assert all(map(torch.equal, ours, stock))
    assert calls["shared_decode_attention"] == family_models.attention_layers(model) * (TOKENS - 1)
    totals = accel.status().decoding
    assert totals.row_steps == sum(LENGTHS) - len(LENGTHS)  # each token of an answer but the last is fed
    assert totals.row_steps + totals.finished_row_steps == len(LENGTHS) * (TOKENS - 1)
    assert totals.shared_prompt_tokens == 2 * 4 + 2 * 2
    assert not fallbacks("compact") | fallbacks("generate")
    stock, ours = stock_and_ours(lambda: roll_out(model, batch))
    assert_same_answers(ours, stock, batch)


@slow_in_triton
def test_a_rollout_with_images_and_lora_on_each_backend(target):
    model = with_lora(family_models.build("qwen3_vl")).to(target.device)
    batch, lengths = left_padded([CAT, DOG] * 5, target.device), [2, 3, 1, 2, 5, 4, 22, 9, 22, 7]
    with full_fp32(model.device):
        stock, ours = stock_and_ours(lambda: roll_out(model, batch, lengths, max_new_tokens=40))
    assert_same_answers(ours, stock, batch, lengths)
    totals, shares = accel.status().decoding, is_offered("shared_decode_attention", torch.device(target.device))
    assert totals.finished_row_steps
    assert totals.replayed_steps or not graphs_for(model.device.type), fallbacks()
    assert bool(totals.shared_prompt_tokens) == shares
    assert fallbacks("compact") == (set() if shares else {("absent", "decoding attention")})


@pytest.mark.rig("cuda")
def test_on_a_gpu_rows_leave_by_powers_of_two_under_a_deferred_stop_check():
    model, lengths = family_models.build("qwen3").cuda(), [2] * 2 + [12] * 8 + [24] * 7 + [30]
    batch = {name: t.cuda() for name, t in batch_of([[1, 2, 3]] * 18).items() if name != "mm_token_type_ids"}
    stock, ours = stock_and_ours(lambda: roll_out(model, batch, lengths, max_new_tokens=60), skip="cuda")
    assert_same_answers(ours, stock, batch, lengths)
    totals = accel.status().decoding
    assert (totals.captures, totals.row_steps) == (2, 2 * 18 + 10 * 16 + 17 * 8)


rows_of_a_tree = st.lists(st.lists(st.integers(1, 2), min_size=1, max_size=6), min_size=2, max_size=5)


@settings(max_examples=15)
@given(rows_of_a_tree, st.data())
def test_any_prompts_and_lengths(model, rows, data):
    lengths = data.draw(st.lists(st.integers(1, 4), min_size=len(rows), max_size=len(rows)))
    batch = left_padded(rows)
    stock, ours = stock_and_ours(lambda: roll_out(model, batch, lengths))
    assert_same_answers(ours, stock, batch, lengths)


def test_groups_are_not_merged_for_a_common_system_prompt():
    groups = find_groups([50, 50, 60, 60, 9], [0, 0, 1, 2, 3], [0, 50, 5, 58, 5])
    assert sorted((group.rows, group.length) for group in groups) == [([0, 1], 49), ([2, 3], 58), ([4], 8)]
    (group,) = find_groups([50, 52, 51], [0, 0, 1], [0, 40, 41])
    assert (group.rows, group.length) == ([0, 1, 2], 40)


class Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.seen |= {tuple(t.shape) for t in tree_leaves(result) if isinstance(t, torch.Tensor)}
        return result


def test_a_prompt_is_never_copied_for_each_row(model):
    batch, config = left_padded([list(range(1, 101))] * 8), model.get_decoder().config
    accel.patch_all(compact=True, strict=True)
    with Shapes() as shapes:
        generate(model, batch, 4, return_dict_in_generate=False)
    caches = {shape for shape in shapes.seen if shape[1::2] == (config.num_key_value_heads, config.head_dim)}
    assert {shape[0] for shape in caches if shape[2] >= 99} == {1}


def test_without_a_returned_cache_neither_the_layers_nor_the_head_see_a_finished_row(model):
    batch, vocabulary = two_groups(), model.lm_head.out_features
    with Shapes() as shapes:
        stock, ours = stock_and_ours(lambda: roll_out(model, batch, return_dict_in_generate=False)[0])
    assert torch.equal(ours, stock)
    assert accel.status().decoding.row_steps == sum(LENGTHS) - len(LENGTHS)
    assert {shape[0] for shape in shapes.seen if shape[1:] == (1, vocabulary)} == {2, 3, 4, 5, 6}


def test_the_cache_dies_with_the_call(model):
    accel.patch_all(compact=True, strict=True)
    seen = []
    watch = at_token(5, lambda: seen.append(weakref.ref(current(Generation).folded)))
    gc.disable()
    try:
        roll_out(model, two_groups(), return_dict_in_generate=False, **watch)
        assert seen[0]() is None
    finally:
        gc.enable()


LOOKS = {
    "keys": lambda cache: DynamicCache([(each.keys.clone(), each.values.clone()) for each in cache.layers]),
    "deepcopy": copy.deepcopy,
    "pickle": lambda cache: pickle.loads(pickle.dumps(cache)),
}


@pytest.mark.parametrize("token", [1, 6])
@pytest.mark.parametrize("look", LOOKS.values(), ids=LOOKS)
def test_whoever_looks_at_the_cache_in_the_middle_finds_stocks(model, look, token):
    batch, seen = two_groups(), []

    def run():
        cache = DynamicCache()
        return roll_out(model, batch, **passing(cache), **at_token(token, lambda: seen.append(look(cache))))

    stock, ours = stock_and_ours(run)
    assert_same_answers(ours, stock, batch)
    assert_same_keys(seen[1], seen[0], batch, LENGTHS)
    assert fallbacks("compact") == {("unsupported", "the cache")}


def test_an_edit_of_one_rows_prompt_reaches_no_other(model):
    batch = two_groups()

    def run():
        cache = DynamicCache()
        return roll_out(model, batch, **passing(cache), **at_token(2, lambda: cache.layers[0].values[1].mul_(3)))

    stock, ours = stock_and_ours(run)
    assert_same_answers(ours, stock, batch)


def test_layers_that_are_swapped_without_a_look_at_them(model):
    def run():
        cache = DynamicCache()
        return roll_out(model, two_groups(), **passing(cache), **at_token(2, lambda: cache.layers.reverse()))

    stock, ours = stock_and_ours(run)
    assert_same_answers(ours, stock, two_groups())


def test_a_mask_that_hides_a_part_of_one_rows_prompt_in_the_steps(model):
    def hide(module, args, inputs):
        if inputs["input_ids"].shape[1] == 1:
            inputs["attention_mask"] = inputs["attention_mask"].clone()
            inputs["attention_mask"][1, 3:6] = 0

    batch = two_groups()
    with model.register_forward_pre_hook(hide, with_kwargs=True):
        stock, ours = stock_and_ours(lambda: roll_out(model, batch))
    assert_same_answers(ours, stock, batch)
    assert accel.status().decoding.shared_prompt_tokens
    assert not fallbacks("compact")


def test_a_hook_that_comes_in_the_middle_sees_all_rows(model):
    batch, mlp, seen = two_groups(), model.get_decoder().layers[0].mlp, set()

    def run():
        hooks = []
        hook = at_token(5, lambda: hooks.append(mlp.register_forward_hook(lambda _, x, y: seen.add(len(y)))))
        result = roll_out(model, batch, **hook)
        hooks[0].remove()
        return result

    stock, ours = stock_and_ours(run)
    assert_same_answers(ours, stock, batch)
    assert (seen, fallbacks("compact")) == ({len(LENGTHS)}, {("hooked", "layers.0.mlp")})


def test_a_hook_on_the_head_sees_all_rows(model):
    batch, seen = two_groups(), set()
    with model.lm_head.register_forward_hook(lambda module, args, logits: seen.add(len(logits))):
        stock, ours = stock_and_ours(lambda: roll_out(model, batch))
    assert_same_answers(ours, stock, batch)
    assert seen == {len(LENGTHS)}


def test_rows_that_are_not_padded_go_on(model):
    """Without an eos token, stock shows what a row generates after its end."""
    batch = two_groups()
    stock, ours = stock_and_ours(lambda: roll_out(model, batch, eos_token_id=None))
    assert_same_answers(ours, stock, batch, [TOKENS] * len(LENGTHS))
    assert fallbacks("compact") == {("unsupported", "finished sequences")}


def test_dropout_keeps_all_rows_so_that_the_draws_are_stocks():
    model, batch = with_lora(family_models.build("qwen3"), lora_dropout=0.3).train(), batch_of([[1, 2, 3]] * 6)
    batch = {name: batch[name] for name in ("input_ids", "attention_mask")}
    stock, ours = stock_and_ours(lambda: roll_out(model, batch))
    assert_same_answers(ours, stock, batch)
    assert (accel.status().decoding.finished_row_steps, fallbacks("compact")) == (0, {("unsupported", "dropout")})


def test_dropout_in_the_head_gets_all_rows():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["lm_head"], lora_dropout=0.3, init_lora_weights=False)
    model, batch = peft.get_peft_model(family_models.build("qwen3_vl"), config).train(), two_groups()
    stock, ours = stock_and_ours(lambda: roll_out(model, batch))
    assert_same_answers(ours, stock, batch)
    assert accel.status().decoding.finished_row_steps


def test_stop_strings(model):
    tokenizer, batch = tiny_inputs.byte_level_processor(patch_size=4).tokenizer, two_groups()
    options = {"stop_strings": list(string.ascii_letters), "tokenizer": tokenizer, "stopping_criteria": None}
    options |= {"return_dict_in_generate": False}
    stock, ours = stock_and_ours(lambda: roll_out(model, batch, **options)[0])
    assert torch.equal(ours, stock)
    assert accel.status().decoding.finished_row_steps
    assert not fallbacks("generate")


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_an_error_while_rows_leave_loses_nothing(model, monkeypatch, error):
    def indexed(folded, rows, stock=Folded._indexed):
        if len(rows) == 4:
            raise error
        return stock(folded, rows)

    batch, cache = two_groups(), DynamicCache()
    stock, _ = roll_out(model, batch)
    accel.patch_all(compact=True, strict=True)
    monkeypatch.setattr(Folded, "_indexed", indexed)
    with pytest.raises(error) if error is KeyboardInterrupt else contextlib.nullcontext():
        assert torch.equal(roll_out(model, batch, **passing(cache))[0].sequences, stock.sequences)
    expected = cache_of(stock)
    if missing := expected.get_seq_length() - cache.get_seq_length():
        expected.crop(-missing)
    assert_same_keys(cache, expected, batch, LENGTHS)


def test_another_thread_reads_the_cache_just_as_rows_are_to_leave(model, monkeypatch):
    def keep(folded, *args, stock=Folded.keep):
        with ThreadPoolExecutor(1) as pool:
            assert len(pool.submit(lambda: cache.layers[0].keys).result()) == len(LENGTHS)
        stock(folded, *args)

    batch, cache = two_groups(), DynamicCache()
    stock = roll_out(model, batch)
    accel.patch_all(compact=True, strict=True)
    monkeypatch.setattr(Folded, "keep", keep)
    assert_same_answers(roll_out(model, batch, **passing(cache)), stock, batch)


def test_where_the_kernel_is_off_each_row_keeps_a_copy(model):
    batch = two_groups()
    stock, ours = stock_and_ours(lambda: roll_out(model, batch), skip="shared_decode_attention")
    assert_same_answers(ours, stock, batch)
    assert accel.status().decoding.finished_row_steps
    assert fallbacks("compact") == {("absent", "decoding attention")}


def test_without_compact_all_rows_run(model):
    accel.patch_all(strict=True)
    with decoding() as totals:
        roll_out(model, two_groups())
    assert (totals.finished_row_steps, totals.shared_prompt_tokens) == (0, 0)


def test_after_an_error_the_callers_cache_is_whole(model):
    def run():
        cache = DynamicCache()
        with pytest.raises(ZeroDivisionError):
            roll_out(model, two_groups(), **passing(cache), **at_token(6, lambda: 1 / 0))
        return cache

    stock, ours = stock_and_ours(run)
    assert_same_keys(ours, stock, two_groups(), LENGTHS)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_recurrent_states_that_the_caller_gets_are_stocks(mode):
    model, batch = family_models.build("qwen3_5"), two_groups()
    with mode():
        stock, ours = stock_and_ours(lambda: roll_out(model, batch))
    assert_same_answers(ours, stock, batch)
    for mine, theirs in zip(*(states_of(cache_of(each[0])) for each in (ours, stock)), strict=True):
        assert mine.shape == theirs.shape
        if mine.shape[2] != batch["input_ids"].shape[1] + TOKENS - 1:  # the keys have padding
            assert_close(mine, theirs, 1e-4)
    assert fallbacks("compact") == {("unsupported", "the returned cache")}
