"""ms-swift's DPO and GRPO, which take their log-probs from the logits of every row's suffix, scored or not.

Its SFT uses the model's loss, and needs no patch. This can go once ms-swift sends only scored rows through the head.
"""

import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from accel._internal import Draws, Probe, Results, require_confined, require_no_effects, scores, why_not_scored
from accel.patches.trainers.releases import MS_SWIFT
from accel.patches.trainers.stand_ins import VOCAB, Bigrams, plain_scores
from accel.plugin import Patch, Refusal, splice

DPO, GRPO, MIXIN = (f"swift.rlhf_trainers.{name}" for name in ("dpo_trainer", "grpo_trainer", "rlhf_mixin"))
_SKIPPED_IN_DPO = """
    outputs = model(**batch, use_cache=False)
    all_logits = outputs.logits
    if all_logits.shape[1] != labels.shape[1]:
        all_logits = all_logits[:, -labels.shape[1]:]
    if not self.is_encoder_decoder and self.template.sequence_parallel_size == 1:
        labels = torch.roll(labels, shifts=-1, dims=1)
    per_token_logps, mean_all_logits, loss_mask = self.get_per_token_logps(
        all_logits, labels, label_pad_token_id=self.label_pad_token_id)
"""


def _why_not(trainer: Any, model: Any, ignore_index: int = -100) -> Refusal | None:
    if trainer.template.sequence_parallel_size > 1:
        return Refusal("sharded", "ms-swift", "gathers logits or log-probs for sequence parallelism")
    if ignore_index != -100:
        return Refusal("unsupported", "label_pad_token_id", "is not -100")
    return why_not_scored(model)


def _fuse_dpo(module: ModuleType) -> None:
    path = "DPOTrainer.concatenated_forward"
    require_confined(module, path, "all_logits", _SKIPPED_IN_DPO)
    require_confined(module, path, "outputs", _SKIPPED_IN_DPO, "outputs.aux_loss")
    logged = (f"output['mean_{kind}_logits'] = __" for kind in ("chosen", "rejected"))
    require_confined(module, path, "mean_all_logits", *logged)  # which have no gradient
    require_no_effects(sys.modules[MIXIN], "RLHFTrainerMixin.get_per_token_logps")
    splice(
        module,
        path,
        pattern=_SKIPPED_IN_DPO,
        refuses="why_not(self, model, labels)",
        fused="outputs, labels, per_token_logps, mean_all_logits, loss_mask = score_pairs(model, batch, labels)",
        helpers={
            "why_not": partial(_why_not_pairs, Probe("get_per_token_logps", _both_for_dpo)),
            "score_pairs": _score_pairs,
        },
    )


def _why_not_pairs(probe: Probe, trainer: Any, model: Any, labels: Tensor) -> Refusal | None:
    return _why_not(trainer, model, trainer.label_pad_token_id) or probe.why_not(labels.device, id(trainer), trainer)


def _score_pairs(
    model: Any, batch: dict[str, Any], labels: Tensor, scores: Callable[..., Any] = scores
) -> tuple[Any, Tensor, Tensor, Tensor, Tensor]:
    """The labels are those of the places in `logits_to_keep`, which is a count, or for one row a boolean mask."""
    labels = labels.roll(-1, 1)
    found, is_scored = scores(model, batch | {"use_cache": False}, labels, mean_logits=True), labels != -100
    means = found.mean_logits.masked_fill(~is_scored.to(found.mean_logits.device), 0)
    return found.output, labels, found.logprobs, means, is_scored


def _both_for_dpo(draws: Draws, trainer: Any) -> tuple[Results, Results]:
    model, ids = Bigrams(draws), draws.integers(VOCAB, 2, 12)
    _, labels, *ours = _score_pairs(model, {"input_ids": ids}, ids.masked_fill(ids % 3 == 1, -100), plain_scores)
    theirs = trainer.get_per_token_logps(model(input_ids=ids).logits, labels, label_pad_token_id=-100)

    def named(logprobs: Tensor, means: Tensor, mask: Tensor) -> Results:
        return {"a log-prob": logprobs, "a mean logit": means.detach(), "the mask": mask}  # the means are only logged

    return named(*ours), named(*theirs)


def _fuse_grpo(module: ModuleType) -> None:
    require_no_effects(module, "GRPOTrainer._get_logps_via_local_forward")
    arguments = "model_inputs, logits_to_keep, input_ids, compute_entropy"
    splice(
        module,
        "GRPOTrainer._get_per_token_logps_and_entropies_single",
        pattern="""
            logps, entropies = self._get_logps_via_local_forward(
                model, model_inputs, logits_to_keep, input_ids, compute_entropy=compute_entropy)
        """,
        refuses=f"why_not(self, model) or why_unlike(self, {arguments})",
        fused=f"logps, entropies = score_completions(self, model, {arguments}, mask_of(self, grpo_batch))",
        helpers={
            "why_not": _why_not,
            "why_unlike": partial(_why_unlike, Probe("_get_logps_via_local_forward", _both_for_grpo)),
            "score_completions": _score_completions,
            "mask_of": _mask_of,
        },
    )


def _score_completions(
    trainer: Any,
    model: Any,
    inputs: dict[str, Any],
    length: int,
    ids: Tensor,
    entropy: bool,
    mask: Tensor,
    scores: Callable[..., Any] = scores,
) -> tuple[Tensor, Tensor | None]:
    """Zero outside the completion mask. ms-swift reads nothing there, and with `padding_free` fills in -1e10."""
    options = {"use_cache": False, "logits_to_keep": length + 1}
    inputs |= {name: value for name, value in options.items() if name in trainer.model_kwarg_keys}
    width = length + 1 if "logits_to_keep" in inputs else ids.shape[1]
    labels = pad(ids[:, -length:].masked_fill(~mask, -100), (width - length - 1, 1), value=-100)
    found = scores(model, inputs, labels, temperature=trainer.temperature, entropy=entropy)
    suffix = slice(-length - 1, -1)
    return found.logprobs[:, suffix], None if found.entropy is None else found.entropy[:, suffix]


def _why_unlike(
    probe: Probe, trainer: Any, inputs: dict[str, Any], length: int, ids: Tensor, entropy: bool
) -> Refusal | None:
    variant = id(trainer), trainer.temperature == 1, trainer.template.padding_free, entropy, frozenset(inputs)
    return probe.why_not(ids.device, variant, trainer, inputs, length, ids.shape, entropy)


def _both_for_grpo(
    draws: Draws, trainer: Any, inputs: dict[str, Any], length: int, shape: torch.Size, entropy: bool
) -> tuple[Results, Results]:
    """With the call's own inputs, and other tokens."""
    model, ids = Bigrams(draws), draws.integers(VOCAB, *shape)
    inputs, mask = inputs | {"input_ids": ids}, torch.ones_like(ids[:, -length:], dtype=torch.bool)
    ours = _score_completions(trainer, model, dict(inputs), length, ids, entropy, mask, plain_scores)
    theirs = trainer._get_logps_via_local_forward(model, dict(inputs), length, ids, compute_entropy=entropy)

    def named(results: tuple[Tensor, Tensor | None], given: dict[str, Any]) -> Results:
        logprobs, entropies = results
        # The cache and the number of logits change no log-prob.
        passed = {name: id(value) for name, value in given.items() if name not in ("use_cache", "logits_to_keep")}
        return {"a log-prob": logprobs, "an entropy": entropies, "what the model is given": passed}

    our_inputs, their_inputs = model.calls
    return named(ours, our_inputs), named(theirs, their_inputs)


def _mask_of(trainer: Any, batch: Any) -> Tensor:
    """The completion mask has a row for each sample. Unpacking the places themselves shows where each one lies."""
    mask: Tensor = batch.completion_mask
    if not trainer.template.padding_free:
        return mask
    length = batch.logits_to_keep
    places = torch.arange(length, dtype=torch.float32, device=mask.device)[None]
    unpacked, _ = trainer._unpad_logps_and_entropies(places, None, length, len(mask), batch.seq_lengths, False)
    return torch.isin(places, unpacked[mask])


_patch = partial(Patch, "fused_loss", ops=("cross_entropy",), tested_with=MS_SWIFT)
PATCHES = [
    _patch(DPO, _fuse_dpo, without="DPO builds the logits of all tokens at once, padding included"),
    _patch(GRPO, _fuse_grpo, without="GRPO builds the logits of all completion tokens at once, padding included"),
]
