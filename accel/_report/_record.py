"""What has run, what was refused, and what was counted since the record was last reset."""

import collections
import weakref
from dataclasses import dataclass
from typing import Any

from accel._report._refusal import CAUSES, Refusal


@dataclass(frozen=True)
class Model:
    """A patched model that has run.

    Attributes:
        module: The Python module that defines the model's class.
        device: The device that the model ran on, or an empty string if it ran compiled.
        dtype: The model's dtype, such as `"bfloat16"`, or `"compiled"` if it ran compiled.
        within: The class name of an unsupported model that contains this one, or an empty string.
    """

    module: str
    device: str
    dtype: str
    within: str = ""


class Record:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        # Names are those of patches and ops. The dicts without values keep the order in which things were first seen.
        self.runs: set[tuple[str, str]] = set()  # with the patched module, or "" for any
        self.refusals: dict[tuple[str, str, Refusal], None] = {}  # with the device
        self.counters: dict[str, Any] = collections.defaultdict(collections.Counter)
        self.kept: dict[object, Any] = {}  # what a patch holds on to for the status, under a key of its own
        self.models: dict[Model, int] = {}  # each with this process's rank at the time
        self.watched: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        """The models that are still alive, each with the circumstances in which it last ran."""


record = Record()


def note_run(name: str, module: str = "") -> None:
    record.runs.add((name, module))


def note_refusal(name: str, refusal: Refusal | None, device: object = "") -> bool:
    """Lists a fallback in the status. `splice` does this by itself for the refusals of its guards.

    Args:
        name: The name of the patch or op that falls back.
        refusal: The result of a guard. If it is None, nothing is listed.
        device: The device, if the fallback is specific to one.

    Returns:
        Whether there was a refusal.

    Raises:
        ValueError: If the cause of the refusal is unknown.
    """
    if refusal is None:
        return False
    _note_refusal(name, str(device), refusal.cause, refusal.subject, refusal.predicate)
    return True


def _note_refusal(name: str, device: str, cause: Any, subject: str, predicate: str) -> None:
    if cause not in CAUSES:
        raise ValueError(f"accel: a refusal of {name} has the cause {cause!r}. Choose from {', '.join(CAUSES)}")
    record.refusals[name, device, Refusal(cause, subject, predicate)] = None


# What torch.compiler.assume_constant_result does, without importing Dynamo: it runs them as it traces.
note_run._dynamo_marked_constant = True  # type: ignore[attr-defined]
_note_refusal._dynamo_marked_constant = True  # type: ignore[attr-defined]
