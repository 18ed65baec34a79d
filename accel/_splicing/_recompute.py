"""Gradient checkpointing runs a forward twice, and both runs must save the same tensors.

Hooks can come or go in between, as a FLOP counter's do. So the answers that choose between fused and stock code are
kept for each checkpoint, and given again in its recomputation.
"""

import threading
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from torch.compiler import is_dynamo_compiling

from accel._dispatch._context import transform

T = TypeVar("T")
Answers = dict[tuple[object, int], Any]


class _Current(threading.local):
    run: "_Run | None" = None


current = _Current()


def as_in_forward(question: object, subject: object, answer: T) -> T:
    """`answer`, or in a recomputation what it was in the forward."""
    if is_dynamo_compiling() or (run := current.run) is None:
        return answer
    key = question, id(subject)
    if run.is_recomputation:
        return run.answers.get(key, answer)  # type: ignore[no-any-return]
    run.answers[key] = answer
    return answer


class _Run(AbstractContextManager[Any]):
    """Around one of a checkpoint's own contexts. That of the recomputation is entered once for each backward."""

    def __init__(self, context: AbstractContextManager[Any], answers: Answers, is_recomputation: bool) -> None:
        self.context, self.answers, self.is_recomputation = context, answers, is_recomputation

    def __enter__(self) -> Any:
        entered = self.context.__enter__()
        self.outer, current.run = current.run, self
        return entered

    def __exit__(self, *error: Any) -> bool | None:
        current.run = self.outer
        return self.context.__exit__(*error)


def keeping_answers(
    forward: AbstractContextManager[Any], recomputation: AbstractContextManager[Any]
) -> tuple[AbstractContextManager[Any], AbstractContextManager[Any]]:
    if transform():
        return forward, recomputation
    outer = current.run  # a checkpoint within another is part of that one's forward or recomputation
    answers: Answers = outer.answers if outer else {}
    return _Run(forward, answers, bool(outer and outer.is_recomputation)), _Run(recomputation, answers, True)
