"""The public way to train the head, and what it adds to the model's forward."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from accel._context import current, entered
from accel._loss._logprobs import is_fsdp_unit, owner_of_head
from accel._models._mtp_checkpoint import mtp_family
from accel._models._mtp_head import loaded_head, new_head
from accel._models._vllm_weights import chosen
from accel._mtp._loss import head_loss
from accel._mtp._tokens import IGNORED, Tokens, joined, tokens_of
from accel._splicing._patching import is_on
from accel._support._log import Unavailable

_USUAL_WEIGHT = 0.1
SETTINGS = "accel_mtp_loss"  # an attribute of the model and of its text model, which copies and pickles keep


def train_mtp(
    model: nn.Module, *, depths: int = 3, weight: float | None = None, alone: bool = False, new: bool = False
) -> None:
    """Attaches the multi-token prediction (MTP) head of Qwen3.5 to the model as `model.mtp`, so that it is trained.

    From then on, a forward with labels adds the loss of the MTP head to the loss that it returns. Call this function
    after `accel.patch_all()`, and before you give the model to PEFT, FSDP or a trainer.

    Args:
        model: A dense or MoE Qwen3.5 model for conditional generation. It is changed in place.
        depths: The number of consecutive tokens that the head learns to draft.
        weight: The factor on the loss of the head. The default is 0.1, or 1 with `alone`.
        alone: Trains only the head. The rest of the model is frozen, and the main loss is left out.
        new: Starts from random weights, whether or not the checkpoint has an MTP head.

    Raises:
        RuntimeError: If the `mtp` patch is not in effect.
        TypeError: If the model is not a Qwen3.5 model for conditional generation.
        ValueError: If `depths` or `weight` is out of range, the model is already wrapped or sharded, or its checkpoint
            has no usable head and `new` is not set.
    """
    weight = (1.0 if alone else _USUAL_WEIGHT) if weight is None else weight
    if type(depths) is not int or depths < 1:
        raise ValueError(f"depths must be a positive integer, not {depths!r}")
    if not 0 <= weight < math.inf:
        raise ValueError(f"weight must be finite and not negative, not {weight}")
    if not is_on("mtp"):
        raise RuntimeError("call accel.patch_all() before train_mtp, and do not skip the patch 'mtp'")
    target: Any = owner_of_head(model)
    family = target and mtp_family(target)
    if not family or family.head not in [kind.__name__ for kind in type(target).__mro__]:
        raise TypeError(f"train_mtp takes Qwen3.5's classes for conditional generation, not {type(model).__name__}")
    if new or attached_head(target) is None:
        _attach(model, target, new)
    for each in (target, target.get_decoder()):
        setattr(each, SETTINGS, {"depths": depths, "weight": float(weight), "alone": bool(alone)})
    if alone:
        for name, part in target.named_children():
            if name != "mtp":
                part.requires_grad_(False)


def _attach(model: nn.Module, target: Any, new: bool) -> None:
    is_sharded = any(is_fsdp_unit(each) or hasattr(each, "_is_fsdp_managed_module") for each in target.modules())
    if model is not target or is_sharded or hasattr(target, "peft_config"):
        raise ValueError(
            "call train_mtp before PEFT, FSDP or any other wrapper, or the MTP head would not be saved or sharded"
        )
    if hasattr(target, "mtp") and not hasattr(target, SETTINGS):
        raise ValueError("train_mtp found a module that another library has put in model.mtp")
    try:
        head = new_head(target) if new else loaded_head(target)
    except Unavailable as error:
        raise ValueError(f"train_mtp found no MTP head, since {error}. Pass new=True to create one") from error
    target.mtp = head.train(target.training)
    config: Any = target.config
    config.get_text_config().mtp_num_hidden_layers = 1


def attached_head(model: Any) -> Any:
    """The one that `train_mtp` has added, or PEFT's copy of it. None if there is none."""
    return chosen(model.mtp) if hasattr(model, SETTINGS) else None


@dataclass
class _MicroBatches:
    """Entered around their forwards. The last runs the head, since DDP and FSDP2 need that to be inside one."""

    count: int
    tokens: list[Tokens] = field(default_factory=list)


def mtp_loss(
    model: nn.Module, micro_batches: Sequence[Mapping[str, Any]], num_items_in_batch: Tensor | int | None = None
) -> Tensor:
    """Computes the loss of several micro-batches, running the MTP head on all of them together.

    The model runs on each micro-batch in turn, and all their activations are held until the backward. A frozen model
    saves no activations, so this function suits `train_mtp(model, alone=True)` best.

    Args:
        model: A model that `train_mtp` has prepared. It may have been wrapped or sharded since.
        micro_batches: The keyword arguments of each forward, including `labels`.
        num_items_in_batch: The number by which the summed token losses are divided. The default is the number of
            labelled tokens in all micro-batches.

    Returns:
        The loss as a scalar tensor. It includes the main loss unless the head is trained alone.

    Raises:
        ValueError: If there is no micro-batch, or one has no labels.
        RuntimeError: If `patch_all` or `train_mtp` has not been called, or another library has replaced the model's
            forward.
    """
    if not micro_batches or any(batch.get("labels") is None for batch in micro_batches):
        raise ValueError("mtp_loss needs at least one micro-batch, and labels in each")
    if num_items_in_batch is None:
        counts = [
            (batch.get("shift_labels", batch["labels"][:, 1:]) != batch.get("ignore_index", IGNORED)).sum()
            for batch in micro_batches
        ]
        num_items_in_batch = torch.stack(counts).sum().clamp(min=1)
    together, losses = _MicroBatches(len(micro_batches)), []
    for done, batch in enumerate(micro_batches, 1):
        with entered(together):
            losses.append(model(**{**batch, "num_items_in_batch": num_items_in_batch, "return_dict": True}).loss)
        if len(together.tokens) != done:
            raise RuntimeError(
                "mtp_loss needs patch_all() and train_mtp(model) to be called first, "
                "and no other library may replace the forward of the model"
            )
    return torch.stack(losses).sum()


def with_head_loss(model: Any, loss: Any, hidden: Tensor, *inputs: Any, is_a_mean: bool) -> Tensor:
    """What the model's forward returns in place of its own `loss`. `inputs` are those of `tokens_of`.

    In older releases that loss `is_a_mean` over the batch, whatever `num_items_in_batch` is.
    """
    head, options = attached_head(model), inputs[-1]
    if is_fsdp_unit(head):
        raise ValueError(
            "the MTP head cannot be one unit of FSDP2. "
            "Shard model.mtp.layers[0], and leave the rest of the head to the root unit"
        )
    settings, together = getattr(model, SETTINGS), current(_MicroBatches) or _MicroBatches(1)
    if settings["alone"]:  # activation checkpointing has the frozen model's embeddings require gradients
        hidden, loss = hidden.detach(), hidden.new_zeros((), dtype=torch.float32)
    together.tokens.append(tokens_of(hidden, *inputs))
    if (count := options.get("num_items_in_batch")) is not None and is_a_mean:
        loss = _divided(loss * _labels_in(together.tokens[-1]).to(loss.device), count)
    if len(together.tokens) < together.count:
        return loss  # type: ignore[no-any-return]
    tokens = joined(together.tokens)
    total = head_loss(model, head, tokens, settings["depths"])
    # By the main loss's count at every depth, which is the one that a trainer knows for all its micro-batches.
    share = _divided(total, _labels_in(tokens).clamp(min=1) if count is None else count)
    return loss + settings["weight"] * share.to(loss.device)  # type: ignore[no-any-return]


def _labels_in(tokens: Tokens) -> Tensor:
    return (tokens.targets != IGNORED).sum()


def _divided(total: Tensor, count: Tensor | int) -> Tensor:
    return total / (count.to(total.device) if isinstance(count, Tensor) else count)
