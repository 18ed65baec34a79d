"""From a round's logits to the token that plain decoding would take at each position, had the draft been right so far.

A drafted token is accepted if it is that token. So samples have plain decoding's distribution, whatever was drafted.
"""

import collections
import copy
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from accel._internal import author_of, send
from accel.patches.transformers.generate import sampling

NO_TOKEN = -1
_WARPERS = "Temperature TopK TopP TopH MinP Typical Epsilon Eta"
_READ_ONLY_SCORES = {f"{name}LogitsWarper" for name in _WARPERS.split()}
_READ_ONLY_SCORES |= {"SuppressTokensLogitsProcessor", "InfNanRemoveLogitsProcessor", "LogitNormalization"}
# These read a row's tokens too. They keep no state, and treat each row apart.
_READERS = "MinLength MinNewTokensLength RepetitionPenalty NoRepeatNGram SequenceBias NoBadWords ForcedEOSToken"
_READ_A_ROW = {f"{name}LogitsProcessor" for name in (*_READERS.split(), "ForcedBOSToken", "SuppressTokensAtBegin")}
_READ_A_ROW |= {"ExponentialDecayLengthPenalty"}
_BY_ROW = "prompt_ignore_length"  # the one tensor of theirs that has an entry for each row
_KNOWN_TENSORS = {_BY_ROW, "eos_token_id", "suppress_tokens", "begin_suppress_tokens", "length_1_bias", "epsilon"}


def is_stock(callback: Any, names: set[str]) -> bool:
    """Whether a logits processor or a stopping criterion is of one of these classes of transformers'."""
    kind = type(callback)
    return kind.__name__ in names and author_of(kind.__call__).startswith("transformers.generation.")


def _is_known(processor: Any) -> bool:
    if not is_stock(processor, _READ_ONLY_SCORES | _READ_A_ROW):
        return False
    return all(name in _KNOWN_TENSORS for name, value in vars(processor).items() if isinstance(value, Tensor))


class Chooser:
    def __init__(self, processors: Any, do_sample: bool) -> None:
        self._processors, self._do_sample = processors, do_sample
        self.needs_lockstep = not (is_stock(processors, {"LogitsProcessorList"}) and all(map(_is_known, processors)))
        """Any other processor may keep a state, so it is called as in plain decoding: once for each whole column."""

    def column(self, input_ids: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens and the scores for the logits of [rows, 1, vocabulary] that follow `input_ids`."""
        scores = sampling.process(self._processors, input_ids, logits[:, 0].clone())
        return self._tokens(scores)[:, None], scores[:, None]

    def all_at_once(
        self, with_drafts: Callable[[], Tensor], lengths: Sequence[int], logits: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Likewise for several. Each row has its own length in `with_drafts()`, and then its drafted tokens."""
        scores, may_be_stuck = logits, False
        for reads_rows, run in groupby(self._processors, lambda each: type(each).__name__ in _READ_A_ROW):
            processors = type(self._processors)(run)
            if reads_rows:
                scores = _row_by_row(processors, with_drafts(), lengths, scores)
                may_be_stuck = self._do_sample
            else:
                flat = scores.flatten(0, 1)
                scores = sampling.process(processors, flat.new_zeros(len(flat), 0).long(), flat).reshape_as(logits)
        flat = scores.flatten(0, 1)
        if not may_be_stuck:
            return self._tokens(flat).view(logits.shape[:2]), scores
        # A wrong draft may lead where every token is banned, and a draw there would raise.
        is_stuck = ~flat.amax(-1).isfinite()
        tokens = self._tokens(flat.masked_fill(is_stuck[:, None], 0)).masked_fill(is_stuck, NO_TOKEN)
        return tokens.view(logits.shape[:2]), scores

    def _tokens(self, scores: Tensor) -> Tensor:
        return sampling.sample(scores) if self._do_sample else scores.argmax(-1)


def _row_by_row(processors: Any, input_ids: Tensor, lengths: Sequence[int], scores: Tensor) -> Tensor:
    """In one call for all the positions, of any rows, that follow equally many tokens."""
    width, by_length = scores.shape[1], collections.defaultdict(list)
    for row, length in enumerate(lengths):
        for depth in range(width):
            by_length[length + depth].append(row * width + depth)
    order = send(torch.tensor([each for group in by_length.values() for each in group], device="cpu"), scores.device)
    flat, sizes = scores.flatten(0, 1), list(map(len, by_length.values()))
    parts = []
    for length, places in zip(by_length, order.split(sizes), strict=True):
        rows = places // width
        for_these = type(processors)(_for_rows(each, rows) for each in processors)
        parts.append(for_these(input_ids[rows, :length], flat[places]))
    return torch.empty_like(flat).index_copy_(0, order, torch.cat(parts)).view_as(scores)


def _for_rows(processor: Any, rows: Tensor) -> Any:
    if isinstance(by_row := getattr(processor, _BY_ROW, None), Tensor):
        processor = copy.copy(processor)
        setattr(processor, _BY_ROW, by_row.to(rows.device)[rows])
    return processor
