"""After `train_mtp`, the model's forward adds the MTP head's loss to its own.

This can go once transformers trains the head.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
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
    if needs_no_logits(self, labels):
        logits = loss = None
    else:
        ...
    loss = with_head_loss(self, loss, outputs[0], input_ids, labels, attention_mask, position_ids, kwargs)
"""
_UNSCORED = Refusal("unsupported", "the model", "was given no labels, or ran a forward other than transformers' own")


class _Scoring:
    """Entered around a forward that will add the head's loss."""


def _is_scored(model: Any, labels: Tensor | None) -> bool:
    return labels is not None and SETTINGS in model.__dict__


def _scoring(model: Any, labels: Tensor | None) -> AbstractContextManager[None]:
    return entered(_Scoring()) if _is_scored(model, labels) and not is_dynamo_compiling() else nullcontext()


def _positions(model: Any, labels: Any, given: Any, ids: Any, mask: Any, media: Mapping[str, Any]) -> Any:
    """Those that the model is about to compute, since the head needs them too."""
    if given is not None or ids is None or not _is_scored(model, labels):
        return given
    if media["image_grid_thw"] is None and media["video_grid_thw"] is None:
        return None
    return model.model.compute_3d_position_ids(input_ids=ids, inputs_embeds=None, attention_mask=mask, **media)


def _needs_no_logits(model: Any, labels: Tensor | None) -> bool:
    return _is_scored(model, labels) and model.training and getattr(model, SETTINGS)["alone"]


def _with_head_loss(model: Any, loss: Any, hidden: Tensor, ids: Any, labels: Any, *inputs: Any) -> Any:
    if not _is_scored(model, labels):
        return loss
    # How many tokens there are depends on the data, so the compiler's graph ends here.
    run = torch.compiler.disable(with_head_loss) if is_dynamo_compiling() else with_head_loss
    return run(model, loss, hidden, ids, labels, *inputs)


def _add_the_loss(model: Modeling) -> None:
    path = model.forward("head")
    media = ", ".join(f"{name!r}: {name}" for name in _MEDIA if name in model.variables(path))
    positions = f"position_ids = positions(self, labels, position_ids, input_ids, attention_mask, {{{media}}})"
    helpers = {"positions": _positions, "scoring": _scoring}
    rewrite(model.module, path, template=f"{positions}\nwith scoring(self, labels): ...", helpers=helpers)
    helpers = {"needs_no_logits": _needs_no_logits, "with_head_loss": _with_head_loss}
    rewrite(model.module, path, pattern=head_and_loss(model), template=_LOSS, helpers=helpers)


def _note_unscored(text_model: Any) -> None:
    if is_dynamo_compiling() or not (text_model.training and SETTINGS in text_model.__dict__):
        return
    if torch.is_grad_enabled() and current(_Scoring) is None:
        note_refusal("mtp", _UNSCORED)
        warn_once(
            f"the MTP head was not trained in a forward, since {_UNSCORED}, as TRL's trainers and Liger's loss do"
        )


def _watch_the_text_model(model: Modeling) -> None:
    template = "note_unscored(self)\n..."
    rewrite(model.module, model.forward("text_model"), template=template, helpers={"note_unscored": _note_unscored})


PATCHES = [*per_family("mtp", _add_the_loss, _watch_the_text_model)]
