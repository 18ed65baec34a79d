"""Liger with all its defaults, which takes a GPU or the CUDA rig: its loss kernel, and graphs."""

import family_models
import pytest
import torch
from other_patchers import undone

import accel
import shared_batches
from helpers import assert_close

triton, tl = pytest.importorskip("triton"), pytest.importorskip("triton.language")


def rsqrt(x):
    return tl.rsqrt(x)


@pytest.mark.rig("cuda")
@pytest.mark.on_demand
@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen3"])
def test_compact_and_replay_as_a_trainer_applies_it(model_type, monkeypatch):
    liger = pytest.importorskip("liger_kernel.transformers")
    monkeypatch.setattr("liger_kernel.ops.rms_norm.rsqrt", triton.jit(rsqrt))  # the rig has no libdevice
    batch = shared_batches.batch_of(shared_batches.GROUP, device="cuda")
    if model_type == "qwen3":
        batch = {name: batch[name] for name in ("input_ids", "attention_mask")}
    prompt = torch.tensor([[1, 2, 3]], device="cuda")

    def run():
        results = shared_batches.step(model, batch)
        assert "logits" not in results
        return results, model.eval().generate(prompt, min_new_tokens=14, max_new_tokens=14, do_sample=False)

    with undone():
        model = family_models.build(model_type).cuda()
        accel.patch_all(compact=True, strict=True)
        getattr(liger, f"apply_liger_kernel_to_{model_type}")(model=model)
        (ours, our_tokens), status = run(), accel.status()
        accel.unpatch_all()
        theirs, their_tokens = run()
    assert_close(ours, theirs, 1e-4)
    assert torch.equal(our_tokens, their_tokens)
    assert status.compact.shared_tokens
    assert status.decoding.replayed_steps
