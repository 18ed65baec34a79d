"""Marks the blocks inside which a fusion may save a tensor without a copy, since only stock code can reach it.

This stays as long as fusions save less than stock does. Without it they copy, so it is no fault if it cannot be applied.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch.compiler import is_dynamo_compiling

from accel._internal import FAMILIES, Closing, Groundwork
from accel.patches.transformers.modeling import Modeling, for_family
from accel.patches.transformers.watching import if_possible
from accel.plugin import rewrite

_MODELS = "body", "text_model", "tower"
_LAYERS = "layer", "vision_block"


def _returns_states(model: Any, asked: object = None, options: Mapping[str, Any] | None = None) -> object:
    """Whether the hidden states between its layers go to the caller."""
    if is_dynamo_compiling():
        return False
    return asked or (options and options.get("output_hidden_states")) or model.config.output_hidden_states


def _close(model: Modeling, part: str) -> None:
    path = model.forward(part)
    variables = model.variables(path)
    x = "inputs_embeds" if "inputs_embeds" in variables else variables[1]
    if part in _MODELS:
        asked, options = (name if name in variables else "None" for name in ("output_hidden_states", "kwargs"))
        hands_out = f"returns_states(self, {asked}, {options})"
    else:
        hands_out = str(part == "merger")
    helpers = {"closing": Closing(model.family.module), "returns_states": _returns_states}
    rewrite(model.module, path, template=f"with closing(self, {x}, {hands_out}): ...", helpers=helpers)


PATCHES = [
    Groundwork("closed_blocks", family.module, partial(if_possible, for_family(family, _close, part)))
    for family in FAMILIES
    # A vision encoder returns its merger's input, which an RMSNorm there would save.
    for part in (*_MODELS, *_LAYERS, *["merger"] * ("vision_add_rms_norm" in family.patches))
    if part in family.parts
]
