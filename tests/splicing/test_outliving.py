"""What a patch confirms of a long function, its probe, and what the user is told when a release does not fit."""

import importlib
import linecache
import sys
import types

import pytest
import torch
import torch.distributed as dist

import accel
from accel._internal import Probe, require_confined, require_no_effects, require_statements
from accel._registry._discovery import registry
from accel.plugin import Patch, Refusal, Unavailable, splice
from helpers import fallbacks

SOURCE = """
import torch

def scaled(x, factor):
    return x * factor

class Trainer:
    def step(self, x, factor):
        raw = x + 1
        y = scaled(x=raw, factor=factor)
        return y
"""


@pytest.fixture
def release(monkeypatch, tmp_path):
    """Imports an edited copy of `SOURCE` as the package `trainer`."""

    def load(old="", new="", version="2.0"):
        assert old in SOURCE
        module, file = types.ModuleType("trainer"), tmp_path / "trainer.py"
        file.write_text(SOURCE.replace(old, new) if old else SOURCE)
        linecache.checkcache(str(file))
        vars(module).update(__version__=version, __file__=str(file))
        exec(compile(file.read_text(), str(file), "exec"), vars(module))
        monkeypatch.setitem(sys.modules, "trainer", module)
        return module

    return load


@pytest.fixture
def declare(monkeypatch):
    def with_patch(apply):
        patch = Patch("scaling", "trainer", apply, tested_with="trainer==1.10", without="steps are slower")
        monkeypatch.setattr(registry(), "patches", [patch, *registry().patches])
        accel.patch_all(only=["scaling"])
        return next(each for each in accel.status().patches if each.name == "scaling")

    return with_patch


@pytest.fixture
def fuse():
    """The patch. It lists the calls that it serves, and the variants that it probes."""

    def apply(module):
        def both(draws, factor):
            apply.probed.append(factor)
            x = draws.floats(5)
            return {"y": x * factor}, {"y": module.scaled(x, factor)}

        require_confined(module, "Trainer.step", "raw", "scaled(x=raw, factor=factor)")
        splice(
            module,
            "Trainer.step",
            pattern="raw = x + 1; y = scaled(x=raw, factor=factor)",
            refuses="probe.why_not(x.device, factor, factor)",
            fused="y = fused(x, factor)",
            helpers={"probe": Probe("scaled", both), "fused": lambda x, n: apply.served.append(n) or (x + 1) * n},
        )

    apply.served, apply.probed = [], []
    return apply


def names_the_releases(text):
    return all(part in text for part in ("trainer 2.0", "1.10", "steps are slower"))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("return y", "print(y.shape); return y"),
        ("x=raw, factor=factor", "factor=factor, x=raw"),
        ("y = scaled", "y: torch.Tensor = scaled"),
        ("x * factor", "torch.mul(factor, x)"),
    ],
)
def test_an_edit_that_keeps_the_meaning_keeps_the_patch(release, declare, fuse, caplog, old, new):
    module = release(old, new)
    declare(fuse)
    for factor in (2, 2, 3):
        assert module.Trainer().step(torch.ones(()), factor) == 2 * factor
    assert (fuse.served, fuse.probed, caplog.messages) == ([2, 2, 3], [2, 3], [])


@pytest.mark.parametrize("new", ["return y + raw", "raw += 1; return y", "del raw; return y"])
def test_a_new_use_of_a_skipped_variable_is_refused(release, declare, fuse, caplog, new):
    release("return y", new)
    found = declare(fuse)
    assert (found.state, found.cause) == ("skipped", "replaced")
    assert [names_the_releases(text) for text in (found.reason, *caplog.messages)] == [True, True]


@pytest.mark.parametrize(
    "new", ["x * factor + 0.1", "x.detach() * factor", "(x * factor).double()", "x * factor if x.dim() == 0 else 1 / 0"]
)
def test_another_result_falls_back_with_one_warning(release, declare, fuse, caplog, new):
    module, x = release("x * factor", new), torch.ones(())
    stock = module.Trainer().step(x, 2)
    declare(fuse)
    assert [module.Trainer().step(x, 2) for _ in range(2)] == [stock] * 2
    assert (fuse.served, fuse.probed, fallbacks("scaling")) == ([], [2], {("replaced", "scaled")})
    assert [names_the_releases(text) for text in (accel.status().fallbacks[0].reason, *caplog.messages)] == [True, True]


def test_a_probe_neither_feels_nor_disturbs_its_caller(release, declare, fuse):
    module, state, saved = release(), torch.get_rng_state(), []
    declare(fuse)
    with torch.inference_mode(), torch.autocast("cpu"), torch.autograd.graph.saved_tensors_hooks(saved.append, id):
        module.Trainer().step(torch.ones(()), 2)
    assert (fuse.served, saved) == ([2], [])
    assert torch.equal(torch.get_rng_state(), state)


def test_a_probe_is_stopped_before_it_draws():
    state = torch.get_rng_state()
    probe = Probe("noisy", lambda draws: ({"y": torch.zeros(3)}, {"y": 0 * torch.rand(3)}))
    assert probe.why_not(torch.device("cpu"), ())[:2] == ("replaced", "noisy")
    assert torch.equal(torch.get_rng_state(), state)


def test_a_probe_is_stopped_before_it_reaches_other_ranks():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        dist.all_reduce(torch.ones(1))
        probe = Probe("summed", lambda draws: dist.all_reduce(torch.ones(1)) or ({}, {}))
        assert probe.why_not(torch.device("cpu"), ())[:2] == ("replaced", "summed")
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(("version", "cause"), [("1.9", "absent"), ("1.10", "absent"), ("1.11.dev0", "replaced")])
def test_what_a_newer_release_lacks_is_a_loss(release, declare, caplog, version, cause):
    def apply(module):
        raise Unavailable(Refusal("absent", "this release", "has no head"))

    release(version=version)
    assert declare(apply).cause == cause
    assert len(caplog.messages) == (cause == "replaced")


@pytest.mark.parametrize(("version", "cause"), [("1.9", "absent"), ("2.0", "replaced")])
@pytest.mark.parametrize("is_imported_first", [True, False])
def test_a_module_that_has_moved_is_not_waited_for(tmp_path, monkeypatch, caplog, version, cause, is_imported_first):
    name = tmp_path.name  # a hook fires once for a name
    (tmp_path / name).mkdir()
    (tmp_path / name / "__init__.py").write_text(f"__version__ = {version!r}")
    (tmp_path / name / "kept.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    patches = [Patch(part, f"{name}.{part}", print, tested_with=f"{name}==1.10") for part in ("kept", "moved")]
    monkeypatch.setattr(registry(), "patches", [*patches, *registry().patches])
    if is_imported_first:
        importlib.import_module(name)
    accel.patch_all(only=["kept", "moved"])
    importlib.import_module(name)
    assert [(each.state, each.cause) for each in accel.status().patches[:2]] == [("pending", None), ("skipped", cause)]
    assert len(caplog.messages) == (cause == "replaced")


def test_required_statements_and_expressions(release):
    module = release()
    require_statements(module, "Trainer.step", "x + 1", ["return x", "return Y"])
    with pytest.raises(Unavailable):
        require_statements(module, "Trainer.step", "x + 1", "return -Y")


@pytest.mark.parametrize("effect", ["self.last = y", "self.logs['y'] += y", "self.logs['y'].append(y)"])
def test_a_method_with_an_effect_is_refused(release, effect):
    require_no_effects(release("return y", "print(self.name); return self.scale(y)"), "Trainer.step")
    with pytest.raises(Unavailable):
        require_no_effects(release("return y", f"{effect}; return y"), "Trainer.step")
