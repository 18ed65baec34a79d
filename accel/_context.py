"""What the call in progress knows, for code further down that its arguments do not reach.

Each feature defines a class for its part, and enters an instance by a `with`. State that has to survive checkpointing
or compilation rides on a tensor instead, as a note.
"""

import threading
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from torch import Tensor
from torch.compiler import is_dynamo_compiling

T = TypeVar("T")


class _Thread(threading.local):
    """No `ContextVar`, since an asyncio task that starts during a call would keep a copy of that for good."""

    def __init__(self) -> None:
        self.parts: dict[type, Any] = {}


_thread = _Thread()


def current(kind: type[T]) -> T | None:
    """The innermost part of that class that this thread has entered. Compiled code sees none."""
    return None if is_dynamo_compiling() else _thread.parts.get(kind)


class entered(AbstractContextManager[None]):
    """Makes `part` the current one of its class. Not for code that Dynamo is tracing."""

    def __init__(self, part: object) -> None:
        self._part = part

    def __enter__(self) -> None:
        self._outer = _thread.parts
        _thread.parts = {**self._outer, type(self._part): self._part}

    def __exit__(self, *error: object) -> None:
        _thread.parts = self._outer


def with_note(tensor: Tensor, name: str, value: object) -> Tensor:
    """An alias with one more note. The original gets none, since its owner may fill it anew."""
    alias = tensor[...]
    alias.accel_notes = {**getattr(tensor, "accel_notes", {}), name: value}  # type: ignore[attr-defined]
    return alias


def note_on(tensor: object, name: str) -> Any:
    """None if there is no such note."""
    return getattr(tensor, "accel_notes", {}).get(name)
