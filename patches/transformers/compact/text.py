"""The text model runs on the distinct real tokens of a batch, laid in one row.

The caller's batch and the outputs keep their shapes. This can go once transformers does so by itself.
"""

import ast
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_leaves

from accel._internal import FAMILIES, callee, capture, current, definition, locate, record
from accel.patches.transformers.caches import CACHE_NAMES, cache_in, cached_length, is_set
from accel.patches.transformers.calls import GENERATION, Sources, enter_the_forwards, mark_prepared_masks
from accel.patches.transformers.compact import advice, tower
from accel.patches.transformers.compact.guards import USED_CACHE, TextGuard, why_not_repeatable, why_not_the_embedding
from accel.patches.transformers.compact.layout import Layout
from accel.patches.transformers.compact.outputs import Name, Outputs
from accel.patches.transformers.compact.planning import Batch, lay_out, origins
from accel.patches.transformers.compact.prefixes import Tokens
from accel.patches.transformers.compact.returned import Returned
from accel.patches.transformers.compact.watch import note_what_is_asked_for
from accel.patches.transformers.modeling import Modeling, not_covered, per_family
from accel.patches.transformers.module_guards import why_noisy
from accel.patches.transformers.packing.attention import attend_by_sample
from accel.patches.transformers.packing.delta_net import mix_by_sample
from accel.patches.transformers.packing.mask import PackedMask, Tree, spare
from accel.plugin import Patch, Refusal, Unavailable, note_refusal, splice

_COMPILING = Refusal("compiling", "torch.compile", "is tracing the model, and a compact length would keep changing")


@dataclass(frozen=True)
class _Compacted:
    """A call of the text model, and its layout."""

    model: Any
    inputs: dict[str, Any]
    positions: Tensor
    layout: Layout
    recurrent: bool
    features: list[Tensor]
    """Those that the caller gets back, and whose gradients the layout would mix."""

    def run(self) -> Any:
        inputs, layout, returned = self.inputs, self.layout, None
        embeds, *levels = _differentiable(inputs)
        if self.features:
            returned = self._returned()
            embeds, *levels = returned.made_from(self.features, [embeds, *levels])
        mask = PackedMask(Tree(layout, layout.kept.device))
        changed: dict[str, Any] = {
            "inputs_embeds": layout.compact(embeds),
            "position_ids": layout.compact(self.positions, self.positions.dim() - 2),
            "attention_mask": dict.fromkeys(self.model.config.layer_types, mask) if self.recurrent else mask,
            **spare(mask),
        }
        if "cache_position" in inputs:
            changed["cache_position"] = None
        if inputs.get("visual_pos_masks") is not None:
            changed["visual_pos_masks"] = layout.compact(inputs["visual_pos_masks"])
            changed["deepstack_visual_embeds"] = [t.index_select(0, layout.kept_visual.to(t.device)) for t in levels]

        output = self.model(**inputs | changed)
        outputs = Outputs(output)
        if outputs.count_with_gradients() > 1:
            returned = returned or self._returned()
        spread = partial(_spread_for, layout)
        outputs.replace(returned.linking(outputs.tensors, spread) if returned else spread)
        return output

    def _returned(self) -> Returned:
        given = ("inputs_embeds", "deepstack_visual_embeds", *CACHE_NAMES)
        options = {name: value for name, value in self.inputs.items() if name not in given}
        if cache_in(self.inputs) is not None:
            options["use_cache"] = True
        return Returned(self.model, _run_as_stock, options, _differentiable(self.inputs))


def _differentiable(inputs: dict[str, Any]) -> list[Tensor]:
    return [inputs["inputs_embeds"], *(inputs.get("deepstack_visual_embeds") or ())]


def _run_as_stock(model: Any, options: dict[str, Any], embeds: Tensor, *levels: Tensor) -> dict[Name, Tensor]:
    deepstack = {"deepstack_visual_embeds": list(levels)} if levels else {}
    return Outputs(model(inputs_embeds=embeds, **deepstack, **options)).tensors


def _spread_for(layout: Layout, name: Name, tensor: Tensor) -> Tensor:
    field = name[0]
    if field in ("last_hidden_state", "hidden_states"):
        return layout.show(tensor[0])
    if field == "router_logits":
        return layout.show(tensor).flatten(0, 1)
    if field in ("keys", "values") and tensor.dim() == 4:
        return layout.show(tensor[0].transpose(0, 1)).transpose(1, 2).contiguous()
    return tensor  # a recurrent layer has had whole rows


def _compacted(guard: TextGuard, encoded: Any, model: Any, /, **inputs: Any) -> _Compacted | None:
    """None if the call is left to stock, or nothing would be saved."""
    if is_dynamo_compiling():
        note_refusal("compact", _COMPILING)
        return None
    embeds, cache = inputs.get("inputs_embeds"), cache_in(inputs)
    if not isinstance(embeds, Tensor) or embeds.is_meta:
        return None
    if cache is not None and embeds.shape[1] == 1:  # a decoded token has nothing to save
        return None
    if cache is not None and hasattr(cache, "get_seq_length") and cached_length(cache):
        note_refusal("compact", USED_CACHE)
        return None
    totals = record.counters["compact"]
    totals["tokens"] += embeds.shape[:2].numel()
    if not embeds.numel() or (len(embeds) == 1 and inputs.get("attention_mask") is None):
        return None
    refusal = capture(embeds.device) or guard.why_not_the_call(model.config, inputs) or guard.why_not_the_model(model)
    if note_refusal("compact", refusal or _why_not_the_hidden_states(model, inputs)):
        return None
    batch = Batch.of(model, inputs)
    layout = lay_out(guard, batch, _tokens(guard, batch, model, inputs), model.config, embeds)
    if not isinstance(layout, Layout):
        note_refusal("compact", layout)
        return None
    totals.update(layout.savings)
    features = [t for t in tree_leaves(encoded) if isinstance(t, Tensor) and t.requires_grad]
    mixes_them = torch.is_grad_enabled() and layout.savings["shared_tokens"]
    return _Compacted(model, inputs, batch.positions(), layout, guard.recurrent, features if mixes_them else [])


def _why_not_the_hidden_states(model: Any, inputs: dict[str, Any]) -> Refusal | None:
    """Those who ask for them often want their gradients too, and `Returned` would have to raise."""
    is_asked = is_set("output_hidden_states", model.config, inputs) and torch.is_grad_enabled()
    return why_not_repeatable(model) if is_asked else None


def _tokens(guard: TextGuard, batch: Batch, model: Any, inputs: dict[str, Any]) -> Tokens:
    """With no values if nothing may be shared."""
    real, embeds, visual, levels = batch.real(), inputs["inputs_embeds"], inputs.get("visual_pos_masks"), []
    if visual is None:
        visual = torch.zeros_like(real)
    else:
        visual, levels = visual.view(*real.shape, -1)[..., 0].to(real.device), inputs["deepstack_visual_embeds"]
    values = [] if note_refusal("compact", why_noisy(model)) else [embeds.detach(), batch.position_values()]
    if values and torch.is_grad_enabled() and any(t.requires_grad for t in (embeds, *levels)):
        made_from = _origins(guard)
        values = [] if made_from is None else [*values, made_from.to(real.device)]
    return Tokens(real, values, visual, [level.detach() for level in levels])


def _origins(guard: TextGuard) -> Tensor | None:
    sources = current(Sources)
    if sources is None or sources.input_ids is None:
        note_refusal("compact", Refusal("unsupported", "inputs_embeds", "may need each row's own gradient"))
        return None
    if note_refusal("compact", why_not_the_embedding(sources.owner)):
        return None
    is_handled = sources.features and note_refusal("compact", guard.why_not_the_features(sources.owner))
    return origins(sources.input_ids, sources.owner.config, [] if is_handled else sources.features)


def _run_compacted(model: Modeling) -> None:
    enter_the_forwards(model)
    mark_prepared_masks()
    attend_by_sample(model)
    if model.family.recurrent:
        mix_by_sample(model)
    path, name = model.text_model_call()
    encoded = "mm_encoder_outputs" if "mm_encoder_outputs" in model.variables(path) else "None"
    for statement in definition(locate(model.module, path)).body:
        call = getattr(statement, "value", None)
        if isinstance(statement, ast.Assign | ast.AnnAssign) and isinstance(call, ast.Call) and callee(call) == name:
            target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
            splice(
                model.module,
                path,
                pattern=ast.unparse(statement),
                guard=f"_call := compacted({encoded}, {', '.join(map(ast.unparse, [call.func, *call.keywords]))})",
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
    Patch("compact", GENERATION, note_what_is_asked_for),
    *not_covered("compact", FAMILIES),
]
