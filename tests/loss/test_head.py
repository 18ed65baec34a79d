"""The loss and log-probs from hidden states, against the full logits."""

import pytest
import torch
from torch.nn import functional

import accel
from accel._dispatch._accuracy import Error, maker, relative_error
from accel._loss import _head
from accel._loss._factors import Factors
from accel._registry import _options
from accel.benchmarks.implementations.ours import ACCEL
from accel.benchmarks.runner.counter import counting
from accel.benchmarks.suites.counts import _as_on_a_gpu
from helpers import assert_close, kernel_calls

WORDS, WIDTH = 500, 64
each_chunking = pytest.mark.parametrize("rows_per_chunk", [4, 128], indirect=True)


@pytest.fixture
def rows_per_chunk(request, monkeypatch):
    monkeypatch.setattr(_head, "CHUNK_BYTES", request.param * WORDS * 4)


def inputs(device="cpu", dtype=torch.float32, tokens=12):
    make = maker(device, dtype)
    labels = torch.randint(WORDS, (2, tokens), generator=torch.Generator().manual_seed(0))
    labels[0, :5] = labels[1, -2:] = -100
    return make(2, tokens, WIDTH).requires_grad_(), (make(WORDS, WIDTH) / 4).requires_grad_(), labels.to(device)


def widened(logits):
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def stock_mean(hidden, weight, labels):
    return functional.cross_entropy(widened(functional.linear(hidden, weight)).flatten(0, 1), labels.flatten())


def our_mean(*args):
    total, count = _head.summed_loss(Factors(*args[:2]), *args[2:])
    return total / count


def stock_tokens(hidden, weight, labels):
    words = torch.distributions.Categorical(logits=widened(functional.linear(hidden, weight)) / 0.7)
    return torch.stack([-words.log_prob(labels.clamp(min=0)), words.entropy()], -1) * (labels != -100)[..., None]


def our_tokens(*args):
    return _head.token_losses(Factors(*args[:2]), *args[2:], 0.7, True)


each_function = pytest.mark.parametrize(
    ("ours", "stock"), [(our_mean, stock_mean), (our_tokens, stock_tokens)], ids=["mean", "tokens"]
)


def both_ways(function, hidden, weight, labels, scale=1 / 3):
    result = function(hidden, weight, labels)
    upstream = scale * torch.arange(result.numel()).cos().view_as(result).to(result)
    return result, *torch.autograd.grad(result, [t for t in (hidden, weight) if t.requires_grad], upstream)


@each_function
@each_chunking
@pytest.mark.parametrize("frozen", [None, 0, 1])
def test_fp32(target, ours, stock, rows_per_chunk, frozen):
    args = inputs(target.device)
    if frozen is not None:
        args[frozen].requires_grad_(False)
    with kernel_calls(target.backend) as calls:
        found = both_ways(ours, *args)
    assert calls["cross_entropy"]
    assert_close([t.cpu() for t in found], both_ways(stock, *(t.cpu() for t in args)))


@each_function
@pytest.mark.parametrize("rows_per_chunk", [1, 128], indirect=True)
@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 1 / 3), (torch.float16, 1000.0)], ids=str)
def test_half_precision_is_no_worse_than_stock(target, ours, stock, rows_per_chunk, dtype, scale):
    hidden, weight, labels = inputs(target.device, dtype, 24 if target.backend == "cuda" else 64)
    assert_no_worse(ours, stock, hidden, weight, labels, scale)


def assert_no_worse(ours, stock, hidden, weight, labels, scale):
    found = both_ways(ours, hidden, weight, labels, scale)
    hidden, weight, labels = hidden.cpu(), weight.cpu(), labels.cpu()
    truths = both_ways(stock, hidden.double(), weight.double(), labels, scale)
    for value, theirs, truth in zip(found, both_ways(stock, hidden, weight, labels, scale), truths, strict=True):
        assert value.dtype == theirs.dtype
        Error("result", relative_error(value, truth), relative_error(theirs, truth)).require_no_worse()


def our_logprobs(hidden, weight, labels):
    return -_head.token_losses(Factors(hidden, weight), labels)[..., 0]


def stock_logprobs(hidden, weight, labels):
    logits = widened(functional.linear(hidden, weight))
    return -functional.cross_entropy(logits.transpose(1, 2), labels, reduction="none")


@pytest.mark.rig("ascend")
@pytest.mark.parametrize(("ours", "stock"), [(our_mean, stock_mean), (our_logprobs, stock_logprobs)])
@pytest.mark.parametrize("rows_per_chunk", [16], indirect=True)
@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 1 / 3), (torch.float16, 1000.0)], ids=str)
def test_an_npu_fuses_the_matmul_and_keeps_stocks_fp32_logprobs(ours, stock, rows_per_chunk, dtype, scale):
    hidden, weight, labels = inputs("npu", dtype, 64)
    labels[1, 0] = WORDS - 1
    with kernel_calls("npu") as calls:
        assert_no_worse(ours, stock, hidden, weight, labels, scale)
        with torch.no_grad():
            assert_close(ours(hidden, weight, labels).cpu(), stock(hidden.cpu(), weight.cpu(), labels.cpu()), 1e-4)
    assert calls.keys() == {"linear_cross_entropy"}


@pytest.mark.rig("ascend")
@pytest.mark.parametrize("rows_per_chunk", [16], indirect=True)
@pytest.mark.parametrize("bonus", [0, 0.5])
def test_an_npu_takes_the_gradient_of_the_entropy_only_if_the_loss_has_it(rows_per_chunk, bonus):
    def ours(hidden, weight, labels):
        losses, entropy = _head.token_losses(Factors(hidden, weight), labels, entropy=True).unbind(-1)
        return losses - bonus * entropy

    def stock(hidden, weight, labels):
        entropy = torch.distributions.Categorical(logits=widened(functional.linear(hidden, weight))).entropy()
        return -stock_logprobs(hidden, weight, labels) - bonus * entropy * (labels != -100)

    with kernel_calls("npu") as calls:
        assert_no_worse(ours, stock, *inputs("npu", torch.bfloat16, 64), 1 / 3)
    assert bool(calls["linear_cross_entropy"]) == (bonus == 0)


@pytest.mark.rig("ascend")
@pytest.mark.parametrize("rows_per_chunk", [16], indirect=True)
def test_an_npu_without_the_fused_matmul_takes_the_logits(rows_per_chunk):
    accel.patch_all(skip="linear_cross_entropy")
    with kernel_calls("npu") as calls:
        assert_no_worse(our_logprobs, stock_logprobs, *inputs("npu", torch.bfloat16, 64), 1 / 3)
    assert calls.keys() == {"cross_entropy"}


def test_skipping_cross_entropy_switches_off_all_that_is_built_on_it():
    off = _options.resolve(skip="cross_entropy", asked_for=["fused_loss"])
    assert "linear_cross_entropy" in off.ops
    assert {"loss", "fused_loss"} <= off.patches.keys()


@each_function
@each_chunking
def test_autocast(ours, stock, rows_per_chunk):
    def autocast(function):
        return torch.autocast("cpu", torch.bfloat16)(function)

    found, expected = (both_ways(autocast(function), *inputs()) for function in (ours, stock))
    assert_close(found, expected, 6e-3)
    assert_close(found[0], expected[0])


@each_function
@each_chunking
def test_second_backward(ours, stock, rows_per_chunk):
    args = inputs()
    loss, expected = 3 * ours(*args).sum(), torch.autograd.grad(3 * stock(*args).sum(), args[:2])
    for _ in range(2):
        assert_close(torch.autograd.grad(loss, args[:2], retain_graph=True), expected)


@each_function
@pytest.mark.parametrize("rows_per_chunk", [4], indirect=True)
def test_a_second_derivative_is_stocks(ours, stock, rows_per_chunk):
    args = inputs()

    def second(function):
        first = torch.autograd.grad(function(*args).square().sum(), args[:2], create_graph=True)
        return *first, *torch.autograd.grad(sum(t.square().sum() for t in first), args[:2])

    assert_close(second(ours), second(stock), 1e-4)


@each_function
@pytest.mark.parametrize("tokens", [0, 12])
def test_without_labels_the_gradients_are_zero(target, ours, stock, tokens):
    hidden, weight, labels = inputs(target.device, tokens=tokens)
    result, *gradients = both_ways(ours, hidden, weight, torch.full_like(labels, -100))
    assert result.isnan() if ours is our_mean else not result.any()  # as stock's
    assert [bool(t.any()) for t in gradients] == [False, False]


@each_function
@pytest.mark.parametrize("label", [WORDS, -1])
def test_a_label_outside_the_vocabulary(ours, stock, label):
    hidden, weight, labels = inputs()
    labels[1, 3] = label
    with pytest.raises(IndexError, match=f"label {label} is outside the vocabulary of {WORDS}"):
        ours(hidden, weight, labels)


@each_chunking
def test_the_mean_multiplies_each_labelled_row_three_times(rows_per_chunk):
    args = inputs()
    both_ways(our_mean, *args)  # after the first-use check
    with torch.profiler.profile(record_shapes=True) as profile:
        both_ways(our_mean, *args)
    products = [
        e.input_shapes[e.name != "aten::mm" :] for e in profile.events() if e.name in ("aten::mm", "aten::addmm_")
    ]
    assert sum(a[0] * a[1] * b[1] for a, b, *_ in products) == 3 * (args[2] != -100).sum() * WORDS * WIDTH


@pytest.mark.parametrize("function", [our_mean, our_tokens])
@pytest.mark.parametrize("tokens", [4096, 40960])
def test_logits_stay_under_a_gigabyte_and_the_host_waits_once(function, tokens, monkeypatch):
    monkeypatch.setattr(_head, "add_matmul", lambda *args, beta: None)  # which holds no logits, and is slow to count
    head, hidden = torch.nn.Linear(1, 1), torch.empty(1, tokens, 64, dtype=torch.bfloat16, requires_grad=True)
    head.weight = torch.nn.Parameter(torch.empty(151936, 64, dtype=torch.bfloat16))
    with _as_on_a_gpu(ACCEL, torch.device("cpu")), counting(head) as totals:
        function(hidden, head.weight, torch.zeros(1, tokens, dtype=torch.long)).sum().backward()
    assert 0.5e9 < totals["peak_bytes"] < 1e9
    assert totals["host_syncs"] == 1


@each_function
@each_chunking
@pytest.mark.parametrize("how", ["is_grads_batched", "vmap"])
def test_a_batch_of_gradients(ours, stock, rows_per_chunk, how):
    def batched(function):
        *leaves, labels = inputs()
        result = function(*leaves, labels)
        rows = maker("cpu", torch.float32)(2, *result.shape)
        if how == "vmap":
            return torch.vmap(lambda row: torch.autograd.grad(result, leaves, row))(rows)
        return torch.autograd.grad(result, leaves, rows, is_grads_batched=True)

    with kernel_calls("cpu") as calls:
        assert_close(batched(ours), batched(stock))
    assert calls["cross_entropy"]
