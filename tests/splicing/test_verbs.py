"""The three verbs on a small module, alone and together."""

import contextlib
import inspect
import itertools
import linecache
import operator
import sys
import types

import pytest

import accel
from accel.plugin import Refusal, Unavailable, fingerprint, recognise, reroute, rewrite, splice
from helpers import fallbacks


class Base:
    def scale(self, x):
        return 10 * x


class Upstream(Base):
    __offset = 1

    def scale(self, x):
        x = super().scale(x)
        x = x + self.__offset
        return x

    def size(self, x):
        return abs(x)


@pytest.fixture
def module(monkeypatch):
    module = types.ModuleType("upstream")
    vars(module).update(Base=Base)
    source = inspect.getsource(Upstream)
    linecache.cache["<upstream>"] = (len(source), None, source.splitlines(keepends=True), "<upstream>")
    exec(compile(source, "<upstream>", "exec"), vars(module))
    monkeypatch.setitem(sys.modules, "upstream", module)
    return module


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_splices_share_a_method_and_are_undone_apart(module, order):
    def add(pattern, template):
        return rewrite(module, "Upstream.scale", pattern=pattern, template=template, helpers={})

    upstream, stock = module.Upstream(), module.Upstream.scale.__code__
    splices = [add("X = super().scale(X)", "X = X + 1; ..."), add("return X", "X = -X; ...")]
    assert upstream.scale(1) == -21
    splices[order[0]]()
    assert upstream.scale(1) == [-11, 21][order[0]]
    splices[order[1]]()
    assert module.Upstream.scale.__code__ is stock


def test_splices_keep_their_own_helpers_of_one_name(module):
    rewrite(
        module, "Upstream.scale", pattern="return X", template="X = change(X); ...", helpers={"change": operator.neg}
    )
    rewrite(module, "Upstream.size", template="x = change(x); ...", helpers={"change": lambda x: 2 * x})
    assert (module.Upstream().scale(1), module.Upstream().size(-3)) == (-11, 6)


def plus_one(callee, x):
    return callee(x) + 1


def times_ten(callee, x):
    return callee(x) * 10


def test_two_reroutes_of_one_call_are_both_in_force(module):
    first = reroute(module, "Upstream.size", {"abs": plus_one})
    reroute(module, "Upstream.size", {"abs": times_ten})
    assert module.Upstream().size(-3) == 40
    first()
    assert module.Upstream().size(-3) == 30


@pytest.mark.parametrize("fault", ["the second does not fit", "the first is replaced"])
def test_the_splices_of_a_patch_come_and_go_together(module, add_plugin, fault):
    def apply(module):
        rewrite(module, "Upstream.size", template="x = 2 * x; ...", helpers={})
        pattern = "return X" if fault == "the first is replaced" else "return -X"
        return rewrite(module, "Upstream.scale", pattern=pattern, template="X = -X; ...", helpers={})

    add_plugin(accel.Patch("both", "upstream", apply))
    accel.patch_all(only="both")
    if fault == "the first is replaced":
        assert (module.Upstream().size(3), module.Upstream().scale(1)) == (6, -11)
        module.Upstream.size = lambda self, x: abs(x)
    assert [p.state for p in accel.status().patches if p.name == "both"] == ["skipped"]
    accel.patch_all(only="both")
    assert (module.Upstream().size(3), module.Upstream().scale(1)) == (3, 11)


def test_the_order_in_which_they_land_does_not_matter(module):
    path, both = "Upstream.scale", "X = super().scale(X)\nX = X + self.__offset"
    helpers = {"around": contextlib.nullcontext, "neg": operator.neg, "half": lambda x: x / 2}
    changes = [
        lambda: rewrite(module, path, template="with around(): ...", helpers=helpers),
        lambda: rewrite(module, path, template="x = neg(x)\n...", helpers=helpers),
        lambda: rewrite(module, path, pattern=both, template="...\nX = half(X)", helpers=helpers),
        lambda: splice(module, path, pattern="X = X + self.__offset", fused="X = neg(X)", helpers=helpers),
        lambda: reroute(module, "Upstream.size", {"abs": plus_one}),
        lambda: reroute(module, "Upstream.size", {"abs": times_ten}),
    ]
    outcomes = set()
    for order in list(itertools.permutations(changes))[::7]:
        made = [change() for change in order]
        outcomes.add((module.Upstream().scale(1), module.Upstream().size(-3), frozenset(each.diff for each in made)))
        for undo in made:
            undo()
    assert [outcome[:2] for outcome in outcomes] == [(5, 40)]


@pytest.mark.parametrize("guarded_first", [True, False])
@pytest.mark.parametrize("other", ["X = X + self.__offset", "X = X + self.__offset\nreturn X"])
def test_a_splice_cannot_skip_anothers_statements(module, guarded_first, other):
    both = "X = super().scale(X)\nX = X + self.__offset"
    changes = [
        lambda: splice(module, "Upstream.scale", pattern=both, fused="X = 7", helpers={}),
        lambda: rewrite(module, "Upstream.scale", pattern=other, template="X = -X; ...", helpers={}),
    ]
    changes[not guarded_first]()
    with pytest.raises(Unavailable, match="statements that two patches try to replace"):
        changes[guarded_first]()
    assert module.Upstream().scale(1) == (7 if guarded_first else -9)


def test_optional_is_for_what_a_release_lacks(module):
    stock = module.Upstream.size.__code__
    splice(module, "Upstream.size", pattern="return -X", fused="return 0", helpers={}, optional=True)()
    rewrite(module, "Upstream.size", pattern="return -X", template="...", helpers={}, optional=True)()
    reroute(module, "Upstream.size", {"len": plus_one}, optional=True)()
    assert module.Upstream.size.__code__ is stock
    reroute(module, "Upstream.size", {"abs": plus_one}, optional=True)
    assert module.Upstream().size(-3) == 4
    with pytest.raises(Unavailable, match="calls none of len"):
        reroute(module, "Upstream.size", {"len": plus_one})


def test_a_splice_records_runs_and_refusals_under_its_patch(module, add_plugin):
    def why_not(x):
        return Refusal("dtype", "x", "is a float") if isinstance(x, float) else None

    def apply(module):
        splice(module, "Upstream.size", guard="x", refuses="why_not(x)", fused="return 7", helpers={"why_not": why_not})

    add_plugin(accel.Patch("seven", "upstream", apply))
    accel.patch_all(only="seven")
    assert (module.Upstream().size(0), fallbacks()) == (0, set()), "a guard that does not hold is no fallback"
    assert (module.Upstream().size(-2.0), fallbacks("seven")) == (2, {("dtype", "x")})
    assert accel.status().patches[0].has_run is False
    assert module.Upstream().size(-2) == 7
    assert accel.status().patches[0].has_run


def test_mistakes_are_named(module):
    with pytest.raises(ValueError, match=r"needs one `\.\.\.`"):
        rewrite(module, "Upstream.size", template="x = 1", helpers={})
    splice(module, "Upstream.size", refuses="'too wide'", fused="return 0", helpers={})
    with pytest.raises(TypeError, match="gave 'too wide', not None or a Refusal"):
        module.Upstream().size(1)


def test_nothing_is_bare_if_no_kind_is_given():
    assert not accel.plugin.is_bare(object())


def test_an_unknown_cause_is_named():
    with pytest.raises(ValueError, match=r"the cause 'hookd'\. Choose from hooked"):
        accel.plugin.note_refusal("mine", Refusal("hookd", "it", "is"))


def test_a_function_is_recognised_by_its_fingerprint(module):
    known = [fingerprint(module, "Upstream.size")]
    assert recognise(module, "Upstream.size", known) is module.Upstream.size
    with pytest.raises(Unavailable, match=fingerprint(module, "Upstream.scale")):
        recognise(module, "Upstream.scale", known)
