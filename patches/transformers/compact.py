"""`compact=True`: the text model runs on the distinct real tokens of a batch, laid in one row.

The caller's batch and the outputs keep their shapes. This can go once transformers does so by itself.
"""

import ast
import copy
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import pad

from accel._compact._plan import Plan
from accel._compact._prefixes import Tokens, find_prefixes
from accel._compact._record import current, totals
from accel._compact._rows import numbered, running_total
from accel._decode._cache import cached_length
from accel._dispatch._context import can_read, is_capturing
from accel._models._families import FAMILIES, Family
from accel._splicing._pattern import callee
from accel._splicing._skipped import stepped_aside
from accel._splicing._source import definition, locate
from accel._splicing._splice import Splice, prepend, splice
from accel._support._log import NothingToPatch, Unavailable, note_fallback
from accel._support._runtime import send
from accel.patches.transformers import compact_tower, delta_net
from accel.patches.transformers.attention_cost import NOT_REPAID, compacting_repays
from accel.patches.transformers.callees import text_model_call
from accel.patches.transformers.compact_guards import TextGuard, has_dropout, is_hooked
from accel.patches.transformers.generate import LOOPS
from accel.patches.transformers.generate_guards import cache_in, cache_name
from accel.patches.transformers.packed import attend_by_sample
from accel.patches.transformers.packed_mask import PackedMask, Tree
from accel.patches.transformers.splicers import ByRecurrence, Splicer, Together

_BEYOND_ANY_VOCABULARY = 1 << 30


@dataclass
class _Forward:
    """What the text model's inputs do not tell."""

    scored: Tensor | None = None
    """The places whose outputs the model's loss reads."""
    generates: bool = False
    """Then the output at each row's last place is read."""
    input_ids: Tensor | None = None
    """If the embeddings are made from them."""
    features: list[Tensor] = field(default_factory=list)
    """For each call of the tower: a number for each of its tokens, which is equal where they were computed as one."""


class _Current(threading.local):
    def __init__(self) -> None:
        # Notes gather in the first until the body begins, so that a forward that raises leaves none to the next.
        self.coming, self.forward = _Forward(), _Forward()


_current = _Current()
_COVERED = {family.config_type for family in FAMILIES if "compact" in family.patches}


def _note_generate(model: Any) -> None:
    if not is_dynamo_compiling() and model.config.model_type in _COVERED:
        _current.coming.generates = True


def _note_labels(labels: Any, logits_to_keep: Any, options: dict[str, Any]) -> None:
    if is_dynamo_compiling():
        return
    _current.coming.scored = None
    ignored, shifted = options.get("ignore_index", -100), options.get("shift_labels")
    if can_read(labels):
        scored = (pad(labels[..., 1:], (0, 1), value=ignored) if shifted is None else shifted) != ignored
        # Labels for chosen places could be at any of them.
        _current.coming.scored = scored.any() if isinstance(logits_to_keep, Tensor) else scored


def _note_inputs(input_ids: Any, inputs_embeds: Any) -> None:
    if not is_dynamo_compiling():
        _current.forward, _current.coming = _current.coming, _Forward()
        _current.forward.input_ids = input_ids if inputs_embeds is None else None
        _current.forward.features = compact_tower.begin_recording()


@dataclass(frozen=True)
class _Compacted:
    """A call of the text model, and its plan."""

    model: Any
    inputs: dict[str, Any]
    plan: Plan
    recurrent: bool

    def run(self) -> Any:
        inputs, plan, name = self.inputs, self.plan, cache_name(self.inputs)
        cache = inputs[name]
        if cache is None and _uses_cache(self.model, inputs):
            cache = sys.modules["transformers.cache_utils"].DynamicCache(config=self.model.config)
        mask = PackedMask(Tree(plan, plan.kept.device))
        changed = {
            "inputs_embeds": plan.compact(inputs["inputs_embeds"]),
            "position_ids": plan.compact(positions := _positions(inputs), positions.dim() - 2),
            "attention_mask": dict.fromkeys(self.model.config.layer_types, mask) if self.recurrent else mask,
            name: None if cache is None else _spreading(cache, plan),
        }
        if "cache_position" in inputs:
            changed["cache_position"] = None
        if inputs.get("visual_pos_masks") is not None:
            changed["visual_pos_masks"] = plan.compact(inputs["visual_pos_masks"])
            levels = inputs["deepstack_visual_embeds"]
            changed["deepstack_visual_embeds"] = [t.index_select(0, plan.kept_visual.to(t.device)) for t in levels]

        output = self.model(**inputs | changed)
        spread = {"last_hidden_state": plan.spread(output.last_hidden_state[0])}
        if cache is not None and (inputs[name] is not None or cached_length(cache)):  # checkpointing leaves it empty
            spread[name] = cache
        if states := output.get("hidden_states"):
            spread["hidden_states"] = tuple(t if t is None else plan.spread(t[0]) for t in states)  # type: ignore[assignment]
        if (logits := output.get("router_logits")) is not None:
            spread["router_logits"] = tuple(plan.spread(t).flatten(0, 1) for t in logits)  # type: ignore[assignment]
        return type(output)(**spread)


def _uses_cache(model: Any, inputs: dict[str, Any]) -> bool:
    return bool(model.config.use_cache if inputs.get("use_cache") is None else inputs["use_cache"])


def _spreading(cache: Any, plan: Plan) -> Any:
    """Stands for the cache, which gets the keys and values of every row, as from stock."""

    def update(k: Tensor, v: Tensor, *rest: Any, **options: Any) -> tuple[Tensor, Tensor]:
        cache.update(*(plan.spread(t[0].transpose(0, 1)).transpose(1, 2) for t in (k, v)), *rest, **options)
        return k, v

    stand_in = copy.copy(cache)  # with the same layers: the recurrent ones get whole rows already
    stand_in.update = update
    return stand_in


def _positions(inputs: dict[str, Any]) -> Tensor:
    """With a row for each of the batch."""
    rows, length, _ = inputs["inputs_embeds"].shape
    positions: Tensor | None = inputs.get("position_ids")
    if positions is None:
        positions = torch.arange(length, device=inputs["inputs_embeds"].device)[None]
    return positions.expand(*positions.shape[:-2], rows, length)


def _note_compiling() -> None:
    note_fallback("compact", "", "torch.compile is tracing the model, and a compact length would change at each step")


_note_compiling._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _compacted(guard: TextGuard, owner: Any, model: Any, **inputs: Any) -> _Compacted | None:
    """None if the call is left to stock, or nothing would be saved."""
    if is_dynamo_compiling():
        _note_compiling()
        return None
    forward, _current.forward = _current.forward, _Forward()
    compact_tower.end_recording()
    embeds, cache = inputs.get("inputs_embeds"), cache_in(inputs)
    if not isinstance(embeds, Tensor) or embeds.is_meta:
        return None
    if cache is not None and cached_length(cache):
        if embeds.shape[1] > 1:  # a decoded token has nothing to save
            stepped_aside("compact", "the cache is not empty")
        return None
    totals["tokens"] += embeds.shape[:2].numel()
    if not embeds.numel() or (len(embeds) == 1 and inputs.get("attention_mask") is None):
        return None
    reason = "a graph is being captured" if is_capturing(embeds.device) else guard.objection(model, inputs)
    if reason:
        stepped_aside("compact", reason)
        return None
    mask = inputs.get("attention_mask")
    real = embeds.new_ones(embeds.shape[:2], dtype=torch.bool) if mask is None else mask.to(embeds.device) != 0
    doubts = _doubts(guard, model, inputs, real, forward.scored if current.scored is None else current.scored)
    if forward.generates:
        doubts["a row ends in padding, from which generate predicts. Pad on the left"] = ~real[:, -1].all()
    plan = _plan(_tokens(forward, owner, model, inputs, real), doubts, partial(compacting_repays, model.config, embeds))
    return _Compacted(model, inputs, plan, guard.recurrent) if plan else None


def _doubts(
    guard: TextGuard, model: Any, inputs: dict[str, Any], real: Tensor, scored: Tensor | None
) -> dict[str, Tensor]:
    """The reasons to leave the batch to stock that only the device knows, each with whether it holds."""
    doubts, mask = {}, inputs.get("attention_mask")
    if mask is not None:
        doubts["the attention mask holds more than 0 and 1"] = (mask.to(real.device) != real).any()
        if guard.recurrent:
            starts = real[:, 0] + (real[:, 1:] & ~real[:, :-1]).sum(1, dtype=torch.int32)
            doubts["a row has padding between its tokens, over which the recurrent state decays"] = (starts > 1).any()
    has_cache = cache_in(inputs) is not None or (_uses_cache(model, inputs) and not model.training)
    if mask is None and not has_cache and (counter := guard.text_positions(_positions(inputs))) is not None:
        doubts["the rows are packed already"] = (counter.diff() != 1).any().to(real.device)
    if scored is not None:
        # `logits_to_keep` leaves the last places. Labels of any other shape could be anywhere.
        fits = scored.dim() == 2 and len(scored) == len(real) and scored.shape[1] <= real.shape[1]
        at_padding = scored.to(real.device) & ~real[:, -scored.shape[1] :] if fits else scored.any().to(real) & ~real
        doubts["a label is predicted from padding, as is a left-padded row's first token"] = at_padding.any()
    return doubts


def _tokens(forward: _Forward, owner: Any, model: Any, inputs: dict[str, Any], real: Tensor) -> Tokens:
    """With no values if nothing may be shared."""
    embeds, visual, levels = inputs["inputs_embeds"], inputs.get("visual_pos_masks"), []
    if visual is None:
        visual = torch.zeros_like(real)
    else:
        visual, levels = visual.view(*real.shape, -1)[..., 0].to(real.device), inputs["deepstack_visual_embeds"]
    positions = _positions(inputs).to(real.device)
    # Of four, the first is the text's own count, which only a mask is built from.
    values = [embeds.detach(), positions[..., None] if positions.dim() == 2 else positions[-3:].permute(1, 2, 0)]
    try:
        if has_dropout(model):
            raise Unavailable("dropout gives each row its own noise")
        if torch.is_grad_enabled() and any(t.requires_grad for t in (embeds, *levels)):
            values.append(_origins(forward, owner).to(real.device)[..., None])
    except Unavailable as reason:
        stepped_aside("compact", f"{reason}, so only padding is left out")
        values = []
    return Tokens(real, values if len(real) > 1 else [], visual, [level.detach() for level in levels])


def _origins(forward: _Forward, owner: Any) -> Tensor:
    """Equal where two embeddings were computed as one. Only then may one of them get the gradients of both."""
    ids, config = forward.input_ids, owner.config
    if ids is None or any(map(is_hooked, owner.get_input_embeddings().modules())):
        raise Unavailable("the caller may want the gradient of each row's own embeddings")
    own = -1 - numbered(ids.numel(), ids.device)
    ids, features = ids.flatten().int(), forward.features
    is_image, is_video = ids == config.image_token_id, ids == config.video_token_id
    origins = torch.where(is_image | is_video | (ids == getattr(config, "audio_token_id", -1)), own, ids)
    if features:
        # The tower sees the images and then the videos. Their origins follow those of the vocabulary.
        starts = accumulate(map(len, features), initial=_BEYOND_ANY_VOCABULARY)
        known = send(torch.cat([each + start for each, start in zip(features, starts, strict=False)]), ids.device)
        images, videos = running_total(is_image), running_total(is_video)
        numbers = torch.where(is_image, images, images[-1] + videos) - 1
        is_known = (is_image | is_video) & (images[-1] + videos[-1] == len(known))
        origins = torch.where(is_known, known[numbers.clamp(0, len(known) - 1)], origins)
    return origins.view(forward.input_ids.shape)  # type: ignore[union-attr]


def _plan(tokens: Tokens, doubts: dict[str, Tensor], repays: Callable[[list[int], Plan], bool]) -> Plan | None:
    rows = len(tokens.real)
    prefixes = find_prefixes(tokens) if tokens.values else [tokens.real.new_zeros(rows)] * 2
    parts = [tokens.real, tokens.visual, *prefixes, *doubts.values()]
    on_host = torch.cat([part.flatten().int() for part in parts]).cpu()  # the one wait
    real, visual, parents, shared, *verdicts = on_host.split([part.numel() for part in parts])
    for reason, holds in zip(doubts, verdicts, strict=True):
        if holds:
            stepped_aside("compact", reason)
            return None
    if not (count := int(real.sum())):
        return None
    plan = Plan.of(real.view(rows, -1) != 0, visual != 0, parents.tolist(), shared.tolist(), tokens.real.device)
    if len(plan.kept) == len(real):
        return None
    if not repays(real.view(rows, -1).sum(1).tolist(), plan):
        stepped_aside("compact", NOT_REPAID)
        return None
    totals.update(padding_tokens=len(real) - count, shared_tokens=count - len(plan.kept))
    return plan


def _watch_generate(family: Family, module: ModuleType) -> Splice:
    path = "GenerationMixin.prepare_inputs_for_generation"
    return prepend(sys.modules[LOOPS], path, "note_generate(self)", {"note_generate": _note_generate})


def _watch_the_labels(family: Family, module: ModuleType) -> Splice:
    path = f"{family.head}.forward"
    keep = "logits_to_keep" if "logits_to_keep" in locate(module, path).__code__.co_varnames else "0"
    return prepend(module, path, f"note_labels(labels, {keep}, kwargs)", {"note_labels": _note_labels})


def _watch_the_inputs(family: Family, module: ModuleType) -> Splice:
    path, _ = text_model_call(family, module)
    return prepend(module, path, "note_inputs(input_ids, inputs_embeds)", {"note_inputs": _note_inputs})


def _run_compacted(family: Family, module: ModuleType) -> Splice:
    path, name = text_model_call(family, module)
    for statement in definition(locate(module, path)).body:
        call = getattr(statement, "value", None)
        if isinstance(statement, ast.Assign | ast.AnnAssign) and isinstance(call, ast.Call) and callee(call) == name:
            target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
            arguments = ", ".join(map(ast.unparse, [call.func, *call.keywords]))
            return splice(
                module,
                path,
                pattern=ast.unparse(statement),
                guard=f"_call := compacted(self, {arguments})",
                fused=f"{ast.unparse(target)} = _call.run()",
                helpers={"compacted": partial(_compacted, TextGuard(family, module))},
            )
    raise Unavailable(f"{path} does not call the text model in a statement of its own")


def note_absence(module: ModuleType) -> NoReturn:
    raise NothingToPatch("it does not cover this family")


# Omni's head is its body too. There the later splice comes first, so the labels are noted before the inputs.
_TEXT = Together(attend_by_sample, _watch_generate, _watch_the_inputs, _watch_the_labels, _run_compacted)
SPLICERS: list[Splicer] = [*compact_tower.SPLICERS, ByRecurrence(_TEXT, Together(delta_net.mix_by_sample, _TEXT))]
