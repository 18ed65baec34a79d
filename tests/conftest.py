"""Tests that take `target` run on the CPU backend and on any GPU or NPU, or on the rig named by --rig."""

import gc
import os
import sys
from dataclasses import dataclass

import pytest
from hypothesis import HealthCheck, settings

gc.set_threshold(50_000)  # at Python's own, imports and patching keep setting off collections of the whole heap
settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
pytest.register_assert_rewrite("documented_runs", "helpers", "rollout")


@dataclass(frozen=True)
class Target:
    backend: str
    device: str

    @property
    def is_interpreted(self):
        return self == RIGS["triton"]


RIGS = {
    "cuda": Target("cuda", "cuda:0"),
    "triton": Target("cuda", "cpu"),
    "ascend": Target("npu", "npu:0"),
    "vllm": None,
    "vllm-ascend": None,
}


def pytest_addoption(parser):
    parser.addoption("--rig", choices=RIGS, help="the stand-in for absent hardware to test on")
    parser.addoption("--on-demand", action="store_true", help="also run the tests that are too slow for CI")
    parser.addoption("--cross", metavar="MODEL_TYPE", help="in tests/crossing, play every case of this model family")
    if parser.parse_known_args(sys.argv[1:]).rig == "cuda":  # now, before the other conftest files import PyTorch
        from rigs import cuda_device

        cuda_device.install()


def pytest_configure(config):
    config.addinivalue_line("markers", "rig(name): runs only with --rig=name, but those for cuda on a GPU too")
    config.addinivalue_line("markers", "cuda_ci: takes `target`, and CI runs it on the CUDA rig too")
    config.addinivalue_line("markers", "on_demand(rig=None): runs only with --on-demand, on every rig or that one")
    for variable in ("ACCEL_DISABLE", "ACCEL_OPTIONS", "ACCEL_SKIP", "ACCEL_VLLM", "RANK"):
        os.environ.pop(variable, None)
    if config.option.rig == "triton":
        import rigs.triton_interpreter

        # isort: split
        import rigs.cublas_epilogue  # noqa: F401
        from accel import Backend
        from accel._registry._discovery import registry
        from accel.backends import cuda

        on_a_gpu_only = ("varlen_attention", "prefix_attention")  # PyTorch's FlashAttention
        registry().backends = [Backend("cuda", "cpu", lambda: [k for k in cuda.kernels() if k.op not in on_a_gpu_only])]
    elif config.option.rig in ("ascend", "vllm-ascend"):
        from rigs import ascend_device, vllm_cpu

        os.environ.update(vllm_cpu.STAY_LOCAL)
        ascend_device.install()
    elif config.option.rig == "vllm":
        from rigs import vllm_cpu

        vllm_cpu.install()

    from accel.backends.cpu import build

    build.has_native_bf16 = lambda: False  # so that the CPU's `linear` and attention are tested on every processor
    build.has_fma = lambda: True


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        metafunc.parametrize("target", _targets(metafunc.config.option.rig), ids=lambda t: f"{t.backend}@{t.device}")


def _targets(rig):
    from accel._api._machine import devices

    if RIGS.get(rig):
        return [RIGS[rig]]
    # The last device of each kind, which is not the current one if there are several.
    return list({device.type: Target(device.type, str(device)) for device in devices()}.values())


def pytest_collection_modifyitems(config, items):
    has_gpu = not config.option.rig and any(target.backend == "cuda" for target in _targets(None))

    def belongs(item):
        slow_on = {marker.kwargs.get("rig") for marker in item.iter_markers("on_demand")}
        if slow_on & {None, config.option.rig} and not config.option.on_demand:
            return False
        if marker := item.get_closest_marker("rig"):
            return marker.args[0] == ("cuda" if has_gpu else config.option.rig)
        return not config.option.rig or (RIGS[config.option.rig] and "target" in item.fixturenames)

    for item in items:
        if marker := item.get_closest_marker("rig"):
            item.extra_keyword_matches.add(marker.args[0])  # so that `-k cuda` finds all that needs a GPU
    config.hook.pytest_deselected(items=[item for item in items if not belongs(item)])
    items[:] = filter(belongs, items)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("cache")
    if hasattr(pytestconfig, "cache"):  # binaries are keyed by their source, so workers and runs can share them
        (folder / "accel").symlink_to(pytestconfig.cache.mkdir("binaries"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder))
        yield


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """Hides from the collector the million objects that are older than a file's tests, at half a second a pass.

    A test that needs to see or free one of them, such as an upstream class, calls `gc.unfreeze()`.
    """
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _stock_afterwards():
    yield
    import accel
    from accel._support import _log

    accel.unpatch_all()
    _log._said.clear()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """Two new processes for each file, since a trainer may change classes for good."""
    from ranks.launcher import Ranks

    two = Ranks(2, tmp_path_factory.mktemp("ranks"))
    yield two
    two.stop()


@pytest.fixture
def driver():
    """The CUDA rig's, for a test that counts its calls or holds its streams back."""
    return sys.modules.get("rigs.cuda.driver") or pytest.skip("a real driver cannot be watched")


@pytest.fixture
def add_plugin():
    """Registers backends and patches through the hooks, for the length of a test."""
    from types import SimpleNamespace

    import accel
    from accel._dispatch import _select
    from accel._registry import _discovery as _registry

    found = _registry.registry()
    backends, patches, loaded = found.backends[:], found.patches[:], set(found.loaded)

    def add(*offers, name="test"):
        def hook(kind):
            return accel.hookimpl(lambda: [offer for offer in offers if isinstance(offer, kind)])

        plugin = SimpleNamespace(accel_backends=hook(accel.Backend), accel_patches=hook(accel.Patch))
        found.add_plugin(name, lambda: plugin)
        _select.switch_off(None)

    yield add
    accel.unpatch_all()
    added = {backend.name for backend in found.backends} - {backend.name for backend in backends}
    for key in [key for key in _select.candidates if key[2] in added]:
        del _select.candidates[key]
    for name in added - loaded:
        found.loaded.pop(name, None)
    found.backends, found.patches, found.broken_plugins = backends, patches, {}
