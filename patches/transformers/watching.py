"""Tells `status()` which models run, and on what batches. It changes no result, so it is no fault if it cannot."""

from types import ModuleType

from accel._api._seen import note_call
from accel._models._families import Family
from accel._splicing._splice import Splice, prepend
from accel._support._log import NothingToPatch, Unavailable

PARTS = ("body", "text_model")  # trainers often replace the first one's forward


def watch(family: Family, part: str, module: ModuleType) -> Splice:
    statement = f"note_call({module.__name__!r}, self, input_ids, attention_mask)"
    try:
        return prepend(module, f"{family.name(part, module)}.forward", statement, {"note_call": note_call})
    except Unavailable as error:
        raise NothingToPatch(str(error)) from error
