"""LLaMA-Factory's DPO holds every row's logits in fp32, and their log-softmax beside them.

This can go once `concatenated_forward` scores the labelled rows alone.
"""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from accel._internal import Draws, Probe, Results, know, locate, require_confined, scores, why_not_scored
from accel.patches.trainers.releases import LLAMA_FACTORY
from accel.patches.trainers.stand_ins import VOCAB, Bigrams, plain_scores
from accel.plugin import Patch, Refusal, splice

_TRAINER = "CustomDPOTrainer"
_FORWARD, _METRICS = f"{_TRAINER}.concatenated_forward", f"{_TRAINER}.get_batch_loss_metrics"
_SKIPPED = """
    all_logits = model(**batch, return_dict=True, use_cache=False).logits.to(torch.float32)
    all_logps, valid_length = get_batch_logps(
        logits=all_logits, labels=labels, ld_alpha=(self.ld_alpha if not is_ref_model else None)
    )
"""


def _fuse(module: ModuleType) -> None:
    _require_only_means_read(module)
    probe, ld_alpha = Probe("get_batch_logps", partial(_both, module)), "None if is_ref_model else self.ld_alpha"
    splice(
        module,
        _FORWARD,
        pattern=_SKIPPED,
        refuses=f"why_not(self, model, labels.device, {ld_alpha})",
        fused=f"all_logits, all_logps, valid_length = summed(model, batch, labels, {ld_alpha})",
        helpers={
            "why_not": partial(_why_not, getattr(module, _TRAINER), locate(module, _METRICS), probe),
            "summed": _summed_logprobs,
        },
    )


def _require_only_means_read(module: ModuleType) -> None:
    """Follows the logits to the logs, since each place's mean logit will stand in for them."""
    halves = "chosen_logits, rejected_logits = all_logits.split(__, dim=0)"
    require_confined(module, _FORWARD, "all_logits", _SKIPPED, halves)
    require_confined(module, _METRICS, "self.concatenated_forward", "model_output = __")
    require_confined(module, _METRICS, "model_output", "model_output[__]")
    for name in ("chosen_logits", "rejected_logits"):
        require_confined(module, _FORWARD, name, f"{{'{name}': {name}}}")
        require_confined(module, _METRICS, f"model_output['{name}']", f"policy_{name} = model_output['{name}']")
        require_confined(module, _METRICS, f"policy_{name}", f"policy_{name}.mean().item()")


def _why_not(
    kind: type, reader: object, probe: Probe, trainer: Any, model: Any, device: torch.device, ld_alpha: float | None
) -> Refusal | None:
    if getattr(trainer.get_batch_loss_metrics, "__func__", None) is not reader or type(trainer) is not kind:
        return Refusal("replaced", "the DPO trainer", "has been subclassed or changed, so it may need the full logits")
    return why_not_scored(model) or probe.why_not(device, ld_alpha, ld_alpha)


def _summed_logprobs(
    model: Any, batch: dict[str, Any], labels: Tensor, ld_alpha: float | None, scores: Callable[..., Any] = scores
) -> tuple[Tensor | None, Tensor, Tensor]:
    """Each place's mean logit, which is all that the logs take from the logits; each row's log-prob; and its length."""
    targets = pad(labels[:, 1:], (0, 1), value=-100)
    found = scores(model, batch | {"return_dict": True, "use_cache": False}, targets, mean_logits=True)
    logprobs, scored = found.logprobs, (targets != -100).to(found.logprobs.device)
    lengths = scored.sum(-1)
    if ld_alpha is not None:  # LD-DPO discounts what the longer answer of a pair has over
        ends = scored.int().argmax(-1) + lengths.view(2, -1).amin(0).repeat(2)
        is_beyond = torch.arange(scored.shape[1], device=ends.device) >= ends[:, None]
        logprobs = torch.where(is_beyond, ld_alpha * logprobs, logprobs)
    return found.mean_logits, logprobs.sum(-1), lengths


def _both(module: ModuleType, draws: Draws, ld_alpha: float | None) -> tuple[Results, Results]:
    """Two pairs, of which the first has the longer chosen answer, and the second the longer rejected one."""
    model, ids = Bigrams(draws), draws.integers(VOCAB, 4, 10)
    places = torch.arange(ids.shape[1], device=ids.device)
    is_answer = torch.stack([(places >= start) & (places < end) for start, end in [(2, 10), (4, 6), (2, 5), (4, 9)]])
    labels = ids.masked_fill(~is_answer, -100)
    _, *ours = _summed_logprobs(model, {"input_ids": ids}, labels, ld_alpha, plain_scores)
    theirs = module.get_batch_logps(logits=model(input_ids=ids).logits, labels=labels, ld_alpha=ld_alpha)
    names = "a log-prob", "a length"
    return dict(zip(names, ours, strict=True)), dict(zip(names, theirs, strict=True))


def declare() -> None:
    """It wraps a check for packages, which the processors' code reaches. Whatever that answers, it changes no pixel."""
    stock, theirs = "transformers.utils.import_utils:_is_package_available", "llamafactory.extras.packages"
    know(f"{theirs}:_patched_is_package_available", None, stands_for=[stock], under=["bypass"])
    know(stock, None, stands_for=[f"{theirs}:_orig_is_package_available"], under=["bypass"])


PATCHES = [
    Patch(
        "fused_loss",
        "llamafactory.train.dpo.trainer",
        _fuse,
        ops=("cross_entropy",),
        tested_with=LLAMA_FACTORY,
        without="DPO holds the logits of every token in fp32",
    )
]
