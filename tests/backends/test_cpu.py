import contextlib
import platform
import re
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import accel
from accel._dispatch._accuracy import compare, maker
from accel._registry._op import FLOATS, OPS
from accel.backends import cpu
from accel.backends.cpu import build
from accel.backends.cpu.launch import Launcher
from accel.ops._linear.matmul import is_few_fp32_rows, is_slow
from helpers import (
    FUNCTIONS,
    assert_close,
    fallbacks,
    finish,
    first_sample,
    kernel_calls,
    on_demand,
    refusals,
    run_python,
    start_python,
)

SWIGLU = """
    import accel, torch
    x = torch.linspace(-4, 4, 1000)
    assert torch.allclose(accel.ops.swiglu(x, x), torch.nn.functional.silu(x) * x, atol=1e-6)
    print(accel.status().details())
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
    build.library.cache_clear()


@contextlib.contextmanager
def on_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def doubled_gate():
    """Builds or loads the library afresh and runs it: silu(100) * 2."""
    forget()
    macros = dict.fromkeys(["GATE", "UP", "OUT"], torch.float32)
    launcher, out = Launcher("swiglu", "forward", macros, rows=1, width=1, gate_stride=1, up_stride=1), torch.zeros(1)
    launcher.launch(gate=torch.tensor([100.0]), up=torch.tensor([2.0]), out=out)
    return out.item()


def compiler_for(processor, folder):
    """A compiler on which `native` is that processor, as on another host of a cluster."""
    script = folder / "c++"
    script.write_text(f'#!/bin/sh\nexec c++ "$@" -march={processor}\n')
    script.chmod(0o755)
    return str(script)


@pytest.mark.parametrize(
    "name",
    [
        "rms_norm",
        "add_rms_norm",
        "add_layer_norm",
        "swiglu",
        "rotary_mul",
        "rotary_qk",
        "norm_rotary_qk",
        "linear",
        "decode_attention",
    ],
)
def test_no_pytorch_operator_does_the_work(name):
    op = OPS[name]
    args, seen = first_sample(op, maker("cpu", torch.float32)), set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.update([] if func.is_view else [func.overloadpacket.__name__])
            return func(*args, **kwargs or {})

    with Watch():
        FUNCTIONS[op.name](*args)
    assert seen <= {"empty_strided", "new_empty", "promote_types"}


@pytest.mark.parametrize("threads", [on_demand(1), 3])
def test_large_inputs_on_any_number_of_threads(threads):
    make = maker("cpu", torch.float32)
    cases = [
        ("rms_norm", (make(70001, 128), make(128), 1e-6)),  # a long sum for the weight, and huge pages
        ("rms_norm", (make(2, 100003), make(100003), 1e-6)),  # fewer rows than threads
        ("swiglu", (make(100003), make(100003))),
        ("rotary_qk", (make(2, 8, 101, 72), make(2, 2, 101, 72), make(101, 72), make(101, 72), False)),
        ("add_layer_norm", (make(2001, 72), make(2001, 72), make(72), make(72), 1e-6)),
        ("norm_rotary_qk", (make(401, 8, 72), make(401, 2, 72), make(72), make(72), *make(2, 401, 72), 1e-6)),
        ("linear", (make(301, 530), make(277, 530), make(277))),
        ("linear", (make(2, 530), make(1001, 530), None)),
    ]
    with on_threads(threads), kernel_calls("cpu") as calls:
        for name, args in cases:
            compare(OPS[name], FUNCTIONS[name], args, backward=True)
    assert calls.total() == len(cases)


def decoding(starts, position, capacity, *, kv_heads=2, group=3, head_dim=40, dtype=torch.float32):
    """The arguments of `decode_attention`, by name."""
    make = maker("cpu", dtype)
    rows, starts, places = len(starts), torch.tensor(starts), torch.arange(capacity)
    return {
        "q": make(rows, kv_heads * group, head_dim),
        "k": make(rows, kv_heads, head_dim),
        "v": make(rows, kv_heads, head_dim),
        "key_cache": make(rows, kv_heads, capacity, head_dim),
        "value_cache": make(rows, kv_heads, capacity, head_dim),
        "key_padding_mask": (places < starts[:, None]) | (places > position),
        "starts": starts,
        "position": torch.tensor([position]),
        "scale": head_dim**-0.5,
    }


def decode(args):
    with kernel_calls("cpu") as calls:
        out = FUNCTIONS["decode_attention"](*args.values())
    assert calls == {"decode_attention": 1}
    return out


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, on_demand(torch.float16)], ids=str)
@settings(max_examples=20, derandomize=True, deadline=None)
@given(data=st.data())
def test_decode_attention_of_any_size_and_mask(dtype, data):
    def draw(low, high):
        return data.draw(st.integers(low, high))

    position = data.draw(st.sampled_from([0, 255, 256, 512]) | st.integers(0, 800))
    starts = [draw(0, position) for _ in range(draw(1, 3))]
    sizes = {"kv_heads": draw(1, 3), "group": draw(1, 9), "head_dim": draw(16, 130)}
    args = decoding(starts, position, position + draw(1, 70), dtype=dtype, **sizes)
    for mask, start in zip(args["key_padding_mask"], starts, strict=True):
        mask[draw(0, position) :: draw(1, 5)] = True  # which can hide whole splits, and the new token
        mask[draw(start, position)] = False
    with on_threads(draw(1, 3)), kernel_calls("cpu") as calls:
        compare(OPS["decode_attention"], FUNCTIONS["decode_attention"], tuple(args.values()), backward=False)
    assert calls == {"decode_attention": 1}


@pytest.mark.parametrize("wide", [("k", "key_cache"), on_demand(("k", "key_cache", "v", "value_cache"))], ids=str)
def test_a_wider_cache_is_written_whole_and_read_in_the_dtype_of_q(wide):
    exact, narrow = decoding([0, 70], 300, 320), decoding([0, 70], 300, 320, dtype=torch.bfloat16)
    mixed = narrow | {name: exact[name] for name in wide}
    assert torch.equal(decode(mixed), decode(narrow))
    assert torch.equal(mixed["key_cache"][:, :, 300], exact["k"])


def test_a_decoded_row_depends_neither_on_the_threads_nor_on_its_batch():
    args = decoding([300, 0, 999], 1500, 1536)
    alone = {name: arg if name in ("position", "scale") else arg[:1] for name, arg in args.items()}
    with on_threads(1):
        expected = decode(args)
    with on_threads(5):
        assert torch.equal(decode(args), expected)
        assert torch.equal(decode(alone), expected[:1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, on_demand(torch.float16)], ids=str)
@pytest.mark.parametrize("skip", ["attention", on_demand(())], ids=["by SDPA", "by the CPU's attention"])
def test_decode_attention_rounds_as_a_full_forward_does(dtype, skip):
    """So that a sampler and its trainer agree. With its weights rounded otherwise, a tenth or more would differ."""
    accel.patch_all(skip=skip)
    args = decoding([0, 70, 600], 1200, 1280, head_dim=64, dtype=dtype)
    out, visible = decode(args), ~args["key_padding_mask"][:, None, None]
    queries = args["q"][:, :, None].repeat(1, 1, 4, 1)
    full = FUNCTIONS["attention"](queries, args["key_cache"], args["value_cache"], visible, args["scale"], False)
    assert (out != full[:, :, -1]).float().mean() < (0.02 if dtype == torch.bfloat16 else 0.1)


def test_decode_attention_keeps_a_nan_among_rounded_weights():
    accel.patch_all(skip="attention")
    args = decoding([0, 0], 600, 640, dtype=torch.bfloat16) | {"scale": 50.0}
    args["key_cache"][1, 0, 300, 0] = torch.nan
    out = decode(args)
    assert out[1, :3].isnan().all()
    assert_close(out[0], OPS["decode_attention"].reference(**args)[0], 1e-2)


def test_decode_attention_reads_no_hidden_key():
    args = decoding([0, 270], 600, 640)
    args["key_padding_mask"][:, 400:403] = True
    expected = decode(args)
    for cache in ("key_cache", "value_cache"):
        args[cache].masked_fill_(args["key_padding_mask"][:, None, :, None], torch.nan)
    assert torch.equal(decode(args), expected)


def test_decode_attention_with_far_apart_scores_a_nan_and_no_visible_key():
    args = decoding([0, 0, 0], 600, 640) | {"scale": 50.0}
    args["key_cache"][1, 0, 300, 0] = torch.nan
    args["key_padding_mask"][2] = True
    out = decode(args)
    assert out[1, :3].isnan().all()
    assert not out[2].any()
    torch.testing.assert_close(out[0], OPS["decode_attention"].reference(**args)[0], atol=1e-3, rtol=0)


@pytest.mark.parametrize("position", [-1, 64, 2**62])
def test_a_position_outside_the_cache_raises_and_writes_nothing(position):
    args = decoding([0, 3], position, 64)
    before = args["key_cache"].clone(), args["value_cache"].clone()
    with pytest.raises(IndexError, match="CPU kernel"):
        decode(args)
    torch.testing.assert_close((args["key_cache"], args["value_cache"]), before, atol=0, rtol=0)


def test_a_start_outside_the_cache_leaves_it_to_the_mask():
    args = decoding([0, 5, 9, 2], 40, 64) | {"starts": torch.tensor([-1, -(2**63), 41, 2**63 - 1])}
    torch.testing.assert_close(decode(args), OPS["decode_attention"].reference(**args))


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


def has_flag(flag):
    return Path("/proc/cpuinfo").exists() and flag in Path("/proc/cpuinfo").read_text()


@on_x86
@pytest.mark.on_demand
@pytest.mark.parametrize("processor", ["x86-64", "haswell", "skylake-avx512"])
def test_other_instruction_sets(processor, tmp_path):
    needs = {"x86-64": "sse2", "haswell": "avx2", "skylake-avx512": "avx512vl"}[processor]
    if not has_flag(needs):
        pytest.skip(f"this processor has no {needs}")
    code = """
        from accel._cli.check import FLOATS, OPS, _check_kernel, candidates_for, torch
        kernels = [kernel for op in OPS.values() for kernel in candidates_for(op, torch.device("cpu"))]
        rows = [_check_kernel(kernel.label, kernel, dtype) for kernel in kernels for dtype in FLOATS]
        assert {verdict for verdict, *_ in rows} == {"ok", "skipped"}, [row for row in rows if row[0] != "ok"]
    """
    run_python(code, CXX=compiler_for(processor, tmp_path))


@pytest.mark.parametrize("native", [False, True])
def test_linear_and_attention_fall_back_for_bf16_instructions(monkeypatch, native):
    monkeypatch.setattr(build, "has_native_bf16", lambda: native)
    (backend,) = cpu.accel_backends()
    for_slow_bf16 = {"linear", "attention", "varlen_attention", "prefix_attention"}
    for_training = {kernel.op for kernel in backend.load() if kernel.backward or kernel.composite}
    assert for_slow_bf16 & for_training == (set() if native else for_slow_bf16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_linear_of_each_small_number_of_rows(dtype):
    make = maker("cpu", dtype)
    with kernel_calls("cpu") as calls:
        for rows in range(1, 19):
            compare(
                OPS["linear"], FUNCTIONS["linear"], (make(rows, 1, 1100), make(203, 1100), make(203)), backward=False
            )
        compare(OPS["linear"], FUNCTIONS["linear"], (make(2, 25600), make(70, 25600), None), backward=False)
    assert calls == {"linear": 19}


@pytest.mark.parametrize("native", [False, True])
def test_models_call_linear_in_fp32_only_to_decode(monkeypatch, add_plugin, native):
    modeling = pytest.importorskip("transformers.models.qwen3.modeling_qwen3")
    with monkeypatch.context() as patch:
        patch.setattr(build, "has_native_bf16", lambda: native)
        kernels = cpu.accel_backends()[0].load()
    add_plugin(accel.Backend("reloaded", "cpu", lambda: kernels))
    wide, narrow = (
        modeling.Qwen3MLP(modeling.Qwen3Config(hidden_size=1024, intermediate_size=size)).eval() for size in (1024, 32)
    )
    x = maker("cpu", torch.float32)(65, 1, 1024)
    stock = wide(x[:64])
    accel.patch_all(only="linear", skip="cpu", strict=True)

    def calls_in(mlp, x, grad=False):
        with kernel_calls("reloaded") as calls, torch.set_grad_enabled(grad):
            mlp(x)
        return calls["linear"]

    with torch.no_grad():
        assert_close(wide(x[:64]), stock)
    assert calls_in(wide, x[:1]) == calls_in(wide, x[:16]) == 3
    assert calls_in(wide, x[:17]) == calls_in(wide, x[:64]) == (0 if native else 3)
    assert calls_in(wide, x) == calls_in(narrow, x[:2]) == calls_in(wide, x[:2], grad=True) == 0
    wide.up_proj.register_forward_hook(lambda *_: None)
    assert calls_in(wide, x[:2]) == 2
    assert calls_in(wide.train(), x[:2]) == 0, "as in the forward of a reentrant checkpoint"
    assert is_slow(x.bfloat16()) != native
    assert calls_in(narrow.bfloat16(), x[:2].bfloat16(), grad=True) == (0 if native else 3)
    assert not [subject for _, subject in fallbacks("linear") if "reloaded" in subject]


@torch.no_grad()
@pytest.mark.parametrize(("width", "most_rows"), [(16, 0), (64, 16), (128, 32), (576, 64)])
def test_a_narrow_input_takes_linear_on_fewer_rows(width, most_rows):
    weight = torch.empty(4096, width)
    assert [n for n in range(1, 70) if is_few_fp32_rows(torch.empty(n, width), weight)] == [*range(1, most_rows + 1)]


def test_linear_leaves_fp32_to_pytorch_without_fused_multiply_add(monkeypatch):
    monkeypatch.setattr(build, "has_fma", lambda: False)
    refused = [refusals(OPS["linear"], "cpu", first_sample(OPS["linear"], maker("cpu", dtype))) for dtype in FLOATS]
    assert [dtype for dtype, reasons in zip(FLOATS, refused, strict=True) if reasons] == [torch.float32]


@pytest.mark.skipif(not has_flag("avx512_bf16"), reason="needs bf16 instructions to turn off")
@pytest.mark.parametrize(
    ("setting", "native", "avx512"),
    [
        on_demand({}, True, True),
        ({"ATEN_CPU_CAPABILITY": "avx2"}, False, False),
        on_demand({"ATEN_CPU_CAPABILITY": "default"}, False, False),
        on_demand({"ONEDNN_MAX_CPU_ISA": "AVX2"}, False, True),
        on_demand({"ONEDNN_MAX_CPU_ISA": "avx512_core"}, False, True),
    ],
    ids=str,
)
def test_the_instructions_follow_pytorchs_settings(setting, native, avx512):
    code = """
        import accel, torch
        from accel._dispatch._accuracy import compare, maker
        from accel._dispatch._route import functions
        from accel._registry._op import OPS
        from accel.backends.cpu import build

        args = OPS["linear"].samples(maker("cpu", torch.bfloat16))["odd sizes"]
        compare(OPS["linear"], functions["linear"], args, backward=True)
        print(not any(kernel.calls for kernel in accel.status().kernels), b"__AVX512F__" in build.compiler()[1])
    """
    assert run_python(code, **setting)[0] == f"{native} {avx512}\n"


@on_x86
def test_processors_that_share_a_home_do_not_share_binaries(cache, tmp_path, monkeypatch):
    for processor in ("x86-64", "haswell"):
        monkeypatch.setenv("CXX", compiler_for(processor, tmp_path))
        forget()
        build.library("swiglu", GATE=torch.float32, UP=torch.float32, OUT=torch.float32)
    listings = [subprocess.check_output(["objdump", "-d", entry], text=True) for entry in cache.iterdir()]
    assert sorted("vdivps" in text and "%ymm" in text for text in listings) == [False, True]


def test_a_warm_cache_builds_nothing_but_a_damaged_entry(cache, monkeypatch):
    doubled_gate()
    (entry,) = cache.iterdir()
    whole, commands, run = entry.read_bytes(), [], build._run
    monkeypatch.setattr(build, "_run", lambda command: commands.append(command) or run(command))
    for builds, content in enumerate([whole, b"", whole[: len(whole) // 2], whole[:999] + b"x" * 64 + whole[1063:]]):
        entry.write_bytes(content)
        assert doubled_gate() == 200
        assert (entry.read_bytes(), sum("-shared" in command for command in commands)) == (whole, builds)


def test_an_upgrade_under_a_running_process_does_not_reach_its_kernels(cache, tmp_path, monkeypatch):
    installed = shutil.copytree(Path(build.__file__).parent, tmp_path / "installed")
    monkeypatch.setattr(build, "library", runpy.run_path(str(installed / "build.py"))["library"])
    for file in [*installed.glob("*.cpp"), *installed.glob("*.h")]:
        file.write_text("#error the next release")
    assert doubled_gate() == 200


def test_a_read_only_cache_is_done_without(cache, monkeypatch):
    cache.mkdir(parents=True, mode=0o500)
    if Path("/proc/self").exists():  # root ignores permissions, but cannot write here
        monkeypatch.setenv("XDG_CACHE_HOME", "/proc/self")
    assert doubled_gate() == 200
    assert not list(cache.iterdir())


@pytest.mark.parametrize("count", [2, on_demand(8)])
def test_ranks_start_at_once(cache, count):
    ranks = [start_python(SWIGLU, RANK=rank) for rank in range(count)]
    assert all(RAN.search(finish(rank)[0]) for rank in ranks)
    assert [entry.suffix for entry in cache.iterdir()] == [".bin"]


@pytest.mark.parametrize(
    ("environment", "reason"),
    [({"PATH": "", "CXX": ""}, "there is no C++ compiler"), on_demand({"CXX": "false"}, "false failed with status 1")],
)
def test_without_a_working_compiler_the_reference_runs(environment, reason):
    out, err = run_python(SWIGLU, **environment)
    assert re.search(rf"cpu +unavailable +{re.escape(reason)}", out)
    assert err.count(reason) == 1
