"""Which steps of a model have been screened for operators that involve the host, so that it is done once."""

import weakref
from typing import Any

from accel._internal import layout_of, requested, switched_off
from accel.patches.transformers.caches import CACHE_NAMES
from accel.patches.transformers.snapshot import Snapshot

_passed: weakref.WeakKeyDictionary[Any, tuple[object, list[object]]] = weakref.WeakKeyDictionary()
"""By the model: how it was set up at its latest capture, and the layouts of the steps that have passed like that."""


class Screening:
    """Of a step of `model` on such `inputs`, which `shares` prompts or not."""

    def __init__(self, model: Any, snapshot: Snapshot, inputs: dict[str, Any], shares: bool) -> None:
        setup = snapshot.outline(), requested(), switched_off()
        if model not in _passed or _passed[model][0] != setup:
            _passed[model] = setup, []
        self._layouts = _passed[model][1]
        self._layout = layout_of(inputs | dict.fromkeys(CACHE_NAMES)), shares
        self.has_passed = self._layout in self._layouts

    def passed(self) -> None:
        if not self.has_passed:
            self._layouts.append(self._layout)
