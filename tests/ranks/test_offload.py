"""Offloading the tower's activations: by accel under DDP and FSDP2, and by transformers' own means when patched."""

import inspect

import pytest
import torch
from ranks import jobs

import accel
from accel._models import tiny_model
from helpers import assert_close, kernel_calls, on_demand
from offloading import assert_identical


@pytest.mark.parametrize(
    ("how", "checkpointing", "patches"),
    [
        ("fsdp", None, {}),
        on_demand("fsdp", False, {}),
        on_demand("fsdp", True, {}),
        on_demand("fsdp, small units", None, {}),
        on_demand("fsdp, small units, bf16", False, {}),
        on_demand("fsdp, resharded", None, {"only": "mixed_batches"}),
        on_demand("fsdp, small units", None, {"compact": True, "fused_loss": True}),
        on_demand("ddp", None, {}),
    ],
    ids=str,
)
def test_gradients_are_identical_on_ranks(ranks, how, checkpointing, patches):
    job = jobs.Job(("image video", "text"), checkpointing=checkpointing, patches={"mixed_batches": True, **patches})
    for rank in ranks.run(jobs.train_offloaded, job, how):
        assert_identical(rank.gradients, rank.expected)
        assert rank.races == []
        assert rank.copied["to host"] == rank.copied["to device"] > 0
        # What one process moves, whose weights are plain parameters. So no gathered weight went.
        assert "bf16" in how or rank.copied == rank.copied_unwrapped


def test_transformers_offload_holds_the_vision_blocks_inputs(monkeypatch):
    model, batch = tiny_model.build(), tiny_model.batch()
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    if "offload" not in inspect.signature(enable).parameters:
        pytest.skip("this release has no offload")
    expected = tiny_model.train(model, batch)
    offloaded = []

    class Watched(torch.autograd.graph.save_on_cpu):
        def __enter__(self):
            pack = self.pack_hook
            self.pack_hook = lambda tensor: offloaded.append(tuple(tensor.shape)) or pack(tensor)
            return super().__enter__()

    monkeypatch.setattr("transformers.modeling_utils.save_on_cpu", Watched)
    enable(offload=True)
    accel.patch_all(mixed_batches=True, strict=True)
    with kernel_calls("cpu") as calls:
        assert_close(tiny_model.train(model, batch), expected, 1e-4)
    vision = model.config.vision_config
    patches = len(batch["pixel_values"]) + len(batch["pixel_values_videos"])
    assert offloaded.count((patches, vision.hidden_size)) == vision.depth
    assert calls["add_layer_norm"] == 2 * vision.depth  # in the forward, and again from what came back
