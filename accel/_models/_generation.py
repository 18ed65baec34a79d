"""Greedy generation, with the prefill and the decoding timed apart."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from accel._support._runtime import synchronize


@dataclass(frozen=True)
class Generation:
    tokens: list[int]  # of the first row
    logits: tuple[Tensor, ...]
    prefill_seconds: float
    seconds_per_token: float
    """All the rest of the call, a graph's capture included, over the tokens after the first."""


@dataclass
class _Clock:
    """A logits processor. transformers inspects its `__call__` at each token, which is slow for a plain function."""

    steer: Callable[[Tensor], Tensor] | None
    prefill_end: float = 0.0

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        if not self.prefill_end:  # a wait at every token would keep the host from running ahead of the device
            synchronize(scores.device)
            self.prefill_end = time.perf_counter()
        return self.steer(scores) if self.steer else scores


def timed_generation(
    model: Any,
    inputs: Any,
    new_tokens: int,
    steer: Callable[[Tensor], Tensor] | None = None,
    *,
    keep_logits: bool = True,
    **options: Any,
) -> Generation:
    """`steer` gets the scores of each step and returns those to choose by. The options are `generate`'s."""
    clock = _Clock(steer)
    synchronize(model.device)
    start = time.perf_counter()
    output = model.generate(
        **inputs,
        max_new_tokens=new_tokens,
        do_sample=False,
        logits_processor=[clock],
        output_logits=keep_logits,
        return_dict_in_generate=keep_logits,
        **options,
    )
    synchronize(model.device)
    decode_seconds = time.perf_counter() - clock.prefill_end
    sequences, logits = (output.sequences, output.logits) if keep_logits else (output, ())
    tokens = sequences[0, inputs["input_ids"].shape[1] :].tolist()
    steps = len(tokens) - 1
    return Generation(tokens, logits, clock.prefill_end - start, decode_seconds / steps if steps else 0.0)
