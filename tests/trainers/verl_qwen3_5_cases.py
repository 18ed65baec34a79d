"""What the ranks of test_verl_qwen3_5.py run."""

import contextlib
import importlib
from unittest import mock

from trainers import verl_cases

import accel
from accel._loss._factors import Factors
from accel._models._families import BY_TYPE
from accel._support import _log
from helpers import kernel_calls

OPTIONS = {"fused_loss": True, "compact": True}


@contextlib.contextmanager
def _stock_forwards_afterwards():
    """verl replaces them for good, and accel could then never come first again."""
    with contextlib.ExitStack() as undo:
        for family in (BY_TYPE["qwen3_5"], BY_TYPE["qwen3_5_moe"]):
            module = importlib.import_module(family.module)
            for part in ("head", "body", "layer", "delta_net"):
                kind = getattr(module, family.name(part, module))
                undo.callback(setattr, kind, "forward", kind.forward)
            tower = getattr(module, family.name("tower", module))
            undo.callback(setattr, tower, "fast_pos_embed_interpolate", tower.fast_pos_embed_interpolate)
        yield


def verls_and_patched(checkpoint, first, **options):
    """With accel's entry point, `first` is accel: verl loads that before it builds a model."""
    rows, logits = [], Factors.logits
    counting = mock.patch.object(Factors, "logits", lambda self: rows.append(len(self.hidden)) or logits(self))
    accel.reset_status()
    with _stock_forwards_afterwards():
        if first == "accel":
            accel.patch_all(**OPTIONS)
        engine, batch = verl_cases._engine_and_batch(checkpoint, **options)
        if first == "verl":
            accel.patch_all(**OPTIONS)
        with counting, kernel_calls("cpu") as calls, mock.patch.object(_log, "_said", {}) as said:
            patched = verl_cases.step(engine, batch)
        status = accel.status()
        accel.unpatch_all()
        verls = verl_cases.step(engine, batch)
    module = BY_TYPE[engine.model_config.hf_config.model_type].module
    replaced = {each.name for each in status.patches if (each.module, each.cause) == (module, "replaced")}
    counts = {"rows": rows, "calls": calls, "shared": status.compact.shared_tokens}
    return {"verl's": verls, "patched": patched, "replaced": replaced, "warnings": said} | counts
