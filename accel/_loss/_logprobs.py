"""Token log-probs through the model's own call, by hooks on its head that last for that call."""

import contextlib
import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from accel._context import entered
from accel._guards._decorators import beneath_decorators
from accel._guards._gathering import gathered, is_partitioned
from accel._guards._trust import is_trusted
from accel._loss._factors import Factors, factors_of
from accel._loss._head import checked_labels, losses_of, token_losses
from accel._loss._labels import Labels
from accel._registry._discovery import registry
from accel._report._record import note_refusal
from accel._report._refusal import Refusal


@dataclass(frozen=True)
class TokenLogprobs:
    """The result of `token_logprobs`. Entry i of a sequence belongs to token i + 1, and is zero if that label is -100.

    Attributes:
        logprobs: The log-probability of each label, in fp32, of shape `[batch, length - 1]`.
        entropy: The entropy of each prediction in nats, of the same shape and dtype, or None if it was not asked for.
    """

    logprobs: Tensor
    entropy: Tensor | None


def token_logprobs(
    model: nn.Module, *, labels: Tensor, temperature: float = 1.0, entropy: bool = False, **batch: Any
) -> TokenLogprobs:
    """Runs the model and returns the log-probability of each label, without building the full logits.

    It calls `model(**batch)`, so wrappers such as PEFT, DDP and FSDP2 work. It does not need `patch_all`. If the LM
    head cannot be fused, for example because it has a hook or a bias, the full logits are built and `status` lists a
    fallback.

    Args:
        model: A language model whose `lm_head` produces the logits, or a wrapper around one.
        labels: Token ids of shape `[batch, length]`, aligned with `input_ids` as for the loss. Positions with the label
            -100 are skipped.
        temperature: The number by which the logits are divided before the softmax.
        entropy: Whether to compute the entropy of each prediction too.
        **batch: The model's inputs, such as `input_ids`, `attention_mask` and `pixel_values`.

    Returns:
        An object with the attributes `logprobs` and `entropy`. Both are differentiable fp32 tensors of shape `[batch,
        length - 1]`, but `entropy` is None unless it was asked for. Entry i of a sequence belongs to token i + 1, and
        is zero if that label is -100.

    Raises:
        TypeError: If `labels` is not a two-dimensional integer tensor, or the model has no `lm_head`.
        ValueError: If `temperature` is not positive and finite, or the labels do not line up with the tokens that reach
            the LM head.
        IndexError: If a label is neither in the vocabulary nor -100.
        RuntimeError: If the model changes the logits after `lm_head`, as a soft cap does.

    Example::

        result = accel.token_logprobs(model, labels=labels, entropy=True, **batch)
        sequence_logprobs = result.logprobs.sum(-1)
    """
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be positive and finite, not {temperature}")
    if not isinstance(labels, Tensor) or labels.dim() != 2 or labels.is_floating_point():
        raise TypeError("labels must be a tensor of integers, shaped [batch, length]")
    registry()  # whose plugins say which wrappers and hooks of a head are trusted
    reader = Reader(head_of(model), pad(labels[:, 1:].long(), (0, 1), value=-100), float(temperature), bool(entropy))
    with reader.in_place(), entered(Labels(reader.labels)):
        output = model(**{"use_cache": False} | batch | {"return_dict": True})
    losses = reader.received(output["logits"])[:, :-1]
    return TokenLogprobs(0 - losses[..., 0], losses[..., 1] if entropy else None)


def owner_of_head(model: nn.Module) -> Any:
    """The language model beneath any wrappers, or None."""
    return next((module for module in model.modules() if "lm_head" in module._modules), None)


def head_of(model: nn.Module) -> nn.Module:
    if (owner := owner_of_head(model)) is None or owner.lm_head is None:
        raise TypeError(f"token_logprobs needs a language model with an lm_head, and {type(model).__name__} has none")
    head: nn.Module = owner.lm_head
    return head


def is_fsdp_unit(module: object) -> bool:
    return hasattr(module, "_get_fsdp_state")


def rounds_outputs(module: Any) -> bool:
    """Whether it is an FSDP2 unit whose `output_dtype` would round the log-probs."""
    return is_fsdp_unit(module) and module._get_fsdp_state()._mp_policy.output_dtype not in (None, torch.float32)


def _inside_its_hooks(head: Any) -> Any:
    """A head that FSDP2 or ZeRO-3 shards, seen from between their hooks. The reader's run there, where it is whole."""
    if not (is_fsdp_unit(head) or is_partitioned(head)) or rounds_outputs(head):
        return head
    inside = object.__new__(type(head))
    vars(inside).update(vars(head))
    for kind in ("_forward_pre_hooks", "_forward_hooks"):
        hooks = vars(head)[kind].items()
        vars(inside)[kind] = {key: hook for key, hook in hooks if not is_trusted(beneath_decorators(hook), "reshape")}
    return inside


class Reader:
    """Has the head return losses for logits. They leave by the model's output, where DDP and FSDP2 look for them."""

    def __init__(self, head: Any, labels: Tensor, temperature: float, entropy: bool) -> None:
        self.head, self.labels, self.options = head, labels, (temperature, entropy)
        self.thread, self.hooks = threading.get_ident(), contextlib.ExitStack()
        self.factors: Factors | None = None
        self.losses: Tensor | None = None
        self.sent: Tensor | None = None

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        with self.hooks:
            self.hooks.enter_context(self.head.register_forward_pre_hook(torch.compiler.disable(self._before)))
            yield

    def _before(self, head: Any, args: tuple[Tensor, ...]) -> tuple[Tensor] | None:
        if threading.get_ident() != self.thread:
            return None
        self.hooks.close()  # or the head would not be bare
        found = factors_of(gathered(_inside_its_hooks(head)), args[0])
        self.factors = found if isinstance(found, Factors) else None
        # The factors are read before FSDP2 frees the weight. Logits are read after every hook that may change them.
        after = head.register_forward_hook(torch.compiler.disable(self._after), prepend=self.factors is not None)
        self.hooks.enter_context(after)
        if isinstance(found, Refusal):
            note_refusal("token_logprobs", found, args[0].device)
            return None
        self._fitting(args[0])
        return (args[0][:, :0],)

    def _after(self, head: Any, args: object, logits: Tensor) -> Tensor | None:
        if threading.get_ident() != self.thread:
            return None
        self.hooks.close()
        self.losses = self._from_logits(logits) if self.factors is None else self._from_factors(self.factors)
        self.sent = self.losses.clone()
        return self.sent

    def _from_factors(self, factors: Factors) -> Tensor:
        return token_losses(factors, self.labels, *self.options)

    def _from_logits(self, logits: Any) -> Tensor:
        logits = self._fitting(logits.full_tensor() if hasattr(logits, "full_tensor") else logits)
        labels = checked_labels(self.labels.to(logits.device), logits.shape[-1], -100)
        return losses_of(logits, labels, *self.options).view(*self.labels.shape, 1 + self.options[1])

    def _fitting(self, states: Tensor) -> Tensor:
        if states.shape[:-1] != self.labels.shape:
            shapes = f"the shape {list(self.labels.shape)}, but the LM head got {list(states.shape[:-1])} tokens"
            raise ValueError(
                f"the labels have {shapes}. Align them with input_ids, and do not use logits_to_keep or prompt tuning"
            )
        return states

    def received(self, output: Tensor) -> Tensor:
        if self.losses is None:  # a compiled graph does not see new hooks
            note_refusal(
                "token_logprobs",
                Refusal("compiling", "the LM head", "is compiled, so it ran without accel's hooks"),
                output.device,
            )
            return self._from_logits(output)
        untouched = output is self.sent and not output.is_inference() and not output._version
        if not (untouched or _same(output, self.losses)):
            raise RuntimeError(
                "token_logprobs does not support this model, because something changes the logits after lm_head. "
                "That may be the model itself, or a wrapper such as FSDP2 with output_dtype"
            )
        return output


def _same(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and torch.equal(a.nan_to_num(), b.nan_to_num().to(a.device))
