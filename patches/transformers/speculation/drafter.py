"""What the loop tells a drafter, and asks of it. A draft is only a guess: it decides the speed, and never a token."""

import abc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from accel._internal import send
from accel.patches.transformers.speculation.ragged import RaggedDecoder


@dataclass(frozen=True)
class Prompt:
    """After the model's prefill."""

    input_ids: Tensor
    mask: Tensor | None
    positions: Tensor
    hidden: Tensor | None
    """[rows, length, width]: the model's `hidden_layers`, side by side."""
    may_change: bool
    """Whether code that accel does not know runs between the rounds."""


@dataclass(frozen=True)
class Accepted:
    """Each row's new tokens. A row that has finished has none."""

    tokens: list[list[int]]
    hidden: Tensor | None
    """[rows, at least as many, width]: the hidden states from which the model chose each of them.

    So the first that a drafter is told of comes with those of the prompt's last token."""

    @property
    def counts(self) -> list[int]:
        return list(map(len, self.tokens))

    def ids(self, width: int, device: torch.device) -> Tensor:
        return send(torch.tensor([row + [0] * (width - len(row)) for row in self.tokens], device="cpu"), device)


class Drafter(abc.ABC):
    most: int
    """The tokens of a whole draft."""
    hidden_layers: Sequence[int] = ()
    """The indices of those that it reads among the model's hidden states."""
    is_free = False
    """Whether it costs nothing to ask, so that its guesses can be followed during a pause."""

    @abc.abstractmethod
    def start(self, prompt: Prompt) -> None:
        """Comes before the first draft, if there is one."""

    @abc.abstractmethod
    def draft(self, news: Sequence[Accepted], count: int) -> Tensor | None:
        """[rows, count] ids on any device, or None for no guess. `news` has the rounds since the previous draft.

        It must not wait for the device, or draw random numbers.
        """

    def close(self) -> None:  # noqa: B027
        """At the end of the call, also after an error."""


def in_chunks(news: Sequence[Accepted], width: int) -> Iterator[Accepted]:
    """The same tokens, at most `width` at a time. Only the first round had a draft, so the others have one a row."""
    first, *plain = news
    yield first
    for start in range(0, len(plain), width):
        part = plain[start : start + width]
        tokens = [list(chain(*row)) for row in zip(*(each.tokens for each in part), strict=True)]
        hidden = None if first.hidden is None else torch.cat([each.hidden for each in part], 1)  # type: ignore[misc]
        yield Accepted(tokens, hidden)


class Autoregressive(Drafter):
    """Drafts greedily, one token after another, on a cache of its own. `start` makes its `decoder`."""

    decoder: RaggedDecoder

    @abc.abstractmethod
    def step(self, input_ids: Tensor, hidden: Tensor | None) -> Tensor:
        """A step of the `decoder`. Its result has a row of values for each token."""

    @abc.abstractmethod
    def logits(self, result: Tensor) -> Tensor:
        """From those of one token for each row."""

    def draft(self, news: Sequence[Accepted], count: int) -> Tensor:
        decoder = self.decoder
        for chunk in in_chunks(news, self.most + 1):
            width = self.most + 1 if max(chunk.counts) > 1 else 1  # each width needs a graph
            result = self.step(chunk.ids(width, decoder.device), _widened(chunk.hidden, width))
            decoder.accept(chunk.counts)
        last = send(torch.tensor([max(each - 1, 0) for each in chunk.counts], device="cpu"), result.device)
        result = result.gather(1, last[:, None, None].expand(-1, 1, result.shape[2]))
        drafts = [self.logits(result).argmax(-1)]
        with decoder.trying():
            for _ in range(count - 1):
                result = self.step(drafts[-1], result)
                decoder.accept([1] * len(result))
                drafts.append(self.logits(result).argmax(-1))
        return torch.cat(drafts, 1)

    def close(self) -> None:
        if hasattr(self, "decoder"):
            self.decoder.close()


def _widened(hidden: Tensor | None, width: int) -> Tensor | None:
    """Or narrowed."""
    return None if hidden is None else torch.nn.functional.pad(hidden, (0, 0, 0, width - hidden.shape[1]))
