"""The loss. Both patches take the arguments that upstream gives its `loss_function`, which vary by release.

`loss` can go once transformers stops copying the logits to fp32, and `fused_loss` once it can do without them.
"""

import ast
import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from accel._internal import (
    Factors,
    Labels,
    SkippedCode,
    Status,
    calls,
    capture,
    checked_labels,
    current,
    definition,
    factors_of,
    gathered,
    locate,
    losses_of,
    record,
    summed_loss,
    transform,
    why_no_graph_break,
    why_not_float,
    why_not_plain_float,
)
from accel.patches.fingerprints import FINGERPRINTS
from accel.patches.transformers.modeling import Modeling, per_family
from accel.plugin import Refusal, Unavailable, note_refusal, recognise, splice, why_not_tolerated


class _Loss:
    """Stands in for transformers' ForCausalLMLoss."""

    def __init__(self) -> None:
        utilities = sys.modules["transformers.loss.loss_utils"]
        self.stock = recognise(utilities, "ForCausalLMLoss", FINGERPRINTS["ForCausalLMLoss"])
        recognise(utilities, "fixed_cross_entropy", FINGERPRINTS["fixed_cross_entropy"])
        self.skipped = SkippedCode("transformers", (utilities, "ForCausalLMLoss"))

    def why_not(self, model: Any) -> Refusal | None:
        if model.loss_function is not self.stock:
            return Refusal("replaced", "the loss function", "has been replaced")
        return self.skipped.why_not_stock()

    def __call__(
        self,
        logits: Tensor | Factors,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **others: Any,
    ) -> Any:
        shifted = functional.pad(labels, (0, 1), value=ignore_index)[..., 1:] if shift_labels is None else shift_labels
        count: Tensor | int
        if isinstance(logits, Factors) and len(logits.weight) == vocab_size and shifted.dtype == torch.int64:
            # How many rows there are depends on the data, so the compiler's graph ends here.
            run = torch.compiler.disable(summed_loss) if is_dynamo_compiling() else summed_loss
            total, count = run(logits, shifted, ignore_index)
        else:
            if isinstance(logits, Factors):
                logits = logits.logits()
            if note_refusal("loss", _why_not_logits(logits, shifted, vocab_size)):
                return self.stock(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **others)
            targets = checked_labels(shifted.to(logits.device), vocab_size, ignore_index)
            total, count = losses_of(logits, targets).sum(), (targets >= 0).sum()
        if num_items_in_batch is not None:
            count = num_items_in_batch
        return total / (count.to(total.device) if isinstance(count, Tensor) else count)

    def without_logits(self, head: Any, hidden: Tensor, /, *args: Any, **options: Any) -> tuple[None, Any]:
        """What the model returns as its logits, and the loss. `args` and `options` are those after the logits."""
        return None, self(_unbuilt(head, hidden), *args, **options)

    def with_logits(self, model: Any, /, *args: Any, **options: Any) -> Any:
        if not is_dynamo_compiling() and model.training and _is_plain_head(model.lm_head):
            record.counters["loss"]["could_be_fused"] += 1
        return self(*args, **options)


def _is_plain_head(head: Any) -> bool:
    return type(head) is nn.Linear and head.bias is None and not why_not_tolerated(gathered(head), "bypass")


def _why_traced() -> Refusal | None:
    return None if is_dynamo_compiling() else transform()


def _why_not_logits(logits: Tensor, labels: Tensor, vocab_size: int) -> Refusal | None:
    if refusal := why_not_plain_float("the LM head's output", logits):
        return refusal
    if logits.shape[-1] != vocab_size or labels.numel() * vocab_size != logits.numel():
        return Refusal("unsupported", "the labels", "do not match the shape of the logits")
    return (
        _why_traced()
        if labels.dtype == torch.int64
        else Refusal("dtype", "the labels", f"have dtype {labels.dtype}, not torch.int64")
    )


def _arguments(module: ModuleType, path: str, callee: str) -> str:
    """The text within the brackets of the one call."""
    found = [call for call in calls(definition(locate(module, path))) if ast.unparse(call.func) == callee]
    if len(found) != 1:
        raise Unavailable(Refusal("replaced", path, f"calls {callee} {len(found)} times, not once"))
    return ast.unparse(found[0])[len(callee) + 1 : -1]


def _without_copies(model: Modeling) -> None:
    """Stock holds three fp32 tensors the size of the logits in its backward."""
    path = model.forward("head")
    arguments = _arguments(model.module, path, "self.loss_function")
    splice(
        model.module,
        path,
        pattern=f"loss = self.loss_function({arguments})",
        refuses="causal_loss.why_not(self)",
        fused=f"loss = causal_loss.with_logits(self, {arguments})",
        helpers={"causal_loss": _Loss()},
    )


def _has_a_loss_to_train(model: Any, labels: Tensor | None) -> bool:
    is_unscored = labels is None and not is_dynamo_compiling() and current(Labels) is None
    if model.training and is_unscored and torch.is_grad_enabled():
        note_refusal(
            "fused_loss",
            Refusal(
                "unsupported",
                "the model",
                "was called without labels, so it built the full logits (pass labels, or use accel.token_logprobs)",
            ),
        )
    return model.training and labels is not None


def _unbuilt(head: Any, hidden: Tensor) -> Any:
    refusal = capture(hidden.device) or why_not_float("the LM head's input", hidden) or _why_traced()
    found = refusal or why_no_graph_break() or factors_of(gathered(head), hidden)
    if isinstance(found, Factors):
        return found
    note_refusal("fused_loss", found, hidden.device)
    return head(hidden)


def head_and_loss(model: Modeling) -> str:
    """The pattern of the statements that make the logits and the loss."""
    module, path = model.module, model.forward("head")
    return f"""
        logits = self.lm_head({_arguments(module, path, "self.lm_head")})
        loss = None
        if labels is not None:
            loss = self.loss_function({_arguments(module, path, "self.loss_function")})
    """


def _without_logits(model: Modeling) -> None:
    module, path = model.module, model.forward("head")
    hidden = _arguments(module, path, "self.lm_head")
    arguments = _arguments(module, path, "self.loss_function")
    first, _, after_logits = arguments.partition(", ")
    uses = [node for node in ast.walk(definition(locate(module, path))) if getattr(node, "id", None) == "logits"]
    if len(uses) != 3 or first not in ("logits", "logits=logits"):
        raise Unavailable(
            Refusal("replaced", path, "uses the logits for more than computing the loss and returning them")
        )
    splice(
        module,
        path,
        pattern=head_and_loss(model),
        guard="has_a_loss_to_train(self, labels)",
        refuses="causal_loss.why_not(self)",
        fused=f"logits, loss = causal_loss.without_logits(self.lm_head, {hidden}, {after_logits})",
        helpers={"has_a_loss_to_train": _has_a_loss_to_train, "causal_loss": _Loss()},
    )


def _advice(status: Status) -> str:
    is_unasked = any(patch.name == "fused_loss" and patch.cause == "not asked for" for patch in status.patches)
    if is_unasked and record.counters["loss"]["could_be_fused"] and not any(f.name == "loss" for f in status.fallbacks):
        return (
            "The loss was computed from the full logits. fused_loss=True would compute logits only for the labelled "
            "tokens."
        )
    return ""


_FUSED_OPS = "cross_entropy", "linear_cross_entropy"
PATCHES = [
    *per_family("loss", _without_copies, ops=("cross_entropy",)),
    *per_family("fused_loss", _without_logits, ops=_FUSED_OPS, opt_in=True, label="the loss", advice=_advice),
]
