"""What `accel run` asks of the record as a process forks or ends."""

import dataclasses
from typing import Any

from accel._api._patch_all import reset_status, with_advice
from accel._api._snapshot import snapshot
from accel._api._summary import summary
from accel._dispatch._select import candidates
from accel._report._record import record
from accel._splicing._patching import applied
from accel._support._log import rank

_inherited: list[object] = []


def forget_the_parent() -> None:
    _inherited.append(record.kept)  # freeing a tensor can call its device's driver, which a fork may not
    reset_status()


def has_run(is_fork: bool) -> bool:
    """Whether there is anything to report. vLLM's models may run in other processes, or from a compiled graph."""
    has_calls = any(candidate.calls for group in list(candidates.values()) for candidate in group)
    has_vllm = not is_fork and any(patch.module.startswith("vllm") for patch in applied())
    return bool(record.models or record.refusals or has_calls or has_vllm)


def last_rank() -> int:
    return next(iter(record.models.values()), None) or rank()  # by now the process group may be gone


def last_status(may_wait: bool) -> tuple[dict[str, Any], list[str]]:
    """Its fields and its summary. The advice would wait for the device."""
    status = with_advice() if may_wait else snapshot()
    return dataclasses.asdict(status), summary(status)
