from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from accel._support._log import warn_once
from accel.batching._media import placeholders, supported
from accel.batching._pack import Whole, in_one_row, packable
from accel.batching._positions import protected
from accel.batching._sample import IGNORED, Sample, joined_media, read_all, truncated
from accel.batching._values import Batch

_ANSWER_START, _ANSWER_END = "<|im_start|>assistant", "<|im_end|>"


class Collator:
    """A `data_collator` or `collate_fn` that labels, truncates and packs the processor's outputs.

    A sample's own labels are kept. Any other is labelled on the assistant's answers, or without `answers_only`
    on all its text. `max_length` is for each sample. With `fixed_length`, each has a row of its own, padded on
    the right to `max_length`. Labels are never shifted.
    """

    def __init__(
        self,
        config: Any,
        processor: Any,
        *,
        answers_only: bool = True,
        max_length: int | None = None,
        fixed_length: bool = False,
    ) -> None:
        if max_length is not None and not (isinstance(max_length, int | Integral) and max_length > 0):
            raise ValueError(f"max_length must be a positive integer, not {max_length!r}")
        if fixed_length and not max_length:
            raise ValueError("fixed_length needs a max_length to pad to")
        self._config = supported(config) if fixed_length else packable(config)
        self._answers_only, self._max_length, self._fixed_length = answers_only, max_length, fixed_length
        tokenizer = getattr(processor, "tokenizer", processor)
        self._start, self._end = (
            torch.tensor(tokenizer.encode(text, add_special_tokens=False), device="cpu")
            for text in (_ANSWER_START, _ANSWER_END)
        )
        self._padding = tokenizer.pad_token_id or 0  # it is masked, so any text token will do

    def __call__(self, samples: Iterable[Batch]) -> dict[str, Any]:
        ready = [self._shortened(self._labelled(sample)) for sample in read_all(samples, self._config)]
        return self._in_rows(ready) if self._fixed_length else in_one_row(ready, self._config)

    def _labelled(self, sample: Sample) -> Sample:
        if sample.labels is not None:
            return sample
        wanted = ~torch.isin(sample.ids, sample.ids.new_tensor(list(placeholders(self._config).values())))
        if self._answers_only:
            wanted &= self._answers(sample.ids)
            if not wanted.any():
                raise ValueError(
                    f"{sample.name} has no answer, which would follow {_ANSWER_START!r}. "
                    "Apply the chat template, give it labels, or pass answers_only=False"
                )
        return replace(sample, labels=sample.ids.masked_fill(~wanted, IGNORED))

    def _answers(self, ids: Tensor) -> Tensor:
        """Each with its end token, from which the model learns to stop."""
        answers, ends = torch.zeros_like(ids, dtype=torch.bool), _places(self._end, ids)
        for start in _places(self._start, ids):
            following = bisect_right(ends, start)
            end = ends[following] + len(self._end) if following < len(ends) else len(ids)
            # The line break is skipped and not matched, since it can merge with one that starts the answer.
            answers[start + len(self._start) + 1 : end] = True
        return answers

    def _shortened(self, sample: Sample) -> Sample:
        short = truncated(sample, self._max_length, self._config) if self._max_length else sample
        if short is not sample and short.labels is not None and (short.labels[1:] == IGNORED).all():
            warn_once(f"max_length={self._max_length} leaves some samples with no label, so they teach nothing")
        return short

    def _in_rows(self, samples: Sequence[Sample]) -> dict[str, Any]:
        def stacked(rows: list[Any], filler: int) -> Tensor:
            return torch.stack([pad(row, (0, self._max_length - row.shape[-1]), value=filler) for row in rows], -2)

        return Whole(
            input_ids=stacked([sample.ids for sample in samples], self._padding),
            attention_mask=stacked([torch.ones_like(sample.ids) for sample in samples], 0),
            position_ids=protected(stacked([sample.positions for sample in samples], 0)),
            labels=stacked([sample.labels for sample in samples], IGNORED),
            **joined_media(samples),
        )


def _places(wanted: Tensor, ids: Tensor) -> list[int]:
    windows = pad(ids, (0, len(wanted)), value=-1).unfold(0, len(wanted), 1)
    return (windows == wanted).all(1).nonzero().flatten().tolist()
