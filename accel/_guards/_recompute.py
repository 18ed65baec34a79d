"""Gradient checkpointing runs a forward twice, and both runs must save the same tensors.

Hooks can come or go in between, as a FLOP counter's do. So the answers that choose between fused and stock code are
kept for each checkpoint, and given again in its recomputation, in the same order.
"""

import collections
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from torch import is_grad_enabled
from torch.compiler import is_dynamo_compiling

from accel._dispatch._conditions import transform

T = TypeVar("T")
Question = tuple[object, int]
Answers = dict[Question, list[Any]]


class _Checkpoint(threading.local):
    """Apart from the context of the call, since a recomputation comes after that has ended."""

    run: "_Run | None" = None


checkpoint = _Checkpoint()


def as_in_forward(question: object, subject: object, answer: T) -> T:
    """`answer`, or in a recomputation what it was in the forward. Without gradients nothing is saved on any path."""
    if is_dynamo_compiling() or checkpoint.run is None or not is_grad_enabled():
        return answer
    return checkpoint.run.settle((question, id(subject)), answer)


def keeping_answers(
    forward: AbstractContextManager[Any], recomputation: AbstractContextManager[Any]
) -> tuple[AbstractContextManager[Any], AbstractContextManager[Any]]:
    """Takes and returns a checkpoint's two contexts."""
    if transform():
        return forward, recomputation
    answers: Answers = collections.defaultdict(list)
    return _Forward(forward, answers), _Recomputation(recomputation, answers)


class _Run(AbstractContextManager[Any]):
    def __init__(self, context: AbstractContextManager[Any], answers: Answers) -> None:
        self.context, self.answers = context, answers

    def __enter__(self) -> Any:
        entered = self.context.__enter__()
        self.outer, checkpoint.run = checkpoint.run, self
        return entered

    def __exit__(self, *error: Any) -> bool | None:
        checkpoint.run = self.outer
        return self.context.__exit__(*error)

    def settle(self, question: Question, answer: T) -> T:
        raise NotImplementedError


class _Forward(_Run):
    def settle(self, question: Question, answer: T) -> T:
        if self.outer:  # this forward is part of another checkpoint's, or of its recomputation
            answer = self.outer.settle(question, answer)
        self.answers[question].append(answer)
        return answer


class _Recomputation(_Run):
    def __enter__(self) -> Any:  # once for each backward
        self.remaining: dict[Question, Iterator[Any]] = {key: iter(given) for key, given in self.answers.items()}
        return super().__enter__()

    def settle(self, question: Question, answer: T) -> T:
        return next(self.remaining[question], answer) if question in self.remaining else answer
