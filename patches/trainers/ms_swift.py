"""ms-swift's DPO and GRPO, which take their log-probs from the logits of every row's suffix, scored or not.

Its SFT uses the model's loss, and needs no patch. This can go once ms-swift sends only scored rows through the head.
"""

import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from accel._internal import scores, why_not_scored
from accel.patches.fingerprints import FINGERPRINTS
from accel.plugin import Patch, Refusal, recognise, splice

DPO, GRPO, MIXIN = (f"swift.rlhf_trainers.{name}" for name in ("dpo_trainer", "grpo_trainer", "rlhf_mixin"))


def _why_not(trainer: Any, model: Any, ignore_index: int = -100) -> Refusal | None:
    if trainer.template.sequence_parallel_size > 1:
        return Refusal("sharded", "ms-swift", "gathers logits or log-probs for sequence parallelism")
    if ignore_index != -100:
        return Refusal("unsupported", "label_pad_token_id", "is not -100")
    return why_not_scored(model)


def _fuse_dpo(module: ModuleType) -> None:
    mixin = sys.modules[MIXIN]
    recognise(mixin, "RLHFTrainerMixin.get_per_token_logps", FINGERPRINTS["ms-swift get_per_token_logps"])
    splice(
        module,
        "DPOTrainer.concatenated_forward",
        pattern="""
            outputs = model(**batch, use_cache=False)
            all_logits = outputs.logits
            if all_logits.shape[1] != labels.shape[1]:
                all_logits = all_logits[:, -labels.shape[1]:]
            if not self.is_encoder_decoder and self.template.sequence_parallel_size == 1:
                labels = torch.roll(labels, shifts=-1, dims=1)
            per_token_logps, mean_all_logits, loss_mask = self.get_per_token_logps(
                all_logits, labels, label_pad_token_id=self.label_pad_token_id)
        """,
        fingerprint=FINGERPRINTS["ms-swift concatenated_forward"],
        refuses="why_not(self, model, self.label_pad_token_id)",
        fused="outputs, labels, per_token_logps, mean_all_logits, loss_mask = score_pairs(model, batch, labels)",
        helpers={"why_not": _why_not, "score_pairs": _score_pairs},
    )


def _score_pairs(model: Any, batch: dict[str, Any], labels: Tensor) -> tuple[Any, Tensor, Tensor, Any, Tensor]:
    """The labels are those of the places in `logits_to_keep`, which is a count, or for one row a boolean mask."""
    labels = labels.roll(-1, 1)
    found = scores(model, batch | {"use_cache": False}, labels, mean_logits=True)
    return found.output, labels, found.logprobs, found.mean_logits, labels != -100


def _fuse_grpo(module: ModuleType) -> None:
    recognise(module, "GRPOTrainer._get_logps_via_local_forward", FINGERPRINTS["ms-swift local forward"])
    splice(
        module,
        "GRPOTrainer._get_per_token_logps_and_entropies_single",
        pattern="""
            logps, entropies = self._get_logps_via_local_forward(
                model, model_inputs, logits_to_keep, input_ids, compute_entropy=compute_entropy)
        """,
        refuses="why_not(self, model)",
        fused="logps, entropies = score_completions(self, model, model_inputs, grpo_batch, compute_entropy)",
        helpers={"why_not": _why_not, "score_completions": _score_completions},
    )


def _score_completions(
    trainer: Any, model: Any, inputs: dict[str, Any], batch: Any, entropy: bool
) -> tuple[Tensor, Tensor | None]:
    """Zero outside the completion mask. ms-swift reads nothing there, and with `padding_free` fills in -1e10."""
    ids, length = inputs["input_ids"], batch.logits_to_keep
    options = {"use_cache": False, "logits_to_keep": length + 1}
    inputs |= {name: value for name, value in options.items() if name in trainer.model_kwarg_keys}
    mask = _packed_mask(trainer, batch) if trainer.template.padding_free else batch.completion_mask
    width = length + 1 if "logits_to_keep" in inputs else ids.shape[1]
    labels = pad(ids[:, -length:].masked_fill(~mask, -100), (width - length - 1, 1), value=-100)
    found = scores(model, inputs, labels, temperature=trainer.temperature, entropy=entropy)
    suffix = slice(-length - 1, -1)
    return found.logprobs[:, suffix], None if found.entropy is None else found.entropy[:, suffix]


def _packed_mask(trainer: Any, batch: Any) -> Tensor:
    """The completion mask has a row for each sample. Unpacking the places themselves shows where each one lies."""
    mask, length = batch.completion_mask, batch.logits_to_keep
    places = torch.arange(length, dtype=torch.float32, device=mask.device)[None]
    unpacked, _ = trainer._unpad_logps_and_entropies(places, None, length, len(mask), batch.seq_lengths, False)
    return torch.isin(places, unpacked[mask])


PATCHES = [
    Patch("fused_loss", DPO, _fuse_dpo, ops=("cross_entropy",)),
    Patch("fused_loss", GRPO, _fuse_grpo, ops=("cross_entropy",)),
]
