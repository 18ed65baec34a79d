import os
from pathlib import Path

import pytest
import torch

import accel
from accel._accuracy import compare, maker
from accel._op import OPS
from helpers import FUNCTIONS, fallback_reasons, first_sample, kernel_calls, on_demand, run_python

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
        ((2, 2, 2, 894), None),
        ((2, 2, 2, 896), "narrower than 896"),
    ],
)
def test_rotary_at_its_limits(make, sizes, refusal):
    with kernel_calls("npu") as calls:
        compare(OPS["rotary_mul"], accel.ops.rotary_mul, rotary(make, *sizes), backward=True)
    assert calls == ({} if refusal else {"rotary_mul": 1})
    assert (refusal or "") in fallback_reasons()


@pytest.mark.parametrize(
    ("sizes", "fused"),
    [((2, 7, 4, 128), True), ((2, 7, 4, 72), False), ((40, 3, 32, 128), False), ((2, 7, 4, 128, 2), False)],
)
def test_rotary_with_jit_compilation(make, sizes, fused, monkeypatch):
    monkeypatch.setattr(torch.npu, "is_jit_compile_false", lambda: False)
    with kernel_calls("npu") as calls:
        compare(OPS["rotary_mul"], accel.ops.rotary_mul, rotary(make, *sizes), backward=True)
    assert bool(calls) == fused
    assert ("JIT" in fallback_reasons()) != fused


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
        from accel._accuracy import compare, maker
        from accel._op import OPS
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
