"""vLLM's vision tower without an engine, on the CPU's kernels and on CUDA's in Triton's interpreter."""

import contextlib
import gc
import importlib.util
import sys
import weakref
from unittest import mock

import pytest
import torch

import accel
import vllm_tower
from accel._dispatch._accuracy import Error, relative_error
from accel._dispatch._select import Candidate
from accel._registry._discovery import registry
from helpers import assert_close, fallbacks, kernel_calls
from vllm_tower import GRIDS, build, run

pytestmark = pytest.mark.rig("vllm")
FUSED = {"rotary_qk": 2, "add_layer_norm": 2}


@pytest.fixture(autouse=True)
def config():
    from vllm.config import CompilationConfig, VllmConfig, set_current_vllm_config

    config = VllmConfig(compilation_config=CompilationConfig(mode=0, custom_ops=["all"]))
    with set_current_vllm_config(config), vllm_tower.one_rank(), torch.no_grad(), pytest.MonkeyPatch.context() as patch:
        patch.setattr("vllm.model_executor.models.qwen3_vl.HAS_TRITON", False)  # the interpreter spoils its bf16
        yield config


@pytest.fixture
def cuda(add_plugin, monkeypatch):
    """The CUDA backend in the CPU's place, and a builder of towers that rotate by vLLM's own Triton kernel."""
    import rigs.cublas_epilogue  # noqa: F401
    from accel.backends import cuda

    add_plugin(accel.Backend("interpreted", "cpu", cuda.kernels))
    registry().backends = [backend for backend in registry().backends if backend.name != "cpu"]
    name = "vllm.vllm_flash_attn"  # whose `__init__` wants a GPU
    monkeypatch.setitem(sys.modules, name, importlib.util.module_from_spec(importlib.util.find_spec(name)))
    monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())

    def as_on_cuda(*args, **kwargs):
        tower = build(*args, **kwargs)
        for block in tower.blocks:
            block.attn.apply_rotary_emb._forward_method = block.attn.apply_rotary_emb.forward_cuda
        return tower

    return as_on_cuda


def patched(tower, backend="cpu", **options):
    """The result, and the kernels that gave it."""
    accel.patch_all(only="vllm_vision", strict=True)
    with kernel_calls(backend) as calls:
        result = run(tower, **options)
    return result, calls


def assert_no_worse(ours, stock):
    accel.unpatch_all()
    truth = run(build())
    Error("the tower", relative_error(ours, truth), relative_error(stock, truth)).require_no_worse()


def test_each_block_is_fused():
    tower = build()
    stock, (ours, calls) = run(tower), patched(tower)
    assert_close(ours, stock)
    assert calls == FUSED


def test_bf16_is_as_accurate_as_stock():
    tower = build(torch.bfloat16)
    stock, (ours, calls) = run(tower), patched(tower)
    assert_no_worse(ours, stock)
    assert (calls, ours.dtype) == (FUSED, torch.bfloat16)


def test_on_cuda_gelu_is_in_the_matmul_too(cuda):
    tower = cuda(torch.float16)
    stock, (ours, calls) = run(tower), patched(tower, "interpreted")
    assert_no_worse(ours, stock)
    assert calls == FUSED | {"linear_gelu": 2}


def test_a_block_on_cuda_has_a_third_fewer_launches_and_bytes(cuda, monkeypatch):
    from triton.runtime import JITFunction, interpreter

    def flash_attention(query, key, value, **_):
        heads_first = (t.transpose(1, 2) for t in (query, key, value))
        return torch.nn.functional.scaled_dot_product_attention(*heads_first).transpose(1, 2)

    # The counter drops each launch, so the first-use check would fail.
    monkeypatch.setattr(
        interpreter.InterpretedFunction, "run", lambda *args, **kwargs: JITFunction.run(*args, **kwargs)
    )
    monkeypatch.setattr(Candidate, "_check_once", lambda *_: None)
    tower = cuda(torch.bfloat16, sizes=vllm_tower.RELEASED)
    for block in tower.blocks:
        block.attn.attn._forward_method = flash_attention
    stock = vllm_tower.count_a_block(tower)
    accel.patch_all(strict=True)
    ours = vllm_tower.count_a_block(tower)
    assert [(launches, round(size / 1e6)) for launches, size in (stock, ours)] == [(7, 241), (4, 124)]


def test_cos_and_sin_are_widened_once_and_end_with_the_forward(monkeypatch):
    from accel.patches.vllm import vision

    def full_width(*args, widen=vision.full_width):
        tables.append(weakref.ref(table := widen(*args)))
        return table

    tower, tables, other_grids = build(), [], [[2, 4, 2], [1, 6, 4]]  # of as many patches
    stock = run(tower, other_grids)
    monkeypatch.setattr(vision, "full_width", full_width)
    accel.patch_all(strict=True)
    gc.disable()  # so that a cycle would show
    try:
        run(tower)
        assert [table() for table in tables] == [None] * 2
    finally:
        gc.enable()
    assert_close(run(tower, other_grids), stock)


@pytest.mark.parametrize(
    ("path", "op"),
    [
        ("norm2", "add_layer_norm"),
        ("attn.apply_rotary_emb", "rotary_qk"),
        *((path, "linear_gelu") for path in ("mlp", "mlp.linear_fc1")),
    ],
)
def test_a_hook_is_still_called(cuda, path, op):
    tower = cuda(torch.float16, depth=1)
    with tower.blocks[0].get_submodule(path).register_forward_hook(lambda module, args, result: -result):
        stock, (ours, calls) = run(tower), patched(tower, "interpreted")
    assert_close(ours, stock, 3e-3)
    assert calls.keys() == {*FUSED, "linear_gelu"} - {op}
    assert fallbacks("vllm_vision") == {("hooked", type(tower.blocks[0].get_submodule(path)).__name__)}


def test_another_activation_or_matmul_is_left_alone(cuda):
    class Quantised:
        def apply(self, layer, x, bias):
            return torch.nn.functional.linear(x, layer.weight.sign() / 8, bias)

    tower = cuda(torch.float16)
    tower.blocks[0].mlp.act_fn = torch.nn.GELU()
    tower.blocks[1].mlp.linear_fc1.quant_method = Quantised()
    stock, (ours, calls) = run(tower), patched(tower, "interpreted")
    assert_close(ours, stock, 3e-3)
    assert calls == FUSED
    assert fallbacks("vllm_vision") == {("unsupported", "the MLP's GELU"), ("quantised", "the MLP")}


def test_an_unknown_rotary_kernel_is_left_alone():
    tower = build()
    tower.blocks[0].attn.apply_rotary_emb._forward_method = lambda x, cos, sin: x
    stock, (ours, calls) = run(tower), patched(tower)
    assert_close(ours, stock)
    assert calls["rotary_qk"] == 1
    assert fallbacks("vllm_vision") == {("replaced", "the rotary layer")}


def assert_left_to_the_graphs(tower, **options):
    stock, (ours, calls) = run(tower, **options), patched(tower, **options)
    assert torch.equal(ours, stock)
    assert not calls
    assert fallbacks("vllm_vision") == {("no gain", "the encoder's graph")}


def test_it_falls_back_for_the_encoders_graphs_and_their_warm_up():
    tower = build()
    metadata = tower.prepare_encoder_metadata(GRIDS)
    assert_left_to_the_graphs(tower, encoder_metadata=metadata)


def test_it_falls_back_during_any_capture():
    with mock.patch.object(torch.cpu, "is_current_stream_capturing", return_value=True, create=True):
        assert_left_to_the_graphs(build())


def test_nothing_is_fused_for_batch_invariance(monkeypatch):
    from vllm import envs

    tower = build()
    stock = run(tower)
    monkeypatch.setitem(vars(envs), "VLLM_BATCH_INVARIANT", True)
    accel.patch_all(strict=True)
    with kernel_calls("cpu") as calls:
        assert torch.equal(run(tower), stock)
    assert not calls
    assert fallbacks("vllm_vision") == {("no gain", "vLLM's batch-invariant mode")}


@pytest.mark.on_demand
def test_a_compiled_block_is_traced_as_stock():
    def record(graph, inputs):
        graphs.append([node.target for node in graph.graph.nodes if node.op.startswith("call")])
        return graph

    tower, graphs = build(depth=1), []
    tower.blocks[0].forward = torch.compile(tower.blocks[0].forward, backend=record, fullgraph=True)
    stock = run(tower)
    torch.compiler.reset()
    ours, calls = patched(tower)
    assert torch.equal(ours, stock)
    assert (len(graphs), graphs[1], calls) == (2, graphs[0], {})


def test_other_models_that_share_its_attention_are_left_alone():
    tower = build()
    metadata = tower.prepare_encoder_metadata(GRIDS)
    del metadata["pos_embeds"]
    accel.patch_all(only="vllm_vision", strict=True)
    with kernel_calls("cpu") as calls:
        tower.blocks[0](torch.ones(40, 1, 144), **metadata)
    assert not calls
