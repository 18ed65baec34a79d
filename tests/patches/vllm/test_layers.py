"""vLLM's layers without an engine: who serves them, and what an unfamiliar vLLM gets."""

import copy
import importlib
import importlib.metadata
import importlib.util
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

import accel
from accel._api import _vllm
from accel._dispatch import _compile
from accel._dispatch._accuracy import Error, relative_error
from accel._models import tiny_model
from accel._registry._op import OPS
from helpers import assert_close, fallbacks, kernel_calls

pytestmark = pytest.mark.rig("vllm")
LAYERS = "vllm.model_executor.layers"
MROPE, COMMON = f"{LAYERS}.rotary_embedding.mrope", f"{LAYERS}.rotary_embedding.common"


@pytest.fixture(autouse=True)
def config():
    from vllm.config import CompilationConfig, VllmConfig, set_current_vllm_config

    config = VllmConfig(compilation_config=CompilationConfig(mode=0, custom_ops=["all"]))
    with set_current_vllm_config(config), torch.inference_mode():
        yield config


def layer_class(module, name):
    return getattr(importlib.import_module(module), name)


def mrope(dtype=torch.float32, *, width=128, halves=True, interleaved=True):
    sections = [width // 2 - 40, 20, 20]
    return layer_class(MROPE, "MRotaryEmbedding")(128, width, 64, 100.0, halves, dtype, sections, interleaved)


def calls(dtype=torch.float32):
    """By op: a layer and its arguments."""
    torch.manual_seed(0)
    norm, qkv = layer_class(f"{LAYERS}.layernorm", "RMSNorm")(128, dtype=dtype), torch.randn(9, 1024).to(dtype)
    norm.weight.copy_(torch.randn(128))
    q, k, v = qkv.split([512, 256, 256], -1)
    return [
        ("rms_norm", norm, (q.view(9, 4, 128),)),
        ("add_rms_norm", norm, v.chunk(2, -1)),
        ("swiglu", layer_class(f"{LAYERS}.activation", "SiluAndMul")(), (qkv,)),
        ("rotary_qk", mrope(dtype), (torch.randint(99, (3, 9)), q, k)),
        ("rotary_qk", mrope(dtype), (torch.randint(99, (9,)), q, k)),
        ("rotary_qk", mrope(dtype, interleaved=False), (torch.randint(99, (3, 9)), q, k)),
        ("rotary_mul", layer_class(COMMON, "ApplyRotaryEmb")(), (q.view(1, 9, 4, 128), *v[:, :128].sin().chunk(2, -1))),
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_plain_pytorch_gives_way_to_the_ops(dtype):
    def flat(result):
        return torch.cat([t.flatten() for t in (result if isinstance(result, tuple) else [result])])

    for op, layer, args in calls(dtype):
        accel.unpatch_all()
        stock = flat(layer(*args))
        accel.patch_all(strict=True)
        with kernel_calls("cpu") as served:
            ours = flat(layer(*args))
        assert (served, ours.dtype) == ({op: 1}, dtype)
        if dtype == torch.float32:
            assert_close(ours, stock)
        else:
            accel.unpatch_all()
            truth = flat(copy.deepcopy(layer).float()(*(t.float() if t.is_floating_point() else t for t in args)))
            Error(op, relative_error(ours, truth), relative_error(stock, truth)).require_no_worse()


@pytest.mark.parametrize("options", [{"width": 96}, {"halves": False}])
def test_other_rotations_get_stocks_answer(options):
    layer, args = mrope(**options), (torch.randint(99, (3, 9)), torch.randn(9, 512), torch.randn(9, 256))
    stock = layer(*args)
    accel.patch_all(strict=True)
    assert_close(layer(*args), stock)


@pytest.mark.parametrize("mode", ["auto", "force"])
def test_a_vendors_kernel_is_displaced_only_by_force(monkeypatch, add_plugin, mode):
    def forward_cuda(self, *args):
        return "the vendor's"

    from vllm.model_executor.custom_op import CustomOp

    monkeypatch.setattr(CustomOp, "dispatch_forward", lambda self, **_: forward_cuda.__get__(self))
    monkeypatch.setattr("vllm.platforms.current_platform.is_cpu", lambda: False)  # where 0.23 overrides that choice
    monkeypatch.setenv("ACCEL_VLLM", mode)
    add_plugin(accel.Backend("mine", "cpu", lambda: [accel.Kernel("swiglu", OPS["swiglu"].reference)]))
    accel.patch_all(strict=True)
    for op, layer, args in calls():
        with kernel_calls("mine" if op == "swiglu" else "cpu") as served:
            result = layer(*args)
        assert (served, isinstance(result, str)) == (({op: 1}, False) if mode == "force" else ({}, True))
        vendor = f"{__name__.partition('.')[0]}'s {forward_cuda.__qualname__}"
        assert fallbacks(type(layer).__name__) == ({("no gain", vendor)} if mode == "auto" else set())
    _, (_, norm, (x, residual)), _, (_, rotary, (positions, q, _)), *_ = calls()
    assert norm(x[:4], residual) == rotary(positions, q, None) == "the vendor's"
    accel.patch_all(skip="vllm_rotary")
    assert layer(*args) == "the vendor's"


def test_a_provider_that_vllm_prefers_keeps_the_norm(config):
    from vllm import ir

    def theirs(
        x: torch.Tensor, weight: torch.Tensor | None, epsilon: float, variance_size: int | None = None
    ) -> torch.Tensor:
        return x + 1

    ir.ops.rms_norm.register_impl("theirs")(theirs)
    config.kernel_config.ir_op_priority.rms_norm = ["theirs"]
    accel.patch_all(strict=True)
    _, norm, (x,) = calls()[0]
    with ir.ops.rms_norm.set_priority(["theirs"]):
        assert torch.equal(norm(x), x + 1)
    assert fallbacks("RMSNorm") == {("no gain", "vllm's provider theirs")}


@pytest.mark.parametrize(("backend", "mode"), [("inductor", "auto"), ("inductor", "force"), ("eager", "auto")])
def test_inductor_keeps_what_it_would_fuse(config, monkeypatch, backend, mode):
    def record(graph, inputs):
        traced.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    config.compilation_config.mode, config.compilation_config.backend = 3, backend
    monkeypatch.setenv("ACCEL_VLLM", mode)
    accel.patch_all(strict=True)
    left = (backend, mode) == ("inductor", "auto")
    for op, layer, args in calls():
        traced = []
        torch.compiler.reset()
        assert_close(torch.compile(lambda *args: layer(*args), backend=record, fullgraph=True)(*args), layer(*args))  # noqa: B023
        assert (f"accel.{op}.default" not in traced) == left
        assert fallbacks(type(layer).__name__) == ({("no gain", "Inductor")} if left else set())


def test_vllms_triton_kernel_gets_the_cached_table():
    from accel.patches.vllm.cos_sin import with_memo

    _, layer, (positions, q, k) = calls()[3]
    stock = layer.forward_cuda(positions, q.clone(), k.clone())
    accel.patch_all(strict=True)
    positions = with_memo(positions)
    assert_close(layer.forward_cuda(positions, q.clone(), k.clone()), stock, 0)
    layer.cos_sin_cache.zero_()
    assert_close(layer.forward_cuda(positions, q.clone(), k.clone()), stock, 0)


def test_the_cache_key_holds_the_patches_and_the_options(monkeypatch):
    from vllm import envs

    def key(**options):
        accel.patch_all(**options)
        return str(envs.compile_factors())

    calls()
    stock = str(envs.compile_factors())
    keys = [stock, key(), key(skip="vllm_norm"), key(skip="vllm_cos_sin"), key(skip="cpu")]
    assert key() == keys[1]
    monkeypatch.setenv("ACCEL_VLLM", "force")
    keys.append(key())
    assert len(set(keys)) == len(keys)
    accel.unpatch_all()
    assert str(envs.compile_factors()) == stock


def test_the_cache_key_follows_accels_source_within_one_version(tmp_path, monkeypatch, request):
    from vllm import envs

    def key_with(file, source):
        (package / file).write_text(source)
        _compile.source_digest.cache_clear()
        return str(envs.compile_factors())

    package = shutil.copytree(Path(accel.__file__).parent, tmp_path / "accel")
    accel.patch_all()
    _compile.source_digest.cache_clear()
    installed = str(envs.compile_factors())
    monkeypatch.setattr(_compile, "__file__", str(package / "_dispatch/_compile.py"))
    request.addfinalizer(_compile.source_digest.cache_clear)
    assert key_with("notes.txt", "no code") == installed
    edited = [key_with(file, "pass") for file in ("_adapters.py", "patches/vllm/layers.py")]
    assert len({installed, *edited}) == 3


def test_ray_workers_are_sent_the_options():
    from vllm.ray.ray_env import get_env_vars_to_copy

    accel.patch_all()
    assert {"ACCEL_VLLM", "ACCEL_SKIP", _vllm.OPTIONS} <= get_env_vars_to_copy()
    assert _vllm.OPTIONS in os.environ


def test_the_entry_point_is_inert_unless_asked(monkeypatch):
    (entry,) = importlib.metadata.entry_points(group="vllm.general_plugins", name="accel")
    calls()
    accel.patch_all()
    accel.unpatch_all()
    entry.load()()
    assert {patch.state for patch in accel.status().patches} == {"skipped"}
    monkeypatch.setenv("ACCEL_VLLM", "yes")
    with pytest.raises(ValueError, match=r"ACCEL_VLLM is 'yes'\. Choose from auto and force"):
        entry.load()()


@pytest.mark.parametrize("mode", ["", "force"])
def test_the_entry_point_keeps_the_options_of_a_trainer_in_the_same_process(monkeypatch, mode):
    (entry,) = importlib.metadata.entry_points(group="vllm.general_plugins", name="accel")
    model, batch = tiny_model.build(), tiny_model.batch()
    monkeypatch.setenv("ACCEL_VLLM", mode)
    before = accel.patch_all(compact=True, fused_loss=True, mixed_batches=True, skip="text_mlp").patches
    entry.load()()
    assert accel.status().patches == before
    states = {patch.name: patch.state for patch in before if patch.module == type(model).__module__}
    assert [states[name] for name in ("compact", "fused_loss", "mixed_batches")] == ["applied"] * 3
    assert states["text_mlp"] == "skipped"
    model(**batch, use_cache=False)
    assert accel.status().compact.padding_tokens


def test_a_filter_that_would_keep_accel_from_the_workers_is_named(monkeypatch, caplog):
    monkeypatch.setenv("VLLM_PLUGINS", "ascend")
    accel.patch_all()
    assert "VLLM_PLUGINS does not list accel" in caplog.text


def refused():
    return {p.name: p.cause for p in accel.status().patches if p.state == "skipped" and p.name.startswith("vllm")}


@pytest.mark.parametrize(
    ("name", "old", "new", "expected"),
    [
        (f"{LAYERS}.activation", "F.silu(x[..., :d]) * x[..., d:]", "F.silu(x[..., d:]) * x[..., :d]", {"vllm_mlp"}),
        (
            f"{LAYERS}.layernorm",
            "self.variance_epsilon,",
            "2 * self.variance_epsilon,",
            {"vllm_norm", "vllm_norm_rotary"},
        ),
        (
            COMMON,
            "o1 = x1 * cos - x2 * sin",
            "o1 = x1 * cos + x2 * sin",
            {"vllm_rotary", "vllm_norm_rotary", "vllm_vision"},
        ),
        (
            MROPE,
            "cos_sin_cache[positions]",
            "cos_sin_cache[positions + self.layer]",
            {"vllm_rotary", "vllm_cos_sin", "vllm_norm_rotary"},
        ),
    ],
)
def test_an_unfamiliar_vllm_is_left_alone(tmp_path, monkeypatch, name, old, new, expected):
    from vllm.model_executor import custom_op

    calls()
    for model in ("qwen3", "qwen3_moe", "qwen3_vl"):
        importlib.import_module(f"vllm.model_executor.models.{model}")
    source, path = Path(sys.modules[name].__file__).read_text(), tmp_path / "edited.py"
    assert old in source
    path.write_text(source.replace(old, new))
    spec = importlib.util.spec_from_file_location(name, path)
    monkeypatch.setitem(sys.modules, name, importlib.util.module_from_spec(spec))
    monkeypatch.setattr(custom_op, "op_registry", {})
    monkeypatch.setattr("vllm.utils.torch_utils.direct_register_custom_op", lambda *_, **__: None)
    spec.loader.exec_module(sys.modules[name])
    accel.patch_all()
    assert refused() == dict.fromkeys(expected, "replaced")


def test_nothing_is_patched_without_a_place_in_the_cache_key(monkeypatch):
    _, layer, args = calls()[0]
    monkeypatch.delattr("vllm.envs.compile_factors")
    accel.patch_all()
    assert refused()["vllm_norm"] == "unsupported"
    with kernel_calls("cpu") as served:
        layer(*args)
    assert not served
