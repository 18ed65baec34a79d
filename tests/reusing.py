"""Programs of several calls, with and without `reuse`."""

import contextlib
import dataclasses
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves

import accel
from accel._dispatch._accuracy import full_fp32
from accel._models._families import FAMILIES
from generation import generate
from helpers import assert_close
from shared_batches import batch_of

COVERED = [family.model_type for family in FAMILIES if "reuse" in family.patches]
WITH_TOWERS = [family.model_type for family in FAMILIES if "reuse" in family.patches and family.vision]
ANSWER = 4  # tokens


@contextlib.contextmanager
def reusing():
    """Yields what, on exit, has the growth of each total in `status().reuse`."""
    grown, before = SimpleNamespace(), dataclasses.asdict(accel.status().reuse)
    yield grown
    vars(grown).update({name: getattr(accel.status().reuse, name) - total for name, total in before.items()})


def like_stock(program, device="cpu", tolerance=1e-4, **options):
    """Requires that `program()` gives stock's results under `reuse`, and returns the totals."""
    accel.unpatch_all()
    with full_fp32(torch.device(device)):
        stock = tree_leaves(program())
        accel.patch_all(reuse=True, strict=True, **options)
        results = tree_leaves(program())
    for result, expected in zip(results, stock, strict=True):
        if torch.is_tensor(expected) and expected.is_floating_point():
            assert_close(result, expected, tolerance)
        else:
            assert torch.equal(result, expected) if torch.is_tensor(expected) else result == expected
    return accel.status().reuse


def prompts(model, rows):
    """Padded on the left."""
    lengths = [batch_of([row])["input_ids"].shape[1] for row in rows]
    batch = batch_of(rows, [max(lengths) - length for length in lengths], model.device)
    if not hasattr(model.config, "vision_config") or hasattr(model.config, "audio_config"):
        batch.pop("mm_token_type_ids", None)
    return batch


def ask(model, *rows, tokens=ANSWER, **options):
    """Each row's answer, and the logits."""
    output = generate(model, prompts(model, rows), tokens, **options)
    return output.sequences[:, -len(output.logits) :].tolist(), torch.stack(output.logits)


def chat(model, *turns, **options):
    """Each turn's prompt is all that has been said so far."""
    said, results = [], []
    for turn in turns:
        results.append(ask(model, said + turn, **options))
        said += turn + results[-1][0][0]
    return results


def features(model, *images, **options):
    batch = batch_of([images], device=model.device)
    tower = next(each.visual for each in model.modules() if "visual" in each._modules)
    return tower(batch["pixel_values"].to(tower.dtype), grid_thw=batch["image_grid_thw"], **options)


@contextlib.contextmanager
def rows_through(weight):
    """Yields a list of how many rows a layer's weight is applied to in each call. Unlike a hook, no guard minds it."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            is_applied = any(word in operator.__name__ for word in ("mm", "linear", "conv"))
            if is_applied and any(torch.is_tensor(arg) and arg.data_ptr() == weight.data_ptr() for arg in args):
                counts.append(result.numel() // len(weight))
            return result

    counts = []
    with Counting():
        yield counts
