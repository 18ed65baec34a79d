import platform
import re
import subprocess
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from accel._accuracy import compare, maker
from accel._op import OPS
from accel.backends.cpu import build
from helpers import FUNCTIONS, finish, first_sample, kernel_calls, run_python, start_python

SWIGLU = """
    import accel, torch
    x = torch.linspace(-4, 4, 1000)
    assert torch.allclose(accel.ops.swiglu(x, x), torch.nn.functional.silu(x) * x, atol=1e-6)
    print(accel.status())
"""
RAN = re.compile(r"swiglu +on cpu +by cpu +active +1 calls")
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, and nothing remembered of the compiler or its output."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    forget()
    yield tmp_path / "cache/accel"
    forget()


def forget():
    build.compiler.cache_clear()
    build._library.cache_clear()


def doubled_gate():
    """Builds or loads the library afresh and runs it: silu(100) * 2."""
    forget()
    run, pack = build.function("swiglu", "forward", "3P5q", GATE=torch.float32, UP=torch.float32, OUT=torch.float32)
    gate, up, out = torch.tensor([100.0]), torch.tensor([2.0]), torch.zeros(1)
    run(pack(gate.data_ptr(), up.data_ptr(), out.data_ptr(), 1, 1, 1, 1, 1))
    return out.item()


def compiler_for(processor, folder):
    """A compiler on which `native` is that processor, as on another host of a cluster."""
    script = folder / "c++"
    script.write_text(f'#!/bin/sh\nexec c++ "$@" -march={processor}\n')
    script.chmod(0o755)
    return str(script)


@pytest.mark.parametrize("op", OPS.values(), ids=list(OPS))
def test_no_pytorch_operator_does_the_work(op):
    args, seen = first_sample(op, maker("cpu", torch.float32)), set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add(func.overloadpacket.__name__)
            return func(*args, **kwargs or {})

    with Watch():
        FUNCTIONS[op.name](*args)
    assert seen <= {"empty_strided", "promote_types"}


@pytest.mark.parametrize("threads", [1, 3])
def test_large_inputs_on_any_number_of_threads(threads):
    make, before = maker("cpu", torch.float32), torch.get_num_threads()
    cases = [
        ("rms_norm", (make(70001, 128), make(128), 1e-6)),  # a long sum for the weight, and huge pages
        ("rms_norm", (make(2, 100003), make(100003), 1e-6)),  # fewer rows than threads
        ("swiglu", (make(100003), make(100003))),
        ("rotary_qk", (make(2, 8, 101, 72), make(2, 2, 101, 72), make(101, 72), make(101, 72), False)),
    ]
    torch.set_num_threads(threads)
    try:
        with kernel_calls("cpu") as calls:
            for name, args in cases:
                compare(OPS[name], FUNCTIONS[name], args, backward=True)
    finally:
        torch.set_num_threads(before)
    assert calls.total() == len(cases)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_silu_of_every_half_precision_value(dtype):
    gate = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    ours, stock = FUNCTIONS["swiglu"](gate, torch.ones_like(gate)), torch.nn.functional.silu(gate)
    torch.testing.assert_close(
        ours,
        stock,
        rtol=torch.finfo(dtype).eps,
        atol=1e-35 if dtype == torch.bfloat16 else 1e-7,
        equal_nan=True,
    )


@on_x86
@pytest.mark.parametrize("processor", ["x86-64", "haswell", "skylake-avx512"])
def test_other_instruction_sets(processor, tmp_path):
    needs = {"x86-64": "sse2", "haswell": "avx2", "skylake-avx512": "avx512vl"}[processor]
    if not Path("/proc/cpuinfo").exists() or needs not in Path("/proc/cpuinfo").read_text():
        pytest.skip(f"this processor has no {needs}")
    code = """
        import accel, torch
        from accel._accuracy import compare, maker
        from accel._op import FLOATS, OPS
        for name in accel.ops.__all__:
            for dtype in FLOATS:
                for label, args in OPS[name].samples(maker("cpu", dtype)).items():
                    if not label.startswith("fp32"):
                        compare(OPS[name], getattr(accel.ops, name), args, backward=True)
        assert not accel.status().fallbacks, accel.status()
    """
    run_python(code, CXX=compiler_for(processor, tmp_path))


@on_x86
def test_processors_that_share_a_home_do_not_share_binaries(cache, tmp_path, monkeypatch):
    for processor in ("x86-64", "haswell"):
        monkeypatch.setenv("CXX", compiler_for(processor, tmp_path))
        forget()
        build._library("swiglu", GATE=torch.float32, UP=torch.float32, OUT=torch.float32)
    listings = [subprocess.check_output(["objdump", "-d", entry], text=True) for entry in cache.iterdir()]
    assert sorted("vdivps" in text and "%ymm" in text for text in listings) == [False, True]


def test_a_warm_cache_builds_nothing(cache, monkeypatch):
    doubled_gate()
    commands, run = [], build._run
    monkeypatch.setattr(build, "_run", lambda command: commands.append(command) or run(command))
    assert doubled_gate() == 200
    assert not any("-shared" in command for command in commands)


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:999] + b"x" * 64 + b[1063:]]
)
def test_a_damaged_entry_is_built_again(cache, damage):
    doubled_gate()
    (entry,) = cache.iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole))
    assert doubled_gate() == 200
    assert entry.read_bytes() == whole


def test_a_read_only_cache_is_done_without(cache, monkeypatch):
    cache.mkdir(parents=True, mode=0o500)
    if Path("/proc/self").exists():  # root ignores permissions, but cannot write here
        monkeypatch.setenv("XDG_CACHE_HOME", "/proc/self")
    assert doubled_gate() == 200
    assert not list(cache.iterdir())


def test_eight_ranks_start_at_once(cache):
    ranks = [start_python(SWIGLU, RANK=rank) for rank in range(8)]
    assert all(RAN.search(finish(rank)[0]) for rank in ranks)
    assert [entry.suffix for entry in cache.iterdir()] == [".bin"]


@pytest.mark.parametrize(
    ("environment", "reason"),
    [({"PATH": "", "CXX": ""}, "there is no C++ compiler"), ({"CXX": "false"}, "false failed with status 1")],
)
def test_without_a_working_compiler_the_reference_runs(environment, reason):
    out, err = run_python(SWIGLU, **environment)
    assert re.search(rf"cpu +unavailable +{re.escape(reason)}", out)
    assert err.count(reason) == 1
