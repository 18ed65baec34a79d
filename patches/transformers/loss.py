"""The loss. Both patches take the arguments that upstream gives its `loss_function`, which vary by release.

`loss` can go once transformers stops copying the logits to fp32, and `fused_loss` once it can do without them.
"""

import ast
import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from accel._compact._record import current
from accel._dispatch._context import PLAIN_TYPES, is_capturing, transform
from accel._loss._factors import Factors, factors_of, why_logits_are_built
from accel._loss._head import checked_labels, losses_of, summed_loss
from accel._models._families import Family
from accel._registry._op import FLOATS
from accel._splicing._pattern import dotted
from accel._splicing._skipped import Skipped, stepped_aside
from accel._splicing._source import definition, locate, recognise
from accel._splicing._splice import Splice, splice
from accel._support._log import Unavailable
from accel.patches.fingerprints import FINGERPRINTS
from accel.patches.transformers.splicers import Splicer

_REPLACED = "the loss function has been replaced"


class _Loss:
    """Stands in for transformers' ForCausalLMLoss."""

    def __init__(self) -> None:
        utilities = sys.modules["transformers.loss.loss_utils"]
        self.stock = recognise(utilities, "ForCausalLMLoss", FINGERPRINTS["ForCausalLMLoss"])
        recognise(utilities, "fixed_cross_entropy", FINGERPRINTS["fixed_cross_entropy"])
        self.skipped = Skipped("transformers", (utilities, "ForCausalLMLoss"))

    def serves(self, model: Any) -> bool:
        return model.loss_function is self.stock and not self.skipped.steps_aside("loss_function")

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
        elif isinstance(logits, Tensor) and _is_usual(logits, shifted, vocab_size):
            targets = checked_labels(shifted.to(logits.device), vocab_size, ignore_index)
            total, count = losses_of(logits, targets).sum(), (targets >= 0).sum()
        else:
            if isinstance(logits, Factors):
                logits = logits.logits()
            stepped_aside("loss_function", "the logits are sharded or float64, or the labels do not fit them")
            return self.stock(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **others)
        if num_items_in_batch is not None:
            count = num_items_in_batch
        return total / (count.to(total.device) if isinstance(count, Tensor) else count)

    def without_logits(self, head: Any, hidden: Tensor, /, *args: Any, **options: Any) -> tuple[None, Any]:
        """What the model returns as its logits, and the loss. `args` and `options` are those after the logits."""
        return None, self(_unbuilt(head, hidden), *args, **options)


def _is_traced() -> bool:
    return not is_dynamo_compiling() and transform() is not None


def _is_captured(x: Tensor) -> bool:
    return not is_dynamo_compiling() and is_capturing(x.device)


def _is_usual(logits: Tensor, labels: Tensor, vocab_size: int) -> bool:
    if type(logits) not in PLAIN_TYPES or logits.dtype not in FLOATS or _is_traced():
        return False
    one_label_per_row = logits.shape[-1] == vocab_size and labels.numel() * vocab_size == logits.numel()
    return one_label_per_row and labels.dtype == torch.int64


def _arguments(module: ModuleType, path: str, callee: str) -> str:
    """The text within the brackets of the one call."""
    nodes = ast.walk(definition(locate(module, path)))
    calls = [node for node in nodes if isinstance(node, ast.Call) and dotted(node.func) == callee]
    if len(calls) != 1:
        raise Unavailable(f"{path} calls {callee} {len(calls)} times, not once")
    return ast.unparse(calls[0])[len(callee) + 1 : -1]


def _without_copies(family: Family, module: ModuleType) -> Splice:
    """Stock holds three fp32 tensors the size of the logits in its backward."""
    path = f"{family.head}.forward"
    arguments = _arguments(module, path, "self.loss_function")
    return splice(
        module,
        path,
        pattern=f"loss = self.loss_function({arguments})",
        guard="causal_loss.serves(self)",
        fused=f"loss = causal_loss({arguments})",
        otherwise=_REPLACED,
        helpers={"causal_loss": _Loss()},
    )


def _skips_logits(model: Any, labels: Tensor | None, loss: _Loss) -> bool:
    if not model.training:
        return False
    if labels is None:
        if torch.is_grad_enabled() and not is_dynamo_compiling() and current.scored is None:
            stepped_aside("fused_loss", "the model was given no labels, so it built the logits for its caller")
        return False
    return loss.serves(model) or stepped_aside("fused_loss", f"{_REPLACED}, so it is given the logits")


def _unbuilt(head: Any, hidden: Tensor) -> Any:
    if hidden.dtype not in FLOATS or _is_traced() or _is_captured(hidden):
        reason = "the hidden states are float64, or are being traced or captured, so the logits are built"
    elif factors := factors_of(head, hidden):
        return factors
    else:
        reason = why_logits_are_built(head)
    stepped_aside("fused_loss", reason, hidden.device)
    return head(hidden)


def _without_logits(family: Family, module: ModuleType) -> Splice:
    path = f"{family.head}.forward"
    hidden = _arguments(module, path, "self.lm_head")
    arguments = _arguments(module, path, "self.loss_function")
    first, _, after_logits = arguments.partition(", ")
    uses = [node for node in ast.walk(definition(locate(module, path))) if getattr(node, "id", None) == "logits"]
    if len(uses) != 3 or first not in ("logits", "logits=logits"):
        raise Unavailable(f"{path} does more with the logits than take their loss and return them")
    return splice(
        module,
        path,
        pattern=f"""
            logits = self.lm_head({hidden})
            loss = None
            if labels is not None:
                loss = self.loss_function({arguments})
        """,
        guard="skips_logits(self, labels, causal_loss)",
        fused=f"logits, loss = causal_loss.without_logits(self.lm_head, {hidden}, {after_logits})",
        helpers={"skips_logits": _skips_logits, "causal_loss": _Loss()},
    )


SPLICERS: list[Splicer] = [_without_copies]
FUSED_SPLICERS: list[Splicer] = [_without_logits]
