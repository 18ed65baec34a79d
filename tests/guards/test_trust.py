"""A wrapper on an instance keeps fast paths out, unless a patch trusts its code."""

from types import MethodType

import pytest
from torch import nn

import accel
from accel._guards._modules import why_not_all_tolerated
from accel._guards._trust import POLICIES
from accel.plugin import trust, why_not_tolerated


def known(self, x):
    return self.beneath(x)


def unknown(self, x):
    return 2 * self.beneath(x)


def wrapped(wrapper, beneath=None):
    layer = nn.Linear(2, 2)
    layer.beneath, layer.forward = beneath or layer.forward, MethodType(wrapper, layer)
    return layer


def trust_known(module):
    trust(f"{__name__}:known", under=POLICIES, unwrap=lambda method: method.__self__.beneath)


def verdicts(layer):
    return {why_not_tolerated(layer, policy) is None for policy in ("bypass", "replay", "reshape", "lazy mask")}


@pytest.fixture
def trusted(add_plugin):
    add_plugin(*(accel.Patch(name, __name__, trust_known) for name in ("first", "second")))
    accel.patch_all(only=["first", "second"])


def test_it_lasts_while_any_patch_trusts_it(trusted):
    layer = wrapped(known)
    for only in ("first", "second"):
        accel.patch_all(only=only)
        assert verdicts(layer) == {True}
    accel.unpatch_all()
    assert verdicts(layer) == {False}


def test_it_has_to_lead_to_the_instances_own_method(trusted):
    assert verdicts(wrapped(unknown)) == {False}
    assert verdicts(wrapped(known, beneath=nn.Linear(2, 2).forward)) == {False}
    layer = wrapped(known)
    layer.beneath = MethodType(unknown, layer)
    assert verdicts(layer) == {False}
    layer.beneath = None
    assert verdicts(layer) == {False}


def test_hooks_still_count(trusted):
    layer = wrapped(known)
    layer.register_forward_hook(lambda *_: None, with_kwargs=True)
    assert verdicts(layer) == {False}


@pytest.mark.parametrize("code", ["peft", "peft.tuners.lora", "peft:", "peft:*"])
def test_a_whole_package_cannot_be_trusted(code):
    with pytest.raises(ValueError, match="names no class or function"):
        trust(code, under=["replay"])


def test_a_class_or_function_can_be_given_itself_and_trust_adds_up(add_plugin):
    class Scaled(nn.Module):
        def forward(self, x):
            return 2 * x

    def apply(module):
        trust(Scaled, nn.Linear, under=["replay"])
        trust(unknown, under=["reshape"])

    add_plugin(accel.Patch("mine", __name__, apply))
    accel.patch_all(only="mine")
    layer = nn.Linear(2, 2)
    layer.register_forward_hook(unknown)
    assert why_not_all_tolerated(Scaled(), "replay") is None
    assert why_not_all_tolerated(Scaled(), "reshape").cause == "unsupported"
    assert why_not_all_tolerated(layer, "reshape") is None, "a built-in entry keeps its policies"
