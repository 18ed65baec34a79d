"""Counts a job's work by watching Python's calls, in the same way for stock and for accel.

A hook or a wrapper would make accel fall back. A profile function changes no module and no function.
"""

import contextlib
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from accel._support._runtime import require


@contextlib.contextmanager
def counting(model: Any) -> Iterator[dict[str, float]]:
    """Yields running totals of this thread's work.

    An image is processed when it reaches torchvision's `resize`, which the processor calls even if the size is right.
    It is encoded when it reaches the first vision block. A token is prefilled when it reaches the first text layer
    together with others of its sequence.
    """
    totals: dict[str, float] = {"images_processed": 0, "images_encoded": 0, "tokens_prefilled": 0}
    resize = require("torchvision.transforms.v2.functional").resize.__code__
    block, layer = model.model.visual.blocks[0], model.model.language_model.layers[0]

    def watch(frame: FrameType, event: str, _: Any) -> None:
        if event != "call":
            return
        if frame.f_code is resize:
            totals["images_processed"] += frame.f_locals["inpt"].shape[:-3].numel()
        elif frame.f_code.co_name == "forward" and not _is_in_a_backward():
            arguments = frame.f_locals
            if arguments.get("self") is block:
                totals["images_encoded"] += len(arguments["cu_seqlens"]) - 1
            elif arguments.get("self") is layer and (states := arguments["hidden_states"]).shape[-2] > 1:
                totals["tokens_prefilled"] += states.shape[:-1].numel()

    before = sys.getprofile()
    sys.setprofile(watch)
    try:
        yield totals
    finally:
        sys.setprofile(before)


def _is_in_a_backward() -> bool:
    """Checkpointing runs blocks again there, and on a GPU it does so on another thread."""
    return torch._C._current_graph_task_id() != -1
