import os
from pathlib import Path

import pytest
import torch

import accel
from accel._dispatching._accuracy import compare, maker
from accel._dispatching._op import OPS
from helpers import FUNCTIONS, assert_close, fallback_reasons, first_sample, kernel_calls, on_demand, run_python
from rigs.ascend_runtime import product

pytestmark = pytest.mark.rig("ascend")


@pytest.fixture
def make():
    return maker("npu", torch.float32)


@pytest.fixture
def vendor_calls():
    from rigs.ascend_device import calls

    return calls


def rotary(make, batch, tokens, heads, width, table_batch=1):
    angles = make(table_batch, 1, tokens, width)
    return make(batch, tokens, heads, width).transpose(1, 2), angles.cos(), angles.sin()


@pytest.mark.parametrize("name", accel.ops.__all__)
def test_the_vendors_operator_runs_once_each_way(name, make, vendor_calls):
    op, args = OPS[name], first_sample(OPS[name], make)
    compare(op, FUNCTIONS[name], args, backward=True)  # the first-use check calls it too
    vendor_calls.clear()
    compare(op, FUNCTIONS[name], args, backward=True)
    assert {key: n for key, n in vendor_calls.items() if "cast" not in key} == {
        f"npu_{name}": 1,
        f"npu_{name}_backward": 1,
    }


@pytest.mark.parametrize(
    ("sizes", "refusal"),
    [
        ((999, 2, 2, 8), None),
        ((1000, 2, 2, 8), "below 1000"),
        ((2, 2, 999, 8), None),
        ((2, 2, 1000, 8), "below 1000"),
        ((2, 5000, 2, 8), None),
        ((40, 2, 32, 8), None),  # 1024 limits batch times heads only if the tables need gradients
        ((3, 4, 2, 8, 3), None),
        ((4, 4, 2, 8, 4), "fewer rows than tokens"),
        ((2, 2, 2, 894), None),
        ((2, 2, 2, 896), "heads of up to 894"),
    ],
)
def test_rotary_at_its_limits(make, sizes, refusal):
    refusal = None if product() == "950" else refusal
    with kernel_calls("npu") as calls:
        compare(OPS["rotary_mul"], accel.ops.rotary_mul, rotary(make, *sizes), backward=True)
    assert calls == ({} if refusal else {"rotary_mul": 1})
    assert (refusal or "") in fallback_reasons()


@pytest.mark.parametrize("trained", [False, True])
def test_a_trained_norm_counts_for_the_limit_on_rotarys_gradient(make, trained):
    angles, weight = make(4, 2, 72), make(72).requires_grad_(trained)
    args = make(4, 2, 4, 72), make(4, 2, 2, 72), weight, weight, angles.cos(), angles.sin(), 1e-6
    with kernel_calls("npu") as calls:
        assert_close(FUNCTIONS["norm_rotary_qk"](*args), OPS["norm_rotary_qk"].reference(*args))
    assert calls == ({"rms_norm": 2} if trained and product() != "950" else {"norm_rotary_qk": 1})


@pytest.mark.parametrize(
    ("sizes", "fused"),
    [((2, 7, 4, 128), True), ((2, 7, 4, 72), False), ((40, 3, 32, 128), False), ((2, 7, 4, 128, 2), False)],
)
def test_rotary_with_jit_compilation(make, sizes, fused, monkeypatch):
    fused &= product() == "A2"
    monkeypatch.setattr(torch.npu, "is_jit_compile_false", lambda: False)
    with kernel_calls("npu") as calls:
        compare(OPS["rotary_mul"], accel.ops.rotary_mul, rotary(make, *sizes), backward=True)
    assert bool(calls) == fused
    assert ("JIT" in fallback_reasons()) != fused


@pytest.mark.parametrize(
    ("name", "forward", "backward"),
    [
        ("add_rms_norm", {"npu_add_rms_norm": 1}, {"npu_rms_norm_backward": 1}),
        ("add_layer_norm", {"npu_add_layer_norm": 1}, {"npu_add_layer_norm_backward": 1}),
        ("linear_swiglu", {"npu_swiglu": 1}, {"npu_swiglu_backward": 1}),
        ("varlen_attention", {"npu_fusion_attention": 1}, {"npu_fusion_attention_grad": 1}),
        (
            "norm_rotary_qk",
            {"npu_rms_norm": 2, "npu_rotary_mul": 2},
            {"npu_rms_norm_backward": 2, "npu_rotary_mul_backward": 2},
        ),
    ],
)
def test_the_vendors_operators_in_the_fused_ops(name, forward, backward, make, vendor_calls):
    for _ in range(2):  # the first-use check calls them too
        vendor_calls.clear()
        compare(OPS[name], FUNCTIONS[name], first_sample(OPS[name], make), backward=True)
    stocks = ("cast", "_v3")  # its attention is the operator's third version
    assert {key: n for key, n in vendor_calls.items() if not key.endswith(stocks)} == forward | backward


@pytest.mark.parametrize(
    ("tokens", "table", "heads", "together"),
    [((2, 3), (2, 3), 74, True), ((2, 3), (2, 3), 75, False), ((2, 3), (1, 3), 4, False), ((1, 1), (1,), 4, False)],
)
def test_q_and_k_rotate_together_without_gradients(make, vendor_calls, tokens, table, heads, together):
    together |= (product(), heads) == ("950", 75)
    op, angles = OPS["norm_rotary_qk"], make(*table, 128)
    args = make(*tokens, heads, 128), make(*tokens, 2, 128), make(128), make(128), angles.cos(), angles.sin(), 1e-6
    for _ in range(2):
        vendor_calls.clear()
        compare(op, FUNCTIONS[op.name], args, backward=False)
    assert (vendor_calls["npu_apply_rotary_pos_emb"], vendor_calls["npu_rotary_mul"]) == (
        (1, 0) if together else (0, 2)
    )


@pytest.mark.parametrize("graph", ["captured", "compiled"])
def test_fused_attention_stays_out_of_graphs(make, vendor_calls, monkeypatch, graph):
    op, run = OPS["varlen_attention"], FUNCTIONS["varlen_attention"]
    args = first_sample(op, make)
    run(*args)
    vendor_calls.clear()
    if graph == "compiled":
        run = torch.compile(run, fullgraph=True, backend="aot_eager")
    else:
        monkeypatch.setattr(torch.npu, "is_current_stream_capturing", lambda: True)
    compare(op, run, args, backward=False)
    assert not vendor_calls["npu_fusion_attention"]


@pytest.mark.parametrize("name", [on_demand(name, unless=name == "add_layer_norm") for name in OPS])
def test_each_op_compiles_both_ways(make, name):
    torch.compiler.reset()
    compiled = torch.compile(FUNCTIONS[name], fullgraph=True, backend="aot_eager")
    compare(OPS[name], compiled, first_sample(OPS[name], make), backward=True)


@pytest.mark.parametrize("count", [1, 4])
def test_grouped_matmul_needs_no_cumsum(count, vendor_calls, monkeypatch):
    from rigs.ascend_device import HOST_KERNELS

    x, shares, gate_up, down, chosen = first_sample(OPS["experts"], maker("npu", torch.bfloat16))
    args = x, shares, gate_up[:count], down[:count], chosen % count
    compare(OPS["experts"], FUNCTIONS["experts"], args, backward=True)
    monkeypatch.setitem(HOST_KERNELS, torch.ops.aten.cumsum, lambda *_: pytest.fail("it would run on the AI CPU"))
    vendor_calls.clear()
    compare(OPS["experts"], FUNCTIONS["experts"], args, backward=True)
    assert vendor_calls["npu_grouped_matmul"] == 6


def test_nine_dimensions(make):
    x = make(2, *[1] * 7, 64)
    with kernel_calls("npu") as calls:
        compare(OPS["rms_norm"], accel.ops.rms_norm, (x, make(64), 1e-6), backward=True)
        compare(OPS["swiglu"], accel.ops.swiglu, (x, x), backward=True)
    assert calls == {"rms_norm": 1}
    assert "8 dimensions" in fallback_reasons("swiglu")


def test_a_cpu_tensor_on_an_ascend_host_gets_the_cpu_kernel():
    with kernel_calls("cpu") as calls:
        compare(
            OPS["swiglu"],
            accel.ops.swiglu,
            first_sample(OPS["swiglu"], maker("cpu", torch.float32)),
            backward=True,
        )
    assert calls == {"swiglu": 1}


@pytest.mark.parametrize(
    ("chip", "expected"),
    [
        on_demand("Ascend910_9392", {"rms_norm": "fp16 bf16 training", "rotary_mul": "fp16 bf16 training"}),
        ("Ascend310P3", {"rms_norm": "fp16", "rotary_mul": "fp16"}),
        on_demand("Ascend910B", {"rms_norm": "fp16 training", "rotary_mul": "fp16 training"}),
        on_demand("Ascend950PR_9599", {}),
    ],
)
def test_other_products_get_what_the_vendor_lists(chip, expected):
    code = """
        import accel, torch
        from accel._dispatching._accuracy import compare, maker
        from accel._dispatching._op import OPS
        from helpers import FUNCTIONS, fallback_reasons, kernel_calls
        from rigs import ascend_device

        ascend_device.install()
        served = {}
        for name in accel.ops.__all__:
            for case, dtype in {"fp16": torch.half, "bf16": torch.bfloat16, "training": torch.half}.items():
                args = OPS[name].probe(maker("npu", dtype), 128)
                with kernel_calls("npu") as calls:
                    compare(OPS[name], FUNCTIONS[name], args, backward=case == "training")
                if calls:
                    served[name] = f"{served.get(name, '')} {case}".strip()
                else:
                    assert torch.npu.get_device_name() in fallback_reasons(name)
        assert all(kernel.state != "off" for kernel in accel.status().kernels), accel.status()
        print(served)
    """
    path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    out, _ = run_python(code, RIG_SOC=chip, PYTHONPATH=path)
    assert out.splitlines()[-1] == str(expected)


@pytest.mark.parametrize("autoload", [{}, on_demand({"TORCH_DEVICE_BACKEND_AUTOLOAD": 0})])
def test_torch_npu_without_cann_is_reported_and_the_cpu_still_works(autoload):
    code = """
        import accel, torch
        accel.patch_all()
        assert accel.ops.swiglu(torch.full([2], 100.0), torch.ones(2)).tolist() == [100, 100]
        print(next(backend for backend in accel.status().backends if backend.name == "npu"))
    """
    out, _ = run_python(code, LD_LIBRARY_PATH="", **autoload)
    assert "unavailable" in out
    assert "torch_npu failed to import" in out
    assert "libhccl.so" in out
