"""The jobs of jobs.py with `reuse`, and with something that happens on one rank alone."""

import contextlib
from unittest import mock

from ranks.reuse_jobs import happening
from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLVisionModel
from zero import jobs

import accel


def train(job, event=None, shares_vision=False):
    """Adds the images that each step encoded, and the hits."""
    accel.reuse.clear()
    compute_loss, encoded, hits = jobs._Trainer.compute_loss, [], []

    def counting(trainer, model, inputs, **options):
        tower = next(each.visual for each in model.modules() if "visual" in each._modules)
        sharing = accel.parallel.share_vision(model, inputs) if shares_vision else contextlib.nullcontext(inputs)
        before = accel.status().reuse
        with sharing as batch, happening(event, tower, len(encoded)):
            loss = compute_loss(trainer, model, batch, **options)
        encoded.append(accel.status().reuse.images_encoded - before.images_encoded)
        hits.append(accel.status().reuse.encoder_hits - before.encoder_hits)
        return loss

    # As in Qwen2-VL, so that `enable_input_require_grads` sends stock's backward through the encoder.
    hooking = mock.patch.object(Qwen3VLVisionModel, "_input_embed_layer", "patch_embed")
    with mock.patch.object(jobs._Trainer, "compute_loss", counting), hooking:
        found = jobs.train(job)
    found.encoded, found.hits = encoded, sum(hits)
    return found
