"""The CPU's graphs: a capture leaves no trace, and a replay gives the eager result, or there is no graph."""

import contextlib
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional

from accel import ops
from accel.backends.cpu import graph, launch
from accel.plugin import Unavailable
from helpers import kernel_calls

CPU = torch.device("cpu")
each_mode = pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])


@torch.library.custom_op("accel_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x.clone().mul_(2)


@torch.library.custom_op("accel_tests::outliers", mutates_args=())
def outliers(x: torch.Tensor) -> torch.Tensor:
    return torch.argwhere(x > 1)


def captured(function, *args):
    """The result that each replay fills, and the replay."""
    results = []
    replay = graph.capture(lambda: results.append(function(*args)), CPU)
    return results[0], replay


def norm(x):
    return ops.rms_norm(x, torch.ones(x.shape[-1]), 1e-6)


def by_sorted_indices(x):
    values, order = norm(x).sort(-1)
    back = torch.empty_like(order).scatter_(1, order, torch.arange(x.shape[1]).expand_as(order))
    return values.gather(1, back)


STEPS = {
    "kernels between operators": lambda x: ops.swiglu(norm(x + 1), x.cos()).sum(-1),
    "views and copies": lambda x: norm(x).T.reshape(2, -1).contiguous().chunk(2)[1].float() * 2,
    "in place": lambda x: norm(x).mul_(2).add_(torch.zeros(32).add_(x[0])),
    "a constant that is changed": lambda x: torch.tensor([1.0, 2.0]).add_(x[0, :2]),
    "reshaped in place": lambda x: (x @ x.T).exp().t_().unsqueeze_(0).cumsum(1),
    "out": lambda x: torch.mm(norm(x), x.T, out=torch.empty(0)),
    "indices": by_sorted_indices,
    "idle dropout": lambda x: functional.dropout(x, 0.5, training=False) + 1,
    "attention": lambda x: functional.scaled_dot_product_attention(*[x[None, None]] * 3),
    "a custom op": lambda x: doubled(norm(x)),
}


@each_mode
@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_a_replay_follows_its_input(step, mode):
    with mode():
        x = torch.randn(4, 32) / 4
        step(x)
        result, replay = captured(step, x)
        gc.collect()
        for _ in range(2):
            x.normal_(std=0.25)
            with kernel_calls("cpu") as calls:
                replay()
            assert not any(calls.values())
            assert torch.equal(result, step(x))


REFUSED = {
    "item": lambda x: x.sum().item(),
    "bool": lambda x: bool(x.sum() > 0),
    "tolist": lambda x: x.tolist(),
    "numpy": lambda x: x.numpy(),
    "equal": lambda x: torch.equal(x, x + 1),
    "a mask as an index": lambda x: x[x > 0],
    "where": lambda x: torch.where(x > 0),
    "one_hot": lambda x: functional.one_hot(x.argmax(1)),
    "a slice by a tensor": lambda x: x[: x.argmax()],
    "in a custom op": outliers,
    "rand": torch.rand_like,
    "an older tensor is reshaped": lambda x: x.t_(),
}


@each_mode
@pytest.mark.parametrize("step", REFUSED.values(), ids=REFUSED)
def test_what_a_replay_would_miss_is_refused(step, mode):
    with mode():
        x, seed = torch.randn(4, 32), torch.get_rng_state()
        with pytest.raises(Unavailable) as raised:
            captured(step, x)
        assert raised.value.args[0].cause == "unsupported"
        assert torch.equal(torch.get_rng_state(), seed)
        torch.testing.assert_close(norm(x), functional.rms_norm(x, [32], eps=1e-6))  # launches run again


@each_mode
def test_a_capture_changes_no_state_and_draws_nothing(mode):
    def step(state):
        state[1:].mul_(2)
        return state.add_(functional.dropout(torch.ones(4, 32), 0.5))

    with mode():
        state, twin, seed = torch.ones(4, 32), torch.ones(4, 32), torch.get_rng_state()
        _, replay = captured(step, state)
        assert torch.equal(state, twin)
        assert torch.equal(torch.get_rng_state(), seed)
        replay()
        torch.set_rng_state(seed)
        assert torch.equal(state, step(twin))


def test_copies_of_weights_are_not_held(monkeypatch):
    monkeypatch.setattr(graph, "_MOST_HELD", 1 << 16)
    with torch.autocast("cpu"), pytest.raises(Unavailable) as raised:
        captured(functional.linear, torch.ones(1, 256), torch.ones(256, 256))
    assert raised.value.args[0].cause == "no gain"


@pytest.mark.parametrize("at_capture", [contextlib.nullcontext, torch.inference_mode, lambda: torch.autocast("cpu")])
@pytest.mark.parametrize("at_replay", [contextlib.nullcontext, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_a_replay_keeps_the_modes_of_its_capture(at_capture, at_replay):
    x, weight = torch.randn(4, 32), torch.randn(8, 32, requires_grad=True)
    with torch.no_grad(), at_capture():
        result, replay = captured(functional.linear, x, weight)
        expected = functional.linear(x.normal_(), weight)
    with at_replay():
        replay()
    assert torch.equal(result, expected)
    assert not result.requires_grad


def test_a_replay_takes_the_thread_count_of_the_moment(monkeypatch):
    x, counts, on, before = torch.randn(64, 2048), [], launch.Launch.on, torch.get_num_threads()
    monkeypatch.setattr(launch.Launch, "on", lambda self, threads: counts.append(threads) or on(self, threads))
    norm(x)
    result, replay = captured(norm, x)
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            x.normal_()
            replay()
            assert torch.equal(result, norm(x))
    finally:
        torch.set_num_threads(before)
    assert counts == [1, 3]


def test_another_thread_is_not_recorded():
    x, other, results = torch.randn(4, 32), torch.randn(4, 32), []
    expected = norm(other)
    with ThreadPoolExecutor(1) as pool:
        _, replay = captured(lambda: (results.append(pool.submit(norm, other).result()), norm(x)))
    assert torch.equal(results[0], expected)
    other.normal_()
    replay()
    assert torch.equal(results[0], expected)
