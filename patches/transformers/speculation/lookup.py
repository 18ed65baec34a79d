"""Prompt lookup: what followed the latest few tokens when they last occurred. It runs on the host."""

from collections.abc import Sequence

import torch
from torch import Tensor

from accel.patches.transformers.speculation.drafter import Accepted, Drafter, Prompt

LONGEST_MATCH = 8  # tokens, unless the caller sets it


class Lookup(Drafter):
    """Each row is kept as a string with a character for each token, which Python searches in C."""

    is_free = True

    def __init__(self, most: int, longest_match: int) -> None:
        self.most, self._longest_match = most, longest_match

    def start(self, prompt: Prompt) -> None:
        self._texts = ["".join(map(chr, row)) for row in prompt.input_ids.tolist()]

    def draft(self, news: Sequence[Accepted], count: int) -> Tensor | None:
        for each in news:
            self._texts = [text + "".join(map(chr, new)) for text, new in zip(self._texts, each.tokens, strict=True)]
        rows = zip(self._texts, news[-1].tokens, strict=True)
        guesses = [self._continuation(text, count) if goes_on else "" for text, goes_on in rows]
        if not any(guesses):
            return None
        return torch.tensor([list(map(ord, guess.ljust(count, "\0"))) for guess in guesses], device="cpu")

    def _continuation(self, text: str, count: int) -> str:
        for size in range(min(self._longest_match, len(text) - 1), 0, -1):
            if (start := text.rfind(text[-size:], 0, -1)) >= 0:
                # Where it reaches the end of the text, it would go on as it began.
                return (text[start + size : start + size + count] * count)[:count]
        return ""
