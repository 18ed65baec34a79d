"""What `reuse` does in one call of `generate`: it resumes the prefill, and at the end keeps the answers."""

import functools
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from accel._internal import note_run, refusal_in
from accel.patches.transformers.attention_guards import why_no_cache_is_filled, why_not_static_rope
from accel.patches.transformers.caches import CACHE_NAMES, attending, cache_in, cached_length, is_set, tokens_in
from accel.patches.transformers.compact.guards import TextGuard, why_not_the_inputs
from accel.patches.transformers.generate.guards import StepGuard, why_callbacks_may_write
from accel.patches.transformers.modeling import Modeling
from accel.patches.transformers.reuse.guards import relevant_options, why_not_now, why_not_reusable
from accel.patches.transformers.reuse.memory import leave_the_device, make_room_to_decode
from accel.patches.transformers.reuse.prefill import NO_MEMORY, Prefill, by_column
from accel.patches.transformers.reuse.state import State
from accel.patches.transformers.reuse.tokens import read_answers
from accel.patches.transformers.snapshot import Snapshot
from accel.plugin import Refusal, Unavailable, note_refusal

_BY_TOKEN = (
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "cache_position"),
    *("visual_pos_masks", "deepstack_visual_embeds", *CACHE_NAMES),
)
_STEPS_AT_ONCE = 64
_STEPS_AHEAD = 512  # more than the cache's buffers grow by at once, beside half the answer's length
guards: dict[type, "PrefixGuard"] = {}  # by the class of text model


class PrefixGuard:
    def __init__(self, model: Modeling) -> None:
        self.text, self.step = TextGuard(model), StepGuard(model)

    def why_not(self, owner: Any, model: Any, inputs: Mapping[str, Any]) -> Refusal | None:
        if torch.is_grad_enabled():
            return Refusal("unsupported", "gradients", "are enabled")
        if is_set("output_router_logits", model.config, inputs):
            return Refusal("unsupported", "output_router_logits", "is set")
        if refusal := why_no_cache_is_filled(model):
            return refusal
        tokens, mask = tokens_in(inputs), inputs.get("attention_mask")
        return (
            why_not_the_inputs(model.config, inputs)
            or why_not_now(tokens.device)
            or self.step.why_not_the_code(model, cache_in(inputs))
            # Any code around the text model would see only the positions that are computed.
            or self.step.why_not_an_extra_forward(owner)
            or why_not_reusable(model)
            or self.text.why_not_layers(model, list(model.layers), self.text.kinds)
            or why_not_static_rope(model)
            or (self.text.why_padding_counts(model) if mask is not None else None)
        )


class Reusing:
    """`owner` is the model whose `generate` was called, and `options` are those of its loop."""

    def __init__(self, owner: Any, options: Mapping[str, Any], refusal: Refusal | None) -> None:
        self._owner, self._is_decided = owner, False
        if isinstance(options.get("logits_to_keep"), Tensor):
            refusal = refusal or Refusal(
                "unsupported", "logits_to_keep", "is a tensor of positions instead of a number"
            )
        if options["generation_config"].prefill_chunk_size:
            refusal = refusal or Refusal("unsupported", "prefill_chunk_size", "is set")
        if note_refusal("reuse", refusal):
            self._is_decided = True
            leave_the_device(owner.device)
        # A write to a weight that is taken back before the next call would leave no trace.
        self._callbacks = why_callbacks_may_write(options)
        self.prefill: Prefill | None = None
        self._steps: list[tuple[Tensor, Tensor]] = []
        self._answers: list[Tensor] = []  # the digests of earlier steps
        self._snapshot: Snapshot | None = None
        self._unfinished: list[Tensor] = []
        self._keeps_answers, self._count = False, 0

    def plan(self, model: Any, inputs: Mapping[str, Any]) -> Prefill | None:
        """For the first call of the text model with the cache of this call. It may be asked twice."""
        if self._is_decided:
            return self.prefill
        self._is_decided = True
        guard = next((guards[kind] for kind in type(model).__mro__ if kind in guards), None)
        if not guard or not tokens_in(inputs).numel():
            return None
        if note_refusal("reuse", guard.why_not(self._owner, model, inputs)):
            return None
        try:
            options = relevant_options(model.config, inputs, _BY_TOKEN)
            state = State(model, tokens_in(inputs).device, options, _unread_weights(model, inputs))
            self.prefill = Prefill(guard.text, model, inputs, state)
        except Unavailable as error:
            note_refusal("reuse", refusal_in(error, "the text model"))
            return None
        except torch.OutOfMemoryError:
            note_refusal("reuse", NO_MEMORY)
            return None
        note_run("reuse", guard.text.module.__name__)
        self._keeps_answers = not note_refusal("reuse", self._callbacks)
        if self._keeps_answers and threading.active_count() > 1:  # another may switch adapters for a few steps
            self._snapshot = Snapshot(model, self.prefill.device)
        return self.prefill

    def note_step(self, model: Any, inputs: Mapping[str, Any], has_a_graph: bool) -> None:
        """Before each later call of the text model. A graph has its own watch on the model."""
        tokens, positions = tokens_in(inputs), inputs.get("position_ids")
        if self._count % _STEPS_AT_ONCE == 0:
            length = cached_length(cache_in(inputs)) + _STEPS_AHEAD + self._count // 2
            make_room_to_decode(model, tokens.device, len(tokens), int(length))
        self._count += 1
        is_text = tokens.shape[1] == 1 and inputs.get("visual_pos_masks") is None  # and no chunk of a prefill
        self._keeps_answers &= is_text and positions is not None
        self._keeps_answers &= has_a_graph or not self._snapshot or self._snapshot.holds()
        if self._keeps_answers:
            self._steps.append((tokens, positions))  # type: ignore[arg-type]
            if len(self._steps) == _STEPS_AT_ONCE:
                self._digest_the_steps()

    def _digest_the_steps(self) -> None:
        steps, self._steps = self._steps, []
        try:
            self._answers += [read_answers(steps)] if steps else []
        except torch.OutOfMemoryError:
            self._keeps_answers = not note_refusal("reuse", NO_MEMORY)

    def note_check(self, unfinished: Tensor) -> None:
        if self._keeps_answers:
            self._unfinished.append(unfinished)

    def keep_answers(self, parts: Iterable[tuple[Sequence[int], Sequence[Any], int]]) -> None:
        """Each part has some rows of the batch, their layers of the cache, and how many columns those leave out."""
        self._digest_the_steps()
        prefill, has_answers = self.prefill, self._keeps_answers and self._answers and self._unfinished
        self._keeps_answers = False
        if not (prefill and has_answers and prefill.state.holds()):
            return
        # A row's padding begins after its last token.
        lengths = (torch.stack(self._unfinished).sum(0) + 1).tolist()
        answers = torch.cat([each.cpu() for each in self._answers], 1)
        for rows, layers, left_out in parts:
            steps = attending(layers)[0].keys.shape[2] + left_out - prefill.length
            for place, row in enumerate(rows):
                prompt, count = prefill.prompts.rows[row], min(steps, lengths[row])
                pick = functools.partial(by_column, place, prefill.length - left_out - len(prompt))
                tokens = torch.cat([prompt, answers[row, :count]])
                prefill.keep_row(tokens, layers, place, pick, len(prompt), with_states=count == steps)


def _unread_weights(model: Any, inputs: Mapping[str, Any]) -> dict[Any, Any]:
    """Given embeddings, a text model does not read its table of them, which is a fifth of a small model."""
    parts = () if inputs.get("inputs_embeds") is None else model.get_input_embeddings().modules()
    return {part: dict.fromkeys(part._parameters) for part in parts}
