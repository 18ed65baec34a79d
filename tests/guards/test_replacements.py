"""The table of known replacements. tests/clients has the real libraries' entries at work."""

import sys

import family_models
import pytest
import torch
from transformers.models.qwen3 import modeling_qwen3

import accel
from accel._guards._code import SkippedCode
from accel._guards._modules import why_not_trusted
from accel._guards._replacements import know, replacements
from accel._guards._trust import POLICIES
from accel.plugin import Bypassed, Refusal, fingerprint, why_not_bare
from helpers import kernel_calls

HERE, STOCK = sys.modules[__name__], modeling_qwen3.__name__
NORM, MLP = modeling_qwen3.Qwen3RMSNorm, modeling_qwen3.Qwen3MLP


def unit(x, eps):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def their_norm(self, x):
    return self.weight * unit(x, self.variance_epsilon)


def wrap(inner):
    def wrapper(self, *args, **kwargs):
        return inner(self, *args, **kwargs)

    return wrapper


@pytest.fixture(autouse=True)
def _own_table(monkeypatch):
    monkeypatch.setattr(replacements, "by_place", replacements.by_place)
    yield
    sys.modules[SkippedCode.__module__]._in_place.cache_clear()


def know_the_norm(version=None, helper=None, under=POLICIES, **settings):
    versions, helpers = [version or fingerprint(HERE, "their_norm")], [helper or fingerprint(HERE, "unit")]
    places = [f"{STOCK}:Qwen3RMSNorm.forward"]
    know(f"{__name__}:their_norm", versions, stands_for=places, under=under, helpers=helpers, **settings)


@pytest.fixture(params=["class", "instance"])
def verdict(request, monkeypatch):
    """Gives the cause for which a norm that runs `their_norm` cannot be gone around."""
    stock, norm = Bypassed(NORM), NORM(4)
    if request.param == "class":
        monkeypatch.setattr(NORM, "forward", their_norm)
    else:
        norm.forward = their_norm.__get__(norm)
    return lambda: getattr(why_not_bare(norm, stock), "cause", None)


def test_it_counts_as_stock_once_it_is_known(verdict):
    assert verdict()
    know_the_norm()
    assert verdict() is None


@pytest.mark.parametrize("unknown", ["version", "helper"])
def test_another_version_is_refused(verdict, unknown):
    know_the_norm(**{unknown: "another"})
    assert verdict() == "replaced"


@pytest.mark.parametrize(("owner", "name"), [(torch, "rsqrt"), (HERE, "unit"), (torch.Tensor, "mean")])
def test_what_it_reaches_is_watched(verdict, monkeypatch, owner, name):
    know_the_norm()
    assert verdict() is None
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: None)
    assert verdict() == "replaced"


def test_its_condition_is_asked_at_each_call(verdict):
    answers = [Refusal("dtype", "the norm", "differs"), None]
    know_the_norm(refuses=lambda norm: answers.pop())
    assert [verdict(), verdict()] == [None, "dtype"]


def test_it_is_known_only_under_its_policies(monkeypatch):
    know_the_norm(under=["reshape"])
    monkeypatch.setattr(NORM, "forward", their_norm)
    assert why_not_trusted(NORM, "reshape") is None
    assert why_not_trusted(NORM, "replay").cause == why_not_bare(NORM(4), Bypassed(NORM)).cause == "replaced"


def test_it_is_known_only_in_its_place(monkeypatch):
    know_the_norm()
    monkeypatch.setattr(MLP, "forward", their_norm)
    assert why_not_trusted(MLP, "reshape").cause == "replaced"


def test_the_stock_functions_patch_is_absent_and_the_others_go_around_it(monkeypatch):
    know_the_norm()
    monkeypatch.setattr(NORM, "forward", their_norm)
    patches = accel.patch_all(only=["text_norm", "text_add_norm"], strict=True).patches
    assert [each.cause for each in patches if (each.name, each.module) == ("text_norm", STOCK)] == ["absent"]
    with kernel_calls("cpu") as calls:
        family_models.build("qwen3")(**family_models.batch("qwen3"))
    assert calls["add_rms_norm"] == 2
    accel.unpatch_all()
    assert NORM.forward is their_norm


def test_a_known_wrapper_is_seen_through_to_stock_code_alone(monkeypatch):
    name, places = f"{__name__}:wrap.<locals>.wrapper", [f"{STOCK}:Qwen3MLP.forward"]
    inside = lambda wrapper: wrapper.__closure__[0].cell_contents  # noqa: E731
    know(name, [fingerprint(HERE, "wrap")], stands_for=places, under=POLICIES, unwrap=inside)
    code = SkippedCode("transformers", (MLP, "forward"))
    monkeypatch.setattr(MLP, "forward", wrap(MLP.forward))
    assert code.why_not_stock() is None
    patches = accel.patch_all(only="text_mlp", strict=True).patches
    assert [each.state for each in patches if (each.name, each.module) == ("text_mlp", STOCK)] == ["applied"]
    monkeypatch.setattr(MLP, "forward", wrap(their_norm))
    assert code.why_not_stock().cause == "replaced"
