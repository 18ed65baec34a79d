"""The losses of TRL's GRPO and RLOO that are a sum over the rows, whichever of them meet in a micro-batch."""

import collections
import copy
import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor

from accel._internal import Draws, Probe, Results, package_of, replaced_by
from accel.patches.trainers.groups.probe import HOST, LENGTHS, Answers, cut_both_ways
from accel.plugin import Refusal

_BY_ROW = ("dapo", "grpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo")
_SEE_A_MICRO_BATCH = ("training_step", "compute_loss", "_compute_loss", "_get_per_token_logps_and_entropies")


def new_probe() -> Probe:
    return Probe("the loss of a step", _try)


def why_not_any_order(probe: Probe, trainer: Any) -> Refusal | None:
    for name in _SEE_A_MICRO_BATCH:
        method = getattr(trainer, name)
        if package_of(getattr(method, "__func__", method)) not in ("trl", "transformers"):
            return replaced_by(name, method)
    kind = getattr(trainer, "loss_type", _BY_ROW[0])  # RLOO has one loss
    of_the_micro_batch = {
        "loss_type": kind not in _BY_ROW,
        "top_entropy_quantile": getattr(trainer, "top_entropy_quantile", 1) < 1,
        "entropy_coef": getattr(trainer, "entropy_coef", 0) or getattr(trainer, "use_adaptive_entropy", False),
        "router_aux_loss_coef": getattr(trainer, "aux_loss_enabled", False),
    }
    for setting, is_set in of_the_micro_batch.items():
        if is_set:
            return Refusal(
                "unsupported",
                setting,
                "makes the loss depend on which sequences share a micro-batch, so accel does not group them by prompt",
            )
    return probe.why_not(HOST, (id(trainer), kind), trainer)


def _try(draws: Draws, trainer: Any) -> tuple[Results, Results]:
    return cut_both_ways(draws, partial(_loss, trainer), [[2, 0], [3, 1]])


class _OneProcess:
    """In the accelerator's place, so that a trial on one rank waits for no other."""

    device, num_processes, sync_gradients = HOST, 1, False

    def gather(self, tensor: Tensor, *args: Any, **options: Any) -> Tensor:
        return tensor

    gather_for_metrics = reduce = pad_across_processes = gather


def _loss(trainer: Any, answers: Answers) -> Tensor:
    """By a copy of the trainer, which logs nothing and calls no model."""
    twin = copy.copy(trainer)
    twin.accelerator = _OneProcess()
    twin._metrics = collections.defaultdict(lambda: collections.defaultdict(list))
    twin._get_per_token_logps_and_entropies = lambda *args, **options: (answers.logprobs, answers.entropy, None)
    prompts = torch.ones_like(answers.mask[:, :1])
    inputs = {
        "prompt_ids": prompts,
        "prompt_mask": prompts,
        "completion_ids": answers.mask,
        "completion_mask": answers.mask,
        "advantages": answers.advantages,
        "num_items_in_batch": answers.mask.new_tensor(sum(LENGTHS)),
        "old_per_token_logps": answers.old,
        "old_logps": (answers.old * answers.mask).sum(1),
        "ref_per_token_logps": answers.reference,
        "sampling_per_token_logps": answers.reference,
        "importance_sampling_ratio": ((answers.old - answers.reference) * answers.mask).exp(),
    }
    loss: Tensor = inspect.unwrap(type(twin).compute_loss)(twin, None, inputs)  # beneath TRL's profiler
    return loss
