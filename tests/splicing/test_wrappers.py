"""A wrapper on an instance keeps fusions out, unless a patch vouches for its code."""

from types import MethodType

import pytest
from torch import nn

from accel._decode._baked import is_hooked
from accel._splicing._bare import is_bare_linear
from accel._splicing._wrappers import is_vouched_for, vouch_for
from accel.patches.transformers import compact_guards


def known(self, x):
    return self.beneath(x)


def unknown(self, x):
    return 2 * self.beneath(x)


def wrapped(wrapper, beneath=None):
    layer = nn.Linear(2, 2)
    layer.beneath, layer.forward = beneath or layer.forward, MethodType(wrapper, layer)
    return layer


def vouch():
    return vouch_for({known.__code__: lambda method: method.__self__.beneath})


def verdicts(layer):
    return {is_bare_linear(layer), not is_hooked(layer), not compact_guards.is_hooked(layer)}


@pytest.fixture
def vouched():
    withdraw = vouch()
    yield
    withdraw()


def test_it_lasts_while_any_patch_vouches():
    layer = wrapped(known)
    assert verdicts(layer) == {False}
    first, second = vouch(), vouch()
    first()
    first()
    assert verdicts(layer) == {True}
    second()
    assert verdicts(layer) == {False}


def test_it_has_to_lead_to_the_instances_own_method(vouched):
    assert verdicts(wrapped(unknown)) == {False}
    assert verdicts(wrapped(known, beneath=nn.Linear(2, 2).forward)) == {False}
    layer = wrapped(known)
    layer.beneath = MethodType(unknown, layer)
    assert verdicts(layer) == {False}
    layer.beneath = None
    assert not is_vouched_for(layer, "forward")


def test_hooks_still_count(vouched):
    layer = wrapped(known)
    layer.register_forward_hook(lambda *_: None)
    assert verdicts(layer) == {False}
