"""The patch `sampling` gives stock's scores, tokens and random state, bit for bit."""

import contextlib
import math
from collections import defaultdict
from functools import partial
from unittest import mock

import family_models
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.generation import logits_process as stock
from transformers.generation import utils

import accel
from accel.patches.transformers.generate import sampling, top_k
from generation import generate
from helpers import fallbacks, on_demand

pytestmark = pytest.mark.on_demand(rig="triton")  # where they would only run on the CPU again
QWEN = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}
WIDTH = 4099
# Each takes normal draws.
SHAPES = {
    "smooth": lambda x: x * 3,
    "bf16": lambda x: (x / 4 + 20).bfloat16().float(),
    "coarse": torch.round,
    "plateau": lambda x: x.clamp(max=1),
    "zeros of both signs": lambda x: x * 0,
    "a few above zeros": lambda x: x * (x > 3),
    "a few finite": lambda x: x.round().masked_fill(x < 3, -math.inf),
    "none finite": lambda x: x - math.inf,
    "huge": lambda x: x * 1e37,
    "inf": lambda x: x.masked_fill(x > 3, math.inf),
}
WITH_NAN = {
    "a few NaN": lambda x: x.masked_fill(x > 3, math.nan),
    "many NaN": lambda x: x.masked_fill(x > 0, math.nan),
    "NaN at the end": lambda x: torch.cat([x[:-1], x[-1:] * math.nan]),
}
shares = st.sampled_from([0.0, 0.05, 0.25, 0.5, 0.8, 0.9, 0.95, 1.0]) | st.floats(0, 1)
later_filters = st.one_of(
    st.builds(stock.TopPLogitsWarper, shares),
    st.builds(stock.MinPLogitsWarper, shares),
    st.builds(stock.EpsilonLogitsWarper, st.sampled_from([0.001, 0.05, 0.25])),
    st.builds(stock.TypicalLogitsWarper, st.just(0.7)),
    st.builds(stock.TopKLogitsWarper, st.integers(1, 40)),
)


class Watch(TorchDispatchMode):
    """Notes the widths that each operator is given."""

    def __init__(self):
        super().__init__()
        self.widths = defaultdict(set)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.widths[func.overloadpacket.__name__].update(t.shape[-1] for t in args[:1] if getattr(t, "ndim", 0))
        return func(*args, **kwargs or {})


def scores_of(shapes, width, seed):
    draws = torch.randn(len(shapes), width, generator=torch.Generator().manual_seed(seed))
    return torch.stack([(SHAPES | WITH_NAN)[shape](row) for shape, row in zip(shapes, draws, strict=True)])


def assert_same_bits(ours, stocks):
    assert ours.dtype == stocks.dtype
    assert torch.equal(ours.cpu().view(torch.uint8), stocks.cpu().view(torch.uint8))


def batches(shapes):
    return st.lists(st.sampled_from(list(shapes)), min_size=4, max_size=4)


any_batch = batches(["smooth", "bf16", "coarse", "a few finite"]) | batches(SHAPES) | batches(SHAPES | WITH_NAN)


@pytest.fixture(scope="module")
def filters():
    return sampling.Filters(stock)


@pytest.mark.cuda_ci
@pytest.mark.parametrize(("width", "examples"), [(WIDTH, 30), on_demand(4096, 2000), on_demand(151936, 100)])
def test_the_filters_give_stocks_bits(target, filters, width, examples):
    @settings(max_examples=examples)
    @given(any_batch, st.integers(0, 999), st.integers(1, 32), shares, st.lists(later_filters, max_size=2))
    def check(shapes, seed, k, top_p, later):
        scores = scores_of(shapes, width, seed).to(target.device)
        first = [stock.TemperatureLogitsWarper(0.7), stock.TopKLogitsWarper(k), stock.TopPLogitsWarper(top_p)]
        for processors in (stock.LogitsProcessorList([*first, *later]), stock.LogitsProcessorList(first[1:2] + later)):
            before = scores.clone()
            assert_same_bits(filters(processors, None, scores), processors(None, scores))
            assert_same_bits(scores, before)

    check()
    assert not fallbacks("sampling")


@settings(max_examples=100)
@given(any_batch, st.integers(0, 999), st.sampled_from([33, 1024, 1030]), st.integers(1, 32), shares)
def test_so_does_an_accelerators_way_beside_a_stable_sort(shapes, seed, width, k, top_p):
    scores = scores_of(shapes, width, seed)
    with mock.patch.object(torch, "sort", partial(torch.sort, stable=True)):
        expected = stock.TopPLogitsWarper(top_p)(None, stock.TopKLogitsWarper(k)(None, scores))
    assert_same_bits(top_k.top_k_then_top_p(scores, k, top_p), expected)


@pytest.mark.parametrize("k", [5, 10, 20, 25])
def test_a_cut_that_rounding_decides(target, filters, k):
    """k equal scores, whose running sum meets 1 - top_p."""
    scores = torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(k))
    scores = scores.scatter(1, scores.topk(k).indices, 9).to(target.device)
    for top_p in (0.2, 0.4, 0.6, 0.8):
        processors = stock.LogitsProcessorList([stock.TopKLogitsWarper(k), stock.TopPLogitsWarper(top_p)])
        assert_same_bits(filters(processors, None, scores), processors(None, scores))


@settings(max_examples=50)
@given(any_batch, st.integers(0, 999), st.sampled_from([1, 7, 64, WIDTH]), st.sampled_from([1, 20, WIDTH]))
def test_the_draw_is_stocks(shapes, seed, width, k):
    probs, outcomes = stock.TopKLogitsWarper(k)(None, scores_of(shapes, width, seed)).softmax(-1), []
    for draw in (sampling.draw, lambda probs: torch.multinomial(probs, 1).squeeze(1)):
        torch.manual_seed(seed)
        try:
            outcome = draw(probs).tolist()
        except RuntimeError as error:
            outcome = str(error)
        outcomes.append((outcome, torch.get_rng_state().tolist()))
    assert outcomes[0] == outcomes[1]


@pytest.fixture
def model():
    model = family_models.build("qwen3")
    model.resize_token_embeddings(WIDTH, mean_resizing=False)
    return model.eval()


def in_bf16(ids, scores):
    return (scores + 4).bfloat16().float()


def sampled(model, rows=4, **options):
    """The results, the random state afterwards, and the widths that operators got."""
    ids = torch.arange(3 * rows, device=model.device).view(rows, 3)
    options = {"do_sample": True, "output_scores": True, "logits_processor": [in_bf16], **options}
    with Watch() as watch:
        output = generate(model, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, 4, **options)
    state = torch.get_rng_state() if ids.is_cpu else torch.get_device_module(ids.device).get_rng_state(ids.device)
    return [output.sequences, *output.scores, *output.logits, state], watch.widths


def like_stock(model, meanwhile=contextlib.nullcontext, **options):
    """Returns the widths that operators got under the patch."""
    with meanwhile():
        expected, _ = sampled(model, **options)
    accel.patch_all(only=["sampling"], strict=True)
    with meanwhile():
        results, widths = sampled(model, **options)
    for pair in zip(results, expected, strict=True):
        assert_same_bits(*pair)
    return widths


@pytest.mark.cuda_ci
@pytest.mark.parametrize("has_ties", [False, True])
def test_generate_at_qwens_defaults(target, model, has_ties):
    widths = like_stock(model.to(target.device), **QWEN, logits_processor=[in_bf16] * has_ties)
    assert (WIDTH in widths["sort"]) == (has_ties and target.device == "cpu")
    assert ("multinomial" in widths) == (target.device != "cpu")
    assert not fallbacks("sampling")


@pytest.mark.cuda_ci
def test_an_accelerator_does_not_sync(target, filters):
    if target.device == "cpu":
        pytest.skip("a CPU has nothing to wait for")
    processors = stock.LogitsProcessorList([stock.TopKLogitsWarper(20), stock.TopPLogitsWarper(0.8)])
    scores = scores_of(["coarse"] * 4, WIDTH, 0).to(target.device)
    filters(processors, None, scores)  # the probe
    with Watch() as watch:
        filters(processors, None, scores)
    assert not watch.widths.keys() & {"_local_scalar_dense", "nonzero", "equal", "sort"}


def test_few_rows_on_an_accelerator_are_left_to_stock(target, model):
    widths = like_stock(model.to(target.device), rows=1, **QWEN, logits_processor=[])
    assert (WIDTH in widths["sort"]) == bool(fallbacks("sampling")) == (target.device != "cpu")


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 0, "top_p": 1.0},  # TRL's
        {"top_k": 0, "top_p": 0.9},
        {"top_k": 3000, "top_p": 0.9},
        {"top_k": 20, "min_p": 0.9, "epsilon_cutoff": 0.01, "renormalize_logits": True},
        {**QWEN, "repetition_penalty": 1.5, "typical_p": 0.5, "eta_cutoff": 0.1, "num_return_sequences": 2},
    ],
    ids=str,
)
def test_other_settings(model, options):
    assert "multinomial" not in like_stock(model, **options)
    assert not fallbacks("sampling")


class Reversed(stock.TopPLogitsWarper):
    def __call__(self, input_ids, scores):
        return super().__call__(input_ids, scores).flip(-1)


def with_settings(kind, *args, **settings):
    processor = kind(*args)
    vars(processor).update(settings)
    return processor


@pytest.mark.parametrize(
    ("between", "expected"),
    [
        (Reversed(0.9), set()),
        (lambda ids, scores: scores.nan_to_num(neginf=0.5), set()),
        (stock.TopPLogitsWarper(0.5, filter_value=-1.0), {("unsupported", "TopPLogitsWarper")}),
        (stock.TopPLogitsWarper(0.1, min_tokens_to_keep=3000), {("unsupported", "TopPLogitsWarper")}),
        (with_settings(stock.TopPLogitsWarper, 0.5, top_p=torch.rand(4, 1)), {("unsupported", "TopPLogitsWarper")}),
        (with_settings(stock.MinPLogitsWarper, 0.5, min_p=2.0), {("unsupported", "MinPLogitsWarper")}),
    ],
    ids=["subclass", "function", "filter_value", "min_tokens_to_keep", "a tensor", "min_p above 1"],
)
def test_an_unknown_processor_runs_in_its_place(model, between, expected):
    processors = [in_bf16, stock.TopKLogitsWarper(20), between, stock.EpsilonLogitsWarper(0.01)]
    like_stock(model, top_k=0, logits_processor=processors)
    assert fallbacks("sampling") == expected


@pytest.mark.parametrize("change", [torch.Tensor.double, lambda scores: scores.T.contiguous().T])
def test_unusual_scores_are_left_to_stock(model, change):
    ids = torch.arange(12).view(4, 3)
    options = {"do_sample": True, "logits_processor": [lambda ids, scores: change(scores)], **QWEN}
    expected = generate(model, {"input_ids": ids}, 4, **options).sequences
    accel.patch_all(only=["sampling"], strict=True)
    assert torch.equal(generate(model, {"input_ids": ids}, 4, **options).sequences, expected)
    assert fallbacks("sampling") == {("unsupported", "the scores")}


def flipped(function):
    """So that the result depends on the width."""

    def replacement(*args, **options):
        result = function(*args, **options)
        return result.flip(-1) if torch.is_tensor(result) else [each.flip(-1) for each in result]

    return replacement


@pytest.mark.on_demand(rig="ascend")
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (stock.TopKLogitsWarper, "__call__"),
        (stock.TopPLogitsWarper, "__call__"),
        (stock.LogitsProcessorList, "__call__"),
        (torch, "sort"),
        (torch, "topk"),
        (torch, "multinomial"),
        (torch.Tensor, "masked_fill"),
    ],
)
def test_replaced_code_runs(target, model, owner, name):
    @contextlib.contextmanager
    def replaced():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, name, flipped(getattr(owner, name)))
            yield

    like_stock(model.to(target.device), replaced, **QWEN)
    assert {cause for cause, _ in fallbacks("sampling")} == {"replaced"}


def top_p_was_stocks(widths):
    return {width for width in widths["le"] if width > top_k.BLOCK} == {WIDTH}


def test_a_list_of_another_class_is_called(model, monkeypatch):
    class Backwards(stock.LogitsProcessorList):
        def __call__(self, input_ids, scores):
            return super().__call__(input_ids, scores).flip(-1)

    monkeypatch.setattr(utils, "LogitsProcessorList", Backwards)
    assert top_p_was_stocks(like_stock(model, **QWEN))


def test_a_device_that_sorts_or_adds_in_another_order_is_left_to_stock(target, model, monkeypatch):
    """The patch's way is given the fault, since the probe's thread sees no dispatch mode of the test's."""
    first, columns_of = top_k._first, top_k.columns_of_the_best
    monkeypatch.setattr(top_k, "_first", lambda mask, counts: first(mask.flip(-1), counts).flip(-1))
    monkeypatch.setattr(top_k, "columns_of_the_best", lambda *args: columns_of(*args).flip(-1))
    assert top_p_was_stocks(like_stock(model.to(target.device), **QWEN))
    assert fallbacks("sampling") == {("replaced", "top-p after top-k")}
