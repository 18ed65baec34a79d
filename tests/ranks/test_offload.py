"""transformers' own activation offload reaches the vision tower, patched as it is stock."""

import inspect

import pytest
import torch

import accel
from accel._models import tiny_model
from helpers import assert_close, kernel_calls


def test_offload_holds_the_vision_blocks_inputs(monkeypatch):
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
