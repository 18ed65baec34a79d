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
    """Labels, truncates and packs samples. Use it as a `data_collator` or a `collate_fn`.

    Call it with a list of samples, each the processor's output for one conversation. It returns the keyword arguments
    for the model's forward, as `pack` does, and raises `ValueError` for a sample that it cannot use.

    A sample that has `labels` keeps them. Other samples get labels for the assistant's answers, including the end token
    of each answer. Labels are never shifted, because the model shifts them.

    Args:
        config: The model's config object.
        processor: The model's processor or tokenizer.
        answers_only: Whether to label only the assistant's answers. If it is false, all text tokens are labelled.
        max_length: The most tokens that one sample may keep. If the limit falls inside an image, video or audio clip,
            the sample ends before that item. By default, nothing is truncated.
        fixed_length: Pads each sample on the right to `max_length` instead of packing, which gives a batch of shape
            `[samples, max_length]`.

    Raises:
        ValueError: If `max_length` is not a positive integer, `fixed_length` is set without it, or the model is not
            supported.

    Example::

        collator = accel.batching.Collator(model.config, processor, max_length=4096)
        loss = model(**collator(samples)).loss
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
        """Turns a list of samples into one batch.

        Args:
            samples: The processor's output for each sample, optionally with `labels`.

        Returns:
            The keyword arguments for the model's forward, including `labels`. Unless `fixed_length` is set, they have
            the form that `pack` returns.

        Raises:
            TypeError: If `samples` is not a list of the processor's outputs.
            ValueError: If a sample is inconsistent, has no answer to label, or starts with an image, video or audio
                clip that is longer than `max_length`. The message names the sample.
        """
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
                    f"{sample.name} has no answer to label: no text follows {_ANSWER_START!r}. "
                    "Apply the chat template, give the sample labels, or pass answers_only=False"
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
            warn_once(
                f"max_length={self._max_length} leaves some samples with no label, so they add nothing to the loss"
            )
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
