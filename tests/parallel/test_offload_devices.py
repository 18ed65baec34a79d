"""`offload_activations` with a device's own streams, pinned memory and allocator."""

import contextlib
import gc
import itertools
from unittest import mock

import pytest
import torch

import accel
from accel.parallel import _transfers, offload_activations
from helpers import kernel_calls, on_demand
from offloading import GRIDS, assert_identical, outputs_of, step, tower
from rigs import streams


@pytest.mark.cuda_ci
@pytest.mark.parametrize("checkpointing", [None, on_demand(False)])
def test_on_each_device(target, checkpointing):
    """With its own streams and pinned memory."""
    if target.device == "cpu":
        pytest.skip("the CPU has no streams")
    module = tower(depth=3, checkpointing=checkpointing).to(target.device, torch.bfloat16)
    module.pos_embed.requires_grad_(False)  # on a GPU its gradient may be summed in any order
    accel.patch_all(strict=True)
    shapes = [GRIDS, ((1, 2, 2),)]
    expected = [step(module, grids) for grids in shapes]
    with mock.patch.object(_transfers, "PAGE_BYTES", 1 << 14), offload_activations(module) as handle:
        for grids, wanted in zip(shapes, expected, strict=True):
            assert_identical(step(module, grids), wanted)
        pages = [*itertools.chain(*(lane.free_pages for lane in handle._hooks.lanes.values()))]
    assert pages
    assert all(page.is_pinned() for page in pages)


@pytest.mark.on_demand
def test_no_kernel_keeps_activations_out_of_sight(target, monkeypatch):
    """By the device's own allocator, or for the CPU by the rig's, so what a kernel saves by other means counts too."""
    module, device = tower().to(target.device, torch.bfloat16), torch.device(target.device)
    monkeypatch.setattr("accel.ops._rows._empty_strided_cpu", None)  # which the rig would not see
    accel.patch_all(strict=True)

    def allocated():
        gc.collect()
        if rig:
            return sum(memory.size for memory in rig.memory.values() if not memory.is_pinned)
        return getattr(torch, device.type).memory_allocated(device)

    def kept_by_a_forward():
        step(module)
        before = allocated()
        outputs = outputs_of(module)
        return allocated() - before - sum(each.nbytes for each in outputs)

    with streams.device() if device.type == "cpu" else contextlib.nullcontext() as rig:
        without = kept_by_a_forward()
        with offload_activations(module), kernel_calls(target.backend) as calls:
            kept = kept_by_a_forward()
    assert 0 <= kept < without / 50
    assert calls["add_layer_norm"]


@pytest.mark.rig("cuda")
@pytest.mark.parametrize("lagging", ["default", "side"])
def test_either_stream_may_be_late(driver, monkeypatch, lagging):
    module = tower(depth=3).cuda()
    expected = step(module)
    with driver.lagging(lagging), offload_activations(module):
        with driver.counting("copies to host", "copies to device") as copies:
            assert_identical(step(module), expected)
        assert min(copies.values()) > 20

        monkeypatch.setattr(torch.cuda.Stream, "wait_stream", lambda *_: None)
        step(module, ((1, 2, 2),))  # so that no page still holds the right values
        with pytest.raises(AssertionError):
            assert_identical(step(module), expected)
