"""The text model runs on the distinct real tokens of a batch, laid in one row.

The caller's batch and the outputs keep their shapes. This can go once transformers does so by itself.
"""

import ast
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_leaves

from accel._internal import (
    FAMILIES,
    Superseded,
    assign,
    callee,
    capture,
    current,
    definition,
    is_on,
    locate,
    note_run,
    record,
)
from accel.patches.transformers.caches import cache_in, cached_length, is_set, tokens_in
from accel.patches.transformers.calls import GENERATION, Sources, enter_the_forwards, mark_prepared_masks
from accel.patches.transformers.compact import advice, decoding, tower
from accel.patches.transformers.compact.call import Compacted
from accel.patches.transformers.compact.guards import (
    USED_CACHE,
    TextGuard,
    why_not_repeatable,
    why_not_the_embedding,
)
from accel.patches.transformers.compact.layout import Layout
from accel.patches.transformers.compact.planning import Batch, lay_out, origins
from accel.patches.transformers.compact.prefixes import Tokens
from accel.patches.transformers.compact.watch import note_what_is_asked_for
from accel.patches.transformers.generate.call import Generation
from accel.patches.transformers.modeling import Modeling, not_covered, per_family
from accel.patches.transformers.module_guards import why_every_token_counts, why_noisy
from accel.patches.transformers.packing.attention import attend_by_sample
from accel.patches.transformers.packing.delta_net import mix_by_sample
from accel.patches.transformers.packing.split import Split, split_of
from accel.patches.transformers.speculation.runner import Runner
from accel.plugin import Patch, Refusal, Unavailable, note_refusal, splice

_COMPILING = Refusal(
    "compiling", "torch.compile", "is tracing the model, and compact would change the input length with every batch"
)
_ANOTHER_RANK = Refusal("sharded", "another rank", "of the sequence parallel group has fallen back")
_NO_WHOLE_ROW = Refusal(
    "sharded",
    "sequence parallelism",
    "works with compact only on one packed row that has input ids and position ids, and no attention mask",
)
_SPECULATING = Refusal("no gain", "speculative decoding", "runs on the full batch, without compact")
_PER_TOKEN = "output_hidden_states", "output_router_logits", "use_cache"
_guards: dict[type, TextGuard] = {}  # for each class of text model whose layers take a compact row


def call_compacted(model: Any, /, *args: Any, **inputs: Any) -> Any:
    """Calls a text model, for a trainer's forward that goes around transformers' own."""
    call = None if args else compacted_call(model, **inputs)
    return call.run() if call else model(*args, **inputs)


def compacted_call(model: Any, /, **inputs: Any) -> Compacted | None:
    """None if the text model is to be called as it is."""
    guard = next((_guards[kind] for kind in type(model).__mro__ if kind in _guards), None)
    if guard and (call := _compacted(guard, None, model, **inputs)):
        note_run("compact", guard.module.__name__)
        return call
    return None


def _compacted(guard: TextGuard, encoded: Any, model: Any, /, **inputs: Any) -> Compacted | None:
    """None if the call is left to stock, or nothing would be saved."""
    if is_dynamo_compiling():
        note_refusal("compact", _COMPILING)
        return None
    tokens, cache = tokens_in(inputs), cache_in(inputs)
    if not isinstance(tokens, Tensor) or tokens.is_meta or tokens.dim() < 2:
        return None
    if current(Runner):
        note_refusal("compact", _SPECULATING)
        return None
    if cache is not None and tokens.shape[1] == 1:  # a decoded token has nothing to save
        return None
    if cache is not None and hasattr(cache, "get_seq_length") and cached_length(cache):
        note_refusal("compact", USED_CACHE)
        return None
    if note_refusal("compact", guard.why_not_the_class(model)):
        return None
    generation = current(Generation)
    if (
        generation
        and is_on("generate")
        and (prefill := generation.resumable(model, inputs))
        and prefill.beats_compact()
    ):
        return None
    split = split_of(model.config)
    call = _planned_with_the_ranks(guard, model, inputs, split) if split else _planned(guard, encoded, model, inputs)
    if call:
        record.counters["compact"].update(call.layout.savings)
    return call


def _planned(
    guard: TextGuard, encoded: Any, model: Any, inputs: dict[str, Any], split: Split | None = None
) -> Compacted | None:
    tokens = tokens_in(inputs)
    record.counters["compact"]["tokens"] += tokens.shape[:2].numel()
    is_one_sample = len(tokens) == 1 and all(
        inputs.get(name) is None for name in ("attention_mask", "position_ids", "cu_seq_lens_q")
    )
    if not tokens.numel() or is_one_sample:
        return None
    refusal = capture(tokens.device) or guard.why_not_the_call(model.config, inputs)
    if note_refusal("compact", refusal):
        return None
    batch = Batch.of(model, inputs)
    samples = batch.samples(guard)
    if isinstance(samples, Refusal):
        note_refusal("compact", samples)
        return None
    if len(tokens) == 1 and batch.mask is None and not samples:
        return None
    refusal = guard.why_not_the_model(model, drops_tokens=False) or _why_not_the_hidden_states(model, inputs)
    if note_refusal("compact", refusal or (why_not_the_embedding(model) if batch.has_ids else None)):
        return None
    layout = lay_out(guard, batch, samples, _tokens(guard, batch, model, inputs), model.config, split)
    if not isinstance(layout, Layout):
        note_refusal("compact", layout)
        return None
    # A rank's slice has other tokens than in stock, and a delta net's rows get padding of their own.
    changes_the_tokens = layout.savings["padding_tokens"] or split or guard.recurrent
    if changes_the_tokens and note_refusal("compact", why_every_token_counts(model)):
        return None
    features = [t for t in tree_leaves(encoded) if isinstance(t, Tensor) and t.requires_grad]
    mixes_them = torch.is_grad_enabled() and layout.savings["shared_tokens"]
    return Compacted(model, inputs, batch.positions(), layout, guard.recurrent, features if mixes_them else [], split)


def _planned_with_the_ranks(guard: TextGuard, model: Any, inputs: dict[str, Any], split: Split) -> Compacted | None:
    """Each rank plans the whole row. They exchange slices in every layer, so all must come to the same plan."""
    tokens, is_whole = tokens_in(inputs), split.slices_on_entry(model)
    is_one_row = len(tokens) == 1 and inputs.get("attention_mask") is None and inputs.get("position_ids") is not None
    if not (is_one_row and (is_whole or tokens is inputs.get("input_ids"))):
        note_refusal("compact", _NO_WHOLE_ROW)
        return None
    if not is_whole:
        inputs = inputs | {name: split.whole(inputs[name], -1) for name in ("input_ids", "position_ids")}
    refusal = _why_not_split(guard, model.config, inputs)
    call = None if note_refusal("compact", refusal) else _planned(guard, None, model, inputs, split)
    plan = hash((*call.layout.q_lengths, *call.layout.k_lengths)) if call else 0
    if split.agrees_on(plan, tokens.device):
        return call
    note_refusal("compact", _ANOTHER_RANK if call else None)
    return None


def _why_not_split(guard: TextGuard, config: Any, inputs: dict[str, Any]) -> Refusal | None:
    if guard.recurrent:
        return Refusal(
            "sharded",
            "the linear attention",
            "would see only this rank's part of the sequence under sequence parallelism",
        )
    has_cache = cache_in(inputs) is not None
    asked_for = [name for name in _PER_TOKEN if is_set(name, config, inputs)] + ["a cache"] * has_cache
    return (
        Refusal("sharded", asked_for[0], "is requested, which compact does not support under sequence parallelism")
        if asked_for
        else None
    )


def _why_not_the_hidden_states(model: Any, inputs: dict[str, Any]) -> Refusal | None:
    """Those who ask for them often want their gradients too, and `Returned` would have to raise."""
    is_asked = is_set("output_hidden_states", model.config, inputs) and torch.is_grad_enabled()
    return why_not_repeatable(model) if is_asked else None


def _tokens(guard: TextGuard, batch: Batch, model: Any, inputs: dict[str, Any]) -> Tokens:
    """With no values if nothing may be shared."""
    real, visual, levels = batch.real(), inputs.get("visual_pos_masks"), []
    embeds = inputs["input_ids"][..., None] if batch.has_ids else inputs["inputs_embeds"]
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
        note_refusal(
            "compact",
            Refusal(
                "unsupported",
                "inputs_embeds",
                "is passed, and each sequence may need its own gradient for it, so prefixes are not shared (pass "
                "input_ids instead)",
            ),
        )
        return None
    if note_refusal("compact", why_not_the_embedding(sources.owner)):
        return None
    is_handled = sources.features and note_refusal("compact", guard.why_not_the_features(sources.owner))
    return origins(sources.input_ids, sources.owner.config, [] if is_handled else sources.features)


def _take_compact_rows(model: Modeling) -> None:
    attend_by_sample(model)
    if model.family.recurrent:
        mix_by_sample(model)
    assign(_guards, model.kind("text_model"), TextGuard(model))


def _run_compacted(model: Modeling) -> None:
    _take_compact_rows(model)
    enter_the_forwards(model)
    mark_prepared_masks()
    with suppress(Superseded):  # by Liger's forward of a text family, which gets `compacted_call`
        _splice_the_call(model)


def _splice_the_call(model: Modeling) -> None:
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
                helpers={"compacted": partial(_compacted, _guards[model.kind("text_model")])},
            )
            return
    raise Unavailable(Refusal("replaced", path, "does not call the text model in a statement of its own"))


_SETTINGS: dict[str, Any] = {
    "ops": ("varlen_attention", "prefix_attention"),
    "opt_in": True,
    "label": "attention",
    "advice": advice.advise,
}
PATCHES = [
    *per_family("compact", tower.see_each_once, tower.compare_on_entry, parts=["tower"], **_SETTINGS),
    # The first stays where a trainer has replaced the forward around the text model.
    *per_family("compact", _take_compact_rows, _run_compacted, decoding.score_running_rows, **_SETTINGS),
    Patch("compact", GENERATION, note_what_is_asked_for),
    *not_covered("compact", FAMILIES),
]
