"""One call of `generate`: which rows its steps run on, and how far they may run ahead of its stop check."""

from typing import Any

import torch
from torch import Tensor

from accel._internal import is_on, record
from accel.patches.transformers.caches import attending, cache_in, cached_length, is_recurrent
from accel.patches.transformers.generate.decoder import Decoder, Length
from accel.patches.transformers.generate.folded import Folded
from accel.patches.transformers.generate.guards import StepGuard, why_not_fewer_rows
from accel.patches.transformers.generate.prompts import Prompts
from accel.patches.transformers.generate.replays import Inputs
from accel.patches.transformers.generate.stopping import Decide, Stopping, can_defer_on
from accel.patches.transformers.reuse.call import Reusing
from accel.patches.transformers.reuse.prefill import Prefill
from accel.patches.transformers.snapshot import Snapshot
from accel.plugin import Refusal, Unavailable, note_refusal

_ENDED = Refusal("absent", "the call", "of generate has already ended")
_UNFOLDED = Refusal(
    "unsupported",
    "the cache",
    "was used by other code between decoding steps, so every sequence has its own full copy again",
)
_UNPADDED = Refusal("unsupported", "finished sequences", "stay in the batch, because no eos_token_id is set")
_SHOWN_STATES = Refusal(
    "unsupported", "the returned cache", "has recurrent states, so finished sequences have to stay in the batch"
)
_NO_MEMORY = Refusal("failed", "the device", "has too little free memory to remove finished sequences from the batch")
_FILLED = Refusal("unsupported", "the cache", "was filled by other code before the prefill")
_PLAIN_STREAMERS = "transformers.generation.streamers"


class Generation:
    """It is entered in the context around the loop of `owner`, the model whose `generate` was called."""

    def __init__(self, owner: Any, cache: Any, length: Length, refusal: Refusal | None) -> None:
        self.owner, self.cache, self.length = owner, cache, length
        self.refusal = refusal
        """Why the rest of it is left to stock."""
        self.began_empty, self.is_prefilled = not (refusal or cached_length(cache)), False
        self.shows_the_cache = True
        """Whether the caller has passed it in, or will get it back."""
        self.pads_finished_rows = False
        self.streamer: Any = None
        self.reusing: Reusing | None = None
        self.stopping = Stopping()
        self.decoder: Decoder | None = None
        self.folded: Folded | None = None
        self.output: Any = None
        """Of the latest step."""
        self.scores_fewer_rows = False
        """Whether the LM head in progress is given only the rows of that step."""
        self._may_fold, self._is_ahead = is_on("compact") and not refusal, False
        self._confirmed: Snapshot | None = None  # the text model, when it was found to take any rows
        self._shared_tokens = 0  # that are counted once a step has used them
        self._has_unfolded = False  # so that finished rows end in zeros
        self._running: list[bool] | None = None

    def share_prompts(self, prompts: Prompts) -> None:
        """Takes over the cache that a compact prefill has just filled."""
        self.folded = Folded(self.cache, prompts)
        self._shared_tokens = sum(group.saved for group in prompts.groups)

    def resumable(self, model: Any, inputs: Inputs) -> Prefill | None:
        """For a call of a text model with an empty cache, if it is the prefill and `reuse` covers it."""
        if not (self.reusing and self.began_empty and cache_in(inputs) is self.cache):
            return None
        if cached_length(self.cache):  # as by PEFT's prefix tuning
            note_refusal("reuse", _FILLED)
            return None
        return self.reusing.plan(model, inputs)

    def rows(self) -> int:
        if self.folded and self.folded.is_folded:
            return self.folded.batch_size
        return len(attending(self.cache.layers)[0].keys)

    def _device(self) -> torch.device:
        return self.folded.device if self.folded else torch.device(attending(self.cache.layers)[0].keys.device)

    def step(self, guard: StepGuard, model: Any, inputs: Inputs) -> Any:
        """The text model's output for one token of each row. Raises `Unavailable` if that is left to stock."""
        mask = inputs.pop("attention_mask", None)
        inputs.pop("tokenizer", None)  # which transformers lets through from `stop_strings`, and nothing reads
        self.decoder = self.decoder or Decoder(guard, model, self._device(), self.length)
        if inputs.get("position_ids") is None and inputs.get("cache_position") is None:  # as with PEFT's prompt tuning
            # The text model would take these from the cache's length, which a graph would keep.
            inputs["position_ids"] = torch.full((self.rows(), 1), cached_length(self.cache), device=self.decoder.device)
        self._leave_out_finished_rows(self.decoder, inputs)
        self.output = self._folded_step(self.decoder, inputs, mask) or self._whole_step(self.decoder, inputs, mask)
        return self.output

    def _whole_step(self, decoder: Decoder, inputs: Inputs, mask: Tensor | None) -> Any:
        decoder.move_to(self.cache)
        return self._replayed(decoder, inputs, mask) or self.unless_stopped() or decoder.run(inputs, mask)

    def _folded_step(self, decoder: Decoder, inputs: Inputs, mask: Tensor | None) -> Any:
        """None if the cache is not folded, or no longer."""
        if not (folded := self.folded):
            return None
        with folded.lock:
            if not folded.stands_for(self.cache):
                return self._unfold(_UNFOLDED)
            decoder.move_to(folded.cache, folded.prefixes)
            inputs, mask = folded.narrow_inputs(inputs), folded.narrow_mask(mask)
            if not (output := self._replayed(decoder, inputs, mask)):
                if earlier := self.unless_stopped():
                    return earlier
                if refusal := self._why_not_other_rows(decoder):
                    return self._unfold(refusal)
                output = decoder.run(inputs, mask)
            finished, shared, self._shared_tokens = folded.batch_size - len(folded.rows), self._shared_tokens, 0
            record.counters["generate"].update(finished_row_steps=finished, shared_prompt_tokens=shared)
            return folded.widen_output(output, self.cache)

    def _replayed(self, decoder: Decoder, inputs: Inputs, mask: Tensor | None) -> Any:
        output = decoder.replay(inputs, mask)
        self._is_ahead = bool(output) and self.stopping.is_deferred
        return output

    def unless_stopped(self) -> Any:
        """Comes before a step that could not be taken back. If the loop is about to stop, any output will do."""
        return self.output if self.stopping.settle() else None

    def _why_not_other_rows(self, decoder: Decoder) -> Refusal | None:
        """The model is inspected anew whenever it has changed."""
        if self._confirmed and self._confirmed.holds():
            return None
        refusal = why_not_fewer_rows(decoder.model)
        self._confirmed = None if refusal else Snapshot(decoder.model, decoder.device)
        return refusal

    def _unfold(self, refusal: Refusal) -> None:
        note_refusal("compact", refusal)
        if self.folded:
            self.folded.unfold()
        self.folded, self._may_fold, self._has_unfolded = None, False, True

    def _leave_out_finished_rows(self, decoder: Decoder, inputs: Inputs) -> None:
        # A caller who goes on from the cache needs the keys and values of a row's last token too.
        running, self._running = self._running, self.stopping.unfinished
        if self.stopping.is_deferred or not self.shows_the_cache:
            running = self._running
        if not (self._may_fold and running) or (self.folded and not self.folded.is_folded):
            return
        size = decoder.size_for(sum(running))
        if size >= (len(self.folded.rows) if self.folded else len(running)) or len(running) != self.rows():
            return
        if not self.folded and (refusal := decoder.guard.why_not(decoder.model, self.cache, inputs)):
            raise Unavailable(refusal)
        if note_refusal("compact", self._why_they_stay() or self._why_not_other_rows(decoder)):
            self._may_fold = False
            return
        self.folded = self.folded or Folded(self.cache)
        try:
            self.folded.keep(int(size), running)
        except torch.OutOfMemoryError:
            note_refusal("compact", _NO_MEMORY)
            self._may_fold = False

    def _why_they_stay(self) -> Refusal | None:
        """Whether the caller could see what becomes of finished rows, other than as padding."""
        if not self.pads_finished_rows:
            return _UNPADDED
        return _SHOWN_STATES if self.shows_the_cache and any(map(is_recurrent, self.cache.layers)) else None

    def check(self, stock: Decide, unfinished: Tensor, *tokens: Tensor) -> Any:
        """Takes the place of the loop's check whether all rows have finished. A streamer is given the `tokens`."""
        if self.reusing:
            self.reusing.note_check(unfinished)
        if self._may_run_ahead(unfinished.device, streams_later=bool(tokens)):
            self.stopping.defer(stock, unfinished, *tokens)
            return False
        return self.stopping.check(stock, unfinished, *tokens) if self._may_fold else stock(unfinished, *tokens)

    def _may_run_ahead(self, device: torch.device, streams_later: bool) -> bool:
        """Whether the next step could be taken back, with nobody the wiser."""
        decoder = self.decoder
        if self.refusal or not (decoder and decoder.can_run_ahead(not self.shows_the_cache) and can_defer_on(device)):
            return False
        if not is_on("stop_check"):
            return False
        if self.streamer is not None and not (streams_later and type(self.streamer).__module__ == _PLAIN_STREAMERS):
            return False
        return not note_refusal("stop_check", decoder.guard.why_not_an_extra_forward(self.owner), device)

    def has_stopped(self) -> bool:
        """Asked after each forward."""
        if not self.stopping.settle():
            self._is_ahead = False
        return self.stopping.has_stopped

    def keep_answers(self) -> None:
        """Once the loop has come to its end without an error, and before `end`."""
        is_doubtful = self._has_unfolded or self.refusal or (self.decoder and self.decoder.replays.has_seen_a_change)
        if is_doubtful or not (self.reusing and self.reusing.prefill):
            return
        if not self.folded:
            self.reusing.keep_answers([(range(self.rows()), self.cache.layers, 0)])
            return
        with self.folded.lock:
            if self.folded.is_folded:
                self.reusing.keep_answers(self.folded.parts())

    def end(self) -> None:
        """From here on the cache is the caller's."""
        decoder, folded = self.decoder, self.folded
        self.decoder = self.folded = self.output = self._confirmed = self.reusing = None
        self.refusal = _ENDED
        if decoder:
            decoder.close(take_back_a_step=self._is_ahead, drop_room=self.shows_the_cache and not folded)
        if folded and self.shows_the_cache:
            folded.unfold()
