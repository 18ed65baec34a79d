"""Greedy generation, with the prefill and the decoding timed apart."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from accel._support._runtime import synchronize


@dataclass(frozen=True)
class Generation:
    tokens: list[int]
    logits: tuple[Tensor, ...]
    prefill_seconds: float
    seconds_per_token: float


def timed_generation(
    model: Any, inputs: Any, new_tokens: int, steer: Callable[[Tensor], Tensor] | None = None
) -> Generation:
    """Greedy, for one prompt. `steer` gets the scores of each step and returns those to choose by."""
    times: list[float] = []

    def clock(ids: Tensor, scores: Tensor) -> Tensor:
        synchronize(scores.device)
        times.append(time.perf_counter())
        return steer(scores) if steer else scores

    synchronize(model.device)
    start = time.perf_counter()
    output = model.generate(
        **inputs,
        max_new_tokens=new_tokens,
        do_sample=False,
        logits_processor=[clock],
        output_logits=True,
        return_dict_in_generate=True,
    )
    tokens = output.sequences[0, inputs["input_ids"].shape[1] :].tolist()
    return Generation(tokens, output.logits, times[0] - start, (times[-1] - times[0]) / max(1, len(times) - 1))
