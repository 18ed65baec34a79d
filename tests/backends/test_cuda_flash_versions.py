"""FlashAttention 3 and 4, through PyTorch's functions for them."""

import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from cuda_attention import (
    FLASH,
    FORWARD_AND_BACKWARD,
    each_op,
    inputs,
    operators,
    repays_at_8b,
)
from plain_attention import assert_second_derivative_is_right
from torch.nn import attention as switch
from torch.nn.attention import sdpa_kernel

import accel
from accel._dispatch._accuracy import compare
from accel._registry._op import OPS
from helpers import FUNCTIONS, assert_close, fallbacks

pytestmark = pytest.mark.rig("cuda")


def attend(q, k, v, q_offsets, k_offsets, scale, causal):
    lengths = [offsets.diff().tolist() for offsets in (q_offsets, k_offsets)]
    wide = [t.cpu().float() for t in (q, k, v)]
    if causal:
        return OPS["prefix_attention"].reference(*wide, None, None, *lengths, scale).to(q)
    return OPS["varlen_attention"].reference(*wide, None, lengths[0], scale, False).to(q)


@pytest.fixture(params=[3, 4])
def newer(request, generation, add_plugin, monkeypatch, tmp_path):
    """Installs a stand-in for FlashAttention 3 or 4, which PyTorch then finds."""
    from accel.backends.cuda import attention

    number = request.param
    if generation not in {3: (9,), 4: (9, 10)}[number] or not hasattr(switch, "restore_flash_attention_impl"):
        pytest.skip("this version does not run here")
    package = SimpleNamespace(name=f"FA{number}", number=number, calls=[], factor=1.0, error=None, meanwhile=bool)

    def forward(q, k, v, *settings):
        package.calls.append("forward")
        package.meanwhile()
        if package.error:
            raise package.error
        return attend(q, k, v, *settings) * package.factor, torch.zeros(q.shape[1], len(q), device=q.device), None, None

    def backward(grad_out, q, k, v, *settings):
        package.calls.append("backward")
        package.meanwhile()
        # Below an operator autograd is off, and a new thread has it on.
        with ThreadPoolExecutor(1) as thread:
            on_host = [t.cpu() if isinstance(t, torch.Tensor) else t for t in (q, k, v, grad_out, *settings)]
            return [t.to(q) for t in thread.submit(gradients, *on_host).result()]

    def gradients(q, k, v, grad_out, *settings):
        leaves = [t.detach().requires_grad_() for t in (q, k, v)]
        return torch.autograd.grad(attend(*leaves, *settings), leaves, grad_out)

    def backward_of_3(grad_out, q, k, v, out, lse, dq, dk, dv, *rest):
        for result, gradient in zip((dq, dk, dv), backward(grad_out, q, k, v, *rest[:2], *rest[6:8]), strict=True):
            result.copy_(gradient)

    def settings_of_4(options):
        return map(options.get, ["cu_seqlens_q", "cu_seqlens_k", "softmax_scale", "causal"])

    module = SimpleNamespace(
        fwd=lambda *args: forward(*args[:3], *args[7:9], *args[23:25]),
        bwd=backward_of_3,
        _flash_attn_fwd=lambda *qkv, **options: forward(*qkv, *settings_of_4(options)),
        _flash_attn_bwd=lambda q, k, v, out, grad, lse, **options: backward(grad, q, k, v, *settings_of_4(options)),
    )
    monkeypatch.setitem(sys.modules, "flash_attn_interface" if number == 3 else "flash_attn.cute.interface", module)
    monkeypatch.setattr(torch.ops, "flash_attn_3", module, raising=False)
    monkeypatch.setattr(switch._fa3, "_FA3_CUDA_BWD", None)
    switch._fa4._fa4_import_module.cache_clear()
    (tmp_path / f"flash_attn_{number}-1.dist-info").mkdir()
    (tmp_path / f"flash_attn_{number}-1.dist-info/METADATA").write_text(f"Name: flash-attn-{number}\nVersion: 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    add_plugin(accel.Backend("newer", "cuda", attention.kernels))
    yield package
    switch._fa4._fa4_import_module.cache_clear()


@pytest.fixture
def always_worth_it(monkeypatch):
    monkeypatch.setattr("accel.backends.cuda.attention._LEAST_WORK", 0)


def serving(name, args):
    def calls():
        return {(k.backend, k.device, k.name): k.calls for k in accel.status().kernels if k.op == name}

    before = calls()
    compare(OPS[name], FUNCTIONS[name], args, backward=True)
    return [kernel[-1] for kernel, count in calls().items() if count > before.get(kernel, 0)]


@each_op
def test_a_newer_version_serves_both_ways_and_never_stocks_sdpa(newer, always_worth_it, name):
    args = inputs(name)
    assert serving(name, args) == [f"flash_attention_{newer.number}_{name.partition('_')[0]}"]
    assert newer.calls == ["forward", "backward"] * 2, "the first-use check, and the call"

    newer.calls.clear()
    args = OPS[name].needing_gradients(args)
    result = FUNCTIONS[name](*args)
    assert switch.current_flash_attention_impl() is None
    with sdpa_kernel(FLASH):
        torch.nn.functional.scaled_dot_product_attention(*[args[0][None]] * 3).sum().backward()
    accel.unpatch_all()
    result.sum().backward()
    assert newer.calls == ["forward", "backward"]
    assert switch.current_flash_attention_impl() is None
    assert not fallbacks()


def test_another_threads_sdpa_keeps_its_kernel_meanwhile(newer, always_worth_it):
    name, results = "varlen_attention", []
    args = inputs(name)

    def attend_by_sdpa():
        return torch.nn.functional.scaled_dot_product_attention(*[args[0][None]] * 3)

    def meanwhile():
        assert switch.current_flash_attention_impl() is None
        with ThreadPoolExecutor(1) as thread:
            results.append(thread.submit(attend_by_sdpa).result())

    newer.meanwhile = meanwhile
    with sdpa_kernel(FLASH):
        assert serving(name, args) == [f"flash_attention_{newer.number}_varlen"]
        assert_close(results, [attend_by_sdpa()] * 4, 0)
    assert newer.calls == ["forward", "backward"] * 2


@each_op
def test_a_newer_version_has_a_second_derivative(newer, always_worth_it, name):
    assert_second_derivative_is_right(name, inputs(name), 2e-2)
    assert newer.calls


def test_little_work_is_left_to_version_2(newer):
    assert serving("varlen_attention", inputs("varlen_attention")) == ["flash_attention_varlen"]
    assert not newer.calls
    assert not fallbacks()


@pytest.mark.parametrize("fault", [{"factor": 1.01}, {"error": RuntimeError("no such head")}], ids=["wrong", "raises"])
def test_a_faulty_newer_version_leaves_version_2(newer, always_worth_it, fault):
    vars(newer).update(fault)
    assert serving("prefix_attention", inputs("prefix_attention")) == ["flash_attention_prefix"]
    assert [k.name for k in accel.status().kernels if k.state == "off"] == [f"flash_attention_{newer.number}_prefix"]
    assert switch.current_flash_attention_impl() is None


@contextlib.contextmanager
def switched_by_the_user(name):
    switch.activate_flash_attention_impl(name)
    try:
        yield
        assert switch.current_flash_attention_impl() == name
    finally:
        switch.restore_flash_attention_impl()


def test_the_users_own_switch_is_checked_anew_and_left_on(newer):
    name = "varlen_attention"
    assert serving(name, inputs(name)) == ["flash_attention_varlen"]
    with switched_by_the_user(newer.name):
        assert serving(name, inputs(name, [4, 11])) == [f"flash_attention_{newer.number}_varlen"]
        accel.unpatch_all()
    assert newer.calls == ["forward", "backward"] * 2


def test_a_switch_that_the_user_has_turned_back_leaves_no_trace(newer):
    name = "varlen_attention"
    with switched_by_the_user(newer.name):
        serving(name, inputs(name))
    newer.calls.clear()
    assert operators(name, inputs(name)) == FORWARD_AND_BACKWARD, "though the route is remembered"
    assert not newer.calls


def test_deterministic_algorithms_keep_version_2(newer, always_worth_it):
    name = "varlen_attention"
    serving(name, inputs(name))
    newer.calls.clear()
    torch.use_deterministic_algorithms(True)
    try:
        assert serving(name, inputs(name, [4, 11])) == ["flash_attention_varlen"]
        assert operators(name, inputs(name)) == FORWARD_AND_BACKWARD, "though the route is remembered"
    finally:
        torch.use_deterministic_algorithms(False)
    assert not newer.calls
    assert serving(name, inputs(name, [4, 11])) == [f"flash_attention_{newer.number}_varlen"]


def test_with_a_newer_version_nothing_has_to_be_repaid(newer, cudnn):
    assert repays_at_8b("flash_attention_3", 16384, 2048)
    assert repays_at_8b("sdpa", 16384, 2048)
    assert not newer.calls
