"""How many tokens to draft in the next round. The rule reads no clock, so a seed gives the same answers in each run."""

from collections.abc import Sequence

_SHORT = 2  # tokens. There are only two lengths, since each needs graphs of its own.
_MEMORY = 0.6  # of the running mean
_WORTH_A_WHOLE_DRAFT, _WORTH_A_SHORT_ONE = 0.75, 0.25  # accepted tokens in a round
_FIRST_PAUSE, _LONGEST_PAUSE = 4, 64  # rounds
_GUESSES_TO_END_A_PAUSE = 3  # right ones in a row


class Pace:
    def __init__(self, most: int) -> None:
        self._most, self._mean = most, 1.0
        self._rounds_to_wait, self._pause, self._right_guesses = 0, _FIRST_PAUSE, 0

    def next_length(self) -> int:
        if self._rounds_to_wait:
            self._rounds_to_wait -= 1
            return 0
        return self._most if self._mean >= _WORTH_A_WHOLE_DRAFT else min(_SHORT, self._most)

    def note(self, length: int, accepted: Sequence[int]) -> None:
        """After a draft of that length, with the number that each unfinished row has accepted."""
        latest = sum(accepted) / len(accepted)
        self._mean = _MEMORY * self._mean + (1 - _MEMORY) * latest
        if latest == length:
            self._mean = max(self._mean, _WORTH_A_WHOLE_DRAFT)
        if self._mean >= _WORTH_A_WHOLE_DRAFT:
            self._pause = _FIRST_PAUSE
        elif self._mean < _WORTH_A_SHORT_ONE:
            self._rounds_to_wait, self._pause = self._pause, min(2 * self._pause, _LONGEST_PAUSE)

    def note_a_guess(self, is_right: bool) -> None:
        """One that was made during a pause, and only compared with the token that came."""
        self._right_guesses = (self._right_guesses + 1) * is_right
        if self._right_guesses == _GUESSES_TO_END_A_PAUSE:
            self._mean, self._rounds_to_wait, self._right_guesses = _WORTH_A_WHOLE_DRAFT, 0, 0
