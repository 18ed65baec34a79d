"""LLaMA-Factory's DPO holds every row's logits in fp32, and their log-softmax beside them.

This can go once `concatenated_forward` scores the labelled rows alone.
"""

from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from accel._internal import require_known, scores, why_not_scored
from accel.patches.fingerprints import FINGERPRINTS
from accel.plugin import Patch, Refusal, recognise, splice

_TRAINER = "CustomDPOTrainer"


def _fuse(module: ModuleType) -> None:
    require_known(module.get_batch_logps, FINGERPRINTS["LLaMA-Factory get_batch_logps"])
    reader = recognise(
        module, f"{_TRAINER}.get_batch_loss_metrics", FINGERPRINTS["LLaMA-Factory get_batch_loss_metrics"]
    )
    splice(
        module,
        f"{_TRAINER}.concatenated_forward",
        fingerprint=FINGERPRINTS["LLaMA-Factory concatenated_forward"],
        pattern="""
            all_logits: torch.Tensor = model(**batch, return_dict=True, use_cache=False).logits.to(torch.float32)
            all_logps, valid_length = get_batch_logps(
                logits=all_logits, labels=labels, ld_alpha=(self.ld_alpha if not is_ref_model else None)
            )
        """,
        refuses="why_not(self, model)",
        fused="all_logits, all_logps, valid_length = summed(model, batch, labels, self.ld_alpha, is_ref_model)",
        helpers={"why_not": partial(_why_not, getattr(module, _TRAINER), reader), "summed": _summed_logprobs},
    )


def _why_not(kind: type, reader: object, trainer: Any, model: Any) -> Refusal | None:
    if getattr(trainer.get_batch_loss_metrics, "__func__", None) is not reader or type(trainer) is not kind:
        return Refusal("replaced", "the DPO trainer", "has been extended, and may read more than the mean logit")
    return why_not_scored(model)


def _summed_logprobs(
    model: Any, batch: dict[str, Any], labels: Tensor, ld_alpha: float | None, is_reference: bool
) -> tuple[Tensor | None, Tensor, Tensor]:
    """Each place's mean logit, which is all that the logs take from the logits; each row's log-prob; and its length."""
    targets = pad(labels[:, 1:], (0, 1), value=-100)
    found = scores(model, batch | {"return_dict": True, "use_cache": False}, targets, mean_logits=True)
    logprobs, scored = found.logprobs, (targets != -100).to(found.logprobs.device)
    lengths = scored.sum(-1)
    if ld_alpha is not None and not is_reference:  # LD-DPO discounts what the longer answer of a pair has over
        ends = scored.int().argmax(-1) + lengths.view(2, -1).amin(0).repeat(2)
        is_beyond = torch.arange(scored.shape[1], device=ends.device) >= ends[:, None]
        logprobs = torch.where(is_beyond, ld_alpha * logprobs, logprobs)
    return found.mean_logits, logprobs.sum(-1), lengths


PATCHES = [Patch("fused_loss", "llamafactory.train.dpo.trainer", _fuse, ops=("cross_entropy",))]
