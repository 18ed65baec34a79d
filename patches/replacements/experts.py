"""The splices in their experts. Their routers stay, and so does what they do for an input that no kernel takes."""

import ast
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from accel._internal import definition, has_kernel, locate, safe_to_save, transform, why_not_plain_float
from accel.ops._experts import experts
from accel.patches.replacements.layers import why_not_stored
from accel.patches.replacements.parts import Theirs
from accel.patches.transformers.layers.experts import beneath_adapters
from accel.plugin import Refusal, is_offered, note_refusal

Weights = Callable[[Any, Tensor], tuple[Tensor, Tensor]]
"""From the experts and their input to `gate_up` and `down`, as the op takes them."""


def as_stored(layer: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    return layer.gate_up_proj, layer.down_proj


def inputs_of_the_op(
    weights_of: Weights, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor
) -> tuple[Tensor, ...] | None:
    """None if their code is to run."""
    if is_dynamo_compiling() or not is_offered("experts", x.device):
        return None
    if note_refusal("experts", transform() or why_not_stored(beneath_adapters(layer), "gate_up_proj", "down_proj")):
        return None
    gate_up, down = weights_of(layer, x)
    if note_refusal("experts", _why_not_weights(layer, x, gate_up, down), x.device):
        return None
    rows, topk_weights, topk_ids = (t.flatten(0, -2) for t in (safe_to_save(x), safe_to_save(topk_weights), topk_ids))
    inputs = rows, topk_weights, gate_up, down, topk_ids.long()
    return inputs if has_kernel("experts", inputs) else None


def _why_not_weights(layer: Any, x: Tensor, gate_up: Tensor, down: Tensor) -> Refusal | None:
    for subject, tensor in [("the input", x), ("gate_up_proj", gate_up), ("down_proj", down)]:
        if refusal := why_not_plain_float(subject, tensor):
            return refusal
    if vars(layer).get("_is_expert_parallel") or len(down) != layer.num_experts:
        return Refusal("sharded", "the experts", "are split across ranks by expert parallelism")
    is_alike = x.dtype == gate_up.dtype == down.dtype
    return None if is_alike else Refusal("dtype", "the experts' weights", "have a different dtype from their input")


def fuse_experts(theirs: Theirs) -> None:
    """For a forward with the parameters of transformers 5."""
    theirs.splice(
        guard="_inputs := inputs_of(self, hidden_states, top_k_weights, top_k_index)",
        fused="return experts(*_inputs).view(hidden_states.shape)",
        helpers={"inputs_of": partial(inputs_of_the_op, as_stored), "experts": experts},
    )


def statements_from(theirs: Theirs, start: str) -> str:
    """A pattern for the rest of a function whose fingerprint is known."""
    texts = list(map(ast.unparse, definition(locate(theirs.module, theirs.path)).body))
    return "\n".join(texts[[text.startswith(start) for text in texts].index(True) :])
