"""Liger's and verl's own patches, before and after ours. Theirs stay in force, and accel takes what is left."""

import importlib
from functools import partial

import pytest

import accel
from accel._models import tiny_model
from accel.benchmarks.implementations.liger import LIGER
from accel.benchmarks.implementations.verl import VERL
from helpers import assert_close, kernel_calls

in_either_order = pytest.mark.parametrize("ours_first", [True, False], ids=["accel first", "accel last"])


@pytest.fixture
def modeling():
    """Neither library can undo its patch."""
    module = importlib.import_module("transformers.models.qwen3_vl.modeling_qwen3_vl")
    classes = [v for v in vars(module).values() if isinstance(v, type) and v.__module__ == module.__name__]
    saved = {owner: dict(vars(owner)) for owner in (module, *classes)}
    yield module
    for owner, attributes in saved.items():
        for name, value in attributes.items():
            if vars(owner).get(name) is not value:
                setattr(owner, name, value)


def beside(patch, ours_first, backend, device, **options):
    """The calls that accel's kernels served, and what it says that it left alone."""

    def step():
        model, batch = tiny_model.build().to(device).train(), tiny_model.batch(device)
        labels = batch["input_ids"].clone()
        labels[:, :9] = -100
        loss = model(**batch, labels=labels, **options).loss
        loss.backward()
        return {"loss": loss.detach()} | {name: p.grad for name, p in model.named_parameters()}

    stock = step()
    for apply in [accel.patch_all, patch][:: 1 if ours_first else -1]:
        apply()
    with kernel_calls(backend) as calls:
        assert_close(step(), stock, 1e-4)
    return calls, {p.name for p in accel.status().patches if p.module.endswith("qwen3_vl") and p.state == "skipped"}


@pytest.mark.rig("triton")
@pytest.mark.on_demand
@in_either_order
def test_liger(modeling, monkeypatch, ours_first):
    norm = pytest.importorskip("liger_kernel.ops.rms_norm")
    monkeypatch.setattr(norm, "rsqrt", lambda x: norm.tl.rsqrt(x))  # the interpreter has no libdevice
    # Its forward runs, but not its loss kernel, which stores twice to one address: the rig takes that for a race.
    patch = partial(LIGER.patch, "qwen3_vl")
    calls, skipped = beside(patch, ours_first, "cuda", "cpu", skip_logits=False)
    assert modeling.Qwen3VLTextRMSNorm.__module__.startswith("liger_kernel")
    assert {"text_norm", "text_rotary"} <= skipped
    assert (calls["swiglu"], calls["rms_norm"], calls["add_rms_norm"], calls["norm_rotary_qk"]) == (2, 0, 0, 0)
    assert calls["add_layer_norm"]


@pytest.mark.rig("ascend")
@in_either_order
def test_verl(modeling, ours_first):
    if reason := VERL.why_absent("npu"):
        pytest.skip(reason)
    calls, skipped = beside(partial(VERL.patch, "qwen3_vl"), ours_first, "npu", "npu:0")
    assert modeling.Qwen3VLTextRMSNorm.forward.__name__ == "rms_norm_forward_npu"
    assert {"text_norm", "text_mlp"} <= skipped
    assert (calls["swiglu"], calls["rms_norm"], calls["add_rms_norm"]) == (0, 0, 0)
    assert {"rotary_mul", "add_layer_norm", "cross_entropy"} <= calls.keys()


def test_a_replaced_reader_of_the_grids_gets_them_on_the_device(target):
    """verl replaces one on the releases that have it as a method, and makes its tensors where the grids are."""
    from accel.patches.transformers.vision import grids

    seen, on_device = [], tiny_model.batch(target.device)["image_grid_thw"]
    grids._read_and_send(seen.append, on_device)
    assert seen[0] is on_device
