"""The Ascend rig gives the CPU's values, and refuses what an NPU would."""

import contextlib

import pytest
import torch

from accel._models import tiny_model
from accel._models._released import MODEL_TYPES
from helpers import assert_close
from rigs.formulas import BeyondLimits

pytestmark = pytest.mark.rig("ascend")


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
    with pytest.raises(BeyondLimits):
        getattr(torch.ops.npu, operator)(*(torch.ones(shape, device="npu") for shape in shapes))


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
    inputs = [torch.ones(shape, device="npu") for shape in shapes]
    monkeypatch.setenv("RIG_SOC", chip)  # torch_npu has read it by now, so only the limits change
    with pytest.raises(BeyondLimits, match=limit):
        getattr(torch.ops.npu, operator)(*inputs)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_the_stock_model_gives_the_cpus_values_on_ascend(model_type):
    """An operator that slipped past the rig would leave its output unwritten, and say nothing."""
    on_npu, on_cpu = (
        tiny_model.train_and_generate(tiny_model.build(model_type).to(device), tiny_model.batch(device))
        for device in ("npu", "cpu")
    )
    assert_close(on_npu, on_cpu)


def test_it_names_itself_a_stand_in():
    assert torch.npu.get_device_name() == torch.npu.get_device_properties().name == "Ascend910B3 (stand-in)"


@contextlib.contextmanager
def capture():
    graph = torch.npu.NPUGraph()
    with torch.npu.stream(torch.npu.Stream()):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            yield graph
        finally:
            graph.capture_end()


def test_a_capture_computes_nothing_and_each_replay_reads_its_inputs_anew():
    x, copy, total = (torch.zeros(2, 64, device="npu") for _ in range(3))
    x += 1
    with capture() as graph:
        copy.copy_(x)
        total += x
        result = torch.ops.npu.npu_swiglu(2 * x)
    assert not copy.any()
    assert not total.any()
    for value, expected_total in ((2.0, 2.0), (3.0, 5.0)):
        x.fill_(value)
        graph.replay()
        assert (copy.unique().item(), total.unique().item()) == (value, expected_total)
        assert_close(result, torch.nn.functional.silu(2 * x[:, :32]) * 2 * value)


def test_a_replay_keeps_the_numbers_and_addresses_of_its_capture():
    first = torch.ones(4, device="npu")
    x, factor = first, 2
    with capture() as graph:
        result = x * factor
    x, factor = first + 10, 3
    graph.replay()
    assert result.tolist() == [2.0] * 4


@pytest.mark.parametrize(
    "involve_the_host",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: x.nonzero(),
        lambda x: x.copy_(torch.ones(4)),
        lambda x: x.copy_(torch.ones(4), non_blocking=True),
        lambda x: torch.npu.current_stream().synchronize(),
        lambda x: torch.npu.synchronize(),
    ],
    ids=["item", "tolist", "nonzero", "copy", "asynchronous copy", "stream sync", "device sync"],
)
def test_a_sync_or_a_host_copy_fails_the_capture(involve_the_host):
    x = torch.ones(4, device="npu")
    with pytest.raises(RuntimeError, match="107027"), capture():
        involve_the_host(x)
    with capture() as graph:
        result = x + 1
    graph.replay()
    assert result.tolist() == [2.0] * 4


def test_a_replay_is_held_to_the_operators_limits(capsys):
    x = torch.ones(4, 63, device="npu")
    with capture() as graph:
        torch.ops.npu.npu_swiglu(x)
    with pytest.raises(RuntimeError, match="AclmdlRIExecuteAsync"):
        graph.replay()
    assert "even split" in capsys.readouterr().err
