"""After `train_mtp`, the model's forward adds the MTP head's loss to its own.

This can go once transformers trains the head.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from accel._internal import SETTINGS, current, entered, warn_once, with_head_loss
from accel.patches.transformers.loss import head_and_loss
from accel.patches.transformers.modeling import Modeling, per_family
from accel.plugin import Refusal, note_refusal, rewrite

_MEDIA = "image_grid_thw", "video_grid_thw", "mm_token_type_ids"
_LOSS = """
    _loss = new_loss(self, outputs[0], input_ids, labels, attention_mask, position_ids, kwargs)
    hidden_states, labels, kwargs = _loss.of_the_model(hidden_states, labels, kwargs)
    ...
    logits, loss = _loss.with_the_head(logits, loss)
"""
_UNSCORED = Refusal(
    "unsupported", "the model", "was called without labels, or ran a forward other than transformers' own"
)


class _Scoring:
    """Entered around a forward that will add the head's loss."""


def _is_scored(model: Any, labels: Tensor | None) -> bool:
    return labels is not None and SETTINGS in model.__dict__


def _scoring(
    model: Any, labels: Tensor | None, positions: Any, ids: Any, mask: Any, **media: Any
) -> AbstractContextManager[Any]:
    """Gives the position ids, which the model would otherwise compute where the head cannot get them."""
    if not _is_scored(model, labels):
        return nullcontext(positions)
    has_media = media["image_grid_thw"] is not None or media["video_grid_thw"] is not None
    if positions is None and ids is not None and has_media:
        positions = model.model.compute_3d_position_ids(input_ids=ids, inputs_embeds=None, attention_mask=mask, **media)
    return nullcontext(positions) if is_dynamo_compiling() else _entering(positions)


@contextmanager
def _entering(positions: Any) -> Iterator[Any]:
    with entered(_Scoring()):
        yield positions


class _Loss:
    """Of one forward. It changes nothing before `train_mtp`, or without labels."""

    def __init__(self, is_a_mean: bool, model: Any, hidden: Tensor, ids: Any, labels: Any, *more: Any) -> None:
        self._is_a_mean, self._model, self._inputs = is_a_mean, model, (hidden, ids, labels, *more)
        self._is_scored = _is_scored(model, labels)
        self._needs_no_logits = self._is_scored and model.training and getattr(model, SETTINGS)["alone"]

    def of_the_model(self, hidden: Tensor, labels: Any, options: Any) -> tuple[Tensor, Any, Any]:
        """The inputs of its own loss, which gets no token if the head is trained alone."""
        return (hidden[:, :0].detach(), labels[:, :0], {}) if self._needs_no_logits else (hidden, labels, options)

    def with_the_head(self, logits: Any, loss: Any) -> tuple[Any, Any]:
        if not self._is_scored:
            return logits, loss
        # How many tokens there are depends on the data, so the compiler's graph ends here.
        run = torch.compiler.disable(with_head_loss) if is_dynamo_compiling() else with_head_loss
        loss = run(self._model, loss, *self._inputs, is_a_mean=self._is_a_mean)
        return None if self._needs_no_logits else logits, loss


def _add_the_loss(model: Modeling) -> None:
    path, pattern = model.forward("head"), head_and_loss(model)
    media = ", ".join(f"{name}={name}" for name in _MEDIA if name in model.variables(path))
    template = f"with scoring(self, labels, position_ids, input_ids, attention_mask, {media}) as position_ids: ..."
    rewrite(model.module, path, template=template, helpers={"scoring": _scoring})
    new_loss = partial(_Loss, "**kwargs" not in pattern)
    rewrite(model.module, path, pattern=pattern, template=_LOSS, helpers={"new_loss": new_loss})


def _note_unscored(text_model: Any) -> None:
    if is_dynamo_compiling() or not (text_model.training and SETTINGS in text_model.__dict__):
        return
    if torch.is_grad_enabled() and current(_Scoring) is None:
        note_refusal("mtp", _UNSCORED)
        warn_once(
            f"the MTP head was not trained in a forward pass, since {_UNSCORED}. This happens with TRL's trainers and "
            "with Liger's loss"
        )


def _watch_the_text_model(model: Modeling) -> None:
    template = "note_unscored(self)\n..."
    rewrite(model.module, model.forward("text_model"), template=template, helpers={"note_unscored": _note_unscored})


PATCHES = [*per_family("mtp", _add_the_loss, _watch_the_text_model)]
