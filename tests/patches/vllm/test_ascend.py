"""vllm-ascend's real modules, over the real vLLM and torch_npu, on `npu:0` tensors.

Its Triton kernel needs the NPU's compiler, so a stand-in with that kernel's signature computes the values.
"""

import ast
import collections
import importlib
import inspect
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import family_models
import pytest
import torch

import accel
import vllm_tower
from accel._dispatch._accuracy import Error, relative_error
from accel._registry._op import OPS
from accel.patches.vllm.cos_sin import with_memo
from helpers import assert_close, fallbacks, kernel_calls

pytestmark = pytest.mark.rig("vllm-ascend")
THEIR_PATCH, KERNEL = "vllm_ascend.patch.worker.patch_qwen3vl", "triton_split_qkv_rmsnorm_mrope"
THEIR_PATCH_OF_QWEN3_5 = "vllm_ascend.patch.worker.patch_qwen3_5"
THEIR_ATTENTION = "npu_fused_infer_attention_score"


@pytest.fixture(scope="module")
def worker():
    """In a worker's order: the plugins, then vllm-ascend's patches, then its layers. Gives the status then."""
    importlib.import_module("transformers.image_processing_backends")
    # Imported on the way, and never called here: one needs CANN, and no build of the other fits this torch.
    sys.modules.update(dict.fromkeys(["fla_npu.ops.ascendc", "torchvision", "torchvision.transforms.v2"], mock.Mock()))
    from vllm.config import CompilationConfig, VllmConfig, set_current_vllm_config
    from vllm_ascend.utils import register_ascend_customop

    accel.patch_all(strict=True)
    importlib.import_module(THEIR_PATCH)
    register_ascend_customop()
    with set_current_vllm_config(VllmConfig(compilation_config=CompilationConfig(mode=0, custom_ops=["all"]))):
        yield accel.status()


@pytest.fixture
def attention(worker):
    """vllm-ascend's forward, on vLLM's layers."""
    from vllm.model_executor.layers.layernorm import RMSNorm
    from vllm.model_executor.layers.rotary_embedding import MRotaryEmbedding
    from vllm.model_executor.models.qwen3 import Qwen3Attention

    def build():
        layer = SimpleNamespace(num_heads=4, num_kv_heads=2, head_dim=128, q_size=512, kv_size=256)
        layer.qkv_proj = layer.o_proj = lambda x: (x, None)
        layer.attn = lambda *qkv: torch.cat(qkv, -1)
        layer.q_norm, layer.k_norm = (RMSNorm(128).npu().requires_grad_(False) for _ in range(2))
        layer.q_norm.weight.copy_(Q_WEIGHT)
        layer.rotary_emb = MRotaryEmbedding(128, 128, 64, 100.0, True, torch.float32, [24, 20, 20], True).npu()
        return layer, lambda positions: Qwen3Attention.forward(layer, positions, QKV.npu())

    return build


_random = torch.Generator().manual_seed(0)
QKV, Q_WEIGHT = torch.randn(9, 1024, generator=_random), torch.randn(128, generator=_random)
POSITIONS = torch.randint(99, (3, 9), generator=_random)


def norm_and_rotate(qkv, q_weight, k_weight, cos_sin):
    axis = [i % 3 if i < 60 else 0 for i in range(64)]
    cos, sin = (half[axis, :, range(64)].T.repeat(1, 2)[:, None] for half in cos_sin.chunk(2, -1))
    q, k, v = qkv.split([512, 256, 256], -1)
    q, k = (OPS["rms_norm"].reference(x.unflatten(-1, (-1, 128)), w, 1e-6) for x, w in [(q, q_weight), (k, k_weight)])
    return *(OPS["rotary_mul"].reference(x, cos, sin).flatten(1) for x in (q, k)), v


def expected(layer):
    table = layer.rotary_emb.cos_sin_cache.cpu()[POSITIONS]
    return torch.cat(norm_and_rotate(QKV, Q_WEIGHT, torch.ones(128), table), -1)


@pytest.fixture
def their_kernel(worker, monkeypatch):
    """The tables that it was given."""
    file = Path(sys.modules["vllm_ascend"].__file__).parent / "ops/triton/linearnorm/split_qkv_rmsnorm_mrope.py"
    (real,) = (node for node in ast.parse(file.read_text()).body if getattr(node, "name", "") == KERNEL)
    exec(f"def real({ast.unparse(real.args)}): ...", namespace := {"torch": torch})
    tables = []

    def kernel(**arguments):
        inspect.signature(namespace["real"]).bind(**arguments)
        tables.append(arguments["cos_sin"])
        tensors = (arguments[name].cpu() for name in ("qkv", "q_weight", "k_weight", "cos_sin"))
        return *(t.npu() for t in norm_and_rotate(*tensors)), None

    monkeypatch.setitem(vars(torch.ops.vllm), KERNEL, kernel)
    accel.unpatch_all()
    return tables


def test_patches_that_came_first_reach_its_attention_and_let_it_register(worker):
    from vllm.model_executor.layers.layernorm import RMSNorm

    assert [p.state for p in worker.patches if p.module == THEIR_PATCH] == ["applied"] * 2
    skipped = [p for p in worker.patches if p.state == "skipped" and p.name.startswith("vllm")]
    assert {(p.name, p.cause) for p in skipped} <= {("vllm_norm_rotary", "replaced")}  # by its own fusion
    assert type(RMSNorm(8)).__name__ == "AscendRMSNorm"


def test_its_kernel_stays_and_gets_one_table(attention, their_kernel):
    accel.patch_all(strict=True)
    layer, forward = attention()
    with kernel_calls("npu") as calls:
        for step in (with_memo(POSITIONS.npu()) for _ in range(2)):
            for _ in range(3):
                assert_close(forward(step).cpu(), expected(layer))
    assert list(collections.Counter(map(id, their_kernel)).values()) == [3, 3]
    assert not calls
    assert ("no gain", f"vllm_ascend's {KERNEL}") in fallbacks()
    assert fallbacks("RMSNorm") == {("no gain", "vllm_ascend's AscendRMSNorm.forward_oot")}


def test_its_attention_for_qwen3_5_gets_one_table(worker, monkeypatch):
    from vllm.model_executor.layers.layernorm import GemmaRMSNorm
    from vllm.model_executor.layers.rotary_embedding import MRotaryEmbedding
    from vllm.model_executor.models.qwen3_next import Qwen3NextAttention

    def kernel(*, qkv, cos_sin, **_):
        tables.append(cos_sin)
        return qkv, qkv, qkv, qkv

    tables = []
    monkeypatch.setitem(vars(torch.ops.vllm), KERNEL, kernel)
    accel.patch_all(strict=True)
    importlib.import_module(THEIR_PATCH_OF_QWEN3_5)
    layer = SimpleNamespace(num_heads=4, num_kv_heads=2, head_dim=256, attn_output_gate=True, attn=lambda q, k, v: q)
    layer.config = SimpleNamespace(model_type="qwen3_5_text", rms_norm_eps=1e-6)
    layer.qkv_proj = layer.o_proj = lambda x: (x, None)
    layer.q_norm = layer.k_norm = GemmaRMSNorm(256).npu()
    layer.rotary_emb = MRotaryEmbedding(256, 64, 64, 100.0, True, torch.float32, [11, 11, 10], True).npu()
    for positions in (POSITIONS, POSITIONS.flip(1)):
        step = with_memo(positions.npu())
        for _ in range(3):
            Qwen3NextAttention.forward(layer, step, QKV.npu())
            assert torch.equal(tables[-1].cpu(), layer.rotary_emb.cos_sin_cache.cpu()[positions])
    assert list(collections.Counter(map(id, tables)).values()) == [3, 3]
    assert fallbacks("GemmaRMSNorm") == {("unsupported", "vllm_ascend's AscendGemmaRMSNorm")}


def test_without_its_kernel_the_cached_table_goes_to_npu_rotary_mul(attention):
    from rigs.ascend_device import calls as vendor_calls

    accel.patch_all(strict=True)
    (layer, forward), step, before = attention(), with_memo(POSITIONS.npu()), vendor_calls.copy()
    right = expected(layer)
    with kernel_calls("npu") as calls:
        assert_close(forward(step).cpu(), right)
        layer.rotary_emb.cos_sin_cache.zero_()
        assert_close(forward(step).cpu(), right)
    assert calls == {"rotary_mul": 4}
    assert set(vendor_calls - before) == {"npu_rotary_mul", "npu_rms_norm"}


def test_force_sends_its_layers_to_the_registry(attention, their_kernel, monkeypatch):
    monkeypatch.setenv("ACCEL_VLLM", "force")
    accel.patch_all(strict=True)
    layer, forward = attention()
    with kernel_calls("npu") as calls:
        assert_close(forward(POSITIONS.npu()).cpu(), expected(layer))
    assert (calls, their_kernel) == ({"rms_norm": 2, "rotary_mul": 2}, [])


def test_force_leaves_a_norm_that_has_a_bias(attention, monkeypatch):
    norm, x = attention()[0].q_norm, QKV[:, :128].npu()
    norm.bias, norm.bias_loaded = torch.ones(128).npu(), True
    stock = norm(x).cpu()
    monkeypatch.setenv("ACCEL_VLLM", "force")
    accel.patch_all(strict=True)
    assert torch.equal(norm(x).cpu(), stock)


@pytest.fixture
def tower(worker, monkeypatch):
    """Builds vLLM's, of vllm-ascend's layers."""
    monkeypatch.setattr("vllm_ascend.ops.linear.get_parallel_op", lambda *_, **__: (None, 0, 1))
    accel.unpatch_all()
    with vllm_tower.one_rank(), torch.no_grad(), torch.library._scoped_library("vllm", "IMPL") as library:
        library.impl("unquantized_gemm", sys.modules["vllm_ascend.ops.linear"].unquantized_gemm, "CPU")  # for the rig
        yield lambda dtype=torch.bfloat16, **sizes: vllm_tower.build(dtype, "npu", **sizes)


def run_tower(tower, *grids):
    """The result, and the vendor's operators that gave it."""
    from rigs.ascend_device import calls

    vllm_tower.run(tower, *grids)  # a kernel's first use checks it
    before = calls.copy()
    return vllm_tower.run(tower, *grids).cpu(), calls - before


@pytest.mark.parametrize(
    ("mode", "skip", "attention"),
    [
        ("auto", [], THEIR_ATTENTION),
        ("force", [], "npu_fusion_attention"),
        ("force", ["varlen_attention"], THEIR_ATTENTION),
    ],
    ids=["by default", "forced", "forced and skipped"],
)
def test_the_towers_attention_is_replaced_only_by_force(tower, monkeypatch, mode, skip, attention):
    (truth, _), (stock, stocks_calls) = run_tower(tower(torch.float16)), run_tower(tower())
    monkeypatch.setenv("ACCEL_VLLM", mode)
    accel.patch_all(strict=True, skip=skip)
    ours, calls = run_tower(tower())
    Error("the tower", relative_error(ours, truth), relative_error(stock, truth)).require_no_worse()
    assert stocks_calls == {"npu_rotary_mul": 2, THEIR_ATTENTION: 2}
    assert calls == {"npu_rotary_mul": 4, attention: 2, "npu_add_layer_norm": 2}
    assert (("no gain", f"vllm_ascend's {THEIR_ATTENTION}") in fallbacks()) == (mode == "auto")


def test_the_tower_of_qwen3_5_is_fused_too(tower):
    from vllm.model_executor.models import qwen3_5

    config = family_models.config("qwen3_5").vision_config
    assert type(tower(config=config)) is qwen3_5.Qwen3_VisionTransformer
    (truth, _), (stock, _) = run_tower(tower(torch.float16, config=config)), run_tower(tower(config=config))
    accel.patch_all(strict=True)
    ours, calls = run_tower(tower(config=config))
    Error("the tower", relative_error(ours, truth), relative_error(stock, truth)).require_no_worse()
    assert calls == {"npu_rotary_mul": 4, THEIR_ATTENTION: 2, "npu_add_layer_norm": 2}


@pytest.mark.parametrize(
    ("sizes", "grids"),
    [({"hidden_size": 128}, vllm_tower.GRIDS), ({"depth": 1}, [[1025, 2, 2]])],
    ids=["heads that need no padding", "too many frames"],
)
def test_even_a_forced_tower_otherwise_keeps_its_attention(tower, monkeypatch, sizes, grids):
    stock, _ = run_tower(tower(**sizes), grids)
    monkeypatch.setenv("ACCEL_VLLM", "force")
    accel.patch_all(strict=True)
    ours, calls = run_tower(tower(**sizes), grids)
    assert_close(ours, stock, 1e-2)
    assert calls.keys() == {"npu_rotary_mul", THEIR_ATTENTION, "npu_add_layer_norm"}


def test_a_block_of_the_tower_has_a_third_fewer_launches_and_bytes_when_forced(tower, monkeypatch):
    monkeypatch.setattr("accel._dispatch._select.Candidate._check_once", lambda *_: None)  # nothing is computed
    released = tower(sizes=vllm_tower.RELEASED)
    stock = vllm_tower.count_a_block(released)
    accel.patch_all(strict=True)
    default = vllm_tower.count_a_block(released)
    monkeypatch.setenv("ACCEL_VLLM", "force")
    accel.patch_all(strict=True)
    forced = vllm_tower.count_a_block(released)
    counts = [(launches, round(size / 1e6)) for launches, size in (stock, default, forced)]
    assert counts == [(13, 342), (10, 293), (6, 196)]
