"""What each policy tolerates on a module. Every difference between two columns is meant, and has its reason here."""

import functools
import re
from types import MethodType

import pytest
import torch
from torch import nn

import accel
from accel._guards._modules import why_not_all_tolerated
from accel._guards._trust import POLICIES
from accel.plugin import why_not_tolerated
from helpers import TESTS


def nothing(*_):
    pass


def hook_with_accelerate(make_hook):
    def attach(module):
        hooks = pytest.importorskip("accelerate.hooks")
        hooks.add_hook_to_module(module, make_hook(hooks))

    return attach


def wrap(module):
    module.forward = functools.wraps(module.forward)(lambda x: x)


def wrap_over_accelerate(module):
    hook_with_accelerate(lambda hooks: hooks.AlignDevicesHook())(module)
    wrap(module)


def mix_precision(module):
    operations = pytest.importorskip("accelerate.utils.operations")
    forward = getattr(module.forward, "__func__", module.forward)
    mixed = operations.convert_outputs_to_fp32(torch.autocast("cpu")(forward))
    module.forward = mixed if forward is module.forward else MethodType(mixed, module)


def override_call(module):
    module.__class__ = type("Calling", (nn.Linear,), {"__call__": lambda self, x: x})


def leave_transformers_hook(module):
    from transformers import PreTrainedModel

    class Owner(nn.Module):
        def get_input_embeddings(self):
            return module

        def modules(self):
            return [self]

    owner = Owner()
    owner.__class__ = type("Owner", (Owner, PreTrainedModel), {})
    PreTrainedModel.enable_input_require_grads(owner)


# For bypass, replay, reshape, lazy mask, relay and repeat: the cause of the refusal, or None.
H, C, S = "hooked", "compiling", "sharded"
MATRIX = {
    "nothing": (nothing, [None] * 6),
    # It would be skipped, or see another shape. It never sees the mask, which is passed by keyword.
    "forward hook": (lambda m: m.register_forward_hook(nothing), [H, H, H, None, None, H]),
    "forward pre-hook": (lambda m: m.register_forward_pre_hook(nothing), [H, H, H, None, None, H]),
    "global hook": (lambda m: nn.modules.module.register_module_forward_hook(nothing), [H, H, H, None, None, H]),
    "hook with keywords": (lambda m: m.register_forward_pre_hook(nothing, with_kwargs=True), [H] * 6),
    # A decoded token has no backward.
    "backward hook": (lambda m: m.register_full_backward_hook(nothing), [H, None, H, None, None, None]),
    # It computes what the stock code does, so a fusion may go around it. But it cannot be captured in our graph, and
    # would be compiled anew for each batch's lengths.
    "compile()": (lambda m: m.compile(backend="eager"), [None, C, C, C, C, None]),
    # It may do anything. If it reads the mask that it hands on, that is built.
    "wrapper": (wrap, [H, H, H, H, None, H]),
    "own __call__": (override_call, [H, H, H, None, None, H]),
    # transformers 4.57 leaves this behind, and it is no change at all.
    "its own forward, bound": (lambda m: setattr(m, "forward", MethodType(nn.Linear.forward, m)), [None] * 6),
    "another's forward": (lambda m: setattr(m, "forward", nn.Linear(2, 2).forward), [H, H, H, H, None, H]),
    # It fetches weights and moves inputs of any shape, so it has to run.
    "AlignDevicesHook": (hook_with_accelerate(lambda hooks: hooks.AlignDevicesHook()), [S, S, None, None, None, S]),
    "another accelerate hook": (hook_with_accelerate(lambda hooks: hooks.ModelHook()), [S, S, S, S, None, S]),
    "a wrapper around accelerate's": (wrap_over_accelerate, [H, H, H, H, None, H]),
    # It changes dtypes, and keeps nothing.
    "accelerate's mixed precision": (mix_precision, [H, H, H, H, None, None]),
    "mixed precision around a wrapper": (lambda m: (wrap(m), mix_precision(m))[1], [H, H, H, H, None, H]),
    # It only marks the output as needing a gradient, so it may be left out where there are none.
    "enable_input_require_grads": (leave_transformers_hook, [H, None, None, None, None, H]),
}


@pytest.fixture(autouse=True)
def _with_the_table_filled():
    accel.status()


@pytest.mark.parametrize("attached", MATRIX)
def test_the_matrix(attached):
    attach, expected = MATRIX[attached]
    module = nn.Linear(2, 2)
    handle = attach(module)
    try:
        refusals = [why_not_tolerated(module, policy) for policy in POLICIES]
    finally:
        if handle:
            handle.remove()
    assert [refusal and refusal.cause for refusal in refusals] == expected
    assert {refusal.subject for refusal in refusals if refusal} <= {type(module).__name__}


def test_the_docs_name_each_policy():
    page = (TESTS.parent / "docs/internals/plugins.md").read_text()
    assert tuple(re.findall(r'^\| `"([a-z ]+)"` \|', page, re.MULTILINE)) == POLICIES


def test_an_unknown_policy_is_named():
    with pytest.raises(ValueError, match="no policy 'skip'"):
        why_not_tolerated(nn.Linear(2, 2), "skip")


class Inheriting(nn.Linear):
    pass


class Overriding(nn.Linear):
    def forward(self, x):
        return x - x.mean(0)


@pytest.mark.parametrize("policy", ["replay", "reshape"])
@pytest.mark.parametrize(
    ("make", "is_trusted"),
    [
        (lambda: nn.Linear(2, 2), True),
        (lambda: Inheriting(2, 2), True),
        (lambda: Overriding(2, 2), False),
        # PyTorch's own, and they mix tokens or keep count.
        (lambda: nn.BatchNorm1d(2), False),
        (lambda: nn.GroupNorm(1, 2), False),
        (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2)), False),
    ],
)
def test_classes_are_trusted_one_by_one(policy, make, is_trusted):
    refusal = why_not_all_tolerated(nn.ModuleList([make()]), policy)
    assert (refusal and refusal.cause) == (None if is_trusted else "unsupported")


@pytest.mark.parametrize("policy", ["replay", "reshape"])
def test_a_trusted_class_with_a_replaced_forward_is_not(policy, monkeypatch):
    monkeypatch.setattr(nn.SiLU, "forward", functools.wraps(nn.SiLU.forward)(lambda self, x: torch.cumsum(x, 0)))
    assert why_not_all_tolerated(nn.SiLU(), policy)[:2] == ("replaced", "SiLU.forward")


def with_a_forward_of_its_own():
    module = nn.Module()
    module.forward = lambda x: x.cumsum(0)
    return module


@pytest.mark.parametrize("policy", ["replay", "reshape"])
@pytest.mark.parametrize(
    ("make", "cause"), [(with_a_forward_of_its_own, H), (lambda: torch.compile(nn.Linear(2, 2), backend="eager"), C)]
)
def test_a_module_whose_class_has_no_forward_is_inspected_too(policy, make, cause):
    assert why_not_all_tolerated(nn.Sequential(make()), policy)[:2] == (cause, "0")
