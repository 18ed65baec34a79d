"""What `generate` and a model's forward know, and their text model is not given. They enter it in the context."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from accel._internal import Labels, Superseded, can_read, current, entered, note_on, with_note
from accel.patches.transformers.modeling import Modeling
from accel.plugin import rewrite

GENERATION = "transformers.generation.utils"


class Generating:
    """Entered around `generate`, which reads the output at each row's last position."""


@dataclass(frozen=True)
class Sources:
    """What the text model's embeddings are made from."""

    owner: Any
    """The module that has the text model and the tower."""
    input_ids: Tensor | None
    """None if the caller brought the embeddings."""
    media: Sequence[tuple[Any, Any]]
    """The pixels and the grids of the images, and then those of the videos."""
    features: list[Tensor] = field(default_factory=list)
    """For each call of the tower: a number for each of its tokens, which is equal where they were computed as one."""


def _generating() -> AbstractContextManager[None]:
    return nullcontext() if is_dynamo_compiling() else entered(Generating())


def labelled(
    labels: Any, shift_labels: Any = None, ignore_index: int = -100, logits_to_keep: Any = 0
) -> AbstractContextManager[None]:
    given = labels if shift_labels is None else shift_labels
    if labels is None or not can_read(given):
        return nullcontext()
    return entered(Labels(given, shift_labels is not None, ignore_index, not isinstance(logits_to_keep, Tensor)))


def _labelled(labels: Any, options: Mapping[str, Any], logits_to_keep: Any = 0) -> AbstractContextManager[None]:
    if labels is None:
        return nullcontext()
    return labelled(labels, options.get("shift_labels"), options.get("ignore_index", -100), logits_to_keep)


def _is_decoding(input_ids: Any) -> bool:
    return type(input_ids) is Tensor and input_ids.shape[1:] == (1,) and not torch.is_grad_enabled()


def made_from(owner: Any, input_ids: Any, inputs_embeds: Any, *media: Any) -> AbstractContextManager[None]:
    if is_dynamo_compiling() or _is_decoding(input_ids):
        return nullcontext()
    return entered(Sources(owner, input_ids if inputs_embeds is None else None, media))


def enter_generate(module: ModuleType) -> None:
    rewrite(module, "GenerationMixin.generate", template="with generating(): ...", helpers={"generating": _generating})


def _for_generation(mask: Any) -> Any:
    return with_note(mask, "generates", True) if can_read(mask) else mask


def mark_prepared_masks() -> None:
    """For a loop of the caller's own, or a `generate` that another library has replaced."""
    rewrite(
        sys.modules[GENERATION],
        "GenerationMixin.prepare_inputs_for_generation",
        template="attention_mask = for_generation(attention_mask)\n...",
        helpers={"for_generation": _for_generation},
    )


def is_generating(mask: object) -> bool:
    return current(Generating) is not None or bool(note_on(mask, "generates"))


def enter_the_forwards(model: Modeling) -> None:
    with suppress(Superseded):  # by Liger's, which gets the same from its own patch
        keep = "logits_to_keep" if "logits_to_keep" in model.variables(model.forward("head")) else ""
        rewrite(
            model.module,
            model.forward("head"),
            template=f"with labelled(labels, kwargs, {keep}): ...",
            helpers={"labelled": _labelled},
        )
    if not model.family.vision:  # whose text model is given the ids themselves
        return
    media = "(pixel_values, image_grid_thw), (pixel_values_videos, video_grid_thw)"
    rewrite(
        model.module,
        model.text_model_call()[0],
        template=f"with made_from(self, input_ids, inputs_embeds, {media}): ...",
        helpers={"made_from": made_from},
    )
