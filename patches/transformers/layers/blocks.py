"""Marks the blocks inside which a fusion may save a tensor without a copy, since only stock code can reach it.

This stays as long as fusions save less than stock does. Without it they copy, so it may fail to apply.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import is_grad_enabled
from torch.compiler import is_dynamo_compiling

from accel._internal import FAMILIES, Closing, Groundwork
from accel.patches.transformers.modeling import Modeling, for_family
from accel.patches.transformers.watching import if_possible
from accel.plugin import rewrite

_MODELS = "body", "text_model", "tower"
_LAYERS = "layer", "vision_block"


def _unless_it_returns_states(
    closing: Closing, model: Any, x: Any, is_asked: object, options: Mapping[str, Any] | None
) -> AbstractContextManager[None]:
    """With `output_hidden_states`, the caller gets the input of each layer."""
    if is_dynamo_compiling() or not is_grad_enabled():  # which spares each step of decoding the config's slow look-up
        return closing(model, x)
    is_asked = is_asked or (options and options.get("output_hidden_states"))
    return closing(model, x, hands_out=is_asked or model.config.output_hidden_states)


def _close(model: Modeling, part: str) -> None:
    path = model.forward(part)
    variables = model.variables(path)
    inputs = "inputs_embeds" if "inputs_embeds" in variables else variables[1]
    if part == "vision_block" and "position_embeddings" in variables:  # of which stock saves fp32 copies
        inputs = f"({inputs}, position_embeddings)"
    arguments = ["self", inputs]
    closing: Any = Closing(model.family.module)
    if part in _MODELS:
        arguments += [name if name in variables else "None" for name in ("output_hidden_states", "kwargs")]
        closing = partial(_unless_it_returns_states, closing)
    elif part == "merger":
        closing = partial(closing, hands_out=True)
    rewrite(model.module, path, template=f"with closing({', '.join(arguments)}): ...", helpers={"closing": closing})


PATCHES = [
    Groundwork("closed_blocks", family.module, partial(if_possible, for_family(family, _close, part)))
    for family in FAMILIES
    # A vision encoder returns its merger's input, which an RMSNorm there would save.
    for part in (*_MODELS, *_LAYERS, *["merger"] * ("vision_add_rms_norm" in family.patches))
    if part in family.parts
]
