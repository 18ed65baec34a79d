"""The loop of a speculative call. In a round the drafter guesses, one step checks, and the host waits once."""

import copy
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from accel._internal import note_run, record, send, using
from accel.patches.transformers.caches import CACHE_NAMES, cache_in, is_recurrent
from accel.patches.transformers.calls import GENERATION
from accel.patches.transformers.generate.casts import keeping_casts
from accel.patches.transformers.generate.guards import why_callbacks_may_write
from accel.patches.transformers.speculation.answers import Answers
from accel.patches.transformers.speculation.choosing import Chooser
from accel.patches.transformers.speculation.drafter import Accepted, Drafter, Prompt
from accel.patches.transformers.speculation.pace import Pace
from accel.patches.transformers.speculation.runner import Runner

_TOKENS_TO_REPAY_A_CAPTURE = 8
_NOT_FOR_THE_PREFILL = ("inputs_tensor", "assistant_model", "assistant_tokenizer", "streamer")


class Speculation:
    """One call of `owner.generate`. `options` are those of its loop, whose cache `is_given` by the caller or not."""

    def __init__(self, owner: Any, drafter: Drafter, options: Mapping[str, Any], is_given: bool) -> None:
        self._owner, self._drafter, self._options = owner, drafter, options
        self._config = options["generation_config"]
        self._runner = Runner(owner, cache_in(options), drafter.hidden_layers)
        self._chooser = Chooser(options["logits_processor"], self._config.do_sample)
        self._pace = Pace(drafter.most)
        self._news: list[Accepted] = []
        self._shows_the_cache = bool(self._config.return_dict_in_generate) or is_given

    def run(self, plain_loop: Callable[..., Any], input_ids: Tensor) -> Any:
        """`plain_loop` takes a loop of transformers', and that one's arguments."""
        note_run("speculation", GENERATION)
        runner, self._prompt_length = self._runner, input_ids.shape[1]
        self._device = input_ids.device  # where the logits processors are, which may be the host
        self._answers = answers = Answers(input_ids, self._options)
        logits = runner.prefill(partial(self._prefill, plain_loop, input_ids))
        self._choose(logits[:, None], None)
        if any(answers.is_running):
            may_change = bool(why_callbacks_may_write(self._options))
            self._prompt: Prompt | None = Prompt(input_ids, runner.mask, runner.positions, runner.hidden, may_change)
            hidden = None if runner.hidden is None else runner.hidden[:, -1:].clone()
            self._news.append(Accepted(copy.deepcopy(answers.tokens), hidden))
            with using(runner.positions.device), keeping_casts(self._owner, len(input_ids), self._options):
                self._decode(may_change)
        if (streamer := self._options.get("streamer")) is not None:
            streamer.end()
        if not self._config.return_dict_in_generate:
            return answers.sequences()
        cache = {name: runner.cache for name in CACHE_NAMES if self._options.get(name) is not None}
        return sys.modules[GENERATION].GenerateDecoderOnlyOutput(answers.sequences(), **answers.outputs, **cache)

    def _prefill(self, plain_loop: Callable[..., Any], input_ids: Tensor) -> Tensor:
        """The logits of the first token."""
        config, module = copy.copy(self._config), sys.modules[GENERATION]
        config.do_sample, config.return_dict_in_generate, config.output_logits = False, True, True
        options = {name: value for name, value in self._options.items() if name not in _NOT_FOR_THE_PREFILL}
        options["generation_config"], options["logits_processor"] = config, module.LogitsProcessorList()
        options["stopping_criteria"] = module.StoppingCriteriaList([module.MaxLengthCriteria(input_ids.shape[1] + 1)])
        logits: Tensor = plain_loop(type(self._owner)._sample, self._owner, input_ids, **options).logits[0]
        return logits

    def _decode(self, may_change: bool) -> None:
        runner, answers = self._runner, self._answers
        runner.begin_steps(self._drafter.most + 1, may_change)
        self._start, length = runner.decoder.lengths[0], None
        try:
            self._save_states_of_finished(range(len(answers.tokens)))
            while any(answers.is_running):
                self._round()
            if self._shows_the_cache:
                self._feed_the_last_tokens()
            length = self._start + answers.columns - 1
        finally:  # after an error the rows are at no common length, so the cache is the prefill's again
            self._drafter.close()
            runner.decoder.close(length)

    def _save_states_of_finished(self, rows: Iterable[int]) -> None:
        for row in rows:
            if self._shows_the_cache and not self._answers.is_running[row]:
                self._runner.decoder.save_states(row)

    def _feed_the_last_tokens(self) -> None:
        """In plain decoding, the last token of a row that ends before another is in the cache too."""
        answers, decoder = self._answers, self._runner.decoder
        if shorter := [row for row, length in enumerate(answers.lengths) if length < answers.columns]:
            decoder.restore_states()
            decoder.lengths = [self._start + length - 1 for length in answers.lengths]
            self._runner.logits(self._last_tokens())
            for row in shorter:
                decoder.save_states(row)

    def _last_tokens(self) -> Tensor:
        tokens = torch.tensor([row[-1:] for row in self._answers.tokens], device="cpu")
        return send(tokens, self._runner.decoder.device)

    def _round(self) -> None:
        answers, decoder = self._answers, self._runner.decoder
        before, running = answers.lengths, [row for row, goes_on in enumerate(answers.is_running) if goes_on]
        to_go = answers.tokens_to_go()
        decoder.is_near_the_end = to_go <= _TOKENS_TO_REPAY_A_CAPTURE
        count = self._pace.next_length() if to_go > 1 else 0
        guesses = self._draft(count or 1) if count or self._drafter.is_free else None
        drafts = None if guesses is None or not count else _moved(guesses, decoder.device)
        input_ids = self._last_tokens()
        if drafts is not None:
            input_ids = torch.cat([input_ids, drafts], 1)
        self._choose(self._runner.logits(input_ids), drafts)

        new = Accepted([row[length:] for row, length in zip(answers.tokens, before, strict=True)], self._runner.hidden)
        decoder.accept(new.counts)
        self._news.append(new)
        self._save_states_of_finished(running)
        if drafts is None:
            record.counters["speculation"].update(plain_rounds=len(running))
            if guesses is not None:
                firsts = guesses.tolist()
                self._pace.note_a_guess(2 * sum(new.tokens[row] == firsts[row] for row in running) >= len(running))
            return
        accepted = [max(new.counts[row] - 1, 0) for row in running]
        self._pace.note(drafts.shape[1], accepted)
        totals = {"rounds": len(running), "drafted_tokens": len(running) * drafts.shape[1]}
        record.counters["speculation"].update(totals, accepted_tokens=sum(accepted))

    def _draft(self, count: int) -> Tensor | None:
        if self._prompt:
            self._drafter.start(self._prompt)
        news, self._news, self._prompt = self._news, [], None
        return self._drafter.draft(news, count)

    def _choose(self, logits: Tensor, drafts: Tensor | None) -> None:
        """Extends the answers from the logits of [rows, 1 + drafted tokens, vocabulary]."""
        answers, logits = self._answers, logits.to(self._device, torch.float32)
        drafts = logits.new_zeros(len(logits), 0, dtype=torch.long) if drafts is None else drafts.to(self._device)
        if self._goes_in_lockstep():
            self._choose_in_lockstep(logits, drafts)
            return
        lengths = [self._prompt_length + length for length in answers.lengths]
        tokens, scores = self._chooser.all_at_once(partial(self._with_drafts, lengths, drafts), lengths, logits)
        width, new = logits.shape[1], []
        for row in torch.cat([tokens, drafts], 1).tolist():  # the one sync
            right = takewhile(lambda pair: pair[0] == pair[1], zip(row, row[width:], strict=False))
            new.append(row[: len(list(right)) + 1])
        answers.extend(new, scores=scores, logits=logits)

    def _goes_in_lockstep(self) -> bool:
        """A row that has run past a criterion's end could not get its recurrent states back."""
        has_states = any(map(is_recurrent, self._runner.cache.layers)) and len(self._answers.tokens) > 1
        may_overrun = has_states and self._shows_the_cache and self._answers.has_other_criteria
        return self._chooser.needs_lockstep or may_overrun

    def _choose_in_lockstep(self, logits: Tensor, drafts: Tensor) -> None:
        """All rows accept the same number."""
        answers, guesses = self._answers, drafts.tolist()
        for depth, column in enumerate(logits.split(1, 1)):
            tokens, scores = self._chooser.column(answers.sequences(), column)
            answers.extend(tokens.tolist(), scores=scores, logits=column)
            rows = zip(answers.tokens, guesses, answers.is_running, strict=True)
            are_right = [row[-1:] == guess[depth : depth + 1] for row, guess, goes_on in rows if goes_on]
            if not (are_right and all(are_right)):
                return

    def _with_drafts(self, lengths: list[int], drafts: Tensor) -> Tensor:
        input_ids = self._answers.sequences(max(self._answers.lengths) + drafts.shape[1])
        starts = send(torch.tensor(lengths, device="cpu"), drafts.device)
        columns = starts[:, None] + torch.arange(drafts.shape[1], device=drafts.device)
        return input_ids.scatter(1, columns, drafts.to(input_ids.dtype))


def _moved(ids: Tensor, device: torch.device) -> Tensor:
    return send(ids, device) if ids.is_cpu else ids.to(device)
