"""The losses of verl's actor that are a sum over the rows, however they are dealt to ranks and micro-batches."""

import sys
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from accel._internal import Draws, Probe, Results, package_of, replaced_by
from accel.patches.trainers.groups.probe import HOST, LENGTHS, Answers, cut_both_ways
from accel.patches.trainers.groups.verl_rows import setting, tables
from accel.plugin import Refusal

_BY_ROW = ("vanilla", "gspo", "sapo", "cispo", "gpg", "dro", "dppo_tv", "dppo_kl")
_SUMS = ("token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean")
_SO = "so accel does not group sequences by prompt"


def new_probe() -> Probe:
    return Probe("the loss of a step", _try)


def why_not_any_order(probe: Probe, loss: Any, batch: Any) -> Refusal | None:
    if loss is None:
        return None
    stock = getattr(sys.modules.get("verl.workers.utils.losses"), "ppo_loss", None)
    if not isinstance(loss, partial) or loss.func is not stock or "config" not in loss.keywords:
        return Refusal("unsupported", "the loss function", f"is not verl's ppo_loss, {_SO}")
    config = loss.keywords["config"]
    mode, total = config.policy_loss.get("loss_mode", "vanilla"), config.loss_agg_mode
    if mode not in _BY_ROW:
        return Refusal(
            "unsupported", "loss_mode", f"is {mode}, which may depend on how micro-batches are formed, {_SO}"
        )
    # Without a factor, this one divides by the micro-batch's width.
    if total not in _SUMS and not (total == "seq-mean-token-sum-norm" and config.loss_scale_factor):
        return Refusal(
            "unsupported", "loss_agg_mode", f"is {total}, which depends on how micro-batches are formed, {_SO}"
        )
    if setting(batch, "global_batch_size") is None:
        return Refusal(
            "unsupported",
            "global_batch_size",
            f"is not set and the loss may use the size of the micro-batch instead, {_SO}",
        )
    policy = sys.modules["verl.trainer.ppo.core_algos"].get_policy_loss_fn(mode)
    for name, function in [("ppo_loss", stock), (mode, policy)]:
        if package_of(function) != "verl":
            return replaced_by(name, function)
    return probe.why_not(HOST, (id(config), mode, total), loss)


def _try(draws: Draws, loss: Any) -> tuple[Results, Results]:
    return cut_both_ways(draws, partial(_loss, loss), [[3], [0, 2], [1]])


def _loss(loss: Any, answers: Answers) -> Tensor:
    """Each row has a prompt of one token."""
    real = pad(answers.mask, (1, 0), value=1)
    columns = {
        "prompts": real[:, :1],
        "responses": answers.mask,
        "attention_mask": real,
        "response_mask": answers.mask,
        "old_log_probs": answers.old,
        "ref_log_prob": answers.reference,
        "rollout_is_weights": (answers.old - answers.reference).exp(),
        "advantages": answers.advantages[:, None] * answers.mask,
    }
    totals = {"dp_size": 1, "batch_num_tokens": sum(LENGTHS), "global_batch_size": len(LENGTHS)}
    outputs = {"log_probs": answers.logprobs, "entropy": answers.entropy}
    packed = {name: pad(values, (0, 1))[real.bool()] for name, values in outputs.items()}
    found: Tensor = loss(model_output=packed, data=tables().get_tensordict(columns, totals), dp_group=None)[0]
    return found
