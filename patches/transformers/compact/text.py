"""The text model runs on the distinct real tokens of a batch, laid in one row.

The caller's batch and the outputs keep their shapes. This can go once transformers does so by itself.
"""

import ast
import copy
import sys
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from accel._internal import FAMILIES, callee, capture, current, definition, locate, record
from accel.patches.transformers.caches import CACHE_NAMES, cache_in, cached_length, is_set
from accel.patches.transformers.calls import Sources, enter_the_forwards, mark_prepared_masks
from accel.patches.transformers.compact import advice, tower
from accel.patches.transformers.compact.guards import TextGuard, why_noisy, why_not_the_embedding
from accel.patches.transformers.compact.layout import Layout
from accel.patches.transformers.compact.planning import Batch, lay_out, origins
from accel.patches.transformers.compact.prefixes import Tokens
from accel.patches.transformers.modeling import Modeling, not_covered, per_family
from accel.patches.transformers.packing.attention import attend_by_sample
from accel.patches.transformers.packing.delta_net import mix_by_sample
from accel.patches.transformers.packing.mask import PackedMask, Tree
from accel.plugin import Refusal, Unavailable, note_refusal, splice

_COMPILING = Refusal("compiling", "torch.compile", "is tracing the model, and a compact length would keep changing")


@dataclass(frozen=True)
class _Compacted:
    """A call of the text model, and its layout."""

    model: Any
    inputs: dict[str, Any]
    positions: Tensor
    layout: Layout
    recurrent: bool

    def run(self) -> Any:
        inputs, layout = self.inputs, self.layout
        name = next(name for name in CACHE_NAMES if name in inputs)
        cache = inputs[name]
        if cache is None and is_set("use_cache", self.model.config, inputs):
            cache = sys.modules["transformers.cache_utils"].DynamicCache(config=self.model.config)
        mask = PackedMask(Tree(layout, layout.kept.device))
        changed = {
            "inputs_embeds": layout.compact(inputs["inputs_embeds"]),
            "position_ids": layout.compact(self.positions, self.positions.dim() - 2),
            "attention_mask": dict.fromkeys(self.model.config.layer_types, mask) if self.recurrent else mask,
            name: None if cache is None else _spreading(cache, layout),
        }
        if "cache_position" in inputs:
            changed["cache_position"] = None
        if inputs.get("visual_pos_masks") is not None:
            changed["visual_pos_masks"] = layout.compact(inputs["visual_pos_masks"])
            levels = inputs["deepstack_visual_embeds"]
            changed["deepstack_visual_embeds"] = [t.index_select(0, layout.kept_visual.to(t.device)) for t in levels]

        output = self.model(**inputs | changed)
        spread = {"last_hidden_state": layout.spread(output.last_hidden_state[0])}
        if cache is not None and (inputs[name] is not None or cached_length(cache)):  # checkpointing leaves it empty
            spread[name] = cache
        if states := output.get("hidden_states"):
            spread["hidden_states"] = tuple(t if t is None else layout.spread(t[0]) for t in states)  # type: ignore[assignment]
        if (logits := output.get("router_logits")) is not None:
            spread["router_logits"] = tuple(layout.spread(t).flatten(0, 1) for t in logits)  # type: ignore[assignment]
        return type(output)(**spread)


def _spreading(cache: Any, layout: Layout) -> Any:
    """Stands for the cache, which gets the keys and values of every row, as from stock."""

    def update(k: Tensor, v: Tensor, *rest: Any, **options: Any) -> tuple[Tensor, Tensor]:
        cache.update(*(layout.spread(t[0].transpose(0, 1)).transpose(1, 2) for t in (k, v)), *rest, **options)
        return k, v

    stand_in = copy.copy(cache)  # with the same layers: the recurrent ones get whole rows already
    stand_in.update = update
    return stand_in


def _compacted(guard: TextGuard, model: Any, **inputs: Any) -> _Compacted | None:
    """None if the call is left to stock, or nothing would be saved."""
    if is_dynamo_compiling():
        note_refusal("compact", _COMPILING)
        return None
    embeds, cache = inputs.get("inputs_embeds"), cache_in(inputs)
    if not isinstance(embeds, Tensor) or embeds.is_meta:
        return None
    if cache is not None and cached_length(cache):
        if embeds.shape[1] > 1:  # a decoded token has nothing to save
            note_refusal("compact", Refusal("unsupported", "the cache", "is not empty"))
        return None
    totals = record.counters["compact"]
    totals["tokens"] += embeds.shape[:2].numel()
    if not embeds.numel() or (len(embeds) == 1 and inputs.get("attention_mask") is None):
        return None
    refusal = capture(embeds.device) or guard.why_not_the_call(model.config, inputs) or guard.why_not_the_model(model)
    if note_refusal("compact", refusal):
        return None
    batch = Batch.of(model, inputs)
    layout = lay_out(guard, batch, _tokens(batch, model, inputs), model.config, embeds)
    if not isinstance(layout, Layout):
        note_refusal("compact", layout)
        return None
    totals.update(layout.savings)
    return _Compacted(model, inputs, batch.positions(), layout, guard.recurrent)


def _tokens(batch: Batch, model: Any, inputs: dict[str, Any]) -> Tokens:
    """With no values if nothing may be shared."""
    real, embeds, visual, levels = batch.real(), inputs["inputs_embeds"], inputs.get("visual_pos_masks"), []
    if visual is None:
        visual = torch.zeros_like(real)
    else:
        visual, levels = visual.view(*real.shape, -1)[..., 0].to(real.device), inputs["deepstack_visual_embeds"]
    values = [] if note_refusal("compact", why_noisy(model)) else [embeds.detach(), batch.position_values()]
    if values and torch.is_grad_enabled() and any(t.requires_grad for t in (embeds, *levels)):
        made_from = _origins()
        values = [] if made_from is None else [*values, made_from.to(real.device)]
    return Tokens(real, values, visual, [level.detach() for level in levels])


def _origins() -> Tensor | None:
    sources = current(Sources)
    if sources is None or sources.input_ids is None:
        note_refusal("compact", Refusal("unsupported", "inputs_embeds", "may need each row's own gradient"))
        return None
    if note_refusal("compact", why_not_the_embedding(sources.owner)):
        return None
    return origins(sources.input_ids, sources.owner.config, sources.features)


def _run_compacted(model: Modeling) -> None:
    enter_the_forwards(model)
    mark_prepared_masks()
    attend_by_sample(model)
    if model.family.recurrent:
        mix_by_sample(model)
    path, name = model.text_model_call()
    for statement in definition(locate(model.module, path)).body:
        call = getattr(statement, "value", None)
        if isinstance(statement, ast.Assign | ast.AnnAssign) and isinstance(call, ast.Call) and callee(call) == name:
            target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
            splice(
                model.module,
                path,
                pattern=ast.unparse(statement),
                guard=f"_call := compacted({', '.join(map(ast.unparse, [call.func, *call.keywords]))})",
                fused=f"{ast.unparse(target)} = _call.run()",
                helpers={"compacted": partial(_compacted, TextGuard(model))},
            )
            return
    raise Unavailable(Refusal("replaced", path, "does not call the text model in a statement of its own"))


PATCHES = [
    *per_family(
        "compact",
        tower.see_each_once,
        tower.compare_on_entry,
        _run_compacted,
        ops=("varlen_attention", "prefix_attention"),
        opt_in=True,
        label="attention",
        advice=advice.advise,
    ),
    *not_covered("compact", FAMILIES),
]
