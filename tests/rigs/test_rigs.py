"""A rig that accepted anything would prove nothing."""

import pytest
import torch

from accel._models import tiny_model
from accel._models._released import MODEL_TYPES
from helpers import assert_close


@pytest.mark.rig("ascend")
@pytest.mark.parametrize(
    ("operator", "shapes"),
    [
        ("npu_rms_norm", [(4, 64), (32,)]),
        ("npu_rms_norm", [(64,), (64,)]),
        ("npu_swiglu", [(4, 63)]),
        ("npu_swiglu", [(0, 64)]),
        ("npu_rotary_mul", [(1, 2, 2, 896), (1, 2, 1, 896), (1, 2, 1, 896)]),
        ("npu_rotary_mul", [(2, 3, 1000, 8), (1, 3, 1, 8), (1, 3, 1, 8)]),
        ("npu_rotary_mul", [(2, 3, 4, 8), (1, 1, 1, 8), (1, 1, 1, 8)]),
    ],
)
def test_ascend_rejects_what_the_manual_forbids(operator, shapes):
    from rigs.formulas import BeyondLimits

    with pytest.raises(BeyondLimits):
        getattr(torch.ops.npu, operator)(*(torch.ones(shape, device="npu") for shape in shapes))


@pytest.mark.rig("ascend")
@pytest.mark.parametrize(
    ("chip", "operator", "shapes", "limit"),
    [
        ("Ascend910_9392", "npu_rotary_mul_backward", [(4, 4, 2, 8)] * 2 + [(4, 4, 1, 8)] * 2, "B < S"),
        ("Ascend910B3", "npu_apply_rotary_pos_emb", [(1, 1, 76, 128)] + [(1, 1, 1, 128)] * 3, "on-chip buffer"),
        ("Ascend950PR_9599", "npu_rotary_mul", [(1, 2, 1, 1026)] * 3, "shape"),
        ("Ascend310P3", "npu_swiglu", [(4, 48)], "64 bytes"),
        ("Ascend310P3", "npu_add_layer_norm", [(4, 6), (4, 6), (6,), (6,)], "32 bytes"),
        ("Ascend910B", "npu_swiglu", [(4, 64)], "not listed"),
    ],
)
def test_each_ascend_chip_has_its_own_limits(monkeypatch, chip, operator, shapes, limit):
    from rigs.formulas import BeyondLimits

    inputs = [torch.ones(shape, device="npu") for shape in shapes]
    monkeypatch.setenv("RIG_SOC", chip)  # torch_npu has read it by now, so only the limits change
    with pytest.raises(BeyondLimits, match=limit):
        getattr(torch.ops.npu, operator)(*inputs)


@pytest.mark.rig("ascend")
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_the_stock_model_gives_the_cpus_values_on_ascend(model_type):
    """An operator that slipped past the rig would leave its output unwritten, and say nothing."""
    on_npu, on_cpu = (
        tiny_model.train_and_generate(tiny_model.build(model_type).to(device), tiny_model.batch(device))
        for device in ("npu", "cpu")
    )
    assert_close(on_npu, on_cpu)


@pytest.fixture
def kernels():
    from rigs import triton_samples

    return triton_samples


@pytest.mark.rig("triton")
def test_bf16_rounds_and_multiplies_as_torch_does(kernels):
    x, out = (
        torch.randn(256, generator=torch.Generator().manual_seed(0)),
        torch.empty(256, dtype=torch.bfloat16),
    )
    kernels.square_in_bf16[(1,)](x, out, 256)
    assert torch.equal(out, x.bfloat16() * x.bfloat16())


@pytest.mark.rig("triton")
@pytest.mark.parametrize(
    ("source", "room", "programs", "complaint"),
    [(7, 8, 1, "load out of bounds"), (8, 7, 1, "store out of bounds"), (8, 8, 2, "stored to twice")],
)
def test_bad_addresses_are_caught(kernels, source, room, programs, complaint):
    with pytest.raises(Exception, match=complaint):
        kernels.copy_eight[(programs,)](torch.ones(source), torch.ones(room), 8)


@pytest.mark.rig("triton")
def test_masked_lanes_are_poisoned(kernels):
    out = torch.zeros(8)
    kernels.copy_eight[(1,)](torch.ones(8), out, 5)
    assert out.isnan().tolist() == [False] * 5 + [True] * 3


def test_the_compiler_rig_sees_narrow_accesses():
    pytest.importorskip("triton")
    from rigs import triton_compiler, triton_samples

    with triton_compiler.compiling_for(90) as compiled:
        triton_samples.copy_eight[(1,)](torch.ones(8).half(), torch.ones(8).half(), 7)
    assert triton_compiler.inspect(*compiled).load_bits == {16}
