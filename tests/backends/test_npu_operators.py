"""accel keeps away from the PyTorch operators that CANN runs slowly."""

import family_models
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import accel
from accel._loss import _head
from accel.patches.transformers.compact import text, tower
from helpers import kernel_calls
from shared_batches import batch_of, like_stock, step

pytestmark = pytest.mark.rig("ascend")


class Launches(TorchDispatchMode):
    """The name, arguments and results of each operator that computes on the NPU."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        results = [t for t in tree_leaves(result) if torch.is_tensor(t) and t.device.type == "npu"]
        if results and not func.is_view:
            self.seen.append((func.overloadpacket.__name__, args, results))
        return result

    def around(self, function):
        def watched(*args, **kwargs):
            with self:
                return function(*args, **kwargs)

        return watched


def test_compact_is_planned_in_int32(monkeypatch):
    """CANN leaves an int64 cumsum or scatter, and a sort of integers, to the AI CPU."""
    launches = Launches()
    monkeypatch.setattr(text, "_compacted", launches.around(text._compacted))
    monkeypatch.setattr(tower, "first_equals", launches.around(tower.first_equals))
    model = family_models.build("qwen3_vl").to("npu")
    batch = batch_of([[1, "cat", "clip", 5], [1, "cat", "clip", 6, 7], [1, "dog", 8]], device="npu")
    saved = like_stock(lambda: step(model, batch))
    assert saved.shared_tokens
    assert saved.shared_patches

    names = {name for name, *_ in launches.seen}
    assert "cumsum" in names
    assert not [name for name in names if "scatter" in name or "index_put" in name]
    assert all(args[0].is_floating_point() for name, args, _ in launches.seen if name == "sort")
    in_int64 = {name for name, _, results in launches.seen if any(t.dtype == torch.int64 for t in results)}
    # PyTorch's indices come in no other dtype, and the caller's positions are compared as they are.
    assert in_int64 == {"sort", "index_select"}


@pytest.mark.filterwarnings("ignore:Model with `tie_word_embeddings")
@pytest.mark.parametrize("with_lora", [False, True])
def test_no_16_bit_addmm_onto_a_matrix(monkeypatch, with_lora):
    """It takes CANN four passes through fp32."""
    monkeypatch.setattr(_head, "CHUNK_BYTES", 4096)
    model = family_models.build("qwen3_vl").to("npu", torch.bfloat16)
    if with_lora:
        from lora_models import adapted

        model = adapted(model, target_modules=["q_proj", "k_proj", "gate_proj", "down_proj", "qkv", "lm_head"])
    accel.patch_all(fused_loss=True, strict=True)
    with kernel_calls("npu") as calls, Launches() as launches, torch.autocast("npu", torch.bfloat16):
        step(model, batch_of([[1, "cat", *range(2, 40)]], device="npu"))
    assert calls["lora_linear" if with_lora else "linear_swiglu"]
    totals = [args[0] for name, args, _ in launches.seen if name.startswith("addmm")]
    assert totals
    assert all(total.dim() == 1 or total.dtype == torch.float32 for total in totals)
