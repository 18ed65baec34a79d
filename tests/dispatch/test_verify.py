"""The first-use check."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import silu
from torch.utils.checkpoint import checkpoint

import accel
from accel import Backend, Kernel
from accel._dispatch._accuracy import Disagreement, compare, maker
from accel._registry._kernel import NoGain, saves
from accel._registry._op import OPS
from accel._support._log import Unavailable
from accel.ops import swiglu
from helpers import FUNCTIONS, assert_close, fallbacks, first_sample, kernel_calls, with_own_buffers

REFUSED = ("unsupported", "the new kernel")


@saves("gate", "up")
def right(gate, up):
    return silu(gate) * up


def right_backward(dout, gate, up, *, needs):
    return torch.ops.aten.silu_backward(dout * up, gate), dout * silu(gate)


def fails_to_build(*args):
    raise OSError("no such instruction")


@pytest.fixture
def x():
    return maker("cpu", torch.float32)(4, 64)


@pytest.fixture
def offer(add_plugin):
    def add(forward=right, backward=right_backward, **options):
        kernel = Kernel("swiglu", saves("gate", "up")(forward), backward, **options)
        add_plugin(Backend("new", "cpu", lambda: [kernel]))

    return add


def verdict():
    (kernel,) = (kernel for kernel in accel.status().kernels if kernel.backend == "new")
    return kernel


def step(function, x):
    gate, up = x.clone().requires_grad_(), x.flip(0).requires_grad_()
    result = function(gate, up)
    return result, *torch.autograd.grad(result, (gate, up), x.clone())


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        ({"forward": lambda g, u: right(u, g)}, "error of the result"),
        ({"forward": lambda g, u: right(g, u) * (1 + 3e-6)}, "error of the result"),
        ({"forward": lambda g, u: right(g, u) * torch.nan}, "is nan"),
        ({"forward": lambda g, u: right(g, u).double()}, "torch.float64"),
        ({"forward": lambda g, u: right(g, u).flatten()}, "[2048]"),
        ({"forward": lambda g, u: right(g, u.data.mul_(2)) / 2}, "overwrites"),
        ({"forward": fails_to_build}, "OSError: no such instruction"),
        ({"refuses": fails_to_build}, "OSError: no such instruction"),
        ({"backward": lambda d, g, u, needs: (d * u, d * silu(g))}, "gradient of gate"),
        (
            {"backward": lambda d, g, u, needs: (right_backward(d, g, u, needs=0)[0], d.mul_(silu(g)))},
            "overwrites",
        ),
        ({"forward": lambda g, u: right(g.detach(), u), "composite": True}, "not have been used"),
    ],
)
def test_a_faulty_kernel_is_switched_off_with_one_warning(offer, x, caplog, kernel, reason):
    offer(**kernel)
    for rows in (4, 4, 2):
        assert_close(step(swiglu, x[:rows]), step(right, x[:rows]))
    assert (verdict().state, verdict().calls) == ("off", 0)
    assert reason in verdict().reason
    assert len(caplog.records) == 1
    assert fallbacks() == {("failed", "the new kernel")}


DECODE = OPS["decode_attention"]


def writes_no_value(q, k, v, key_cache, value_cache, *rest):
    return DECODE.reference(q, k, v, key_cache, value_cache.clone(), *rest)


def writes_the_next_place_too(q, k, v, key_cache, value_cache, mask, starts, position, scale):
    key_cache.index_copy_(2, position + 1, k.unsqueeze(2))  # which is hidden, so the result is right
    return DECODE.reference(q, k, v, key_cache, value_cache, mask, starts, position, scale)


def advances_the_position(q, k, v, key_cache, value_cache, mask, starts, position, scale):
    out = DECODE.reference(q, k, v, key_cache, value_cache, mask, starts, position, scale)
    position.add_(1)
    return out


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (writes_no_value, "error of the value_cache"),
        (writes_the_next_place_too, "error of the key_cache"),
        (advances_the_position, "overwrites"),
    ],
)
def test_a_kernel_that_writes_wrongly_is_switched_off(add_plugin, forward, reason, dtype):
    add_plugin(Backend("new", "cpu", lambda: [Kernel(DECODE.name, forward)]))
    compare(DECODE, FUNCTIONS[DECODE.name], first_sample(DECODE, maker("cpu", dtype)), backward=False)
    assert (verdict().state, verdict().calls) == ("off", 0)
    assert reason in verdict().reason


@pytest.mark.parametrize(("refusal", "listed"), [(None, {REFUSED}), (NoGain("too many rows"), set())])
def test_a_missing_backward_is_a_fallback_only_where_the_kernel_would_gain(offer, x, refusal, listed):
    offer(backward=None, refuses=lambda gate, up: refusal)
    assert_close(step(swiglu, x), step(right, x))
    assert (verdict().calls, fallbacks()) == (0, listed)


def test_a_failure_also_ends_choices_already_made(offer, x):
    offer(backward=lambda d, g, u, needs: (d, d))
    swiglu(x, x)
    step(swiglu, x)
    swiglu(x, x)
    assert (verdict().state, verdict().calls) == ("off", 1)


def test_each_dtype_and_width_is_checked_once(offer, x):
    probes = []
    offer(lambda g, u: probes.append((g.dtype, g.shape[-1])) or right(g, u) if g.dim() == 3 else right(g, u))
    assert verdict().state == "unchecked"
    for gate in (x, x[:2], x.half(), x[:, :32], x):
        swiglu(gate, gate)
    assert probes == [(torch.float32, 64), (torch.float16, 64), (torch.float32, 32)]
    assert (verdict().state, verdict().calls) == ("active", 5)


def test_a_kernel_that_refuses_the_probe_is_not_trusted(offer, x):
    offer(refuses=lambda gate, up: "only matrices" if gate.dim() != 2 else None)
    swiglu(x, x)
    assert verdict().calls == 0
    assert fallbacks() == {REFUSED}
    assert "only matrices" in accel.status().fallbacks[0].reason


@pytest.mark.parametrize(
    "circumstance",
    [
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
        torch.autograd.detect_anomaly,
    ],
)
@pytest.mark.filterwarnings("ignore:Anomaly")
def test_the_check_neither_feels_nor_disturbs_its_surroundings(offer, x, circumstance):
    offer()
    x.requires_grad_()
    random_state = torch.get_rng_state()
    with circumstance():
        assert_close(swiglu(x, x), right(x, x))
    assert verdict().calls == 1
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("reentrant", [False, True])
def test_first_use_inside_a_checkpoint(target, add_plugin, reentrant):
    """Reentrant checkpointing first needs the backward on autograd's own thread, which must not deadlock."""
    add_plugin(Backend("new", torch.device(target.device).type, lambda: [Kernel("swiglu", right, right_backward)]))
    ours, stock = (maker(target.device, torch.float32)(4, 64).requires_grad_() for _ in range(2))
    checkpoint(swiglu, ours, ours, use_reentrant=reentrant).sum().backward()
    right(stock, stock).sum().backward()
    assert_close(ours.grad, stock.grad)
    assert verdict().calls == 2


def test_during_graph_capture_an_unchecked_kernel_yields(offer, x, monkeypatch):
    offer()
    swiglu(x, x)
    with monkeypatch.context() as capturing, kernel_calls("new") as calls:
        capturing.setattr(torch.cpu, "is_current_stream_capturing", lambda: True, raising=False)
        swiglu(x[:2], x[:2])  # checked already
        assert_close(swiglu(x.half(), x.half()), right(x.half(), x.half()), 1e-3)
    assert calls == {"swiglu": 1}
    assert REFUSED in fallbacks()
    swiglu(x.half(), x.half())
    assert verdict().calls == 3


def test_running_out_of_memory_is_no_verdict(offer, x):
    errors = [torch.OutOfMemoryError("full")]

    def forward(gate, up):
        if errors:
            raise errors.pop()
        return right(gate, up)

    offer(forward)
    swiglu(x, x)
    swiglu(x, x)
    assert (verdict().state, verdict().calls) == ("active", 1)


def test_threads_racing_to_a_wrong_kernel(offer, x, caplog):
    offer(lambda gate, up: gate * up)
    start = threading.Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: (start.wait(), swiglu(x, x))[1], range(4)))
    assert_close(results, [right(x, x)] * 4)
    assert len(caplog.records) == 1
    assert fallbacks() == {("failed", "the new kernel")}


@pytest.mark.parametrize(("error", "heard"), [(Unavailable("no compiler"), False), (OSError("bad device"), True)])
def test_other_ranks_speak_only_of_their_own_device(offer, x, caplog, monkeypatch, error, heard):
    def forward(gate, up):
        raise error

    monkeypatch.setenv("RANK", "3")
    offer(forward)
    swiglu(x, x)
    assert verdict().state == "off"
    assert bool(caplog.records) == heard


def test_the_check_sees_the_gaps_of_the_real_input(offer, x):
    def assumes_dense(gate, up):
        return right(gate, up.as_strided(up.shape, up.contiguous().stride()))

    offer(assumes_dense)
    swiglu(x, x)
    assert verdict().state == "active"
    gate, up = torch.cat([x, 2 * x], 1).chunk(2, 1)
    assert_close(swiglu(gate, up), right(gate, up))
    assert verdict().state == "off"


def exact_attention(q, k, v, *rest):
    return OPS["varlen_attention"].reference(q.float(), k.float(), v.float(), *rest).to(q.dtype)


def with_rounded_scores(q, k, v, cu_seqlens, lengths, scale, causal):
    def attend(q, k, v):
        scores = (q @ k.mT * scale).to(torch.float8_e4m3fn).float()
        return (scores.softmax(-1) @ v.float()).transpose(0, 1)

    return torch.cat(list(map(attend, *(t.transpose(0, 1).split(lengths, 1) for t in (q, k, v))))).to(q.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("kernel", "of"),
    [
        (lambda q, k, v, *rest: exact_attention(q, k, v, *rest[:2], rest[2] * 1.01, False), "result"),
        (lambda q, k, v, *rest: exact_attention(q, k, v, rest[0], [7, 151, 41], *rest[2:]), "result"),
        (lambda q, k, v, *rest: exact_attention(q, k + (k - k.detach()) / 50, v, *rest), "gradient of k"),
        (with_rounded_scores, "result"),
        (lambda q, k, v, *rest: (exact_attention(q.float(), k, v, *rest) * 1.004).to(q.dtype), "result"),
    ],
    ids=["a scale 1% off", "a bound one token off", "a gradient 2% off", "scores in 8 bits", "a result 0.4% off"],
)
def test_the_wider_bound_of_attention_catches_a_slightly_wrong_kernel(kernel, of, dtype):
    op = OPS["varlen_attention"]
    args = op.probe(maker("cpu", dtype), 64, False, True, False)
    compare(op, exact_attention, args, backward=True)
    with pytest.raises(Disagreement, match=f"error of the {of}"):
        compare(op, kernel, args, backward=True)


@pytest.mark.parametrize("name", ["attention", "varlen_attention", "prefix_attention", "decode_attention"])
def test_the_yardstick_of_attention_needs_no_kernel_that_the_user_allows(name):
    op = OPS[name]
    for args in op.samples(maker("cpu", torch.float32)).values():
        expected = with_own_buffers(op, op.reference)(*args)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            assert_close(with_own_buffers(op, op.reference)(*args), expected)
            compare(op, op.reference, args, backward=True)


@pytest.mark.parametrize("name", ["attention", "varlen_attention", "prefix_attention", "decode_attention"])
def test_the_cpus_attention_rounds_only_its_results(name):
    """So it needs none of the margin that a GPU's kernels get."""
    op = OPS[name]
    with kernel_calls("cpu") as calls:
        errors = compare(op, FUNCTIONS[name], first_sample(op, maker("cpu", torch.bfloat16)), backward=True)
    assert calls == {name: 1}
    assert max(error.ours / error.stock for error in errors if error.ours) < 1.01


def test_the_check_of_attention_has_v_as_a_slice_of_qkv(add_plugin):
    def forward(q, k, v, *rest):
        strides.append(v.stride(0) // (v.shape[1] * v.shape[2]))
        return OPS["varlen_attention"].reference(q, k, v, *rest)

    strides, (q, k, v) = [], maker("cpu", torch.bfloat16)(10, 3, 2, 8).unbind(1)
    add_plugin(Backend("new", "cpu", lambda: [Kernel("varlen_attention", forward, composite=True)]))
    FUNCTIONS["varlen_attention"](q.contiguous(), k.contiguous(), v, torch.tensor([0, 4, 10]), [4, 6], 0.3, False)
    assert strides == [3, 3]


def draw(x, p, in_float32):
    return torch.empty(x.shape, dtype=torch.bool).bernoulli_(1 - p)


def draw_without_advancing(*args):
    with torch.random.fork_rng(devices=[]):
        return draw(*args)


def draw_and_forget_the_seed(*args):
    """Its masks are right, for as long as the check looks."""
    mask, state = draw(*args), torch.get_rng_state()
    state[:8] = 0  # the initial seed, which no later draw reads
    torch.set_rng_state(state)
    return mask


@pytest.mark.parametrize(
    ("kernel", "complaint"),
    [
        (draw, ""),
        (lambda x, p, in_float32: torch.rand(x.shape) > p, "differ from those that PyTorch draws"),
        (draw_without_advancing, "differ from those that PyTorch draws"),
        (draw_and_forget_the_seed, "a different state"),
        (lambda *args: fails_to_build(draw(*args)), "no such instruction"),
    ],
)
def test_a_random_op_gives_stocks_draws_whatever_its_check_finds(add_plugin, x, kernel, complaint):
    add_plugin(Backend("new", "cpu", lambda: [Kernel("dropout_mask", kernel)]))
    torch.manual_seed(5)
    stock, state = torch.nn.functional.dropout(x, 0.3) != 0, torch.get_rng_state()
    torch.manual_seed(5)
    assert torch.equal(FUNCTIONS["dropout_mask"](x, 0.3, True), stock)
    assert torch.equal(torch.get_rng_state(), state)
    assert (verdict().state, verdict().calls) == (("off", 0) if complaint else ("active", 1))
    assert complaint in verdict().reason
