"""What the ranks of test_verl.py run. verl rewrites transformers' classes for good, so pytest's process stays out."""

import contextlib
import functools
import importlib
from unittest import mock

import torch
from torch.distributed.fsdp import FullyShardedDataParallel
from trainers.edits import edited, misfits, warnings

import accel
from accel._loss import _head
from accel._loss._factors import Factors
from accel._loss._logprobs import head_of
from accel._models import tiny_inputs
from accel.benchmarks.suites.trainers import _verl_actor as actor
from accel.patches.trainers.releases import VERL
from helpers import fallbacks, kernel_calls

ANSWERS = ["Blue", "A fractal", "Gold"]
SCORED = len("".join(ANSWERS))


class Unsynced(FullyShardedDataParallel):
    def __new__(cls, module, **options):
        return FullyShardedDataParallel(module, **options | {"sync_module_states": False})


def own_loss(model_output, data, dp_group):
    return -model_output["log_probs"].values().mean(), {}


def _update(engine, batch, loss):
    """The loss and this rank's gradients."""
    from verl.workers.utils.losses import sft_loss

    if loss == "sft":
        places = [torch.arange(len(ids)) for ids in batch["input_ids"].unbind()]
        masks = [each >= len(each) - len(answer) for each, answer in zip(places, ANSWERS, strict=True)]
        batch["loss_mask"] = torch.nested.as_nested_tensor([mask.long() for mask in masks], layout=torch.jagged)
    functions = {"ppo": actor.ppo_loss(entropy_coeff=0.1), "sft": functools.partial(sft_loss, None), "own": own_loss}
    with engine.train_mode():
        losses = engine.forward_backward_batch(batch, functions[loss])["loss"]
        gradients = [p.grad for p in engine.module.parameters() if p.grad is not None]
        gradients = [gradient.to_local() if hasattr(gradient, "to_local") else gradient for gradient in gradients]
        losses = [*losses, 0.01]  # a floor for the relative error, since the advantages cancel and leave only rounding
        return {"loss": torch.tensor(losses), "gradients": torch.cat([each.flatten() for each in gradients])}


def step(engine, batch, loss="ppo"):
    found = actor.old_logprobs(engine, batch)
    # Others than the policy's own, so that the ratio matters.
    return found | _update(engine, actor.with_advantages(batch, found["log_probs"] + 0.1), loss)


@contextlib.contextmanager
def _patched():
    """Yields the height of each chunk of logits that accel builds."""
    rows, logits = [], Factors.logits
    accel.reset_status()
    try:
        accel.patch_all(fused_loss=True)
        with mock.patch.object(Factors, "logits", lambda self: rows.append(len(self.hidden)) or logits(self)):
            yield rows
    finally:
        accel.unpatch_all()


def new_engine(checkpoint, model, engine):
    # FSDP1 sends the weights from rank 0 only between cards. Here each rank loads its own.
    with mock.patch.multiple(
        actor.engines(), FSDP=Unsynced, get_init_weight_context_manager=lambda **_: contextlib.nullcontext
    ):
        return actor.new_engine(checkpoint, model, engine)


def _engine_and_batch(checkpoint, model=None, engine=None, **settings):
    built = new_engine(checkpoint, model or {}, engine or {})
    if isinstance(settings.get("temperature"), list):
        settings["temperature"] = torch.tensor(settings["temperature"])
    image = tiny_inputs.generated_image().resize((24, 16))
    return built, actor.rollout(built, image, "What is it?", ANSWERS, **settings)


def stock_and_patched(checkpoint, loss="ppo", in_chunks=False, meddle=contextlib.nullcontext, **options):
    """`meddle` gives a context in which some of verl's code is another's."""
    engine, batch = _engine_and_batch(checkpoint, **options)
    stock_rows, head = [], head_of(engine.module)
    with meddle(), head.register_forward_hook(lambda _, args, logits: stock_rows.append(logits[..., 0].numel())):
        stock = step(engine, batch, loss)
    chunks = (lambda factors: [slice(0, 10), slice(10, 20)]) if in_chunks else _head._chunks
    with _patched() as rows, meddle(), kernel_calls("cpu") as calls, mock.patch.object(_head, "_chunks", chunks):
        patched = step(engine, batch, loss)
        refused = fallbacks("fused_loss")
    counts = {"stock's rows": stock_rows, "rows": rows, "calls": calls}
    return {"stock": stock, "patched": patched, "fallbacks": refused} | counts


@functools.cache
def _shared_engine_and_batch(checkpoint, ulysses):
    engine = {"ulysses_sequence_parallel_size": ulysses}
    return _engine_and_batch(checkpoint, engine=engine, temperature=0.7, calculate_entropy=True)


def with_an_edit(checkpoint, module, old, new, loss="ppo", ulysses=1, later=()):
    """Two steps, stock and patched. `later` has the settings that only the second one has."""
    engine, batch = _shared_engine_and_batch(checkpoint, ulysses)
    second = batch.copy()
    importlib.import_module("verl.utils.tensordict_utils").assign_non_tensor(second, **dict(later))
    with edited(importlib.import_module(module), old, new), warnings() as messages:
        stock = [step(engine, each, loss) for each in (batch, second)]
        with _patched() as rows:
            patched = [step(engine, each, loss) for each in (batch, second)]
            return stock, patched, rows, messages, misfits(VERL)


def places_with_a_value(checkpoint):
    engine, batch = _engine_and_batch(checkpoint)
    with _patched(), engine.eval_mode():
        logprobs = engine.infer_batch(batch)["model_output"]["log_probs"]
    return [(row.isfinite().nonzero().flatten() - len(row)).tolist() for row in logprobs.unbind()]


def with_other_logprobs():
    stock = actor.engines().logprobs_from_logits
    return mock.patch.object(actor.engines(), "logprobs_from_logits", lambda *a, **k: 2 * stock(*a, **k))


def with_other_inputs():
    kind = actor.engines().FSDPEngineWithLMHead
    stock = kind.prepare_model_inputs

    def hotter(self, micro_batch):
        inputs, layout = stock(self, micro_batch)
        return inputs, layout | {"temperature_is_one": False, "temperature_rmpad": 2 * layout["temperature_rmpad"]}

    return mock.patch.object(kind, "prepare_model_inputs", hotter)


def with_flash_attn():
    """Its cross entropy needs a GPU. This has its name and its module's, which is what accel's guard looks at."""
    from verl.utils import torch_functional

    module = {"__name__": "flash_attn.ops.triton.cross_entropy", "F": torch.nn.functional}
    code = "def cross_entropy_loss(x, labels, inplace_backward): return F.cross_entropy(x, labels, reduction='none'), 0"
    exec(code, module)
    names = {"cross_entropy_loss": module["cross_entropy_loss"], "FLAH_ATTN_CROSS_ENTROPY_LOSS_AVAILABLE": True}
    return mock.patch.multiple(torch_functional, create=True, **names)
