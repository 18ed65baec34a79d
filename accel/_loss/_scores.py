"""Token log-probs for a trainer that calls the model in its own way, and has aligned the targets itself."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from accel._context import entered
from accel._loss._factors import Factors
from accel._loss._labels import Labels
from accel._loss._logprobs import Reader, head_of, is_fsdp_unit, owner_of_head, rounds_outputs
from accel._models._families import FAMILIES
from accel._report._refusal import Refusal

_KNOWN = {(family.module, family.head) for family in FAMILIES if "fused_loss" in family.patches}


class Scores(NamedTuple):
    """The tensors are in fp32, and shaped as the targets. The first two are zero where those are -100."""

    logprobs: Tensor
    entropy: Tensor | None
    mean_logits: Tensor | None
    """For logs: at every place, before the temperature, and without a gradient."""
    output: Any
    """The model's, for its auxiliary loss. Its `logits` are not logits."""


def why_not_scored(model: nn.Module) -> Refusal | None:
    """Why `scores` cannot serve this model, which may be wrapped. The trainer's own code then has to."""
    if (owner := owner_of_head(model)) is None:
        return Refusal("unsupported", type(model).__name__, "has no lm_head")
    kind = type(owner).__bases__[-1] if is_fsdp_unit(owner) else type(owner)  # FSDP2 makes a subclass
    if (kind.__module__, kind.__name__) not in _KNOWN:
        return Refusal("unsupported", kind.__name__, "may change the logits after its LM head")
    if any(parameter.dtype == torch.float64 for parameter in owner.lm_head.parameters()):
        return Refusal("dtype", "the LM head", "is in torch.float64")
    modules: list[Any] = list(model.modules())
    for module in modules[: modules.index(owner) + 1]:  # the wrappers come first
        if hasattr(module, "_orig_mod") or module._compiled_call_impl is not None:
            return Refusal("compiling", "the model", "is compiled as a whole")
        if "prompt_encoder" in module._modules:
            return Refusal("unsupported", "prompt tuning", "adds tokens to the batch")
        if rounds_outputs(module):
            return Refusal("dtype", "FSDP2's output_dtype", "would round the log-probs")
    return None


def scores(
    model: nn.Module,
    inputs: dict[str, Any],
    targets: Tensor,
    *,
    temperature: float = 1.0,
    entropy: bool = False,
    mean_logits: bool = False,
) -> Scores:
    """Runs `model(**inputs)`. For each place that `logits_to_keep` leaves, `targets` has the next token, or -100."""
    placed = targets
    if isinstance(kept := inputs.get("logits_to_keep"), Tensor):
        placed = targets.new_full(inputs["input_ids"].shape, -100)
        placed[:, kept] = targets
    reader = (_ReaderOfMeans if mean_logits else Reader)(head_of(model), targets, float(temperature), bool(entropy))
    with reader.in_place(), entered(Labels(placed)):
        output = model(**inputs)
    losses = reader.received(output.logits)
    means = reader.means if isinstance(reader, _ReaderOfMeans) else None
    return Scores(0 - losses[..., 0], losses[..., 1] if entropy else None, means, output)


class _ReaderOfMeans(Reader):
    means: Tensor

    def _from_factors(self, factors: Factors) -> Tensor:
        hidden, weight, low, b = factors
        with torch.no_grad():  # the head is linear, so the mean of its outputs is the output of its mean row
            self.means = (hidden * weight.mean(0).float()).sum(-1)
            if low is not None and b is not None:
                self.means += (low * b.mean(0).float()).sum(-1)
        return super()._from_factors(factors)

    def _from_logits(self, logits: Any) -> Tensor:
        logits = logits.full_tensor() if hasattr(logits, "full_tensor") else logits
        self.means = logits.detach().mean(-1).float()
        return super()._from_logits(logits)
