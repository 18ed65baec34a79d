import pytest
import torch

import accel
from accel._dispatch._accuracy import compare, maker
from accel._registry._op import FLOATS, OPS, as_tuple
from helpers import (
    FUNCTIONS,
    assert_close,
    each_op,
    fallbacks,
    first_sample,
    kernel_calls,
    kernels_for,
    refusals,
    require_kernels,
    usual_sample,
)


@pytest.mark.rig("triton")
@each_op
def test_one_launch_each_way(op):
    from rigs.triton_interpreter import launches

    if all(kernel.composite for kernel in kernels_for(op, "cpu")):
        pytest.skip("there is no Triton kernel for this op")
    if op.name == "experts":
        pytest.skip("it takes several launches, which tests/decode/test_moe.py counts")
    if op.random:
        pytest.skip("its Triton kernel needs a GPU's generator")
    backward = bool(kernels_for(op, "cpu", backward=True))
    args = op.needing_gradients(usual_sample(op, dtype=torch.bfloat16), backward)
    FUNCTIONS[op.name](*args)  # the first-use check launches too
    launches.clear()
    result = as_tuple(FUNCTIONS[op.name](*args))
    # Attention splits and then joins, and adapters shrink and then expand.
    assert launches.total() == (2 if "decode_attention" in op.name or "lora_add" in op.name else 1)
    if backward:
        torch.autograd.backward(result, [torch.ones_like(t) for t in result])
        assert launches.total() == 2


@pytest.mark.rig("triton")
def test_rows_too_wide_for_registers_fall_back():
    make = maker("cpu", torch.float32)
    for name, args in {
        "rms_norm": (make(2, 8200), make(8200), 1e-6),
        "rotary_mul": (make(2, 2050),) * 3,
    }.items():
        with kernel_calls("cuda") as calls:
            compare(OPS[name], FUNCTIONS[name], args, backward=True)
        assert not calls
        assert fallbacks(name) == {("unsupported", "the cuda kernel")}


@pytest.mark.rig("triton")
def test_norm_backward_walks_many_tiles():
    make = maker("cpu", torch.float32)
    with kernel_calls("cuda") as calls:
        compare(OPS["rms_norm"], accel.ops.rms_norm, (make(301, 128), make(128), 1e-6), backward=True)
    assert calls == {"rms_norm": 1}


@pytest.mark.rig("cuda")
@pytest.mark.parametrize("name", ["decode_attention", "lora_down", "lora_down_grad", "experts", "prefix_attention"])
def test_kernels_for_tensor_cores_refuse_a_t4(monkeypatch, name):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (7, 5))
    with kernel_calls("cuda") as calls:
        compare(OPS[name], FUNCTIONS[name], first_sample(OPS[name], maker("cuda", torch.float16)), backward=True)
    assert not calls
    assert fallbacks(name) == {("unsupported", "the cuda kernel")}


@pytest.mark.rig("cuda")
@pytest.mark.on_demand(rig="cuda")
@each_op
def test_graph_capture_records_checked_kernels_on_the_capturing_stream(op):
    require_kernels(op, "cuda")
    samples = (args for dtype in FLOATS[:2] for args in op.samples(maker("cuda", dtype)).values())
    if all(refusals(op, "cuda", args) for args in samples):
        pytest.skip("the kernel refuses this GPU")
    args = usual_sample(op, "cuda")
    FUNCTIONS[op.name](*args)
    graph = torch.cuda.CUDAGraph()
    with kernel_calls("cuda") as calls, torch.cuda.graph(graph):
        result = FUNCTIONS[op.name](*args)
    args[0].add_(1)
    torch.manual_seed(0)  # for an op that is random
    graph.replay()
    assert calls
    torch.manual_seed(0)
    assert_close(result, op.reference(*args), 1e-5 if args[0].dtype == torch.float32 else 2e-2)
